"""All-reduces gradients across islands in buckets, overlapped with the backward pass."""

from collections.abc import Callable

from torch import Tensor

from atoll.core.flat_index import FlatIndex
from atoll.net.collectives.link import Link, Pending

_MIN_VALUES = 2**18
_MAX_VALUES = 25 * 2**18


def plan_buckets(layout: FlatIndex) -> list[list[str]]:
    """Runs of adjacent tensors, last ones first: that is about the order in which backward finishes them."""
    target_size = min(max(layout.size // 8, _MIN_VALUES), _MAX_VALUES)
    buckets: list[list[str]] = []
    filled = target_size
    for name, span in reversed(layout.spans.items()):
        # A large tensor starts a bucket, so that the small ones before it do not wait for it.
        if filled >= target_size or span.stop - span.start >= target_size:
            buckets.append([])
            filled = 0
        buckets[-1].append(name)
        filled += span.stop - span.start
    return buckets


def bucket_span(bucket: list[str], layout: FlatIndex) -> slice:
    return slice(layout.spans[bucket[-1]].start, layout.spans[bucket[0]].stop)


def _split(span: slice) -> list[slice]:
    """A memory-mapped gradient is resident while it is all-reduced, and one tensor can outweigh many blocks."""
    size = 2 * _MAX_VALUES
    return [slice(start, min(start + size, span.stop)) for start in range(span.start, span.stop, size)]


class GradientBuckets:
    """Buckets are slices of the flat gradient, so nothing is copied. Every island sends them in the same order."""

    def __init__(self, link: Link, layout: FlatIndex, gradients: Tensor, before_send: Callable[[slice], None]) -> None:
        self._link = link
        self._gradients = gradients
        self._before_send = before_send
        pieces = [(bucket, span) for bucket in plan_buckets(layout) for span in _split(bucket_span(bucket, layout))]
        self._names = [bucket for bucket, _ in pieces]
        self._spans = [span for _, span in pieces]
        self._ready: set[str] = set()
        self._sent: list[Pending[Tensor]] = []

    def ready(self, name: str) -> None:
        """This tensor's gradient is complete."""
        self._ready.add(name)
        while len(self._sent) < len(self._names) and self._ready.issuperset(self._names[len(self._sent)]):
            self._sent.append(self._send(self._spans[len(self._sent)]))

    def send_rest(self) -> list[Pending[Tensor]]:
        """End the step. Tensors that backward never reached, such as an idle expert, hold zeros and go now."""
        sent = self._sent + [self._send(span) for span in self._spans[len(self._sent) :]]
        self._ready = set()
        self._sent = []
        return sent

    def _send(self, span: slice) -> Pending[Tensor]:
        self._before_send(span)
        return self._link.all_reduce(self._gradients[span])
