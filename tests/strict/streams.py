"""Streams and events.

Ops are computed as soon as they are launched. A stream only keeps track of what a real one would guarantee: which work
comes before which, and how much of it the host has waited for.
"""

import time
import warnings
from functools import cache

from strict import threads
from strict.counts import count_launch, count_sync
from strict.memory import allocation_of, device_at
from strict.races import span_of
from strict.settings import settings

completion_hooks = []
"""Called whenever the host learns that more work has finished."""
captures = []
"""The CUDA graphs that are being captured."""
sync_debug_mode = "default"

_all_streams = []


class Stream:
    """Stands for both `torch.Stream` and `torch.cuda.Stream`."""

    def __init__(self, device=None, priority=0):
        threads.initialize()
        self.device_index = threads.device_index(device)
        self.device = device_at(self.device_index)
        self.priority = priority
        self.stream_id = len(_all_streams)
        self.position = 0
        """The number of launches so far."""
        self.completed = 0
        """The number of launches that the host knows to have finished."""
        self.capture = None
        self.freed_in_use = []
        self._waited_for = {}
        self._futures = ()
        _all_streams.append(self)

    def launch(self, name, run, accesses, num_launches=1):
        """Call `run` now, or record it if a graph is being captured. `accesses` holds (allocation, span) pairs."""
        if self.capture:
            self.capture.record(name, run, accesses)
            return None
        self.wait_for_futures()
        self.advance(name, accesses)
        if num_launches:
            count_launch(name, num_launches)
        return run()

    def advance(self, name, accesses):
        self.position += 1
        for allocation, span in accesses:
            allocation.accesses.add(self, span, name)

    def enqueue(self, future, reads=(), writes=()):
        """Queue work that another thread does, such as a collective. All that follows it waits until it is done."""
        accesses = [(allocation_of(tensor), span_of(tensor, False)) for tensor in reads]
        accesses += [(allocation_of(tensor), span_of(tensor, True)) for tensor in writes]
        self.advance("a collective", accesses)
        self._futures = (*self.pending(), future)

    def pending(self):
        return _unfinished(self._futures)

    def wait_for_futures(self):
        if self._futures:
            _wait(self._futures)
            self._futures = self.pending()

    def follows(self, other, position):
        """Whether this stream's next launch comes after that launch of `other`."""
        return other is self or position <= max(other.completed, self._waited_for.get(other, 0))

    def wait_event(self, event):
        if event.capture in captures:
            event.capture.join(self)
        for other, position in event.positions.items():
            self._waited_for[other] = max(position, self._waited_for.get(other, 0))
        if event.futures:
            self._futures = (*self.pending(), *event.futures)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def positions(self):
        """For each stream, its last launch that this stream's next one comes after."""
        return self._waited_for | {self: self.position}

    def query(self):
        return self.record_event().query()

    def synchronize(self, cause="synchronize"):
        note_sync(cause)
        self.wait_for_futures()
        _complete(self.positions())

    def is_capturing(self):
        return self.capture is not None

    def __enter__(self):
        state = threads.thread_state()
        state.outer.append((state.device_index, current_stream(self.device_index)))
        set_stream(self)
        return self

    def __exit__(self, *_):
        state = threads.thread_state()
        index, stream = state.outer.pop()
        set_stream(stream)
        state.device_index = index


class Event:
    """Stands for both `torch.Event` and `torch.cuda.Event`."""

    def __init__(self, device=None, *, enable_timing=False, blocking=False, interprocess=False):
        self.device = None
        self.positions = {}
        self.futures = ()
        self.capture = None
        self._enable_timing = enable_timing
        self._recorded_at = None

    def record(self, stream=None):
        stream = stream or current_stream()
        if self.device not in (None, stream.device):
            raise RuntimeError(f"Event device {self.device} does not match recording stream's device {stream.device}.")
        self.device = stream.device
        self.positions = stream.positions()
        self.futures = stream.pending()
        self.capture = stream.capture
        self._recorded_at = time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        _refuse_during_capture("a query")
        if _unfinished(self.futures):
            return False
        _complete(self.positions)
        return True

    def synchronize(self):
        if self.positions:
            note_sync("event")
            _wait(self.futures)
            _complete(self.positions)

    def elapsed_time(self, end):
        if not (self._enable_timing and end._enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if any(position > stream.completed for stream, position in end.positions.items()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end._recorded_at - self._recorded_at) * 1000


@cache
def _default_stream(index):
    return Stream(index)


def default_stream(device=None):
    return _default_stream(threads.device_index(device))


def current_stream(device=None):
    index = threads.device_index(device)
    return threads.thread_state().streams.get(index) or _default_stream(index)


def stream_for_op(index):
    """The current stream of a device, if this thread may use it."""
    threads.initialize()
    if settings().kind == "mps":
        threads.check_mps_thread()
    return threads.thread_state().streams.get(index) or _default_stream(index)


def set_stream(stream):
    state = threads.thread_state()
    state.device_index = stream.device_index
    state.streams[stream.device_index] = stream


def record_stream(tensor, stream):
    allocation_of(tensor).accesses.recorded_streams += (stream,)


def synchronize(device=None):
    index = stream_for_op(threads.device_index(device)).device_index
    note_sync("synchronize")
    for stream in _all_streams:
        if stream.device_index == index:
            stream.wait_for_futures()
            _complete(stream.positions())


def settle():
    """Finish what a test has left in flight."""
    for stream in _all_streams:
        stream._futures = ()
    _complete({stream: stream.position for stream in _all_streams})


def note_sync(cause):
    _refuse_during_capture(f"a host sync ({cause})")
    count_sync(cause)
    # CUDA's debug mode does not see events or `torch.cuda.synchronize`.
    if sync_debug_mode != "default" and cause not in ("event", "synchronize"):
        if sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


def _refuse_during_capture(what):
    for capture in captures:
        if capture.forbids_syncs_here():
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {what}")


def _wait(futures):
    for future in futures:
        future.exception()  # Failed work is no error of the stream's.


def _unfinished(futures):
    return tuple(future for future in futures if not future.done())


def _complete(positions):
    for stream, position in positions.items():
        stream.completed = max(stream.completed, position)
    for hook in completion_hooks:
        hook()
