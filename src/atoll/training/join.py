"""An island that joins: it gets the job from the first island, and trains in every epoch that it is invited to."""

import dataclasses
import os
from contextlib import ExitStack, suppress
from pathlib import PurePosixPath

import msgspec
import torch

from atoll.checkpoint.base import Snapshot
from atoll.checkpoint.folder import Damaged, read
from atoll.core.errors import PeerLost, ProtocolError
from atoll.core.seeds import derive
from atoll.net.guest import Guest
from atoll.net.messages import Invitation
from atoll.training.config import TrainConfig
from atoll.training.folder import RunFolder
from atoll.training.island import Island
from atoll.training.job import Job
from atoll.training.journal import Journal
from atoll.training.launch import LocalIslands
from atoll.training.loop import Loop
from atoll.training.receive import fleet_config, read_terms, receive_job
from atoll.training.stop import Stop
from atoll.training.trackers import open_trackers


class _Start(msgspec.Struct):
    step: int
    saved_by: str
    cohort: str


def join(own: TrainConfig, device: torch.device, journal: Journal, stack: ExitStack) -> Job:
    """Train to the end. The folder stays claimed for as long as `stack` lasts."""
    assert own.join
    token = os.environ.get("ATOLL_TOKEN") or None
    with LocalIslands() as others, Guest(own.join, own.name, token, device, own.advertise, journal.event) as guest:
        others.start(own.islands - 1)
        terms = read_terms(guest)
        # Hashed, so that no peer chooses a path.
        out = own.out or f"runs/joined-{derive(str(terms.identity), guest.name) % 16**6:06x}"
        config, folder = dataclasses.replace(fleet_config(own, terms), out=out), RunFolder(out)
        stack.enter_context(folder.claim(terms.identity))
        journal.open(folder, open_trackers(config, folder.path))
        job = receive_job(guest, own, config, folder, journal)
        others.assign(own, folder, own.join, token, beside_first=False)
        folder.write_config(job)
        follow(guest, Island(job, folder, journal, device))
    return job


def join_beside_first(
    job: Job, guest: Guest, folder: RunFolder, first: RunFolder, journal: Journal, device: torch.device
) -> None:
    """An island that `--islands` started beside the first one reads that one's files where they are."""
    with folder.claim(job.identity):
        journal.open(folder, [])
        follow(guest, Island(first.with_drawn_weights(job), folder, journal, device, spare=True), first)


def follow(guest: Guest, island: Island, first: RunFolder | None = None) -> None:
    stop, journal = Stop(), island.journal
    with stop.listening():
        guest.ready()
        while not island.finished:
            try:
                invitation = guest.next_invitation(stop.check)
            except PeerLost as error:
                raise PeerLost(f"{error} When the first island runs again, the same command rejoins.") from None
            if invitation is None:
                raise PeerLost("The first island has stopped or finished. If it runs again, the same command rejoins.")
            start = msgspec.convert(invitation.settings, _Start)
            try:
                _set_aside_later_steps(island, start.step)
                island.restore(_starting_point(guest, island, invitation, start, first))
                epoch = guest.accept(invitation, stop.check)
                island.cohort = start.cohort
                journal.event("epoch", f"Islands: {', '.join(epoch.names)}.", epoch=epoch.number, islands=epoch.names)
                try:
                    Loop(island, epoch.link, lambda: stop.signal is not None).run()
                finally:
                    epoch.link.close()
            except PeerLost as error:
                journal.event("interrupted", str(error), step=island.step)
            if not island.finished:
                stop.check(f"Left the run after step {island.step}. Run the same command to join again.")


def _starting_point(
    guest: Guest, island: Island, invitation: Invitation, start: _Start, first: RunFolder | None
) -> Snapshot | None:
    """This island's own checkpoint if it fits the first island's, and otherwise a copy of that."""
    if not invitation.files:
        return None
    path = island.checkpoints.path(start.step)
    if not first:
        guest.fetch({"metrics.jsonl": invitation.files["metrics.jsonl"]}, island.folder.path, keep=False)
    with suppress(Damaged):
        if (own := read(path)).facts["cohort"] == start.saved_by:
            return own
    if first:
        return read(first.checkpoints / path.name)
    files = {PurePosixPath(n).name: info for n, info in invitation.files.items() if n.startswith("checkpoint/")}
    if not all(name.endswith((".json", ".safetensors")) for name in files):
        raise ProtocolError(f"The first island offers {sorted(files)} as a checkpoint.")
    guest.fetch(files, path, keep=False)
    return read(path)


def _set_aside_later_steps(island: Island, step: int) -> None:
    """The first island's history wins, but this one may be the only copy of more work than a lost exchange."""
    if not island.has_history and island.step == 0:
        for later in (found for found in island.checkpoints.steps() if found > step):
            path = island.checkpoints.path(later)
            kept = path.rename(path.with_name(f"aside-{os.urandom(3).hex()}-{path.name}"))
            island.journal.event("warning", f"The run is at step {step}. This island's step {later} is kept in {kept}.")
