"""Rounds of local steps whose exchange has the whole next round to arrive in: eager updates, and CO2."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.base import split_numbers, with_number
from atoll.codecs.feedback import NoFeedback
from atoll.sync.base import NOT_OURS, Replica, SyncPolicy
from atoll.sync.streaming import nesterov

_CO2_CLIP = 1.0


class _Overlapped(SyncPolicy):
    """A merge moves the island's weights with the shared ones, so it does not matter when in a round it comes."""

    shared: Tensor

    def __init__(
        self, replica: Replica, shared: Tensor, feedback: NoFeedback, every: int, outer_lr: float, momentum: float
    ) -> None:
        self.shared = shared
        self.delay = every
        self._every = every
        self._weights = replica.weights
        self._scratch = replica.gradients
        self._feedback = feedback
        self._outer_lr = outer_lr
        self._momentum = momentum
        self._size = 1
        self._velocity = torch.zeros_like(shared)
        self._outbox = torch.zeros_like(shared)
        """The change in flight. If a fault drops its message, it goes out again with the next."""

    def seat(self, rank: int, size: int, same: bool) -> None:
        self._size = size
        if not same:
            self._feedback.restart()

    def common_state(self) -> dict[str, Tensor]:
        return {"velocity": self._velocity} | self._feedback.common_state()

    def own_state(self) -> dict[str, Tensor]:
        return {"outbox": self._outbox} | self._feedback.own_state()

    def landing(self, weights: Tensor) -> Tensor:
        return weights - self._outbox

    def landed(self) -> None:
        self._outbox.zero_()

    def _encode_round(self, start: Tensor) -> Tensor:
        return self._feedback.encode(self._scratch.copy_(self._outbox.add_(start).sub_(self._weights)))

    def _mean(self, payloads: Sequence[Tensor], own: int) -> Tensor:
        if own != NOT_OURS:
            self._outbox.zero_()
        return self._feedback.merge(payloads, own, torch.empty_like(self.shared)).div_(len(payloads))

    def _move(self, uphill: Tensor) -> None:
        self.shared.sub_(uphill, alpha=self._outer_lr)
        self._weights.sub_(uphill, alpha=self._outer_lr)


class Eager(_Overlapped):
    """Eager updates (Kale et al., 2025): in the last round's mean, an island swaps its own share for its fresh one.

    Nesterov's method is linear, so the late mean drives the shared weights and the swap drives an offset from them.
    """

    def __init__(
        self, replica: Replica, shared: Tensor, feedback: NoFeedback, every: int, outer_lr: float, momentum: float
    ) -> None:
        super().__init__(replica, shared, feedback, every, outer_lr, momentum)
        self._own = {name: torch.zeros_like(shared) for name in ("offset", "own_velocity", "share")}

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if step % self._every:
            return None
        offset, velocity, share = self._own.values()
        payload = self._encode_round(self.shared + offset)
        swap = torch.div(self._outbox, self._size, out=self._scratch).sub_(share)
        share.add_(swap)
        offset.sub_(nesterov(velocity, swap, self._momentum), alpha=self._outer_lr)
        torch.add(self.shared, offset, out=self._weights)
        return payload

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        self._move(nesterov(self._velocity, self._mean(payloads, own), self._momentum))

    def own_state(self) -> dict[str, Tensor]:
        return super().own_state() | self._own

    def landing(self, weights: Tensor) -> Tensor:
        return super().landing(weights).sub_(self._own["offset"])

    def landed(self) -> None:
        super().landed()
        for tensor in self._own.values():
            tensor.zero_()


class Co2(_Overlapped):
    """CO2 (Sun et al., 2024): the late mean is damped by how far the weights have moved since, then clipped.

    That distance is a norm over the whole model, measured against the round's first step times its length.
    """

    def __init__(
        self, replica: Replica, shared: Tensor, feedback: NoFeedback, every: int, outer_lr: float, momentum: float
    ) -> None:
        super().__init__(replica, shared, feedback, every, outer_lr, momentum)
        self._first_step = shared.new_zeros(())
        self._last_move = shared.new_zeros(())

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if (step - 1) % self._every == 0:
            self._first_step.copy_(torch.dist(self._weights, self.shared))
        if step % self._every:
            return None
        payload = with_number(self._encode_round(self.shared), self._first_step.item())
        self._weights.copy_(self.shared)
        return payload

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        payloads, first_steps = split_numbers(payloads)
        reach = self._every * sum(first_steps) / len(first_steps)
        penalty = 1 + (self._last_move.item() / reach if reach else 0.0)
        self._velocity.mul_(self._momentum).add_(self._mean(payloads, own), alpha=1 / penalty)
        self._move(uphill := self._velocity.clamp(-_CO2_CLIP, _CO2_CLIP))
        self._last_move.copy_(self._outer_lr * uphill.norm())

    def common_state(self) -> dict[str, Tensor]:
        return super().common_state() | {"last_move": self._last_move}

    def own_state(self) -> dict[str, Tensor]:
        return super().own_state() | {"first_step": self._first_step}
