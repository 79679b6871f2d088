"""The real exchange between threads, on a noisy quadratic in place of a model."""

import math
from concurrent.futures import ThreadPoolExecutor

import torch
from thread_links import thread_links

from atoll.core.flat_index import FlatIndex
from atoll.sync.base import Replica
from atoll.sync.exchange import Exchange, GenerationStart
from atoll.sync.in_flight import InFlightMessages
from atoll.sync.reports import FleetRequest

LAYOUT = FlatIndex({"embed": (16, 16), **{f"layers.{i}.weight": (16, 16) for i in range(4)}, "norm": (256,)})


def draw(*key):
    return torch.randn(LAYOUT.size, generator=torch.Generator().manual_seed(hash(key) % 2**32))


def gradient(weights, island, step):
    """Each island's part."""
    return 0.5 * (weights - draw(1)) + 0.1 * draw(island, step)


def local_step(weights, island, step):
    return weights - 0.1 * gradient(weights, island, step)


def one_process(steps, count=2):
    weights = draw(0)
    for step in range(1, steps + 1):
        weights = sum(local_step(weights, island, step) for island in range(count)) / count
    return weights


class Work:
    """Each island has one row."""

    follower_rate = math.inf
    metric_sums = ()

    def __init__(self, replica, size, steps):
        self.replica, self.size, self.steps = replica, size, steps

    def requests(self):
        return FleetRequest.NONE

    def remaining_samples(self, step):
        return list(range(self.size)), [1] * self.size

    def step_totals(self, step, rows, check):
        return None

    def learn(self, step, rows, on_ready, check):
        (row,) = rows
        self.replica.gradients.copy_(gradient(self.replica.weights, row, step) / self.size)
        return float(row), 1

    def before_all_reduce(self, span):
        pass

    def fence(self):
        pass


def new_island():
    return InFlightMessages(Replica(LAYOUT, draw(0), torch.zeros(LAYOUT.size), {}))


def take_step(exchange, step):
    exchange.gather(step, 1.0, check=False)
    exchange.in_flight.decode_gradient()
    exchange.replica.weights.sub_(exchange.replica.gradients, alpha=0.1 * exchange.gradient_scale)
    exchange.after_commit(step)


def run_generation(choice, steps, islands, same=True, finish=False):
    def island(link, in_flight):
        work = Work(in_flight.replica, link.size, steps)
        exchange = Exchange(link, in_flight, work, choice, "equal", lambda *_: None, None)
        try:
            exchange.start(GenerationStart(same=same))
            for step in steps:
                take_step(exchange, step)
            exchange.flush()
            if finish:
                exchange.finish(1.0)
        except BaseException:
            link.close()
            raise
        assert [(r.step, r.loss) for r in exchange.take_reports()] == [(s, sum(range(link.size))) for s in steps]
        return exchange

    with ThreadPoolExecutor(len(islands)) as pool:
        return list(pool.map(island, thread_links(len(islands)), islands))


def run_fleet(choice, steps, count=2, finish=False):
    return run_generation(choice, range(1, steps + 1), [new_island() for _ in range(count)], finish=finish)
