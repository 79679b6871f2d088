"""Starts an island that joins a run: by address with `--join`, or as a further local island of `--islands`."""

import dataclasses
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from atoll.config.options import flag, make
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.core.seeds import derive
from atoll.net import address as addresses
from atoll.net.membership.connections import PeerConnections
from atoll.net.membership.contact import Contact, default_name, listen_near
from atoll.net.messages import JoinQuery, check_island_name
from atoll.net.rendezvous import Unreachable, join_addresses
from atoll.net.transport.token import given_token, keep_for_port, kept_token
from atoll.scoring.prompts import load_prompts
from atoll.training.artifacts.quantized_base import with_quantized_base
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.artifacts.run_start import RunStart
from atoll.training.elastic.bootstrap import Bootstrap, FleetRecord, JoinConfig
from atoll.training.elastic.create_run import describe_data
from atoll.training.elastic.receive_job import fleet_config, job_from_folder, read_join_config, receive_job
from atoll.training.job import Job
from atoll.training.task import TrainingTask
from atoll.training.teacher.for_run import run_teacher
from atoll.training.telemetry.logger import RunLogger
from atoll.training.telemetry.trackers import open_trackers


def join(own_config: TrainConfig, logger: RunLogger, stack: ExitStack, task: TrainingTask) -> Bootstrap:
    """The port and the folder are held for as long as `stack` lasts."""
    if own_config.delay_profile:
        raise UserError("The run's first island chooses the code. Give --delay-profile there, and not with --join.")
    earlier, record = _find_earlier_folder(own_config)
    name = check_island_name(own_config.name or (record.name if record else default_name()))
    token = given_token()
    contact: Contact | None = None
    given: list[str] = []
    try:
        given = join_addresses(own_config.join or "", own_config.relay, token, "train")
        contact = Contact(
            given, record.addresses if record else [], JoinQuery(name, may_rename=not own_config.name), token
        )
    except Unreachable as error:
        # A finished run that the user did not name is no answer to a new one that is not there yet.
        is_stale = not own_config.out and earlier and (earlier.path / "model").exists()
        token = token or kept_token(addresses.split(given[0], "--join")[1])
        if is_stale or not (token and record and earlier and earlier.has_checkpoints):
            raise
        logger.event("warning", f"{error} Going on from {earlier.path} meanwhile.")
        join_config = record.terms
        host = record.host
        known_addresses = []
        min_islands = 1
    else:
        stack.callback(contact.close)
        token = contact.token
        join_config = read_join_config(contact.offer)
        name = contact.offer.name
        host = contact.own_host
        known_addresses = contact.direct_addresses
        min_islands = max(2, join_config.needs)
    # Hashed, so that no peer chooses a path.
    out = own_config.out or f"runs/joined-{derive(str(sorted(join_config.identity.items())), name) % 16**6:06x}"
    if task.sends_job and "reward" in join_config.identity:
        raise UserError(
            "This run is a pool of `atoll rl`. Give its command here too, with --join in place of --listen."
        )
    config = dataclasses.replace(fleet_config(own_config, join_config) if task.sends_job else own_config, out=out)
    folder = RunDirectory(out)
    listener, offered = listen_near(host, record.port if record else 0, own_config.advertise)
    keep_for_port(token, listener.getsockname()[1])
    connections = PeerConnections(listener, offered[0], token, logger.event, offered[1:])
    stack.callback(connections.close)
    stack.enter_context(folder.claim(join_config.identity))
    logger.open(folder, open_trackers(config, folder.path))
    message = f"Other islands will try {' and '.join(offered)}; --advertise changes that."
    logger.event("advertised", message, address=",".join(offered))
    if not task.sends_job:
        job = _own_job(config, join_config, folder, logger, task)
    elif contact:
        job = receive_job(contact, own_config, config, join_config, folder, logger)
    else:
        job = job_from_folder(own_config, config, join_config, folder)
    job = dataclasses.replace(job, recorded_identity=join_config.identity)
    if job.is_federated:
        describe_data(job, logger)
        run_teacher(job, logger)
    connections.add_addresses(given, seed=True)
    connections.be_found(own_config.relay, is_first=False)
    if record:
        known_addresses += record.addresses
    return Bootstrap(
        job=job,
        folder=folder,
        first_folder=folder,
        join_config=join_config,
        name=name,
        connections=connections,
        min_islands=own_config.min_islands or min_islands,
        founder=False,
        known_addresses=known_addresses,
        on_loaded=contact.close if contact else lambda: None,
    )


