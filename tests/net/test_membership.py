"""The membership protocol as a pure state machine, on a simulated network that delays, reorders, repeats and loses."""

import heapq
import itertools
import random
from dataclasses import dataclass, field

import pytest

from atoll.net.membership.liveness import Liveness
from atoll.net.membership.state_machine import Membership
from atoll.net.messages import Member, Phase, Status

TIMEOUT_S, BEAT_S, CHAOS_S, PATIENCE_S = 1.0, 0.25, 3.0, 30.0


@dataclass(eq=False)
class Node:
    """A stand-in for training. Its state is the list of the generations that committed each step."""

    state: Membership
    liveness: Liveness = field(default_factory=lambda: Liveness(TIMEOUT_S))
    log: list = field(default_factory=list)
    history: str = ""
    donor: "Node | None" = None
    round: int = 0
    side: int = 0
    frozen_until: float = 0.0
    sent: Status | None = None


class World:
    def __init__(self, seed):
        self.draw, self.now, self.queue, self.order = random.Random(seed), 0.0, [], itertools.count()
        self.nodes, self.plans, self.rounds, self.entered = {}, {}, {}, set()
        self.loss, self.delay_s = self.draw.choice([0, 0.1, 0.3]), self.draw.choice([0.01, 0.1, 0.5])
        for _ in range(self.draw.randint(2, 4)):
            self.add()

    def at(self, delay_s, node, action, *arguments):
        heapq.heappush(self.queue, (self.now + delay_s, next(self.order), node, action, arguments))

    def add(self):
        name = f"{self.draw.getrandbits(32):x}"
        state = Membership(Member(name, name, name), 1, TIMEOUT_S, lambda: f"{self.draw.getrandbits(32):x}")
        self.nodes[name] = node = Node(state)
        state.hold_until = self.now + self.draw.choice([0, 0.5])
        state.announce_state(0, "")
        self.at(self.draw.random() * BEAT_S, node, self.beat)

    def run(self, until_s):
        while self.queue[0][0] <= until_s:
            self.now, _, node, action, arguments = heapq.heappop(self.queue)
            if node.state.member.id not in self.nodes:
                continue
            if node.frozen_until > self.now:
                self.at(node.frozen_until - self.now + 1e-6, node, action, *arguments)
                continue
            action(node, *arguments)
            node.state.advance(self.now)
            self.check(node)
            if action == self.beat or node.state.own is not node.sent:
                self.send(node)
        self.now = until_s

    def send(self, node):
        node.sent = node.state.own
        for other in self.nodes.values():
            if other is not node and other.side == node.side and self.draw.random() >= self.loss:
                for _ in range(1 + (self.draw.random() < self.loss)):
                    self.at(self.draw.random() * self.delay_s, other, self.hear, node.state.member, node.sent)

    def hear(self, node, member, status):
        node.liveness.hear(member.id, self.now)
        node.state.update_peer(member, status)

    def beat(self, node):
        self.at(BEAT_S, node, self.beat)
        node.liveness.overslept(self.now)
        for peer in node.liveness.silent(self.now, lambda _: float("inf")):
            node.liveness.forget(peer)
            node.state.remove_peer(peer)
        self.train(node) if node.state.proposal else self.follow(node)

    def train(self, node):
        """A round ends for a member some time after all have arrived at it. The first is for settling."""
        state, proposal = node.state, node.state.proposal
        node.donor = None
        if state.failure:
            node.round = 0
            state.leave_generation()
            return state.announce_state(len(node.log), node.history)
        if state.own.phase is Phase.DONE:
            return None
        arrived = self.rounds.setdefault((proposal.generation, node.round), {})
        arrived.setdefault(state.member.id, (node.log, state.wants_pause, node))
        if len(arrived) < len(proposal.members) or any(other.side != node.side for _, _, other in arrived.values()):
            return None
        logs = [log for log, _, _ in arrived.values()]
        longest = max(logs, key=len)
        assert all(log == longest[: len(log)] for log in logs), "two histories met in one epoch"
        assert not node.round or all(log == longest for log in logs)
        node.log, node.history = [*longest, proposal.generation] if node.round else longest, proposal.generation
        node.round += 1
        state.set(step=len(node.log), history=node.history, min_islands=0)
        if node.round > 1 and any(pause for _, pause, _ in arrived.values()):
            state.set(phase=Phase.DONE)
        return None

    def follow(self, node):
        donor = node.donor
        if donor and donor.state.member.id in node.state.peers and donor.side == node.side:
            node.log, node.history = donor.log, donor.history
            return node.state.announce_state(len(node.log), node.history)
        node.donor = self.nodes.get(node.state.donor)
        return node.state.announce_state(len(node.log), node.history, lagging=node.donor is not None)

    def check(self, node):
        if (proposal := node.state.proposal) is None:
            self.entered.discard(node)
        elif node not in self.entered:
            self.entered.add(node)
            members, seated = self.plans.setdefault(proposal.generation, (proposal.members, set()))
            assert proposal.members == members and node.state.member in members and node not in seated
            seated.add(node)

    def fault(self):
        node, kind = self.draw.choice(list(self.nodes.values())), self.draw.choice(["kill", "freeze", "join", "split"])
        if kind == "kill" and len(self.nodes) > 1:
            del self.nodes[node.state.member.id]
        elif kind == "freeze":
            node.frozen_until = self.now + 2 * TIMEOUT_S * self.draw.random()
        elif kind == "join":
            self.add()
        else:
            for each in self.nodes.values():
                each.side = self.draw.randint(0, 1)

    def is_one(self, step):
        plans = [node.state.proposal for node in self.nodes.values()]
        whole = all(proposal and proposal == plans[0] and len(proposal.members) == len(plans) for proposal in plans)
        return whole and all(node.round > 1 and len(node.log) > step for node in self.nodes.values())


