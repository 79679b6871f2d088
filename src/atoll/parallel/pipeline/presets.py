"""The named schedules, for any number of ranks and micro-batches."""

from functools import lru_cache
from itertools import pairwise

from atoll.parallel.pipeline.schedule import Pass, PassKind, Schedule, check_owners, validate
from atoll.parallel.pipeline.vocabulary_passes import spread_vocabulary

KINDS = ("1f1b", "interleaved", "zero-bubble", "v-half", "v-min", "breadth-first")
V_KINDS = ("v-half", "v-min")
V_PERIOD = 6  # A rank of a V runs F, B and W of two stages for each micro-batch.


def owners(kind: str, ranks: int, chunks: int = 2) -> tuple[int, ...]:
    """The rank of each stage. Only interleaved and breadth-first read `chunks`, the stages on each rank."""
    if kind not in KINDS:
        raise ValueError(f"There is no schedule {kind!r}; choose from {', '.join(KINDS)}.")
    check_counts(ranks=ranks, chunks=chunks)
    down = tuple(range(ranks))
    if kind in V_KINDS:
        return down + down[::-1]
    return down * (chunks if kind in ("interleaved", "breadth-first") else 1)


@lru_cache(maxsize=32)
def make_schedule(kind: str, ranks: int, batches: int, chunks: int = 2, spread: bool = False) -> Schedule:
    """A valid training schedule. With `spread`, every rank holds a slice of the vocabulary."""
    placed = owners(kind, ranks, chunks)
    check_counts(batches=batches)
    orders = [_order(kind, rank, ranks, batches, len(placed) // ranks) for rank in range(ranks)]
    return _finish(placed, orders, spread)


@lru_cache(maxsize=32)
def forward_only(owners: tuple[int, ...], batches: int, spread: bool = False) -> Schedule:
    """A valid schedule for evaluation, in which a micro-batch goes through all stages with little waiting."""
    ranks = len(set(owners))
    check_owners(owners, ranks)
    check_counts(batches=batches)
    period = max(map(owners.count, owners))
    slots: list[dict[int, Pass]] = [{} for _ in range(ranks)]
    taken = set()
    slot = 0
    for stage, rank in enumerate(owners):
        while (rank, slot % period) in taken:
            slot += 1
        taken.add((rank, slot % period))
        slots[rank] |= {slot + period * batch: Pass("F", stage, batch) for batch in range(batches)}
        slot += 1
    return _finish(owners, [_in_order(mine) for mine in slots], spread)


def _finish(owners: tuple[int, ...], orders: list[list[Pass]], spread: bool) -> Schedule:
    schedule = Schedule(owners, tuple(map(tuple, orders)))
    if spread:
        schedule = spread_vocabulary(schedule)
    validate(schedule)
    return schedule


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"A schedule cannot have {count} {name}; give at least 1.")


def _order(kind: str, rank: int, ranks: int, batches: int, chunks: int) -> list[Pass]:
    if kind in V_KINDS:
        return _v_shape(kind, rank, ranks, batches)
    stages = range(rank, ranks * chunks, ranks)
    if kind == "breadth-first":
        return _alternate(stages, [range(batches)], warm_up=batches * chunks)
    if chunks > 1:
        # A round shorter than the ring would leave ranks idle, so the remainder is shared among the full rounds.
        count = max(1, batches // ranks)
        rounds = [range(*ends) for ends in pairwise(batches * index // count for index in range(count + 1))]
        return _alternate(stages, rounds, warm_up=2 * (ranks - rank - 1) + (chunks - 1) * max(map(len, rounds)))
    order = _alternate(stages, [range(batches)], warm_up=ranks - rank - 1)
    return _defer_weights(order, rank, batches) if kind == "zero-bubble" else order


def _alternate(stages: range, rounds: list[range], warm_up: int) -> list[Pass]:
    """After `warm_up` forwards, one forward and one backward. A round visits all `stages` before the next starts."""
    forwards = [Pass("F", stage, batch) for batches in rounds for stage in stages for batch in batches]
    backwards = [Pass("B", stage, batch) for batches in rounds for stage in reversed(stages) for batch in batches]
    steady = forwards[warm_up:]
    pairs = [step for pair in zip(steady, backwards, strict=False) for step in pair]
    return forwards[:warm_up] + pairs + backwards[len(steady) :]


def _defer_weights(order: list[Pass], rank: int, batches: int) -> list[Pass]:
    """ZB-H1: rank r keeps r W passes in hand, to fill the time in which earlier ranks finish."""
    split = []
    for step in order:
        split.append(step)
        if step.kind == "B" and step.batch >= rank:
            split.append(Pass("W", rank, step.batch - rank))
    return split + [Pass("W", rank, batch) for batch in range(max(0, batches - rank), batches)]


def _v_shape(kind: str, rank: int, ranks: int, batches: int) -> list[Pass]:
    """Repeat one micro-batch's slots. The gap before the backward keeps the repeats from colliding."""
    if ranks == 2:
        # Neither V saves memory here. Of the patterns with their peak, a search found this one to idle least.
        firsts = ((0, 7, 8, 15), (2, 4, 11, 12))[rank]
    elif kind == "v-half":
        gap = 3 if ranks % 2 == 0 else 0
        firsts = (2 * rank, 3 * ranks - rank - 2, 3 * ranks + gap + 2 * rank - 1, 6 * ranks + gap - rank - 2)
    else:
        gap = 2 if ranks % 3 == 0 else 0
        firsts = (rank, 2 * ranks - rank - 1, 2 * ranks + gap + rank, 4 * ranks + gap - rank - 1)
    up = 2 * ranks - 1 - rank
    pattern: list[tuple[PassKind, int]] = [("F", rank), ("F", up), ("B", up), ("B", rank)]
    slots = {
        first + V_PERIOD * batch: Pass(*place, batch)
        for first, place in zip(firsts, pattern, strict=True)
        for batch in range(batches)
    }
    for slot, step in sorted(slots.items()):
        if step.kind == "B":
            while slot in slots:
                slot += 1
            slots[slot] = step._replace(kind="W")
    return _in_order(slots)


def _in_order(slots: dict[int, Pass]) -> list[Pass]:
    return [slots[slot] for slot in sorted(slots)]
