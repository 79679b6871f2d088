"""Copies to, from and between devices.

Only a non-blocking copy with pinned memory is asynchronous. Until the host has waited for it, the target of such a
download holds poison, and the source of such an upload must not change.
"""

import threading
from dataclasses import dataclass

import torch

from strict import memory, pinned, streams
from strict.counts import count_download, count_launch, count_upload
from strict.races import extent_bytes, is_dense, span_of
from strict.settings import NAME, settings

_lock = threading.RLock()
_in_flight = []
_set_item = torch.Tensor.__setitem__


@dataclass(eq=False)
class _Transfer:
    stream: streams.Stream
    position: int
    host: torch.Tensor
    values: torch.Tensor
    is_download: bool

    def overlaps(self, host):
        start = max(host.data_ptr(), self.host.data_ptr())
        return start < min(host.data_ptr() + extent_bytes(host), self.host.data_ptr() + extent_bytes(self.host))

    def finish(self):
        _in_flight.remove(self)
        if self.is_download:
            self.host.copy_(self.values)
        elif not torch.equal(_as_bytes(self.host), _as_bytes(self.values)):
            raise RuntimeError("A race: pinned memory was changed before its non-blocking upload was known to be done.")


def _as_bytes(host):
    return host.contiguous().view(-1).view(torch.uint8)


def _finish_completed():
    if _in_flight:
        with _lock, memory.on_host():
            for transfer in list(_in_flight):
                if transfer.position <= transfer.stream.completed:
                    transfer.finish()


def _assign(target, source):
    if not source.is_meta:
        target.copy_(source)
    else:
        memory.fill_harmlessly(target)


def _start_download(stream, target, source):
    with _lock:
        for earlier in [each for each in _in_flight if not each.is_download and each.overlaps(target)]:
            if not stream.follows(earlier.stream, earlier.position):
                raise RuntimeError("A race between streams: a download writes pinned memory that an upload reads.")
            earlier.finish()
        values = torch.empty_like(target)
        _assign(values, source)
        memory.poison(target)
        _in_flight.append(_Transfer(stream, stream.position, target, values, is_download=True))


def _start_upload(stream, target, source):
    with _lock:
        downloads = [each for each in _in_flight if each.is_download and each.overlaps(source)]
        # The device sees the downloads that come before this upload, though the host does not yet.
        for download in downloads:
            if stream.follows(download.stream, download.position):
                download.host.copy_(download.values)
        target.copy_(source)
        for download in downloads:
            memory.poison(download.host)
        if not downloads and not target.is_meta:
            _in_flight.append(_Transfer(stream, stream.position, source, source.clone(), is_download=False))


def _copy_with_host(on_device, host, is_download, non_blocking):
    allocation = memory.allocation_of(on_device)
    alias = allocation.alias(on_device)
    index = allocation.index
    target, source = (host, alias) if is_download else (alias, host)
    name = "download" if is_download else "upload"
    same_layout = is_dense(host) and host.stride() == alias.stride()
    # Other layouts go through a temporary in pageable memory.
    is_async = non_blocking and pinned.is_pinned(host) and (same_layout or host.is_contiguous())
    # A blocking copy converts on the host, and a non-blocking one on the device.
    num_bytes = alias.numel() * (host if non_blocking else alias).itemsize
    needs_kernel = not (same_layout or alias.is_contiguous()) or (non_blocking and host.dtype != alias.dtype)

    def run():
        (count_download if is_download else count_upload)(num_bytes)
        if is_async:
            (_start_download if is_download else _start_upload)(streams.current_stream(index), target, source)
        else:
            _assign(target, source)

    stream = streams.stream_for_op(index)
    is_staged = non_blocking and not is_download
    if is_staged and not is_async:
        # The driver may wait for the stream here, but does not promise to.
        streams.note_sync("pageable upload")
    elif not is_async:
        stream.synchronize(name)
    stream.launch(name, run, [(allocation, span_of(on_device, not is_download))], num_launches=0)
    if not is_async and not is_staged:
        stream.completed = stream.position
    if needs_kernel and not stream.capture:
        count_launch("copy_")


def _copy_on_devices(source, target):
    source_allocation = memory.allocation_of(source)
    target_allocation = memory.allocation_of(target)
    source_alias = source_allocation.alias(source)
    target_alias = target_allocation.alias(target)
    accesses = [(source_allocation, span_of(source, False)), (target_allocation, span_of(target, True))]
    stream = streams.stream_for_op(source_allocation.index)
    target_stream = streams.stream_for_op(target_allocation.index)
    if target_stream is not stream:
        stream.wait_stream(target_stream)
    stream.launch("copy_", lambda: _assign(target_alias, source_alias), accesses)
    if target_stream is not stream:
        target_stream.wait_stream(stream)


def copy_from(source, target, non_blocking=False):
    with memory.on_host():
        if not target.numel():
            return target
        if source.is_cpu:
            _copy_with_host(target, source, is_download=False, non_blocking=non_blocking)
        elif target.is_cpu:
            _copy_with_host(source, target, is_download=True, non_blocking=non_blocking)
        else:
            _copy_on_devices(source, target)
    return target


def to_copy(tensor, **options):
    """`tensor.to("cpu", non_blocking=True)` allocates pinned memory."""
    device = options.get("device")
    if not (options.get("non_blocking") and device and device.type == "cpu"):
        return torch.ops.aten._to_copy.default.redispatch(memory.CPU_KEYS, tensor, **options)
    target = pinned.pin(torch.empty_like(tensor, dtype=options.get("dtype"), device="cpu"))
    return copy_from(tensor, target, non_blocking=True)


def set_item(tensor, index, value):
    """For CUDA alone, torch wraps a number in a CPU tensor, which some forms of indexing then upload."""
    if type(value) in (bool, int, float) and tensor.device.type == NAME and settings().kind == "cuda":
        value = torch.tensor(value, dtype=tensor.dtype, device="cpu")
    _set_item(tensor, index, value)


def install(library):
    library.impl("_copy_from", copy_from, "PrivateUse1")
    library.impl("_to_copy", to_copy, "PrivateUse1")
    torch.Tensor.__setitem__ = set_item
    streams.completion_hooks.append(_finish_completed)
