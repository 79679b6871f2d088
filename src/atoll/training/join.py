"""An island that is given only an address, and one that `--islands` starts beside another."""

import dataclasses
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from atoll.core.errors import UserError
from atoll.core.options import make
from atoll.core.seeds import derive
from atoll.data.corpus import Corpus
from atoll.net import address as addresses
from atoll.net.contact import Contact, Unreachable, default_name, listen_near
from atoll.net.mesh import Mesh
from atoll.net.messages import Enquiry, check_island_name
from atoll.net.transport.token import given_token, keep_for_port, kept_token
from atoll.training.config import TrainConfig
from atoll.training.folder import RunFolder
from atoll.training.found import describe_data
from atoll.training.job import Job, open_inputs
from atoll.training.journal import Journal
from atoll.training.post import Memo, Post, Terms
from atoll.training.receive import fleet_config, held_job, read_terms, receive_job
from atoll.training.trackers import open_trackers


def join(own: TrainConfig, journal: Journal, stack: ExitStack) -> Post:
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
        contact = Contact(given, memo.addresses if memo else [], Enquiry(name, may_rename=not own.name), token)
    except Unreachable as error:
        # A finished run that the user did not name is no answer to a new one that is not there yet.
        is_stale = not own.out and earlier and (earlier.path / "model").exists()
        token = token or kept_token(addresses.split(given[0], "--join")[1])
        if is_stale or not (token and memo and earlier and earlier.checkpoints.exists()):
            raise
        journal.event("warning", f"{error} Going on from {earlier.path} meanwhile.")
        terms, host, known, needs = memo.terms, memo.host, [], 1
    else:
        stack.callback(contact.close)
        token = contact.token
        terms, name, host = read_terms(contact.offer), contact.offer.name, contact.own_host
        known, needs = [contact.address, *contact.others], max(2, terms.needs)
    # Hashed, so that no peer chooses a path.
    out = own.out or f"runs/joined-{derive(str(sorted(terms.identity.items())), name) % 16**6:06x}"
    config, folder = dataclasses.replace(fleet_config(own, terms), out=out), RunFolder(out)
    listener, offered = listen_near(host, memo.port if memo else 0, own.advertise)
    keep_for_port(token, listener.getsockname()[1])
    stack.callback((mesh := Mesh(listener, offered[0], token, journal.event, offered[1:])).close)
    stack.enter_context(folder.claim(terms.identity))
    journal.open(folder, open_trackers(config, folder.path))
    message = f"Other islands will try {' and '.join(offered)}; --advertise changes that."
    journal.event("advertised", message, address=",".join(offered))
    job = receive_job(contact, own, config, terms, folder, journal) if contact else held_job(own, config, terms, folder)
    job = dataclasses.replace(job, recorded_identity=terms.identity)
    if job.is_federated:
        describe_data(job, journal)
    mesh.look_at(given, seed=True)
    known += memo.addresses if memo else []
    seated = contact.close if contact else lambda: None
    return Post(job, folder, folder, terms, name, mesh, own.min_islands or needs, False, known, seated)


def _earlier_visit(own: TrainConfig) -> tuple[RunFolder | None, Memo | None]:
    """The folder that this command wrote before, if any. The island that it names may be gone by now."""
    if own.out:
        return (folder := RunFolder(own.out)), Memo.read(folder)
    for path in sorted(Path("runs").glob("joined-*/fleet.json"), key=lambda path: -path.stat().st_mtime):
        folder = RunFolder(path.parent)
        if (memo := Memo.read(folder)) and memo.join == own.join and own.name in (None, memo.name) and folder.is_free():
            return folder, memo
    return None, None


def join_beside(first: dict[str, Any], index: int, journal: Journal, stack: ExitStack) -> Post:
    """`first` is what `Post.describe` gave on this machine's first island."""
    config, terms = make(TrainConfig, first["config"]), msgspec.convert(first["terms"], Terms)
    home = RunFolder(config.out or "")
    token = first["token"]
    listener = addresses.listen_on(first["host"], 0, "--listen")
    keep_for_port(token, listener.getsockname()[1])
    stack.callback((mesh := Mesh(listener, addresses.join(*listener.getsockname()[:2]), token, journal.event)).close)
    folder = RunFolder(home.path / "islands" / str(index))
    stack.enter_context(folder.claim(terms.identity))
    journal.open(folder, [])
    corpus, *eval_corpus = (Corpus(Path(path)) for path in first["corpora"])
    inputs = open_inputs(config, Path(first["model"]))
    job = Job(
        config,
        inputs,
        terms.identity["model"],
        corpus,
        next(iter(eval_corpus), None),
        index,
        terms.identity["data"],
        recorded_identity=terms.identity,
    )
    name = f"island-{index}" if first["name"] == "island-0" else f"{first['name']}-{index}"
    return Post(job, folder, home, terms, name, mesh, first["needs"], first["founder"])
