"""Finds accesses to device memory from two streams that nothing orders.

The device computes every op at once, so a missing wait would otherwise give the right result.
"""

_MAX_SPANS = 256


class AccessLog:
    """The accesses to one allocation that may not have finished."""

    __slots__ = ("_by_stream", "home_stream", "recorded_streams")

    def __init__(self, home_stream):
        self.home_stream = home_stream
        """The caching allocator gives freed memory to the stream that allocated it, without waiting."""
        self.recorded_streams = ()
        self._by_stream = {}

    def add(self, stream, span, name):
        """`span` is the first byte, the byte past the last, and whether they are written."""
        own = self._by_stream.setdefault(stream, {})
        if len(self._by_stream) > 1:
            self._check(stream, span, name)
        if len(own) > _MAX_SPANS:
            for old, (position, _) in list(own.items()):
                if position <= stream.completed:
                    own.pop(old, None)
        own[span] = stream.position, name

    def _check(self, stream, span, name):
        start, stop, is_write = span
        for _, _, (other_start, other_stop, other_is_write), other_name in self._unordered_with(stream):
            if (is_write or other_is_write) and max(start, other_start) < min(stop, other_stop):
                raise RuntimeError(
                    f"A race between streams: {name} {'writes' if is_write else 'reads'} memory that {other_name} "
                    f"{'writes' if other_is_write else 'reads'} on another stream, with no wait between them."
                )

    def _unordered_with(self, stream):
        for other, spans in list(self._by_stream.items()):
            if other is not stream:
                for span, (position, name) in list(spans.items()):
                    if not stream.follows(other, position):
                        yield other, position, span, name

    def free(self):
        """Tell the home stream of the accesses that its next allocation could collide with."""
        home = self.home_stream
        if len(self._by_stream) > (home in self._by_stream):
            for other, position, _, name in self._unordered_with(home):
                if other not in self.recorded_streams:
                    home.freed_in_use.append((other, position, name))
        self._by_stream = {}


def check_reuse(stream):
    """Call when `stream` allocates, since it may then be given the memory that it has freed."""
    freed = stream.freed_in_use
    stream.freed_in_use = []
    for other, position, name in freed:
        if not stream.follows(other, position):
            raise RuntimeError(f"A race: a tensor was freed while {name} used it on another stream. Use record_stream.")


def span_of(tensor, is_write):
    """A tensor with gaps gets an empty span, since another stream may rightly use the gaps."""
    start = tensor.storage_offset() * tensor.itemsize
    return start, start + tensor.nbytes if is_dense(tensor) else start, is_write


def is_dense(tensor):
    return tensor.is_contiguous() or extent_bytes(tensor) == tensor.nbytes


def extent_bytes(tensor):
    """From its first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0
