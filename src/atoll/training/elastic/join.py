"""An island that is given only an address, and one that `--islands` starts beside another."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.core.seeds import derive
from atoll.net import address as addresses
from atoll.net.membership.connections import PeerConnections
from atoll.net.membership.contact import Contact, Unreachable, default_name, listen_near
from atoll.net.messages import JoinQuery, check_island_name
from atoll.net.transport.token import given_token, keep_for_port, kept_token
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.elastic.bootstrap import Bootstrap, FleetRecord, JoinConfig
from atoll.training.elastic.create_run import describe_data
from atoll.training.elastic.receive_job import fleet_config, held_job, read_terms, receive_job
from atoll.training.task import TrainingTask
from atoll.training.telemetry.logger import RunLogger
from atoll.training.telemetry.trackers import open_trackers


def join(own: TrainConfig, logger: RunLogger, stack: ExitStack) -> Bootstrap:
    """The port and the folder are held for as long as `stack` lasts."""
    given = [address.strip() for address in (own.join or "").split(",")]
    for address in given:
        addresses.split(address, "--join")
    if own.delay_profile:
        raise UserError("The run's first island chooses the code. Give --delay-profile there, and not with --join.")
    earlier, memo = _earlier_visit(own)
    name = check_island_name(own.name or (memo.name if memo else default_name()))
    token = given_token()
    contact: Contact | None = None
    try:
        contact = Contact(given, memo.addresses if memo else [], JoinQuery(name, may_rename=not own.name), token)
    except Unreachable as error:
        # A finished run that the user did not name is no answer to a new one that is not there yet.
        is_stale = not own.out and earlier and (earlier.path / "model").exists()
        token = token or kept_token(addresses.split(given[0], "--join")[1])
        if is_stale or not (token and memo and earlier and earlier.checkpoints.exists()):
            raise
        logger.event("warning", f"{error} Going on from {earlier.path} meanwhile.")
        terms = memo.terms
        host = memo.host
        known = []
        needs = 1
    else:
        stack.callback(contact.close)
        token = contact.token
        terms = read_terms(contact.offer)
        name = contact.offer.name
        host = contact.own_host
        known = [contact.address, *contact.others]
        needs = max(2, terms.needs)
    # Hashed, so that no peer chooses a path.
    out = own.out or f"runs/joined-{derive(str(sorted(terms.identity.items())), name) % 16**6:06x}"
    config = dataclasses.replace(fleet_config(own, terms), out=out)
    folder = RunDirectory(out)
    listener, offered = listen_near(host, memo.port if memo else 0, own.advertise)
    keep_for_port(token, listener.getsockname()[1])
    stack.callback((mesh := PeerConnections(listener, offered[0], token, logger.event, offered[1:])).close)
    stack.enter_context(folder.claim(terms.identity))
    logger.open(folder, open_trackers(config, folder.path))
    message = f"Other islands will try {' and '.join(offered)}; --advertise changes that."
    logger.event("advertised", message, address=",".join(offered))
    job = receive_job(contact, own, config, terms, folder, logger) if contact else held_job(own, config, terms, folder)
    job = dataclasses.replace(job, recorded_identity=terms.identity)
    if job.is_federated:
        describe_data(job, logger)
    mesh.look_at(given, seed=True)
    known += memo.addresses if memo else []
    seated = contact.close if contact else lambda: None
    return Bootstrap(job, folder, folder, terms, name, mesh, own.min_islands or needs, False, known, seated)


def _earlier_visit(own: TrainConfig) -> tuple[RunDirectory | None, FleetRecord | None]:
    """The folder that this command wrote before, if any. The island that it names may be gone by now."""
    if own.out:
        return (folder := RunDirectory(own.out)), FleetRecord.read(folder)
    for path in sorted(Path("runs").glob("joined-*/fleet.json"), key=lambda path: -path.stat().st_mtime):
        folder = RunDirectory(path.parent)
        if (
            (memo := FleetRecord.read(folder))
            and memo.join == own.join
            and own.name in (None, memo.name)
            and folder.is_free()
        ):
            return folder, memo
    return None, None


def join_beside(
    first: dict[str, Any], index: int, logger: RunLogger, stack: ExitStack, task: TrainingTask
) -> Bootstrap:
    """`first` is what `Bootstrap.describe` gave on this machine's first island."""
    config = make(TrainConfig, first["config"])
    terms = msgspec.convert(first["terms"], JoinConfig)
    home = RunDirectory(config.out or "")
    token = first["token"]
    listener = addresses.listen_on(first["host"], 0, "--listen")
    keep_for_port(token, listener.getsockname()[1])
    stack.callback(
        (mesh := PeerConnections(listener, addresses.join(*listener.getsockname()[:2]), token, logger.event)).close
    )
    folder = RunDirectory(home.path / "islands" / str(index))
    stack.enter_context(folder.claim(terms.identity))
    logger.open(folder, [])
    corpus_folders = [Path(path) for path in first["corpora"]]
    job = task.reopen(config, Path(first["model"]), terms.identity["model"], corpus_folders)
    if job.corpus.fingerprint != first["fingerprint"]:
        raise UserError("--data has changed since the run's first island read it.")
    job = dataclasses.replace(job, index=index, federation=terms.identity["data"], recorded_identity=terms.identity)
    name = f"island-{index}" if first["name"] == "island-0" else f"{first['name']}-{index}"
    return Bootstrap(job, folder, home, terms, name, mesh, first["needs"], first["founder"])
