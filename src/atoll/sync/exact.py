"""Every step is the step that one process would take."""

from collections.abc import Sequence

from torch import Tensor


class Exact:
    """A `SyncPolicy` that shares gradients, and so has no weights to send."""

    shares_gradients = True
    delay = 0
    shared: Tensor | None = None

    def send(self, step: int, unmerged: Sequence[Tensor]) -> Tensor | None:
        return None

    def merge(self, step: int, payloads: Sequence[Tensor], own: int) -> None:
        raise AssertionError("Nothing was sent.")

    def state(self) -> dict[str, Tensor]:
        return {}
