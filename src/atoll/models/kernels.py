"""To be removed once `parallel/` and the sharded executor import from `atoll.kernels`."""

from typing import TYPE_CHECKING, Any, TypeAlias

from atoll.kernels.select import select_backend

if TYPE_CHECKING:
    Kernels: TypeAlias = Any
else:
    Kernels = select_backend
