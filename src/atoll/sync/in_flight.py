"""What a policy has in flight, and what it has merged. It outlasts epochs, so that a fault loses no message."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from atoll.core.errors import UserError
from atoll.net.collectives.link import Pending
from atoll.sync.base import NOT_OURS, Replica, under
from atoll.sync.fingerprint import fingerprint
from atoll.sync.presets import EXACT, SyncSettings


@dataclass
class SyncMessage:
    step: int
    own: int
    """The index of this island's payload, or `NOT_OURS`."""
    payloads: dict[int, Tensor]
    """This island's alone, until `arrival` has been waited for."""
    arrival: Pending[list[Tensor]] | None = None

    @property
    def whole(self) -> bool:
        return self.arrival is None or self.arrival.succeeded

    def wait(self) -> list[Tensor]:
        return self.arrival.wait() if self.arrival else list(self.payloads.values())


class InFlightMessages:
    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.choice = EXACT
        self.policy = EXACT.make_policy(replica, None)
        self.pending: deque[SyncMessage] = deque()
        self.prepared: int | None = None
        """A step that is not committed, but whose gradient for the whole fleet this island holds."""
        self.coded: SyncMessage | None = None
        """That gradient, where the policy has yet to decode it."""
        self.last_gradient: tuple[int, Callable[[Tensor], None]] | None = None
        """The last step, if no vote came before its commit, and a way to write its gradient again."""
        self.seat: tuple[int, int] | None = None
        """The rank and the number of islands that the policy's own state was made with."""
        self.merged = 0
        """The step of the last message that was merged."""
        self.transfer_s: dict[int, float] = {}
        """By step, the time on the link of messages that have lately been merged."""
        self.on_merge: Callable[[SyncSettings, int, Sequence[Tensor]], None] = lambda *_: None
        self.on_jump: Callable[[], None] = lambda: None
        """The common state has changed in a way that another island could not repeat."""
        self._kept: deque[SyncMessage] = deque()
        self._lacking: dict[int, int] = {}
        """This island's index in messages that had not arrived when its checkpoint was taken. Another may hold them."""

    @property
    def unmerged(self) -> list[Tensor]:
        return [message.payloads[message.own] for message in self.pending if message.own != NOT_OURS]

    def merge(self, until: float = math.inf) -> None:
        while self.pending and (message := self.pending[0]).step <= until:
            self.policy.merge(message.step, payloads := message.wait(), message.own)
            self._kept.append(self.pending.popleft())
            self.merged = message.step
            if message.arrival:
                self.transfer_s[message.step] = message.arrival.seconds
            self.on_merge(self.choice, message.step, payloads)

    def decode_gradient(self) -> bool:
        """As a step is committed. False means that its gradient was not coded."""
        message = self.coded
        self.coded = None
        self.prepared = None
        if message:
            self.policy.merge(message.step, payloads := message.wait(), message.own)
            self.on_merge(self.choice, message.step, payloads)
        return message is not None

    def merge_last(self, choice: SyncSettings, payloads: Sequence[Tensor]) -> None:
        """Add the mean of these codes to the shared weights, and make those the island's own."""
        shared = self.policy.shared
        assert shared is not None
        codec = choice.make_codec(self.replica.layout, shared.device)
        codec.decode(payloads).add_to(shared, [1 / len(payloads)] * len(payloads))
        self.land()
        self.on_merge(choice, self.merged, payloads)

    def land(self) -> None:
        assert self.policy.shared is not None
        self.replica.weights.copy_(self.policy.shared)
        self.policy.landed()

    def replay(self, choice: SyncSettings, step: int, payloads: Sequence[Tensor]) -> None:
        """Follow another island's `on_merge`, with no changes of one's own. A gradient waits for the commit."""
        self.switch(choice)
        message = SyncMessage(step, NOT_OURS, dict(enumerate(payloads)))
        if (weights := self.policy.for_joiner()) is None:
            self.coded = message
            return
        self.pending.append(message)
        self.merge()
        self._kept.clear()
        self.replica.weights.copy_(weights)

    def switch(self, choice: SyncSettings) -> None:
        """If islands no longer step on their own, the caller has made them equal."""
        if choice != self.choice:
            self.merge()
            self._kept.clear()
            before = self.choice
            self.choice = choice
            self.policy = choice.make_policy(self.replica, self.policy.shared)
            if before.steps_alone and not choice.steps_alone:
                self.on_jump()

    def heard_of(self, step: int) -> None:
        """Every island has reached `step`, so none can still lack the messages that were due before it."""
        while self._kept and self._kept[0].step + self.policy.delay < step:
            self._kept.popleft()

    def at_hand(self) -> dict[int, list[Tensor]]:
        """The recent messages that have arrived whole, and that all islands need, by step."""
        messages = () if self.policy.pairs else (*self._kept, *self.pending)
        return {message.step: message.wait() for message in messages if message.whole}

    def mend(self, received: Mapping[int, Sequence[Tensor]]) -> None:
        """After a fault: complete messages from what another island had, and drop those that nobody had.

        What a dropped message held is still with its sender, and goes out with a later one.
        """
        own = self._own_indices
        self._lacking = {}
        payloads = {**{message.step: message.wait() for message in self.pending if message.whole}, **received}
        self.pending = deque(
            SyncMessage(at, own.get(at, NOT_OURS), dict(enumerate(payloads[at]))) for at in sorted(payloads)
        )

    def fingerprint(self) -> list[float]:
        """Of what all islands have in common."""
        if self.policy.shared is None:
            self.replica.refresh(True)
            return fingerprint([self.replica.weights, *self.replica.optimizer.values()])
        return fingerprint([self.policy.shared])

    def state(self, common: bool = False) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Facts and tensors for a checkpoint. The `common` state goes with the policy's weights for a joiner."""
        messages = [] if common else [message for message in self.pending if message.whole]
        tensors = self._policy_state()
        if common:
            tensors = self.policy.common_state() | self._shared(self.policy.for_joiner() is not self.policy.shared)
        tensors |= {f"message/{message.step}": torch.stack(message.wait()) for message in messages}
        facts = {"choice": asdict(self.choice), "messages": [[m.step, m.own] for m in messages], "merged": self.merged}
        return facts | ({} if common else {"seat": self.seat, "sent": list(self._own_indices.items())}), tensors

    def restore(self, facts: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """After the weights."""
        self.choice, self.merged = SyncSettings(**facts["choice"]), facts.get("merged", 0)
        self.seat = tuple(facts.get("seat") or ()) or None
        self.prepared = self.coded = self.last_gradient = None
        self._lacking = dict(facts.get("sent", ()))
        self.policy = self.choice.make_policy(self.replica, None)
        for name, tensor in self._policy_state().items():
            if name not in tensors:
                continue
            if tensors[name].shape != tensor.shape:
                raise UserError(f"The saved sync state does not fit this model, at {name}.")
            tensor.copy_(tensors[name])
        self.pending, self._kept = deque(), deque()
        for step, own in facts["messages"]:
            payloads = [payload.to(self.replica.weights.device, copy=True) for payload in tensors[f"message/{step}"]]
            self.pending.append(SyncMessage(step, own, dict(enumerate(payloads))))
        self.on_jump()

    @property
    def _own_indices(self) -> dict[int, int]:
        return self._lacking | {message.step: message.own for message in self.pending}

    def _policy_state(self) -> dict[str, Tensor]:
        return self.policy.common_state() | self.policy.own_state() | self._shared(True)

    def _shared(self, wanted: bool) -> dict[str, Tensor]:
        shared = self.policy.shared
        return under("shared", self.replica.layout.views(shared)) if wanted and shared is not None else {}
