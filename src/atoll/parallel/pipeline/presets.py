"""The named pipeline schedules, for any number of ranks and micro-batches."""

from functools import lru_cache
from itertools import pairwise

from atoll.parallel.pipeline.schedule import Pass, PassKind, Schedule, check_owners, validate
from atoll.parallel.pipeline.vocabulary_passes import spread_vocabulary

KINDS = ("1f1b", "interleaved", "zero-bubble", "v-half", "v-min", "breadth-first")
V_KINDS = ("v-half", "v-min")
_V_PERIOD = 6  # A rank of a V runs F, B and W of two stages for each micro-batch.


def owners(kind: str, num_ranks: int, chunks: int = 2) -> tuple[int, ...]:
    """The rank of each stage. Only interleaved and breadth-first read `chunks`, the stages on each rank."""
    if kind not in KINDS:
        raise ValueError(f"There is no schedule {kind!r}; choose from {', '.join(KINDS)}.")
    check_counts(ranks=num_ranks, chunks=chunks)
    down = tuple(range(num_ranks))
    if kind in V_KINDS:
        return down + down[::-1]
    return down * (chunks if kind in ("interleaved", "breadth-first") else 1)


@lru_cache(maxsize=32)
def make_schedule(kind: str, num_ranks: int, num_batches: int, chunks: int = 2, spread: bool = False) -> Schedule:
    """A valid training schedule. With `spread`, every rank holds a slice of the vocabulary."""
    stage_owners = owners(kind, num_ranks, chunks)
    check_counts(batches=num_batches)
    orders = [
        _order_of_rank(kind, rank, num_ranks, num_batches, len(stage_owners) // num_ranks) for rank in range(num_ranks)
    ]
    return _validated(stage_owners, orders, spread)


@lru_cache(maxsize=32)
def forward_only(owners: tuple[int, ...], num_batches: int, spread: bool = False) -> Schedule:
    """A valid schedule for evaluation, in which a micro-batch goes through all stages with little waiting."""
    num_ranks = len(set(owners))
    check_owners(owners, num_ranks)
    check_counts(batches=num_batches)
    period = max(map(owners.count, owners))
    slots: list[dict[int, Pass]] = [{} for _ in range(num_ranks)]
    taken = set()
    slot = 0
    for stage, rank in enumerate(owners):
        while (rank, slot % period) in taken:
            slot += 1
        taken.add((rank, slot % period))
        slots[rank] |= {slot + period * batch: Pass("F", stage, batch) for batch in range(num_batches)}
        slot += 1
    return _validated(owners, [_by_slot(rank_slots) for rank_slots in slots], spread)


def _validated(owners: tuple[int, ...], orders: list[list[Pass]], spread: bool) -> Schedule:
    schedule = Schedule(owners, tuple(map(tuple, orders)))
    if spread:
        schedule = spread_vocabulary(schedule)
    validate(schedule)
    return schedule


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"A schedule cannot have {count} {name}; give at least 1.")


def _order_of_rank(kind: str, rank: int, num_ranks: int, num_batches: int, chunks: int) -> list[Pass]:
    if kind in V_KINDS:
        return _v_shape(kind, rank, num_ranks, num_batches)
    stages = range(rank, num_ranks * chunks, num_ranks)
    if kind == "breadth-first":
        return _one_forward_one_backward(stages, [range(num_batches)], num_warm_up=num_batches * chunks)
    if chunks > 1:
        # A round shorter than the ring would leave ranks idle, so the remainder is shared among the full rounds.
        num_rounds = max(1, num_batches // num_ranks)
        bounds = [num_batches * index // num_rounds for index in range(num_rounds + 1)]
        rounds = [range(start, stop) for start, stop in pairwise(bounds)]
        return _one_forward_one_backward(
            stages, rounds, num_warm_up=2 * (num_ranks - rank - 1) + (chunks - 1) * max(map(len, rounds))
        )
    order = _one_forward_one_backward(stages, [range(num_batches)], num_warm_up=num_ranks - rank - 1)
    return _defer_weight_gradients(order, rank, num_batches) if kind == "zero-bubble" else order


def _one_forward_one_backward(stages: range, rounds: list[range], num_warm_up: int) -> list[Pass]:
    """After the warm-up forwards, one forward and one backward. A round visits all `stages` before the next starts."""
    forwards = [Pass("F", stage, batch) for batches in rounds for stage in stages for batch in batches]
    backwards = [Pass("B", stage, batch) for batches in rounds for stage in reversed(stages) for batch in batches]
    steady = forwards[num_warm_up:]
    pairs = [step for pair in zip(steady, backwards, strict=False) for step in pair]
    return forwards[:num_warm_up] + pairs + backwards[len(steady) :]


def _defer_weight_gradients(order: list[Pass], rank: int, num_batches: int) -> list[Pass]:
    """Rank r holds back r of its W passes, to fill the time in which earlier ranks finish (ZB-H1)."""
    split = []
    for step in order:
        split.append(step)
        if step.kind == "B" and step.batch >= rank:
            split.append(Pass("W", rank, step.batch - rank))
    return split + [Pass("W", rank, batch) for batch in range(max(0, num_batches - rank), num_batches)]


def _v_shape(kind: str, rank: int, num_ranks: int, num_batches: int) -> list[Pass]:
    """Repeat one micro-batch's slots. The gap before the backward keeps the repeats from colliding."""
    if num_ranks == 2:
        # Neither V saves memory here. Of the patterns with their peak, a search found this one to idle least.
        first_slots = (0, 7, 8, 15) if rank == 0 else (2, 4, 11, 12)
    elif kind == "v-half":
        gap = 3 if num_ranks % 2 == 0 else 0
        first_slots = (
            2 * rank,
            3 * num_ranks - rank - 2,
            3 * num_ranks + gap + 2 * rank - 1,
            6 * num_ranks + gap - rank - 2,
        )
    else:
        gap = 2 if num_ranks % 3 == 0 else 0
        first_slots = (rank, 2 * num_ranks - rank - 1, 2 * num_ranks + gap + rank, 4 * num_ranks + gap - rank - 1)
    late_stage = 2 * num_ranks - 1 - rank
    pattern: list[tuple[PassKind, int]] = [("F", rank), ("F", late_stage), ("B", late_stage), ("B", rank)]
    slots = {
        first + _V_PERIOD * batch: Pass(pass_kind, stage, batch)
        for first, (pass_kind, stage) in zip(first_slots, pattern, strict=True)
        for batch in range(num_batches)
    }
    for slot, step in sorted(slots.items()):
        if step.kind == "B":
            while slot in slots:
                slot += 1
            slots[slot] = step._replace(kind="W")
    return _by_slot(slots)


def _by_slot(slots: dict[int, Pass]) -> list[Pass]:
    return [slots[slot] for slot in sorted(slots)]
