"""Starts an island that is given the model and the data: the first island of a run, or that island restarted."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

from atoll.config.train import TrainConfig
from atoll.models.loading import source
from atoll.net import address as addresses
from atoll.net.membership.connections import PeerConnections
from atoll.net.membership.contact import default_name
from atoll.net.messages import check_island_name
from atoll.net.transport.token import listener_token
from atoll.training.artifacts.quantized_base import with_quantized_base
from atoll.training.artifacts.resume import claim_store, prepare_run
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.elastic.bootstrap import Bootstrap, FleetRecord, JoinConfig
from atoll.training.job import Job
from atoll.training.parts import training_parts
from atoll.training.task import TrainingTask
from atoll.training.teacher.for_run import run_teacher
from atoll.training.telemetry.logger import RunLogger
from atoll.training.telemetry.trackers import open_trackers


def create_run(config: TrainConfig, secret: str, logger: RunLogger, stack: ExitStack, task: TrainingTask) -> Bootstrap:
    """The port and the folder are held for as long as `stack` lasts. `secret` is the token if there is no --listen."""
    name = check_island_name(config.name or (default_name() if config.listen else "island-0"))
    listener = None
    address = None
    if config.listen or config.islands > 1:
        listener = addresses.listen_on(*addresses.split(config.listen or "127.0.0.1:0", "--listen"), "--listen")
        address = addresses.join(*listener.getsockname()[:2])
        stack.callback(listener.close)
    token = secret
    if config.listen and address:
        token, how_to_join = listener_token(task.verb, run_scope(config), address, config.relay)
        logger.event("listening", f"Listening on {address}.", address=address)
        logger.display.say(how_to_join)
        if not task.sends_job:
            logger.display.say("Add this command's other options there, without --listen.")
    connections = PeerConnections(listener, address, token, logger.event)
    stack.callback(connections.close)
    if config.listen:
        connections.be_found(config.relay, is_first=True)
    job, start = prepare_run(config, task.prepare)
    job = training_parts(config).tune_job(job)
    folder = RunDirectory(job.config.out or "")
    stack.enter_context(folder.claim(job.identity, start))
    store = claim_store(job, start, folder)
    logger.open(folder, open_trackers(job.config, folder.path))
    describe_data(job, logger)
    folder.write_base(job)
    join_config = JoinConfig.of(job)
    job = with_quantized_base(folder.with_drawn_weights(job), folder, store, partial(logger.event, "note"))
    run_teacher(job, logger)
    record = FleetRecord.read(folder) if config.listen else None
    known_addresses = record.addresses if record else []
    return Bootstrap(
        job=job,
        folder=folder,
        first_folder=folder,
        join_config=join_config,
        name=name,
        connections=connections,
        min_islands=join_config.needs,
        founder=True,
        known_addresses=known_addresses,
    )


def run_scope(config: TrainConfig) -> str:
    """What tells this run from the user's others, before its data has been read."""
    return str(Path(config.out).resolve()) if config.out else f"{Path.cwd()} {config.model} {config.data}"


def describe_data(job: Job, logger: RunLogger) -> None:
    stats = job.corpus.stats
    logger.event("data", job.summary, rows=stats.rows, tokens=stats.tokens, scored_tokens=stats.scored_tokens)
    notes = job.notes
    if not source.weight_files(job.inputs.folder):
        notes.append("The model has no weights, so it starts from random ones.")
    for note in notes:
        logger.event("note", note)
