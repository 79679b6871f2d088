"""The start of an epoch: its members agree on one step and one state, whatever each had when the last one broke."""

from collections import Counter
from collections.abc import Sequence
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
from atoll.sync.exchange import GenerationStart
from atoll.sync.fingerprint import majority
from atoll.sync.presets import SyncSettings
from atoll.training.elastic.parity_backup import ParityBackup
from atoll.training.state import TrainState
from atoll.training.telemetry.logger import Line
from atoll.training.telemetry.throughput import Totals


class _Position(msgspec.Struct):
    layout: int
    step: int
    prepared: int | None
    has_last_gradient: bool
    mark: int
    totals: Totals
    rows: dict[int, list[int]]
    """Those that it has trained on, of later steps."""
    choice: SyncSettings
    merged: int
    messages: dict[int, tuple[int, int]]
    """The count and size of the payloads of each that it has whole."""
    snapshots: list[int]
    measured: SyncMeasurements | None
    own_link: LinkSpeed | None
    store: int | None
    seat: tuple[int, int] | None
    spare_bytes: int
    is_tight: bool
    importance: Annotated[float, msgspec.Meta(gt=0, le=1e15)]


@dataclass(frozen=True)
class Reconciled:
    done: dict[int, Counter[int]]
    """The rows of the coming steps that members have had already. A step that spans two passes can hold a row twice."""
    footing: GenerationStart
    part: tuple[int, int] | None
    """This island's index among the members that write to its store, and their count."""


def reconcile(
    island: TrainState, memory: ParityBackup, link: Link, plan: Proposal, store: int | None
) -> Reconciled | None:
    """None means that some member's state cannot be mended here. It catches up, and the others regroup without it."""
    island.fence()
    positions = all_gather_objects(link, _position(island, memory, store), _Position)
    if memory.recover(link, plan.members, [position.snapshots for position in positions]):
        positions = all_gather_objects(link, _position(island, memory, store), _Position)
    # Collectives complete in order, so whoever has heard of the most steps also has the most messages.
    lead = max(positions, key=lambda p: (p.step, max([p.merged, *p.messages]), p.has_last_gradient))
    if positions[link.rank].layout != lead.layout:
        raise UserError("This island's tensors are not the run's. Install the same transformers and peft everywhere.")
    near = [rank for rank, position in enumerate(positions) if _can_reach(position, lead)]
    _level(island, link, positions, lead, near)

    if link.size > 1:
        own_fingerprint = island.in_flight.fingerprint() if link.rank in near else None
        prints = all_gather_objects(link, own_fingerprint, list[float] | None)
        # One that has just copied another island's state must not outvote those that trained.
        agreeing = majority(prints, [1 / link.size if position.own_link else 1 for position in positions])
        if len(agreeing) < link.size:
            _set_apart(island, link, plan, near, agreeing)
            memory.clear()
            return None

    island.history = plan.epoch
    island.strayed_in = None
    island.own_link = None
    island.in_flight.prepared = island.in_flight.coded = None
    memory.clear()
    island.reach(lead.step)
    done: dict[int, Counter[int]] = {}
    for position in positions:
        for step, rows in position.rows.items():
            done.setdefault(step, Counter()).update(rows)
    writers = [rank for rank, position in enumerate(positions) if position.store == positions[link.rank].store]
    footing = GenerationStart(
        _measured(positions),
        partial_until=max(done, default=0),
        same={position.seat for position in positions} == {(rank, link.size) for rank in range(link.size)},
        spare_bytes=min(position.spare_bytes for position in positions),
        importance=[position.importance for position in positions],
        is_tight=any(position.is_tight for position in positions),
    )
    return Reconciled(done, footing, None if store is None else (writers.index(link.rank), len(writers)))


