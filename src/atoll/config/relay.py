"""The options of `relay`."""

import dataclasses
from typing import Annotated, ClassVar

from pydantic import Field
from pydantic.dataclasses import dataclass

from atoll.config.options import STRICT, Text

_Connections = Annotated[int, Field(gt=0, le=10**6)]
_Mbit = Annotated[float, Field(ge=0.1, le=10**6)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RelayOptions:
    title: ClassVar[str] = "Relay"

    listen: Text | None = None
    """HOST:PORT on which to accept machines. All must be able to reach it. Port 0 takes any free one."""
    max_connections: _Connections = 960
    """The most open connections. Further ones are refused. Two islands that meet here need about six."""
    max_host_connections: _Connections = 256
    """The most open connections from one address, which all machines behind one router share."""
    connection_rate: Annotated[float, Field(ge=0.2, le=10**6)] = 50.0
    """The most new connections a second from one address, after a burst of five seconds' worth."""
    max_mbit: _Mbit = 1000.0
    """The most Mbit/s that the relay forwards in all. Above that, senders are slowed down."""
    max_host_mbit: _Mbit = 200.0
    """The most Mbit/s that the relay forwards from one address."""
    json: bool = False
    """Print the address as one JSON object, once the relay listens."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class RelayConfig(RelayOptions):
    """The options of `atoll relay`."""