def simulate(seed):
    world = World(seed)
    for when in sorted(world.draw.random() * CHAOS_S for _ in range(world.draw.randint(1, 5))):
        world.run(when)
        world.fault()
    world.run(CHAOS_S)
    world.loss, world.delay_s = 0, 0.05
    for node in world.nodes.values():
        node.side = 0
    furthest = max(len(node.log) for node in world.nodes.values())
    while not world.is_one(furthest):
        assert world.now < PATIENCE_S, f"seed {seed} never comes together"
        world.run(world.now + BEAT_S)
    logs = sorted((node.log for node in world.nodes.values()), key=len)
    assert logs[0] == logs[-1][: len(logs[0])]


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 2000), marks=pytest.mark.slow)], ids=str)
def test_any_faults_end_in_one_epoch_and_one_history(seeds):
    for seed in seeds:
        simulate(seed)


def ready(name, step=0, history="", min_islands=1):
    state = Membership(Member(name, name, name), min_islands, TIMEOUT_S)
    state.announce_state(step, history)
    return state


def talk(*states, now=0.0):
    for _ in range(4):
        for one, other in itertools.permutations(states, 2):
            one.update_peer(other.member, other.own)
        for state in states:
            state.advance(now)


def test_the_history_further_ahead_wins_and_then_the_later_one():
    for behind, ahead in (((7, "00000009-a"), (8, "00000002-b")), ((7, "00000002-b"), (7, "00000009-a"))):
        a, b = ready("a", *behind, min_islands=2), ready("b", *ahead, min_islands=2)
        talk(a, b)
        assert (a.donor, a.own.phase, b.donor, b.own.phase) == ("b", Phase.BEHIND, None, Phase.READY)


def test_the_first_step_waits_for_enough_islands_and_no_later_one_does():
    a, b, c = (ready(name, min_islands=3) for name in "abc")
    talk(a, b)
    assert a.proposal is b.proposal is None
    talk(a, b, c)
    assert a.proposal == b.proposal == c.proposal and len(a.proposal.members) == 3
    a.set(min_islands=0)
    for peer in "bc":
        a.remove_peer(peer)
    a.advance(0.0)
    assert a.failure == "Lost island b."
    a.leave_generation()
    a.advance(0.0)
    assert [member.name for member in a.proposal.members] == ["a"]


def test_the_hub_is_the_island_that_all_can_reach():
    hub, b, c = (ready(name, min_islands=3) for name in "abc")
    for _ in range(3):
        talk(hub, b)
        talk(hub, c)
    assert hub.proposal == b.proposal == c.proposal and hub.proposal.hub == "a"
    hub.remove_peer("c")
    hub.advance(0.0)
    hub.leave_generation()
    talk(hub, b)
    assert b.failure == "Island a left the generation."


@pytest.mark.parametrize(("last_step", "a_trains"), [(11, True), (13, False)])
def test_a_side_that_has_paused_waits_to_see_where_the_other_stops(last_step, a_trains):
    a, b = ready("a", 12, "00000002-a", min_islands=0), ready("b", 11, "00000002-b", min_islands=0)
    b.advance(0.0)
    talk(a, b)
    assert a.proposal is None and b.wants_pause
    b.leave_generation()
    b.announce_state(last_step, "00000002-b")
    b.advance(0.0)
    talk(b, a)
    assert (bool(a.proposal), bool(b.proposal)) == (a_trains, not a_trains)
