"""Add the passes of a vocabulary that is spread over the ranks to any schedule."""

from atoll.parallel.pipeline.schedule import Pass, Schedule
from atoll.parallel.pipeline.simulate import simulate

# Times after the end of a micro-batch's last forward, with F = B = W = 1.
S_AFTER = 1
T_AFTER = 4
BACKWARD_DELAY = 6


def spread_vocabulary(schedule: Schedule) -> Schedule:
    """Put a micro-batch's S at one moment of the timeline on all ranks, and its T at a later one.

    The whole pipeline then pauses together, so whatever S and T cost, no rank falls out of step. Every backward is
    delayed to make room, which deepens the warm-up. The order follows one clock that respects all inputs, so it
    cannot deadlock.
    """
    timeline = simulate(schedule, {"F": 1, "B": 1, "W": 1}).timeline
    last = len(schedule.owners) - 1
    orders = []
    for rank, order in enumerate(schedule.orders):
        moments = {}
        for batch in range(schedule.num_batches):
            ready = timeline[Pass("F", last, batch)].end
            moments[Pass("S", rank, batch)] = ready + S_AFTER
            moments[Pass("T", rank, batch)] = ready + T_AFTER
        for step in order:
            moments[step] = timeline[step].start + (0 if step.kind == "F" else BACKWARD_DELAY)
        orders.append(tuple(sorted(moments, key=moments.__getitem__)))
    return Schedule(schedule.owners, tuple(orders))
