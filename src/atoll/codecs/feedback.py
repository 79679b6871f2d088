"""Error feedback: a memory around any codec, so that what it misses in one message is made up for in later ones.

Only `merge` changes the memory, so a message that a fault drops leaves no trace. One may be in flight at a time.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from atoll.codecs.base import Codec, append_scalar, split_scalars


class NoFeedback:
    """The interface of error feedback, and its trivial case, which remembers nothing."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    def encode(self, values: Tensor) -> Tensor:
        """May overwrite `values`."""
        return self.codec.encode(values)

    def merge(self, payloads: Sequence[Tensor], own_index: int, out: Tensor) -> Tensor:
        """Set `out` to the sum of what the payloads stand for. `own_index` locates this island's, or is -1."""
        self.codec.decode(payloads).add_to(out.zero_(), [1.0] * len(payloads))
        return out

    def restart(self) -> None:
        """Every island calls this before its next message, if the members have changed since the last one."""

    def common_state(self) -> dict[str, Tensor]:
        return {}

    def own_state(self) -> dict[str, Tensor]:
        return {f"codec/{name}": tensor for name, tensor in self.codec.state().items()}


class ErrorFeedback(NoFeedback):
    """Classic error feedback. It sends c = C(g + e), and keeps e = decay x (g + e - c)."""

    def __init__(self, codec: Codec, like: Tensor, decay: float) -> None:
        super().__init__(codec)
        self._decay = decay
        self._error = torch.zeros_like(like)
        self._input = torch.zeros_like(like)

    def encode(self, values: Tensor) -> Tensor:
        return self.codec.encode(torch.add(values, self._error, out=self._input))

    def merge(self, payloads: Sequence[Tensor], own_index: int, out: Tensor) -> Tensor:
        if own_index >= 0:
            self.codec.decode([payloads[own_index]]).add_to(self._error.copy_(self._input), [-1.0])
            self._error.mul_(self._decay)
        return super().merge(payloads, own_index, out)

    def own_state(self) -> dict[str, Tensor]:
        return super().own_state() | {"error": self._error, "input": self._input}


class Ef21(NoFeedback):
    """EF21. It sends c = C(g - h), keeps h = h + c, and applies the sum of the islands' h.

    That sum is kept whole, so one island's part cannot be taken out of it. After a change of islands all start again
    from zero, and their messages say so.
    """

    def __init__(self, codec: Codec, like: Tensor) -> None:
        super().__init__(codec)
        self._tracker = torch.zeros_like(like)
        self._total = torch.zeros_like(like)
        self._restarting = like.new_zeros(())
        self._sent_restart = like.new_zeros(())

    def encode(self, values: Tensor) -> Tensor:
        self._sent_restart.copy_(self._restarting)
        return append_scalar(self.codec.encode(self._to_compress(values)), self._restarting.item())

    def merge(self, payloads: Sequence[Tensor], own_index: int, out: Tensor) -> Tensor:
        payloads, restarts = split_scalars(payloads)
        if any(restarts):
            self._total.zero_()
            self._tracker.zero_()
        if own_index >= 0:
            self._absorb_own(payloads[own_index])
            self._restarting.sub_(self._sent_restart)
        self.codec.decode(payloads).add_to(self._total, [1.0] * len(payloads))
        return out.copy_(self._total)

    def restart(self) -> None:
        self._restarting.fill_(1)
        self._sent_restart.zero_()  # A message in flight is still the old islands'.

    def common_state(self) -> dict[str, Tensor]:
        return {"total": self._total}

    def own_state(self) -> dict[str, Tensor]:
        flags = {"restarting": self._restarting, "sent_restart": self._sent_restart}
        return super().own_state() | {"tracker": self._tracker} | flags

    def _to_compress(self, values: Tensor) -> Tensor:
        return values if self._restarting else values.sub_(self._tracker)

    def _absorb_own(self, payload: Tensor) -> None:
        self.codec.decode([payload]).add_to(self._tracker, [1.0])


class EControl(Ef21):
    """EF21 with an error that is fed back weakly: c = C(strength x e + g - h), then e = e + g - h - c."""

    def __init__(self, codec: Codec, like: Tensor, strength: float) -> None:
        super().__init__(codec, like)
        self._strength = strength
        self._error = torch.zeros_like(like)
        self._input = torch.zeros_like(like)

    def own_state(self) -> dict[str, Tensor]:
        return super().own_state() | {"error": self._error, "input": self._input}

    def _to_compress(self, values: Tensor) -> Tensor:
        self._input.copy_(super()._to_compress(values))
        return torch.add(self._input, self._error, alpha=self._strength, out=values)

    def _absorb_own(self, payload: Tensor) -> None:
        super()._absorb_own(payload)
        self.codec.decode([payload]).add_to(self._error.add_(self._input), [-1.0])
