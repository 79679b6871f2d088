"""What the flags around `--layout` mean, before there is a model."""

import re

from atoll.config.layout import Degrees
from atoll.config.options import flag
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError

_NEEDS = {
    "fsdp": ("zero", "shard_degrees", "zeropp"),
    "tp": ("overlap", "sequence_parallel"),
    "pp": ("pipeline", "pipeline_chunks", "stages", "spread_vocabulary"),
    "cp": ("cp_method", "cp_states", "split_rows"),
    "ep": ("expert_chunks", "hot_experts"),
}
LAYOUT_OPTIONS = tuple(option for options in _NEEDS.values() for option in options)
_ZEROPP = ("weights", "secondary", "gradients")


def check_options(config: TrainConfig) -> Degrees:
    """All that can be told without the model."""
    return check_degrees(config, Degrees.parse(config.layout))


def check_degrees(config: TrainConfig, degrees: Degrees) -> Degrees:
    for given, key in meaningless(config, degrees).items():
        raise UserError(f"{given} has no meaning without {key} in --layout, as in --layout {key}=2.")
    if degrees.size == 1 and config.micro_batches:
        raise UserError("--micro-batches has no meaning without --layout. One process goes by --micro-tokens.")
    if config.pipeline_chunks and config.pipeline not in ("interleaved", "breadth-first"):
        raise UserError("--pipeline-chunks has no meaning without --pipeline interleaved or breadth-first.")
    if config.overlap == "tiles" and not config.sequence_parallel:
        raise UserError(
            "--overlap tiles needs split tokens. Leave out --no-sequence-parallel, or use --overlap halves."
        )
    if config.overlap == "halves" and degrees.cp * degrees.ep > 1:
        raise UserError("--overlap halves does not work with cp or ep. Use --overlap tiles, or leave it out.")
    if config.cp_method == "ulysses-ring" and all(degrees.cp % size for size in range(2, degrees.cp)):
        raise UserError("--cp-method ulysses-ring needs a cp with two factors, such as cp=4. Use ring or ulysses.")
    shards(config, degrees), zeropp(config)
    return degrees


def meaningless(config: TrainConfig, degrees: Degrees) -> dict[str, str]:
    """The flags that were given for a dimension which these `degrees` lack, each with that dimension."""
    return {
        flag(f"no_{option}" if value is False else option): key
        for key, options in _NEEDS.items()
        for option in options
        if getattr(degrees, "sharers" if key == "fsdp" else key) == 1
        and (value := getattr(config, option)) != getattr(TrainConfig, option)
    }


def shards(config: TrainConfig, degrees: Degrees) -> tuple[int, int]:
    """Over how many processes the weights and the gradients are cut."""
    size = degrees.sharers
    ep = degrees.ep
    if not config.shard_degrees:
        zero = config.zero or (3 if degrees.fsdp > 1 else 1)
        return size if zero == 3 else 1, size if zero > 1 else 1
    match numbers(config.shard_degrees):
        case weights, gradients if gradients % weights == 0 and size % gradients == 0:
            if any(count % ep and ep % count for count in (weights, gradients)):
                raise UserError(f"Each of --shard-degrees must divide ep={ep}, or be a multiple of it.")
            return weights, gradients
    whole = f"fsdp={size}" if size == degrees.fsdp else f"fsdp x cp x ep = {size}"
    raise UserError(
        f"--shard-degrees cannot be {config.shard_degrees}. Give those of the weights and of the gradients, "
        f"as in 1,{size}: the first must divide the second, and that {whole}."
    )


def zeropp(config: TrainConfig) -> frozenset[str]:
    names = frozenset(re.findall(r"[^,\s]+", (config.zeropp or "").lower()))
    if unknown := names - {*_ZEROPP, "all"}:
        raise UserError(f"--zeropp has no part {min(unknown)!r}. Give all, or some of {','.join(_ZEROPP)}.")
    return frozenset(_ZEROPP) if "all" in names else names


def numbers(text: str) -> tuple[int, ...]:
    """Empty, unless all are whole numbers from 1."""
    items = re.findall(r"[^,\s]+", text)
    return tuple(map(int, items)) if all(re.fullmatch(r"[1-9][0-9]{0,8}", item) for item in items) else ()