def _position(island: TrainState, memory: ParityBackup, store: int | None) -> _Position:
    in_flight = island.in_flight
    return _Position(
        layout=derive(str(in_flight.replica.layout.shapes)),
        step=island.step,
        prepared=in_flight.prepared,
        has_last_gradient=bool(in_flight.last_gradient and in_flight.last_gradient[0] == island.step),
        mark=island.logger.mark,
        totals=island.totals,
        rows={step: share.rows for step, share in island.shares.items()},
        choice=in_flight.choice,
        merged=in_flight.merged,
        messages={step: (len(payloads), len(payloads[0])) for step, payloads in in_flight.at_hand().items()},
        snapshots=memory.whole_steps,
        measured=island.measured,
        own_link=island.own_link,
        store=store,
        seat=in_flight.seat,
        spare_bytes=island.spare_bytes // (2 * island.job.config.islands),
        is_tight=island.is_tight,
        importance=island.job.config.site_weight / island.job.config.islands,
    )


def _can_reach(position: _Position, lead: _Position) -> bool:
    if (position.layout, position.choice) != (lead.layout, lead.choice):
        return False
    if lead.choice.steps_alone:
        return lead.step - position.step <= 2 * (lead.choice.report_lag + 1)
    return lead.step in (position.step, position.step + lead.has_last_gradient, position.prepared)


def _level(island: TrainState, link: Link, positions: Sequence[_Position], lead: _Position, near: list[int]) -> None:
    """Bring the members that are `near` to the lead's step. All that can fail comes before the first change."""
    in_flight = island.in_flight
    source = next(rank for rank, position in enumerate(positions) if position is lead)
    marks = [positions[rank].mark for rank in near]
    lines = []
    if min(marks) < max(marks):
        teller = near[marks.index(max(marks))]
        own_lines = island.logger.since(min(marks)) if link.rank == teller else []
        lines = all_gather_objects(link, own_lines, list[Line])[teller]
    received = {}
    at_hand = in_flight.at_hand()
    for step, shape in lead.messages.items():
        if lacking := [rank for rank in near if positions[rank].merged < step and step not in positions[rank].messages]:
            payloads = torch.stack(at_hand[step]) if link.rank == source else torch.empty(shape, dtype=torch.uint8)
            link.send(payloads, source, lacking).wait()
            if link.rank in lacking:
                received[step] = [payload.to(island.device, copy=True) for payload in payloads]
    if lead.has_last_gradient and (behind := [rank for rank in near if positions[rank].step < lead.step]):
        _send_last_gradient(island, link, source, behind)
    if link.rank not in near:
        return
    in_flight.mend(received)
    in_flight.merge(until=max(positions[rank].merged for rank in near))
    island.logger.extend(lines)
    if island.step < lead.step:
        if not lead.choice.steps_alone:
            island.commit(lead.step, 1.0)
        island.totals = lead.totals
    island.reach(lead.step)


def _send_last_gradient(island: TrainState, link: Link, source: int, behind: list[int]) -> None:
    """A refereed step is committed without a vote, so the epoch may have broken before its results reached all."""
    in_flight = island.in_flight
    if link.rank == source and in_flight.last_gradient:
        in_flight.last_gradient[1](in_flight.replica.gradients)
    if link.rank in (source, *behind):
        in_flight.prepared = None
    link.send(in_flight.replica.gradients, source, behind).wait()


def _set_apart(island: TrainState, link: Link, plan: Proposal, near: list[int], agreeing: list[int]) -> None:
    for rank, member in enumerate(plan.members):
        if rank in near and rank not in agreeing:
            message = f"The state of island {member.name} has drifted from the others'. It takes theirs."
            island.logger.event("drift", message, island=member.name, step=island.step)
            island.on_drift(member, plan.epoch)
    if link.rank not in agreeing:
        island.stray()
    elif not island.history:
        island.history = plan.epoch  # Before the first step there is none for the others to follow.


def _measured(positions: Sequence[_Position]) -> SyncMeasurements | None:
    """What the members know of their links, provided that it covers them all."""
    known = next((position.measured for position in positions if position.measured), None)
    links = [position.own_link or (position.measured and position.measured.link) for position in positions]
    if not known or len(speeds := [link for link in links if link]) < len(links):
        return None
    slowest = min(speeds, key=lambda link: link.bytes_per_s)
    return replace(known, link=replace(slowest, latency_s=max(link.latency_s for link in speeds)))
