"""One run under random kills, freezes, joins and splits. Each island has a host of its own. Needs root."""

import itertools
import random
import shutil
import signal
import time
from collections import Counter

from faults import slow_steps
from namespaces import slow_link
from processes import Process, column, lines, on_host, until

HOSTS, PORT, TIMEOUT_S = 4, 7600, 1.0
HANG_S = 60.0


class Soak:
    def __init__(self, folder, recipe, network, seed):
        """`recipe` holds the first island's flags."""
        self.folder, self.recipe, self.network, self.draw = folder, recipe, network, random.Random(seed)
        self.islands, self.frozen, self.apart, self.counts = {}, set(), [], Counter()
        self._serial = itertools.count()

    def run(self, host):
        return self.folder / f"host{host}"

    def start(self, host):
        addresses = [f"{address}:{PORT}" for address in self.network.addresses]
        first = [*self.recipe, "--listen", addresses[0], "--failure-timeout", TIMEOUT_S]
        joiner = ["--join", ",".join(addresses[:host] + addresses[host + 1 :]), "--advertise", addresses[host]]
        flags = ["train", *(joiner if host else first), "--threads", 1, "--name", f"h{host}", "--out", self.run(host)]
        prepare, log = [on_host(self.network, host), slow_steps(0.05)], self.folder / f"log{host}-{next(self._serial)}"
        self.islands[host] = Process(flags, log, prepare, {"ATOLL_TOKEN": "a secret for tests"})

    def fault(self):
        """Nothing is waited for, so faults also hit islands that are connecting, settling or catching up."""
        for host, island in list(self.islands.items()):
            if not island.process.is_alive():
                # A joiner that was cut off from everybody, with an empty disk, gives up.
                assert "Cannot reach a run" in island.errors or "Lost the island" in island.errors, island.errors
                del self.islands[host]
        awake, absent = sorted(set(self.islands) - self.frozen), sorted(set(range(HOSTS)) - set(self.islands))
        choices = {"join": 3 * len(absent), "split": 2} | {
            "kill": 2 * (len(self.islands) > 1),
            "freeze": 2 * (len(awake) > 1),
        }
        (kind,) = self.draw.choices(list(choices), list(choices.values()))
        self.counts[kind] += 1
        if kind == "kill":
            island = self.islands.pop(host := self.draw.choice(sorted(self.islands)))
            island.process.kill()
            island.process.join()
            self.frozen.discard(host)
            assert "Traceback" not in island.errors, island.errors
        elif kind == "freeze":
            self.frozen.add(host := self.draw.choice(awake))
            self.islands[host].signal(signal.SIGSTOP)
        elif kind == "join":
            host = self.draw.choice(absent)
            if self.draw.random() < 0.3 and any(lines(self.run(other)) for other in self.islands):
                shutil.rmtree(self.run(host), ignore_errors=True)
            self.start(host)
        else:
            self.apart = self.draw.sample(range(HOSTS), self.draw.randint(1, 2))
            self.network.split(self.apart)
        time.sleep(self.draw.uniform(0, 2.5 * TIMEOUT_S))
        if self.draw.random() < 0.5:
            self.heal()

    def heal(self):
        while self.frozen:
            self.islands[self.frozen.pop()].signal(signal.SIGCONT)
        if self.apart:
            self.network.split([])
            self.apart = []

    def gather(self):
        """Heal everything, and wait until all hosts take a step together. It fails if that takes `HANG_S`."""
        self.heal()
        since = time.time()

        def together():
            for host in range(HOSTS):
                if host not in self.islands or not self.islands[host].process.is_alive():
                    self.start(host)
            time.sleep(0.3)
            ends = [line for host in range(HOSTS) for line in lines(self.run(host))[-1:]]
            return sum(line["islands"] == HOSTS and line["time"] > since for line in ends) == HOSTS

        until(together, HANG_S)
        return time.time() - since


def soak(folder, recipe, num_faults, seed=0):
    """Returns the faults by kind, the times that gathering took, and a folder with the steps that all hosts share."""
    with slow_link(None, HOSTS) as network:
        fleet = Soak(folder, recipe, network, seed)
        try:
            gathering_s = [fleet.gather()]
            for done in range(1, num_faults + 1):
                fleet.fault()
                if done % 20 == 0 or done == num_faults:
                    gathering_s.append(fleet.gather())
            for island in fleet.islands.values():
                island.signal(signal.SIGTERM)
            for island in fleet.islands.values():
                island.wait(143)
        finally:
            for island in fleet.islands.values():
                island.process.kill()
                island.process.join()
    shortest, *others = sorted((fleet.run(host) for host in range(HOSTS)), key=lambda run: len(lines(run)))
    losses = column(shortest)
    assert all(column(other)[: len(losses)] == losses for other in others), "the hosts hold different histories"
    assert column(shortest, "step") == list(range(1, len(losses) + 1))
    return fleet.counts, gathering_s[1:], shortest
