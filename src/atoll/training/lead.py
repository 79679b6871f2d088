"""The first island: it prepares the job, lets others in, and starts each epoch from its own checkpoint."""

import dataclasses
import os
import secrets
import socket
from contextlib import ExitStack
from pathlib import Path

import torch

from atoll.core.errors import PeerLost, UserError
from atoll.core.seeds import derive
from atoll.models import source
from atoll.net.host import Host
from atoll.training.config import TrainConfig
from atoll.training.folder import RunFolder
from atoll.training.island import Island
from atoll.training.job import FLEET_OPTIONS, Job, prepare_job
from atoll.training.journal import Journal
from atoll.training.launch import LocalIslands
from atoll.training.loop import Loop
from atoll.training.stop import Stop
from atoll.training.trackers import open_trackers


def lead(config: TrainConfig, device: torch.device, journal: Journal, stack: ExitStack) -> Job:
    """Train to the end. The folder stays claimed for as long as `stack` lasts."""
    # Without --listen nobody else is meant to come in, not even from this machine.
    token = os.environ.get("ATOLL_TOKEN") or (None if config.listen else secrets.token_hex(16))
    name = config.name or (socket.gethostname().split(".")[0][:48] if config.listen else "island-0")
    with LocalIslands() as others, Host(config.listen, name, token, device, journal.event) as host:
        if config.listen:
            journal.event("listening", f"Listening on {host.address}.", address=host.address)
        others.start(config.islands - 1)
        job = _with_folder(prepare_job(config))
        folder = RunFolder(job.config.out or "")
        stack.enter_context(folder.claim(job.identity))
        journal.open(folder, open_trackers(job.config, folder.path))
        _describe(job, journal)
        folder.write_base(job)
        others.assign(job.config, folder, host.address, token, beside_first=True)
        island = Island(folder.with_drawn_weights(job), folder, journal, device)
        island.restore(island.store.latest())
        folder.write_config(job)
        if island.has_history:
            journal.event("resumed", f"Resuming {folder.path} after step {island.step}.", step=island.step)
        shared = {option: getattr(job.config, option) for option in FLEET_OPTIONS}
        settings = {"config": shared, "dtype": config.dtype, "identity": job.identity}
        random = not source.weight_files(job.inputs.folder)
        host.offer(settings | {"random": random}, _files(job, folder) if config.listen else {})
        _run_epochs(island, host, others)
    return job


def _run_epochs(island: Island, host: Host, others: LocalIslands) -> None:
    config, journal, stop = island.job.config, island.journal, Stop()
    wanted = max(config.islands, config.min_islands or 1)
    if island.finished:
        others.dismiss()
    elif wanted > config.islands:
        journal.event("waiting", f"Waiting for {wanted} islands. On each other machine: atoll train --join HOST:PORT")

    def check() -> None:
        stop.check()
        if wanted > 1:
            others.check()

    with stop.listening():
        while not island.finished:
            files = {}
            if island.has_history:
                saved = island.checkpoints.path(island.step)
                files = {f"checkpoint/{path.name}": path for path in saved.iterdir()}
                files["metrics.jsonl"] = island.folder.metrics
            start = {"step": island.step, "saved_by": island.cohort, "cohort": secrets.token_hex(8)}
            epoch = host.form(wanted, start, files, check)
            island.cohort, wanted = str(start["cohort"]), 1
            if epoch.link.size > 1 or epoch.number > 1:
                journal.event("epoch", f"Islands: {', '.join(epoch.names)}.", epoch=epoch.number, islands=epoch.names)
            try:
                Loop(island, epoch.link, lambda: stop.signal is not None or host.num_waiting > 0).run()
            except PeerLost as error:
                journal.event("interrupted", f"{error} Going on from step {island.step}.", step=island.step)
            finally:
                epoch.link.close()
            if not island.finished:
                if stop.signal is not None:
                    host.close()  # In good order, so that the others still get the last exchange and can save too.
                stop.check(f"Stopped, with step {island.step} saved. Run the same command to resume.")
                island.restore(island.store.latest())


def _with_folder(job: Job) -> Job:
    """By default the folder follows from the run, so that the same command resumes."""
    default = f"runs/{Path(job.config.model or '').name}-{derive(str(job.identity)) % 16**6:06x}"
    return dataclasses.replace(job, config=dataclasses.replace(job.config, out=job.config.out or default))


def _describe(job: Job, journal: Journal) -> None:
    stats = job.corpus.stats
    message = f"Read {stats.rows:,} rows: {stats.tokens:,} tokens, {stats.scored_tokens:,} of them scored."
    journal.event("data", message, rows=stats.rows, tokens=stats.tokens, scored_tokens=stats.scored_tokens)
    notes = job.notes
    if not source.weight_files(job.inputs.folder):
        notes.append("The model has no weights, so it starts from random ones.")
    for note in notes:
        journal.event("note", note)


def _files(job: Job, folder: RunFolder) -> dict[str, Path]:
    weights = source.weight_files(job.inputs.folder)
    if any(path.suffix == ".bin" for path in weights):
        raise UserError("Joiners take no pickled weights. Load the model and save it again, to get safetensors.")
    files = {
        f"base/{path.name}": path
        for path in [*folder.base.iterdir(), *weights]
        if path.is_file() and path.suffix != ".py"
    }
    for name, corpus in (("train", job.corpus), ("eval", job.eval_corpus)):
        files |= {f"data/{name}/{path.name}": path for path in corpus.folder.iterdir()} if corpus else {}
    return files
