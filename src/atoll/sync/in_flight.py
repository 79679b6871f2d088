"""A sync policy and its messages in flight. They outlast generations, so that a fault loses no message."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from atoll.core.errors import UserError
from atoll.net.collectives.link import Pending
from atoll.sync.base import NOT_OURS, Replica, with_prefix
from atoll.sync.fingerprint import fingerprint
from atoll.sync.presets import EXACT, SyncSettings


@dataclass
class SyncMessage:
    step: int
    own_index: int
    """The index of this island's payload, or `NOT_OURS`."""
    payloads: dict[int, Tensor]
    """By index. Only this island's is here until `arrival` has been waited for."""
    arrival: Pending[list[Tensor]] | None = None

    @property
    def has_arrived(self) -> bool:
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
        """That gradient, if it is compressed and the policy has yet to decode it."""
        self.last_gradient: tuple[int, Callable[[Tensor], None]] | None = None
        """The last step, if no vote came before its commit, and a way to write its gradient again."""
        self.rank_and_size: tuple[int, int] | None = None
        """The rank and the number of islands that the policy's own state was made with."""
        self.merged = 0
        """The step of the last message that was merged."""
        self.transfer_s: dict[int, float] = {}
        """By step, the time on the link of messages that have lately been merged."""
        self.on_merge: Callable[[SyncSettings, int, Sequence[Tensor]], None] = lambda *_: None
        self.on_discontinuity: Callable[[], None] = lambda: None
        """Called when the common state has changed in a way that another island could not repeat."""
        self._recently_merged: deque[SyncMessage] = deque()
        """Kept while another island may still lack them."""
        self._missing_own_indices: dict[int, int] = {}
        """This island's index in messages that had not arrived when its checkpoint was taken. Another may hold them."""

    @property
    def unmerged(self) -> list[Tensor]:
        return [message.payloads[message.own_index] for message in self.pending if message.own_index != NOT_OURS]

    def merge(self, until: float = math.inf) -> None:
        while self.pending and self.pending[0].step <= until:
            message = self.pending[0]
            payloads = message.wait()
            self.policy.merge(message.step, payloads, message.own_index)
            self._recently_merged.append(self.pending.popleft())
            self.merged = message.step
            if message.arrival:
                self.transfer_s[message.step] = message.arrival.seconds
            self.on_merge(self.choice, message.step, payloads)

    def decode_gradient(self) -> bool:
        """Call this as a step is committed. False means that its gradient was not compressed."""
        message = self.coded
        self.coded = None
        self.prepared = None
        if message:
            payloads = message.wait()
            self.policy.merge(message.step, payloads, message.own_index)
            self.on_merge(self.choice, message.step, payloads)
        return message is not None

    def merge_last(self, choice: SyncSettings, payloads: Sequence[Tensor]) -> None:
        """Add the mean of these payloads to the shared weights, and make those the island's own."""
        shared = self.policy.shared
        assert shared is not None
        codec = choice.make_codec(self.replica.layout, shared.device)
        codec.decode(payloads).add_to(shared, [1 / len(payloads)] * len(payloads))
        self.adopt_shared_weights()
        self.on_merge(choice, self.merged, payloads)

    def adopt_shared_weights(self) -> None:
        assert self.policy.shared is not None
        self.replica.weights.copy_(self.policy.shared)
        self.policy.after_final_average()

    def replay(self, choice: SyncSettings, step: int, payloads: Sequence[Tensor]) -> None:
        """Follow another island's `on_merge`, with no changes of one's own. A gradient waits for the commit."""
        self.switch(choice)
        message = SyncMessage(step, NOT_OURS, dict(enumerate(payloads)))
        weights = self.policy.weights_for_joiner()
        if weights is None:
            self.coded = message
            return
        self.pending.append(message)
        self.merge()
        self._recently_merged.clear()
        self.replica.weights.copy_(weights)

    def switch(self, choice: SyncSettings) -> None:
        """If islands no longer step on their own, the caller has made them equal."""
        if choice != self.choice:
            self.merge()
            self._recently_merged.clear()
            before = self.choice
            self.choice = choice
            self.policy = choice.make_policy(self.replica, self.policy.shared)
            if before.steps_alone and not choice.steps_alone:
                self.on_discontinuity()

    def forget_before(self, step: int) -> None:
        """Every island has reached `step`, so none can still lack the messages that were due before it."""
        while self._recently_merged and self._recently_merged[0].step + self.policy.delay < step:
            self._recently_merged.popleft()

    def arrived_messages(self) -> dict[int, list[Tensor]]:
        """The recent messages that have arrived whole, and that all islands need, by step."""
        if self.policy.pairs:
            return {}
        messages = [*self._recently_merged, *self.pending]
        return {message.step: message.wait() for message in messages if message.has_arrived}

    def complete_messages(self, received: Mapping[int, Sequence[Tensor]]) -> None:
        """After a fault: complete messages from what another island had, and drop those that nobody had.

        What a dropped message held is still with its sender, and goes out with a later one.
        """
        own_indices = self._own_indices
        self._missing_own_indices = {}
        payloads: dict[int, Sequence[Tensor]] = {
            message.step: message.wait() for message in self.pending if message.has_arrived
        }
        payloads.update(received)
        self.pending = deque(
            SyncMessage(step, own_indices.get(step, NOT_OURS), dict(enumerate(payloads[step])))
            for step in sorted(payloads)
        )

    def fingerprint(self) -> list[float]:
        """The fingerprint of what all islands have in common."""
        if self.policy.shared is None:
            self.replica.refresh(True)
            return fingerprint([self.replica.weights, *self.replica.optimizer.values()])
        return fingerprint([self.policy.shared])

    def state(self, common: bool = False) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Metadata and tensors for a checkpoint. The `common` state goes with the policy's weights for a joiner."""
        metadata: dict[str, Any] = {"choice": asdict(self.choice), "messages": [], "merged": self.merged}
        if common:
            tensors = self.policy.common_state()
            if self.policy.weights_for_joiner() is not self.policy.shared:
                tensors |= self._shared_weights()
            return metadata, tensors
        tensors = self._policy_state()
        for message in self.pending:
            if message.has_arrived:
                metadata["messages"].append([message.step, message.own_index])
                tensors[f"message/{message.step}"] = torch.stack(message.wait())
        return metadata | {"seat": self.rank_and_size, "sent": list(self._own_indices.items())}, tensors

    def restore(self, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Call this after the weights have been restored."""
        self.choice = SyncSettings(**metadata["choice"])
        self.merged = metadata.get("merged", 0)
        self.rank_and_size = tuple(metadata.get("seat") or ()) or None
        self.prepared = None
        self.coded = None
        self.last_gradient = None
        self._missing_own_indices = dict(metadata.get("sent", ()))
        self.policy = self.choice.make_policy(self.replica, None)
        for name, tensor in self._policy_state().items():
            if name not in tensors:
                continue
            if tensors[name].shape != tensor.shape:
                raise UserError(f"The saved sync state does not fit this model, at {name}.")
            tensor.copy_(tensors[name])
        self.pending = deque()
        self._recently_merged = deque()
        for step, own_index in metadata["messages"]:
            payloads = [payload.to(self.replica.weights.device, copy=True) for payload in tensors[f"message/{step}"]]
            self.pending.append(SyncMessage(step, own_index, dict(enumerate(payloads))))
        self.on_discontinuity()

    @property
    def _own_indices(self) -> dict[int, int]:
        return self._missing_own_indices | {message.step: message.own_index for message in self.pending}

    def _policy_state(self) -> dict[str, Tensor]:
        return self.policy.common_state() | self.policy.own_state() | self._shared_weights()

    def _shared_weights(self) -> dict[str, Tensor]:
        shared = self.policy.shared
        return with_prefix("shared", self.replica.layout.views(shared)) if shared is not None else {}
