"""Which members of a generation do what. Outside a pool, all do everything."""

from collections.abc import Sequence
from dataclasses import dataclass

from atoll.net.collectives.link import Link


@dataclass(frozen=True)
class Roles:
    link: Link
    """Joins all members."""
    replica_link: Link
    """Joins those that hold the same weights as this island."""
    sample_ranks: Sequence[int]
    """Those that share out the samples. In a pool, they are the holders of the first stage."""
    generating_ranks: Sequence[int]
    """Those that generate with the trained weights. A pool's stages send theirs to them."""

    @classmethod
    def of_replicas(cls, link: Link) -> "Roles":
        return cls(link, link, range(link.size), range(link.size))

    @property
    def sample_index(self) -> int | None:
        """This island's place among the `sample_ranks`."""
        return self.sample_ranks.index(self.link.rank) if self.link.rank in self.sample_ranks else None
