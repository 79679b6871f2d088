"""The peers that a listener has admitted, each under a name of its own."""

import itertools
import threading
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from atoll.core.errors import UserError

T = TypeVar("T")


class Roster(Generic[T]):
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._members: dict[str, T] = {}

    @property
    def members(self) -> list[T]:
        """In the order of their arrival."""
        with self._lock:
            return list(self._members.values())

    def admit(self, wish: str, make: Callable[[str], T], may_rename: bool = True, reserved: Collection[str] = ()) -> T:
        """Add the member that `make` builds from its name. A name that is taken gets a number, or is refused."""
        with self._lock:
            taken = {*self._members, *reserved}
            if wish in taken and not may_rename:
                raise UserError(f"The run already has an island named {wish!r}. Choose another with --name.")
            numbered = (f"{wish}-{number}" for number in itertools.count(2))
            name = next(free for free in itertools.chain([wish], numbered) if free not in taken)
            self._members[name] = make(name)
            return self._members[name]

    def remove(self, name: str) -> None:
        with self._lock:
            self._members.pop(name, None)
