"""Random generators on the device. Like CUDA's, they give other numbers than the CPU's from the same seed."""

import weakref

import torch

from strict import threads
from strict.memory import device_at
from strict.settings import NAME

_SEED_MASK = 0x5BD1E995
_CpuGenerator = torch.Generator

_by_pointer = weakref.WeakValueDictionary()
"""A kernel gets a new Python object for the same generator."""
_defaults = {}
_default_seed = 0


class DeviceGenerator(_CpuGenerator):
    def __new__(cls, index):
        generator = super().__new__(cls)
        generator._index = index
        _by_pointer[generator._cdata] = generator
        return generator.manual_seed(0)

    def __init__(self, index):
        pass

    @property
    def device(self):
        return device_at(self._index)

    def manual_seed(self, seed):
        return super().manual_seed((seed % 2**64) ^ _SEED_MASK)

    def initial_seed(self):
        return super().initial_seed() ^ _SEED_MASK


class _GeneratorType(type):
    def __call__(cls, device="cpu"):
        if torch.device(device).type == NAME:
            return DeviceGenerator(threads.device_index(device))
        return _CpuGenerator(device)

    def __instancecheck__(cls, instance):
        return isinstance(instance, _CpuGenerator)


class Generator(metaclass=_GeneratorType):
    """Stands for `torch.Generator`, which a backend in Python cannot extend."""


def default_generator(device=None):
    index = threads.device_index(device)
    if index not in _defaults:
        _defaults[index] = DeviceGenerator(index).manual_seed(_default_seed)
    return _defaults[index]


def manual_seed_all(seed):
    global _default_seed
    _default_seed = seed
    for generator in _defaults.values():
        generator.manual_seed(seed)


def generator_for_op(given, index):
    if given is None:
        return default_generator(index)
    if given._cdata not in _by_pointer:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    return given
