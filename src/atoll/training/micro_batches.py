"""How large a step's forward passes are, and how many, where memory is no limit."""

from atoll.config.layout import Degrees

# On a CPU, a pass of a few hundred tokens is as fast as any. A small model needs more, to outweigh the Python.
_CPU_PASS_BYTES = 660 * 2**20
_CPU_TOKENS = (512, 2048)
ACCELERATOR_TOKENS = 16384
_BATCHES_PER_RANK = 4
"""A pipeline of 1F1B then idles for at most a fifth of a step."""


def pass_tokens(is_cpu: bool, is_sharded: bool, bytes_per_token: float) -> int:
    if not is_cpu:
        return ACCELERATOR_TOKENS
    if is_sharded:
        return _CPU_TOKENS[1]  # Each pass has transfers to pay for.
    return min(max(int(_CPU_PASS_BYTES // bytes_per_token), _CPU_TOKENS[0]), _CPU_TOKENS[1])


def wanted_batches(degrees: Degrees, asked: int | None) -> int:
    return asked or (_BATCHES_PER_RANK * degrees.pp if degrees.pp > 1 else 1)
