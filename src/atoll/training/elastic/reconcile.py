"""At the start of a generation, its members agree on one step and one state, whatever each had when the last ended."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import msgspec
import torch

from atoll.core.errors import UserError
from atoll.core.seeds import derive
from atoll.net.collectives.link import Link
from atoll.net.collectives.objects import all_gather_objects
from atoll.net.messages import Proposal
from atoll.sync.auto import LinkSpeed, SyncMeasurements
from atoll.sync.exchange import Exchange, GenerationStart
from atoll.sync.fingerprint import majority
from atoll.sync.presets import SyncSettings
from atoll.training.elastic.parity_backup import ParityBackup
from atoll.training.roles import Roles
from atoll.training.state import TrainState
from atoll.training.telemetry.logger import LogLine
from atoll.training.telemetry.throughput import Totals


class _Progress(msgspec.Struct):
    """What a member tells the others about its state."""

    layout: int
    step: int
    prepared: int | None
    has_last_gradient: bool
    mark: int
    totals: Totals
    rows: dict[int, list[int]]
    """For each later step, the samples that it has already trained on."""
    choice: SyncSettings
    merged: int
    messages: dict[int, tuple[int, int]]
    """For each step whose message has fully arrived, the count and size of its payloads."""
    snapshots: list[int]
    measured: SyncMeasurements | None
    own_link: LinkSpeed | None
    store: int | None
    rank_and_size: tuple[int, int] | None
    spare_bytes: int
    is_tight: bool
    importance: Annotated[float, msgspec.Meta(gt=0, le=1e15)]


@dataclass(frozen=True)
class Reconciled:
    done: dict[int, Counter[int]]
    """The samples of coming steps that members have trained on. Where the data wraps around, a step may repeat one."""
    start: GenerationStart
    part: tuple[int, int] | None
    """This island's index among the members that write to its store, and their count."""
    roles: Roles
    make_exchange: Callable[..., Exchange] = Exchange


def reconcile(
    state: TrainState, parity: ParityBackup, link: Link, proposal: Proposal, store: int | None
) -> Reconciled | None:
    """None means that some member's state cannot be repaired here. It catches up, and the rest regroup without it."""
    state.fence()
    all_progress = all_gather_objects(link, _own_progress(state, parity, store), _Progress)
    if parity.recover(link, proposal.members, [progress.snapshots for progress in all_progress]):
        all_progress = all_gather_objects(link, _own_progress(state, parity, store), _Progress)
    # Collectives complete in order, so whoever has heard of the most steps also has the most messages.
    leader = max(all_progress, key=_how_far)
    if all_progress[link.rank].layout != leader.layout:
        raise UserError("This island's tensors are not the run's. Install the same transformers and peft everywhere.")
    reachable = [rank for rank, progress in enumerate(all_progress) if _can_reach(progress, leader)]
    _catch_up(state, link, all_progress, leader, reachable)

    if link.size > 1:
        own_fingerprint = state.in_flight.fingerprint() if link.rank in reachable else None
        fingerprints = all_gather_objects(link, own_fingerprint, list[float] | None)
        # One that has just copied another island's state must not outvote those that trained.
        agreeing = majority(fingerprints, [1 / link.size if progress.own_link else 1 for progress in all_progress])
        if len(agreeing) < link.size:
            _exclude_drifted(state, link, proposal, reachable, agreeing)
            parity.clear()
            return None

    state.history = proposal.generation
    state.diverged_in = None
    state.own_link = None
    state.in_flight.prepared = None
    state.in_flight.coded = None
    parity.clear()
    state.reach(leader.step)
    return _summarize(all_progress, link)


def _summarize(all_progress: Sequence[_Progress], link: Link) -> Reconciled:
    done: dict[int, Counter[int]] = {}
    for progress in all_progress:
        for step, rows in progress.rows.items():
            done.setdefault(step, Counter()).update(rows)
    start = GenerationStart(
        _combine_measurements(all_progress),
        partial_until=max(done, default=0),
        same={progress.rank_and_size for progress in all_progress} == {(rank, link.size) for rank in range(link.size)},
        spare_bytes=min(progress.spare_bytes for progress in all_progress),
        importance=[progress.importance for progress in all_progress],
        is_tight=any(progress.is_tight for progress in all_progress),
    )
    part = store_part([progress.store for progress in all_progress], link.rank)
    return Reconciled(done, start, part, Roles.of_replicas(link))


def store_part(stores: Sequence[int | None], rank: int) -> tuple[int, int] | None:
    """`Reconciled.part`, from each member's store."""
    writers = [each for each, store in enumerate(stores) if store == stores[rank]]
    return None if stores[rank] is None else (writers.index(rank), len(writers))


