"""What the options of parallelism mean, as far as that can be told without the model."""

import re

from atoll.config import combinations
from atoll.config.layout import Degrees
from atoll.config.options import flag
from atoll.config.sections import ParallelismOptions
from atoll.core.errors import UserError

LAYOUT_OPTIONS = tuple(combinations.DIMENSION_OF)
_ZEROPP_FEATURES = ("weights", "secondary", "gradients")


def check_options(options: ParallelismOptions) -> Degrees:
    """The degrees of `--layout`, if the other options suit them."""
    return check_degrees(options, Degrees.parse(options.layout))


def check_degrees(options: ParallelismOptions, degrees: Degrees) -> Degrees:
    for given, dimension in meaningless(options, degrees).items():
        raise UserError(f"{given} has no meaning without {dimension} in --layout, as in --layout {dimension}=2.")
    combinations.check(combinations.PARALLELISM, options, degrees)
    if options.cp_method == "ulysses-ring" and all(degrees.cp % size for size in range(2, degrees.cp)):
        raise UserError("--cp-method ulysses-ring needs a cp with two factors, such as cp=4. Use ring or ulysses.")
    # These two refuse what they cannot parse.
    shards(options, degrees)
    zeropp(options)
    return degrees


def meaningless(options: ParallelismOptions, degrees: Degrees) -> dict[str, str]:
    """The flags that were given for a dimension which these `degrees` lack, each with that dimension."""
    found = {}
    for option, dimension in combinations.DIMENSION_OF.items():
        value = getattr(options, option)
        if value == getattr(ParallelismOptions, option):
            continue
        degree = degrees.sharers if dimension == "fsdp" else getattr(degrees, dimension)
        if degree == 1:
            found[flag(f"no_{option}" if value is False else option)] = dimension
    return found


def shards(options: ParallelismOptions, degrees: Degrees) -> tuple[int, int]:
    """Over how many ranks the weights and the gradients are sharded."""
    size = degrees.sharers
    if not options.shard_degrees:
        stage = options.zero or (3 if degrees.fsdp > 1 else 1)
        weight_shards = size if stage == 3 else 1
        gradient_shards = size if stage >= 2 else 1
        return weight_shards, gradient_shards
    match numbers(options.shard_degrees):
        case weight_shards, gradient_shards if gradient_shards % weight_shards == 0 and size % gradient_shards == 0:
            if any(count % degrees.ep and degrees.ep % count for count in (weight_shards, gradient_shards)):
                raise UserError(f"Each of --shard-degrees must divide ep={degrees.ep}, or be a multiple of it.")
            return weight_shards, gradient_shards
    whole = f"fsdp={size}" if size == degrees.fsdp else f"fsdp x cp x ep = {size}"
    raise UserError(
        f"--shard-degrees cannot be {options.shard_degrees}. Give those of the weights and of the gradients, "
        f"as in 1,{size}: the first must divide the second, and that {whole}."
    )


def zeropp(options: ParallelismOptions) -> frozenset[str]:
    """The features of ZeRO++ that are on."""
    names = frozenset(re.findall(r"[^,\s]+", (options.zeropp or "").lower()))
    unknown = names - {*_ZEROPP_FEATURES, "all"}
    if unknown:
        raise UserError(f"--zeropp has no part {min(unknown)!r}. Give all, or some of {','.join(_ZEROPP_FEATURES)}.")
    return frozenset(_ZEROPP_FEATURES) if "all" in names else names


def numbers(text: str) -> tuple[int, ...]:
    """The numbers in a list such as 2,8. Empty, unless all are whole numbers from 1."""
    items = re.findall(r"[^,\s]+", text)
    return tuple(map(int, items)) if all(re.fullmatch(r"[1-9][0-9]{0,8}", item) for item in items) else ()
