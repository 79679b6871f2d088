"""Routes each micro-batch of a step through one holder of each stage of a pool (SWARM)."""

from collections.abc import Sequence

from atoll.parallel.pool.stage_costs import Links, Stage


def routes(
    stages: Sequence[Stage], speeds: Sequence[float], micro_batch_costs: Sequence[float], links: Links | None = None
) -> list[tuple[int, ...]]:
    """For each micro-batch, its holder at each stage. It returns to the same first holder for the head.

    Each hop goes to the holder that would be done soonest: its work so far and this micro-batch, in its own time, plus
    the hop. A micro-batch takes `cost / speeds[holder]` to compute and `cost * links[sender][holder]` to send, so with
    `links` both must be in seconds for one unit of cost, such as a token. The result is deterministic.
    """
    busy = [0.0] * len(speeds)
    chosen = []
    for cost in micro_batch_costs:
        route: list[int] = []
        for stage in stages:
            finishes = {}
            for holder in stage.holders:
                finishes[holder] = busy[holder] + cost / speeds[holder]
                if links is not None and route:
                    finishes[holder] += cost * links[route[-1]][holder]
                    if len(route) == len(stages) - 1:
                        finishes[holder] += cost * links[holder][route[0]]
            holder = min(finishes, key=finishes.__getitem__)
            busy[holder] += cost / speeds[holder]
            route.append(holder)
        chosen.append(tuple(route))
    return chosen
