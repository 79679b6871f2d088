"""Each thread's current device and streams, and which threads and processes may use the device."""

import ctypes
import os
import threading
from dataclasses import dataclass, field

import torch

from strict.settings import NAME, change_hooks, settings

_local = threading.local()
_initialized_in = None
"""The id of the process that first used the device."""
_mps_thread = None
_raise_pending_error = ctypes.pythonapi.PyErr_Occurred
"""ctypes raises whatever Python error is set when a function of `pythonapi` returns."""


@dataclass
class ThreadState:
    thread: threading.Thread
    device_index: int = 0
    streams: dict = field(default_factory=dict)
    """The current stream of each device, where it is not the default one."""
    outer: list = field(default_factory=list)
    """The device and stream to go back to, for each open `with stream` block."""
    backward_error: BaseException | None = None


class DeviceGuard(torch._C._acc.DeviceGuard):
    """An exception in backward unwinds autograd's stream guards, whose destructors call this with the error still set.

    That would end the process. So the error is taken from Python here, and raised again for backward's caller.
    """

    def type_(self):
        try:
            _raise_pending_error()
        except BaseException as error:
            thread_state().backward_error = error
        return torch._C._autograd.DeviceType.PrivateUse1


def thread_state():
    """Autograd's device thread acts for the thread that called backward."""
    if torch._C._is_key_in_tls(NAME):
        return torch._C._get_obj_in_tls(NAME)
    if not hasattr(_local, "state"):
        _local.state = ThreadState(threading.current_thread())
    return _local.state


def is_initialized():
    return _initialized_in == os.getpid()


def is_in_bad_fork():
    return _initialized_in not in (None, os.getpid())


def initialize():
    global _initialized_in
    if _initialized_in is None:
        _initialized_in = os.getpid()
    elif _initialized_in != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess: its parent had already used the device.")


def check_mps_thread():
    """MPS has one command buffer for the process, and two threads that encode into it can abort the process."""
    global _mps_thread
    thread = thread_state().thread
    if _mps_thread is None or not _mps_thread.is_alive():
        _mps_thread = thread
    if thread is not _mps_thread:
        raise RuntimeError(f"MPS is not thread-safe: {thread.name} ran a device op, and so has {_mps_thread.name}.")


def device_index(device=None):
    """The index that an int, a string or a `torch.device` names. By default, the thread's current device."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is None:
        index = thread_state().device_index
    if index and not 0 <= index < settings().num_devices:
        raise RuntimeError(f"CUDA error: invalid device ordinal {index}")
    return index


def exchange_device(device):
    """Make `device` current, and return the index that was."""
    initialize()
    state = thread_state()
    previous = state.device_index
    state.device_index = device_index(device)
    return previous


def _forget_previous_gpu():
    global _mps_thread
    _mps_thread = None
    state = thread_state()
    if state.device_index >= settings().num_devices:
        state.device_index = 0


def install(only_first_device_in_use):
    run_backward = torch.autograd._engine_run_backward

    def run_backward_with_its_error(*args, **kwargs):
        state = thread_state()
        try:
            return run_backward(*args, **kwargs)
        except BaseException:
            if state.backward_error:
                raise state.backward_error from None
            raise
        finally:
            state.backward_error = None

    def run_backward_for_caller(*args, **kwargs):
        if torch._C._is_key_in_tls(NAME):
            return run_backward_with_its_error(*args, **kwargs)
        # Autograd copies this thread-local store to its device thread.
        torch._C._stash_obj_in_tls(NAME, thread_state())
        # It has a thread for device 0 alone, since a backend written in Python cannot report more devices to it.
        has_thread = torch.autograd.is_multithreading_enabled() and only_first_device_in_use()
        try:
            with torch.autograd.set_multithreading_enabled(has_thread):
                return run_backward_with_its_error(*args, **kwargs)
        finally:
            torch._C._remove_obj_from_tls(NAME)

    torch.autograd._engine_run_backward = run_backward_for_caller
    change_hooks.append(_forget_previous_gpu)
