"""`--layout`: how many ranks an island has along each parallel dimension."""

import math
import re
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass

from atoll.core.errors import UserError

MAX_PROCESSES = 2**17
_EXAMPLE = "as in fsdp=2,tp=2"


@dataclass(frozen=True)
class Degrees:
    """The degrees of data, fully sharded, tensor, pipeline, context and expert parallelism."""

    dp: int = 1
    fsdp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "Degrees":
        found: dict[str, int] = {}
        normalized = re.sub(r"\s*=\s*", "=", (text or "").lower())
        for item in re.findall(r"[^,;\s]+", normalized):
            match = re.fullmatch(r"(dp|fsdp|tp|pp|cp|ep)=0*([1-9][0-9]{0,8})", item)
            if not match:
                raise UserError(
                    f"--layout cannot hold {item[:40]!r}. Give dp, fsdp, tp, pp, cp or ep a whole number from 1, "
                    f"{_EXAMPLE}."
                )
            if match[1] in found:
                raise UserError(f"--layout gives {match[1]} twice. Give each once, {_EXAMPLE}.")
            found[match[1]] = int(match[2])
        degrees = cls(**found)
        if degrees.size > MAX_PROCESSES:
            raise UserError(f"--layout {degrees} has {degrees.size:,} processes, and the limit is {MAX_PROCESSES:,}.")
        return degrees

    @property
    def size(self) -> int:
        return self.groups * self.tp * self.pp

    @property
    def sharers(self) -> int:
        """How many ranks can shard one copy of the weights."""
        return self.fsdp * self.cp * self.ep

    @property
    def groups(self) -> int:
        """How many groups of ranks have tokens of their own."""
        return self.dp * self.sharers

    def __str__(self) -> str:
        return ",".join(f"{key}={degree}" for key, degree in asdict(self).items() if degree > 1) or "dp=1"

    def others(self, size: int) -> list["Degrees"]:
        """Every layout of `size` ranks that adds no `cp` or `ep`, the nearest first. Of two as near, the one that
        shards more.
        """

        def distance(other: Degrees) -> tuple[float, int]:
            pairs = zip(astuple(self), astuple(other), strict=True)
            return round(sum(abs(math.log(ours / theirs)) for ours, theirs in pairs), 9), -other.fsdp

        keys = [key for key, degree in asdict(self).items() if degree > 1 or key not in ("cp", "ep")]
        layouts = (dict(zip(keys, factors, strict=True)) for factors in _factorizations(size, len(keys)))
        return sorted((Degrees(**layout) for layout in layouts), key=distance)


def is_auto(layout: str | None) -> bool:
    return (layout or "").strip().lower() == "auto"


def _factorizations(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    for factor in range(1, number + 1):
        if number % factor == 0:
            yield from ((factor, *rest) for rest in _factorizations(number // factor, count - 1))
