"""How large a step's micro-batches are, and how many, where memory is no limit."""

from atoll.config.layout import Degrees

# On a CPU, a micro-batch of a few hundred tokens is as fast as any. A small model needs more, to outweigh Python.
_CPU_MICRO_BATCH_BYTES = 660 * 2**20
_MIN_CPU_TOKENS = 512
_MAX_CPU_TOKENS = 2048
ACCELERATOR_TOKENS = 16384
_MICRO_BATCHES_PER_RANK = 4
"""The bubble of a 1F1B pipeline is then at most a fifth of a step."""


def micro_batch_tokens(is_cpu: bool, is_sharded: bool, bytes_per_token: float, saves_memory: bool = False) -> int:
    if not is_cpu:
        return ACCELERATOR_TOKENS
    if is_sharded:
        return _MAX_CPU_TOKENS  # Each micro-batch has collectives to pay for.
    tokens = max(int(_CPU_MICRO_BATCH_BYTES // bytes_per_token), _MIN_CPU_TOKENS)
    return min(tokens // 2 if saves_memory else tokens, _MAX_CPU_TOKENS)


def wanted_micro_batches(degrees: Degrees, asked: int | None) -> int:
    return asked or (_MICRO_BATCHES_PER_RANK * degrees.pp if degrees.pp > 1 else 1)
