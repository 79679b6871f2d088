"""A pipeline schedule as data: the passes that each rank runs, in order, and the checks that it can run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

PassKind = Literal["F", "B", "W", "S", "T"]


class Pass(NamedTuple):
    """F is a stage's forward, B its backward, and W its weights' gradients where B leaves them out.

    S is the logits and statistics of a rank's slice of the vocabulary, and T that slice's gradients.
    """

    kind: PassKind
    stage: int  # For S and T, the rank.
    batch: int  # The micro-batch.

    def __str__(self) -> str:
        return f"{self.kind}({self.stage}, {self.batch})"


@dataclass(frozen=True)
class Schedule:
    """A rank runs its passes in order. A pass waits for its inputs; a send never waits."""

    owners: tuple[int, ...]  # The rank of each stage.
    orders: tuple[tuple[Pass, ...], ...]  # For each rank.

    @cached_property
    def kinds(self) -> frozenset[PassKind]:
        return frozenset(step.kind for order in self.orders for step in order)

    @cached_property
    def num_batches(self) -> int:
        return 1 + max((step.batch for order in self.orders for step in order), default=-1)

    @property
    def runs_backward(self) -> bool:
        return "B" in self.kinds or self.splits_backward

    @property
    def splits_backward(self) -> bool:
        return "W" in self.kinds

    @property
    def spreads_vocabulary(self) -> bool:
        return "S" in self.kinds or "T" in self.kinds

    def rank_of(self, step: Pass) -> int:
        return step.stage if step.kind in "ST" else self.owners[step.stage]

    def inputs(self, step: Pass) -> list[Pass]:
        """The passes that must end before `step` starts."""
        kind, stage, batch = step
        last = len(self.owners) - 1
        ranks = range(len(self.orders))
        if kind == "F":
            return [Pass("F", stage - 1, batch)] if stage else []
        if kind == "W":
            return [Pass("B", stage, batch)]
        if kind == "S":
            return [Pass("F", last, batch)]
        if kind == "T":
            return [Pass("S", rank, batch) for rank in ranks]
        if stage < last:
            return [Pass("F", stage, batch), Pass("B", stage + 1, batch)]
        return [Pass("F", stage, batch), *(Pass("T", rank, batch) for rank in ranks if self.spreads_vocabulary)]

    def walk(self) -> Iterator[Pass]:
        """Every pass, after its inputs and its rank's earlier passes. Raises ValueError at a deadlock."""
        done: set[Pass] = set()
        cursors = [0] * len(self.orders)
        waiting: dict[Pass, list[int]] = {}
        ready = list(range(len(self.orders)))
        while ready:
            rank = ready.pop()
            while cursors[rank] < len(self.orders[rank]):
                step = self.orders[rank][cursors[rank]]
                missing = next((other for other in self.inputs(step) if other not in done), None)
                if missing:
                    waiting.setdefault(missing, []).append(rank)
                    break
                yield step
                done.add(step)
                cursors[rank] += 1
                ready += waiting.pop(step, [])
        if waiting:
            stuck = sorted((rank, missing) for missing, ranks in waiting.items() for rank in ranks)
            waits = (f"rank {rank} waits at {self.orders[rank][cursors[rank]]} for {other}" for rank, other in stuck)
            raise ValueError(f"The schedule deadlocks: {'; '.join(waits)}.")


def check_owners(owners: tuple[int, ...], ranks: int) -> None:
    if not owners or set(owners) != set(range(ranks)):
        raise ValueError(f"The stages' owners are {owners}; each of {ranks} ranks, and no other, must own a stage.")


def validate(schedule: Schedule) -> None:
    """Raise a ValueError that names the fault, unless `PipelineRunner` can run `schedule` to its end."""
    check_owners(schedule.owners, len(schedule.orders))
    if schedule.num_batches < 1:
        raise ValueError("The schedule has no micro-batch.")
    for rank, order in enumerate(schedule.orders):
        _check_passes(rank, order, _required_passes(schedule, rank))
        _check_sequence(rank, order)
    for _ in schedule.walk():
        pass


def _required_passes(schedule: Schedule, rank: int) -> set[Pass]:
    stages = [stage for stage, owner in enumerate(schedule.owners) if owner == rank]
    stages_by_kind: dict[PassKind, list[int]] = {"F": stages}
    if schedule.runs_backward:
        stages_by_kind["B"] = stages
    if schedule.splits_backward:
        stages_by_kind["W"] = stages
    if schedule.spreads_vocabulary:
        stages_by_kind["S"] = stages_by_kind["T"] = [rank]
    batches = range(schedule.num_batches)
    return {Pass(kind, stage, batch) for kind in stages_by_kind for stage in stages_by_kind[kind] for batch in batches}


def _check_passes(rank: int, order: tuple[Pass, ...], required: set[Pass]) -> None:
    for step, count in Counter(order).items():
        if step not in required:
            raise ValueError(f"Rank {rank} runs {step}, which is not one of its passes.")
        if count > 1:
            raise ValueError(f"Rank {rank} runs {step} {count} times.")
    if missing := required.difference(order):
        raise ValueError(f"Rank {rank} never runs {min(missing)}.")


def _check_sequence(rank: int, order: tuple[Pass, ...]) -> None:
    """Channels deliver in order, so a pass out of order would take another micro-batch's message."""
    num_run: Counter[tuple[PassKind, int]] = Counter()
    for step in order:
        expected = step._replace(batch=num_run[step.kind, step.stage])
        if step != expected:
            raise ValueError(f"Rank {rank} runs {step} before {expected}; micro-batches must go in increasing order.")
        num_run[step.kind, step.stage] += 1
