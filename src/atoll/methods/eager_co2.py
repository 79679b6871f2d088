"""`--sync eager` and `co2`: rounds of local steps, whose exchange overlaps with the whole next round."""

from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.base import append_scalar, split_scalars
from atoll.codecs.feedback import NoFeedback
from atoll.methods.diloco import nesterov_direction
from atoll.sync.base import NOT_OURS, Replica, SyncPolicy
from atoll.sync.presets import LocalUpdateMethod

_CO2_CLIP = 1.0


class _OverlappedRounds(SyncPolicy):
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
        self._world_size = 1
        self._velocity = torch.zeros_like(shared)
        self._unmerged_change = torch.zeros_like(shared)
        """The change in flight. If a fault drops its message, it goes out again with the next."""

    def begin_generation(self, rank: int, world_size: int, same_members: bool) -> None:
        self._world_size = world_size
        if not same_members:
            self._feedback.restart()

    def common_state(self) -> dict[str, Tensor]:
        return {"velocity": self._velocity} | self._feedback.common_state()

    def own_state(self) -> dict[str, Tensor]:
        return {"outbox": self._unmerged_change} | self._feedback.own_state()

    def weights_for_final_average(self, weights: Tensor) -> Tensor:
        return weights - self._unmerged_change

    def after_final_average(self) -> None:
        self._unmerged_change.zero_()

    def _encode_round(self, start: Tensor) -> Tensor:
        self._unmerged_change.add_(start).sub_(self._weights)
        return self._feedback.encode(self._scratch.copy_(self._unmerged_change))

    def _merge_mean(self, payloads: Sequence[Tensor], own_index: int) -> Tensor:
        if own_index != NOT_OURS:
            self._unmerged_change.zero_()
        return self._feedback.merge(payloads, own_index, torch.empty_like(self.shared)).div_(len(payloads))

    def _outer_step(self, outer_gradient: Tensor) -> None:
        self.shared.sub_(outer_gradient, alpha=self._outer_lr)
        self._weights.sub_(outer_gradient, alpha=self._outer_lr)


class Eager(_OverlappedRounds):
    """Eager updates (Kale et al., 2025): in the last round's mean, an island swaps its own share for its fresh one.

    Nesterov's method is linear, so the late mean drives the shared weights and the swap drives an offset from them.
    """

    def __init__(
        self, replica: Replica, shared: Tensor, feedback: NoFeedback, every: int, outer_lr: float, momentum: float
    ) -> None:
        super().__init__(replica, shared, feedback, every, outer_lr, momentum)
        self._offset = torch.zeros_like(shared)
        self._own_velocity = torch.zeros_like(shared)
        self._own_share = torch.zeros_like(shared)

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if step % self._every:
            return None
        payload = self._encode_round(self.shared + self._offset)
        swap = torch.div(self._unmerged_change, self._world_size, out=self._scratch).sub_(self._own_share)
        self._own_share.add_(swap)
        self._offset.sub_(nesterov_direction(self._own_velocity, swap, self._momentum), alpha=self._outer_lr)
        torch.add(self.shared, self._offset, out=self._weights)
        return payload

    def merge(self, step: int, payloads: Sequence[Tensor], own_index: int) -> None:
        self._outer_step(nesterov_direction(self._velocity, self._merge_mean(payloads, own_index), self._momentum))

    def own_state(self) -> dict[str, Tensor]:
        return super().own_state() | {
            "offset": self._offset,
            "own_velocity": self._own_velocity,
            "share": self._own_share,
        }

    def weights_for_final_average(self, weights: Tensor) -> Tensor:
        return super().weights_for_final_average(weights).sub_(self._offset)

    def after_final_average(self) -> None:
        super().after_final_average()
        for tensor in (self._offset, self._own_velocity, self._own_share):
            tensor.zero_()


class Co2(_OverlappedRounds):
    """CO2 (Sun et al., 2024): the late mean is damped by how far the weights have moved since, then clipped.

    That distance is a norm over the whole model, measured against the round's first step times its length.
    """

    def __init__(
        self, replica: Replica, shared: Tensor, feedback: NoFeedback, every: int, outer_lr: float, momentum: float
    ) -> None:
        super().__init__(replica, shared, feedback, every, outer_lr, momentum)
        self._first_step_norm = shared.new_zeros(())
        self._last_move_norm = shared.new_zeros(())

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        if (step - 1) % self._every == 0:
            self._first_step_norm.copy_(torch.dist(self._weights, self.shared))
        if step % self._every:
            return None
        payload = append_scalar(self._encode_round(self.shared), self._first_step_norm.item())
        self._weights.copy_(self.shared)
        return payload

    def merge(self, step: int, payloads: Sequence[Tensor], own_index: int) -> None:
        payloads, first_step_norms = split_scalars(payloads)
        reference_distance = self._every * sum(first_step_norms) / len(first_step_norms)
        staleness = 1 + (self._last_move_norm.item() / reference_distance if reference_distance else 0.0)
        self._velocity.mul_(self._momentum).add_(self._merge_mean(payloads, own_index), alpha=1 / staleness)
        outer_gradient = self._velocity.clamp(-_CO2_CLIP, _CO2_CLIP)
        self._outer_step(outer_gradient)
        self._last_move_norm.copy_(self._outer_lr * outer_gradient.norm())

    def common_state(self) -> dict[str, Tensor]:
        return super().common_state() | {"last_move": self._last_move_norm}

    def own_state(self) -> dict[str, Tensor]:
        return super().own_state() | {"first_step": self._first_step_norm}


class _OverlappedMethod(LocalUpdateMethod):
    policy_class: type[_OverlappedRounds]

    def make_local_policy(self, replica: Replica, shared: Tensor) -> SyncPolicy:
        settings = self.settings
        feedback = settings.make_feedback(replica.layout, shared.device)
        return self.policy_class(replica, shared, feedback, settings.every, settings.outer_lr, settings.outer_momentum)


class EagerMethod(_OverlappedMethod):
    label = "eager updates"
    state_copies = 6
    policy_class = Eager


class Co2Method(_OverlappedMethod):
    label = "CO2 updates"
    state_copies = 3
    policy_class = Co2


SYNC_METHODS = {"eager": EagerMethod, "co2": Co2Method}
