"""The C kernels of another architecture, behind the interface of `NativeLibrary` so that atoll can call them."""

import ctypes
import os
import struct
import subprocess
from functools import cached_property

import torch

from atoll.core.contention import usable_threads
from atoll.kernels.cpu import library

_CALL = struct.Struct("16s9q")
_WORD = struct.Struct("q")


class EmulatedLibrary:
    """It talks to `call_server.c`. Pointers are followed into the tensors that gave them out while `watch` was on."""

    def __init__(self, command):
        environment = os.environ | {"OMP_WAIT_POLICY": "passive"}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        (self._base,) = _WORD.unpack(self._read(_WORD.size))
        self._storages = {}

    @cached_property
    def panel_outputs(self):
        return self._call("panel_outputs")

    def watch(self, monkeypatch):
        data_ptr = torch.Tensor.data_ptr

        def noting_data_ptr(tensor):
            storage = tensor.untyped_storage()
            self._storages[storage.data_ptr()] = storage  # Kept, so that no other tensor gets its address.
            return data_ptr(tensor)

        self._storages.clear()
        monkeypatch.setattr(torch.Tensor, "data_ptr", noting_data_ptr)

    def packed_bytes(self, matrix):
        return self._call("packed_bytes", matrix)

    def call(self, name, *arguments):
        assert ctypes.c_int(self._call(name, *arguments, usable_threads())).value == 1

    def close(self):
        self._process.communicate()

    def _call(self, name, *arguments):
        image = _MemoryImage(self._base, self._storages)
        words = [image.argument(argument) for argument in arguments] + [0] * (8 - len(arguments))
        self._process.stdin.write(_CALL.pack(name.encode(), len(image.content), *words) + image.content)
        self._process.stdin.flush()
        (result,) = _WORD.unpack(self._read(_WORD.size))
        image.write_back(self._read(len(image.content)))
        return result

    def _read(self, size):
        data = self._process.stdout.read(size)
        assert len(data) == size, f"The emulator ended with status {self._process.wait()}."
        return data


class _MemoryImage:
    """Copies of all that one call can reach, with the pointers changed to addresses in the other process."""

    def __init__(self, base, storages):
        self.content = bytearray()
        self._base = base
        self._storages = storages
        self._array_sizes = {}
        self._copied = {}
        """The offset in `content` and the size of each buffer, by its address in this process."""

    def argument(self, value):
        if isinstance(value, torch.Tensor):
            return self._pointer(value.data_ptr())
        if isinstance(value, ctypes.Structure):
            return self._structure(value)
        return value or 0

    def write_back(self, content):
        for address, (offset, size) in self._copied.items():
            span = slice(offset, offset + size)
            if content[span] != self.content[span]:
                ctypes.memmove(address, content[span], size)

    def _append(self, data):
        self.content += bytes(-len(self.content) % 64)
        offset = len(self.content)
        self.content += data
        return offset

    def _pointer(self, address):
        if not address:
            return 0
        sizes = self._array_sizes | {start: storage.nbytes() for start, storage in self._storages.items()}
        start, size = next((start, size) for start, size in sizes.items() if start <= address < start + size)
        if start not in self._copied:
            self._copied[start] = self._append(ctypes.string_at(start, size)), size
        return self._base + self._copied[start][0] + address - start

    def _structure(self, value):
        for array in getattr(value, "arrays", ()):
            self._array_sizes[array.buffer_info()[0]] = len(array) * array.itemsize
        whole = value._b_base_ or value  # A sublayer stands for the array from it on.
        copy = type(whole).from_buffer_copy(whole)
        self._relocate(copy)
        return self._base + self._append(bytes(copy)) + ctypes.addressof(value) - ctypes.addressof(whole)

    def _relocate(self, value):
        if isinstance(value, ctypes.Array):
            for item in value:
                self._relocate(item)
        for name, kind in getattr(value, "_fields_", ()):
            field = getattr(value, name)
            if kind is not ctypes.c_void_p:
                self._relocate(field)
            elif name == "attention" and field:
                value.attention = self._structure(library.CAttention.from_address(field))
            else:
                setattr(value, name, self._pointer(field))