def _own_job(
    config: TrainConfig, join_config: JoinConfig, folder: RunDirectory, logger: RunLogger, task: TrainingTask
) -> Job:
    """A user's functions are never sent, so the joiner has been given the whole command."""
    job = task.prepare(dataclasses.replace(config, template_date=join_config.config.get("template_date")))
    ours = msgspec.json.decode(msgspec.json.encode(job.identity | JoinConfig.of(job).config))
    theirs = join_config.identity | join_config.config
    for option in sorted(job.identity.keys() | join_config.identity.keys() | {"steps", "eval_every", "eval_rows"}):
        if option not in ("model", "data") and ours.get(option) != theirs.get(option):
            raise UserError(f"{flag(option)} is {ours.get(option)} here, but {theirs.get(option)} in the run.")
    for option in ("model", "data"):
        if job.identity[option] != join_config.identity.get(option):
            raise UserError(f"{flag(option)} here is not the run's. Give a copy of {join_config.config.get(option)}.")
    folder.record_start(RunStart.of(job, config.model))
    folder.write_base(job)
    return with_quantized_base(folder.with_drawn_weights(job), folder, None, partial(logger.event, "note"))


def _find_earlier_folder(own_config: TrainConfig) -> tuple[RunDirectory | None, FleetRecord | None]:
    """The folder that this command wrote before, if any. The island that it names may be gone by now."""
    if own_config.out:
        folder = RunDirectory(own_config.out)
        return folder, FleetRecord.read(folder)
    for path in sorted(Path("runs").glob("joined-*/fleet.json"), key=lambda path: -path.stat().st_mtime):
        folder = RunDirectory(path.parent)
        record = FleetRecord.read(folder)
        if record and record.join == own_config.join and own_config.name in (None, record.name) and folder.is_free():
            return folder, record
    return None, None


def join_local_island(
    description: dict[str, Any], index: int, logger: RunLogger, stack: ExitStack, task: TrainingTask
) -> Bootstrap:
    """`description` is what `Bootstrap.describe` gave on this machine's first island."""
    config = make(TrainConfig, description["config"])
    join_config = msgspec.convert(description["join_config"], JoinConfig)
    first_folder = RunDirectory(config.out or "")
    token = description["token"]
    listener = addresses.listen_on(description["host"], 0, "--listen")
    host, port = listener.getsockname()[:2]
    keep_for_port(token, port)
    connections = PeerConnections(listener, addresses.join(host, port), token, logger.event)
    stack.callback(connections.close)
    folder = first_folder.of_local_island(index)
    stack.enter_context(folder.claim(join_config.identity))
    logger.open(folder, [])
    corpus_folders = [Path(path) for path in description["corpora"]]
    job = task.reopen(config, Path(description["model"]), join_config.identity["model"], corpus_folders)
    if job.corpus.fingerprint != description["fingerprint"]:
        raise UserError("--data has changed since the run's first island read it.")
    job = dataclasses.replace(
        job, index=index, federation=join_config.identity["data"], recorded_identity=join_config.identity
    )
    if description["prompts"]:
        job = dataclasses.replace(job, eval_prompts=load_prompts(Path(description["prompts"])))
    if description["teacher_targets"]:
        job = job.with_teacher_targets(Path(description["teacher_targets"]))
    if config.relay:
        connections.be_found(config.relay, is_first=False)
    name = f"island-{index}" if description["name"] == "island-0" else f"{description['name']}-{index}"
    return Bootstrap(
        job=job,
        folder=folder,
        first_folder=first_folder,
        join_config=join_config,
        name=name,
        connections=connections,
        min_islands=description["min_islands"],
        founder=description["founder"],
    )
