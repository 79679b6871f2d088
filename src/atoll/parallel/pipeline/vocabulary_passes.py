"""Adds the S and T passes of a vocabulary that is spread over the pipeline's ranks to any schedule."""

from atoll.parallel.pipeline.schedule import Pass, Schedule
from atoll.parallel.pipeline.simulate import simulate

# Times after the end of a micro-batch's last forward, with F = B = W = 1. A rank may be inside an unsplit backward
# when S or T is due, so S, T and the backward must be at least 2 apart. The rest is slack for messages.
S_AFTER = 1
T_AFTER = 4
BACKWARD_DELAY = 6  # Whole periods of every preset, so that delayed backwards still fall between the forwards.


def spread_vocabulary(schedule: Schedule) -> Schedule:
    """Put a micro-batch's S at one moment of the timeline on all ranks, and its T at a later one.

    The whole pipeline then pauses together, so whatever S and T cost, no rank falls out of step. Every backward is
    delayed to make room, which keeps about two more activations on a rank. All orders follow one clock that respects
    every input, so they cannot deadlock. S and T alternate: a rank holds the logits of one micro-batch at a time.
    """
    timeline = simulate(schedule, {"F": 1, "B": 1, "W": 1}).timeline
    ends = [timeline[Pass("F", len(schedule.owners) - 1, batch)].end for batch in range(schedule.num_batches)]
    orders = []
    for rank, order in enumerate(schedule.orders):
        moments = {}  # Ties keep the order of insertion.
        for batch, (end, next_end) in enumerate(zip(ends, [*ends[1:], float("inf")], strict=True)):
            moments[Pass("S", rank, batch)] = end + S_AFTER
            moments[Pass("T", rank, batch)] = min(end + T_AFTER, next_end + S_AFTER)
        for step in order:
            moments[step] = timeline[step].start + (0 if step.kind == "F" else BACKWARD_DELAY)
        orders.append(tuple(sorted(moments, key=moments.__getitem__)))
    return Schedule(schedule.owners, tuple(orders))
