"""The pool of pages: who holds which, and which can be found again by the tokens that led to them."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

PAGE = 16
"""Tokens in a page."""


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE)


def root_key(adapter: int, cache_salt: bytes) -> bytes:
    """What stands before a sequence's first page."""
    return hashlib.sha256(adapter.to_bytes(8) + cache_salt).digest()


def page_key(before: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(before + array("q", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._untouched = 0
        self._blank: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        """Pages that have a key and no holder, the longest unused first."""
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self.total - self.num_held

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def take(self) -> int:
        """A page to write. One that has been used before comes first, since its memory is already mapped."""
        if self._blank:
            return self.hold(self._blank.pop())
        if self._untouched < self.total:
            self._untouched += 1
            return self.hold(self._untouched - 1)
        page, _ = self._idle.popitem(last=False)
        del self._by_key[self._keys.pop(page)]
        return self.hold(page)

    def name(self, page: int, key: bytes) -> None:
        if key not in self._by_key and page not in self._keys:
            self._by_key[key] = page
            self._keys[page] = key

    def forget_names(self) -> None:
        self._blank += self._idle
        for named in (self._idle, self._by_key, self._keys):
            named.clear()

    def release(self, pages: Sequence[int]) -> None:
        """The last goes first, so that a prefix outlives what follows it."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