def _own_progress(state: TrainState, parity: ParityBackup, store: int | None) -> _Progress:
    in_flight = state.in_flight
    return _Progress(
        layout=derive(str(in_flight.replica.layout.shapes)),
        step=state.step,
        prepared=in_flight.prepared,
        has_last_gradient=bool(in_flight.last_gradient and in_flight.last_gradient[0] == state.step),
        mark=state.logger.mark,
        totals=state.totals,
        rows={step: share.rows for step, share in state.shares.items()},
        choice=in_flight.choice,
        merged=in_flight.merged,
        messages={step: (len(payloads), len(payloads[0])) for step, payloads in in_flight.arrived_messages().items()},
        snapshots=parity.complete_steps,
        measured=state.measured,
        own_link=state.own_link,
        store=store,
        rank_and_size=in_flight.rank_and_size,
        spare_bytes=state.spare_bytes // (2 * state.job.config.islands),
        is_tight=state.is_tight,
        importance=state.job.config.site_weight / state.job.config.islands,
    )


def _how_far(progress: _Progress) -> tuple[int, int, bool]:
    return progress.step, max([progress.merged, *progress.messages]), progress.has_last_gradient


def _can_reach(progress: _Progress, leader: _Progress) -> bool:
    if (progress.layout, progress.choice) != (leader.layout, leader.choice):
        return False
    if leader.choice.steps_alone:
        return leader.step - progress.step <= 2 * (leader.choice.report_lag + 1)
    replayable_step = progress.step + 1 if leader.has_last_gradient else progress.step
    return leader.step in (progress.step, replayable_step, progress.prepared)


def _catch_up(
    state: TrainState, link: Link, all_progress: Sequence[_Progress], leader: _Progress, reachable: list[int]
) -> None:
    """Bring the `reachable` members to the leader's step. Everything that can fail comes before the first change."""
    in_flight = state.in_flight
    source = next(rank for rank, progress in enumerate(all_progress) if progress is leader)
    lines = _share_log_lines(state, link, all_progress, reachable)
    received = _share_messages(state, link, all_progress, source, reachable)
    behind = [rank for rank in reachable if all_progress[rank].step < leader.step]
    if leader.has_last_gradient and behind:
        _send_last_gradient(state, link, source, behind)
    if link.rank not in reachable:
        return
    in_flight.complete_messages(received)
    in_flight.merge(until=max(all_progress[rank].merged for rank in reachable))
    state.logger.extend(lines)
    if state.step < leader.step:
        if not leader.choice.steps_alone:
            state.commit(leader.step, 1.0)
        state.totals = leader.totals
    state.reach(leader.step)


def _share_log_lines(
    state: TrainState, link: Link, all_progress: Sequence[_Progress], reachable: list[int]
) -> list[LogLine]:
    """The log lines that some of the members lack, from the member with the longest log."""
    marks = [all_progress[rank].mark for rank in reachable]
    if min(marks) == max(marks):
        return []
    log_source = reachable[marks.index(max(marks))]
    own_lines = state.logger.since(min(marks)) if link.rank == log_source else []
    return all_gather_objects(link, own_lines, list[LogLine])[log_source]


def _share_messages(
    state: TrainState, link: Link, all_progress: Sequence[_Progress], source: int, reachable: list[int]
) -> dict[int, list[torch.Tensor]]:
    """Send the messages of `source` to the members that lack them. Returns those that this member has received."""
    received = {}
    arrived = state.in_flight.arrived_messages()
    for step, shape in all_progress[source].messages.items():
        lacking = [
            rank for rank in reachable if all_progress[rank].merged < step and step not in all_progress[rank].messages
        ]
        if lacking:
            payloads = torch.stack(arrived[step]) if link.rank == source else torch.empty(shape, dtype=torch.uint8)
            link.send(payloads, source, lacking).wait()
            if link.rank in lacking:
                device = state.in_flight.replica.weights.device
                received[step] = [payload.to(device, copy=True) for payload in payloads]
    return received


def _send_last_gradient(state: TrainState, link: Link, source: int, behind: list[int]) -> None:
    """A scheduled step is committed without a vote, so the generation may have ended before its results reached all."""
    in_flight = state.in_flight
    if link.rank == source and in_flight.last_gradient:
        _, write_gradient = in_flight.last_gradient
        write_gradient(in_flight.replica.gradients)
    if link.rank in (source, *behind):
        in_flight.prepared = None
    link.send(in_flight.replica.gradients, source, behind).wait()


def _exclude_drifted(
    state: TrainState, link: Link, proposal: Proposal, reachable: list[int], agreeing: list[int]
) -> None:
    for rank, member in enumerate(proposal.members):
        if rank in reachable and rank not in agreeing:
            message = f"The state of island {member.name} has drifted from the others'. It takes theirs."
            state.logger.event("drift", message, island=member.name, step=state.step)
            state.on_drift(member, proposal.generation)
    if link.rank not in agreeing:
        state.mark_diverged()
    elif not state.history:
        state.history = proposal.generation  # Before the first step there is none for the others to follow.


def _combine_measurements(all_progress: Sequence[_Progress]) -> SyncMeasurements | None:
    """What the members know of their links, provided that it covers them all."""
    known = next((progress.measured for progress in all_progress if progress.measured), None)
    links = [progress.own_link or (progress.measured and progress.measured.link) for progress in all_progress]
    speeds = [link for link in links if link]
    if not known or len(speeds) < len(links):
        return None
    slowest = min(speeds, key=lambda link: link.bytes_per_s)
    return replace(known, link=replace(slowest, latency_s=max(link.latency_s for link in speeds)))
