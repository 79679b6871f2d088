"""How all ranks of a sharded island drop a step or an evaluation at the same micro-batch, when a stop is overdue."""

from collections.abc import Callable
from typing import Any

from atoll.core.errors import StopOverdue
from atoll.training.executors.sharded.world import World


def run_unless_dropped(world: World, num_batches: int, run: Callable[[Callable[[int], None]], float]) -> float | None:
    """Return the loss of `run`, or None if it was dropped.

    `run` is given a check, which it calls with the index of each micro-batch in turn.
    Rank 0 decides one micro-batch ahead, so that the other ranks seldom wait for its decision.
    """
    sends: list[Any] = []
    drops_next = False

    def check(index: int) -> None:
        nonlocal drops_next
        if world.rank > 0 and index > 0:
            drops_next = world.receive_flag()
        if drops_next:
            raise StopOverdue
        if world.rank == 0 and index + 1 < num_batches:
            drops_next = world.is_stop_overdue()
            sends.extend(world.send_flag(drops_next))

    try:
        loss = run(check)
    except StopOverdue:
        loss = None
    for send in sends:
        send.wait()
    return loss
