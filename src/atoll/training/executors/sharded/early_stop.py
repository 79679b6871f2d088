"""How all ranks of a sharded island drop a step or an evaluation at the same micro-batch, when a stop is overdue."""

from collections.abc import Callable
from typing import Any

from atoll.core.errors import StopOverdue
from atoll.training.executors.sharded.world import World


def run_unless_dropped(world: World, num_batches: int, run: Callable[[Callable[[int], None]], float]) -> float | None:
    """`run` is given a check, to call with each micro-batch's number in turn. None means that it was dropped.

    Rank 0 decides one micro-batch ahead, so that the other ranks seldom wait for its decision.
    """
    sends: list[Any] = []
    drops_next = False

    def check(number: int) -> None:
        nonlocal drops_next
        if world.rank and number:
            drops_next = world.receive_flag()
        if drops_next:
            raise StopOverdue
        if world.rank == 0 and number + 1 < num_batches:
            drops_next = world.is_stop_overdue()
            sends.extend(world.post_flag(drops_next))

    try:
        loss = run(check)
    except StopOverdue:
        loss = None
    for send in sends:
        send.wait()
    return loss
