"""A relay's limits on connections and on bytes. They do no I/O and read no clock."""

import ipaddress
from dataclasses import dataclass

_CONNECTION_BURST_S = 5.0
_BYTE_BURST_S = 0.05
_CHUNK_S = 0.01
_CHUNK_BYTES = (1 << 9, 1 << 18)
_MAX_IDLE_HOSTS = 10_000


class TokenBucket:
    """Lets `rate` units a second pass, and after a pause `burst_s` seconds' worth at once."""

    def __init__(self, rate: float, burst_s: float) -> None:
        self._rate = rate
        self._burst_s = burst_s
        self._full_at = 0.0

    def delay_s(self, amount: float, now: float) -> float:
        """How long this amount would have to wait."""
        return max(max(self._full_at - now, 0.0) + amount / self._rate - self._burst_s, 0.0)

    def reserve(self, amount: float, now: float) -> float:
        """Take the amount, and return how long it must wait. Amounts pass in the order of their reservation."""
        delay_s = self.delay_s(amount, now)
        self._full_at = max(self._full_at, now) + amount / self._rate
        return delay_s


@dataclass
class HostUsage:
    """What one address uses of the relay."""

    new_connections: TokenBucket
    sent_bytes: TokenBucket
    num_connections: int = 0


class RelayLimits:
    def __init__(
        self,
        max_connections: int,
        max_host_connections: int,
        connections_per_s: float,
        bytes_per_s: float,
        host_bytes_per_s: float,
    ) -> None:
        self.sent_bytes = TokenBucket(bytes_per_s, _BYTE_BURST_S)
        smallest, largest = _CHUNK_BYTES
        self.chunk_bytes = min(max(int(_CHUNK_S * min(bytes_per_s, host_bytes_per_s)), smallest), largest)
        """The most that a connection forwards in one turn, so that heartbeats do not wait long behind tensors."""
        self._max_connections = max_connections
        self._max_host_connections = max_host_connections
        self._connections_per_s = connections_per_s
        self._host_bytes_per_s = host_bytes_per_s
        self._num_connections = 0
        self._hosts: dict[str, HostUsage] = {}
        self._idle_hosts: dict[str, HostUsage] = {}
        """Those with no connection, oldest first. They are kept so that hanging up does not refill their buckets."""

    def admit(self, host: str, now: float) -> HostUsage:
        """Count a new connection until `release`. Raises `ConnectionRefusedError` if it is over a limit."""
        key = _subscriber(host)
        usage = self._hosts.get(key) or self._idle_hosts.get(key) or self._new_usage()
        if self._num_connections >= self._max_connections:
            raise ConnectionRefusedError(f"the relay is full (--max-connections {self._max_connections})")
        if usage.num_connections >= self._max_host_connections:
            raise ConnectionRefusedError(
                f"the relay has too many connections from this address "
                f"(--max-host-connections {self._max_host_connections})"
            )
        if usage.new_connections.delay_s(1, now):
            raise ConnectionRefusedError(
                f"this address connects to the relay too often (--connection-rate {self._connections_per_s:g})"
            )
        usage.new_connections.reserve(1, now)
        usage.num_connections += 1
        self._num_connections += 1
        self._idle_hosts.pop(key, None)
        self._hosts[key] = usage
        return usage

    def release(self, host: str) -> None:
        key = _subscriber(host)
        self._num_connections -= 1
        self._hosts[key].num_connections -= 1
        if not self._hosts[key].num_connections:
            self._idle_hosts[key] = self._hosts.pop(key)
        if len(self._idle_hosts) > _MAX_IDLE_HOSTS:
            del self._idle_hosts[next(iter(self._idle_hosts))]

    def _new_usage(self) -> HostUsage:
        return HostUsage(
            TokenBucket(self._connections_per_s, _CONNECTION_BURST_S),
            TokenBucket(self._host_bytes_per_s, _BYTE_BURST_S),
        )


def _subscriber(host: str) -> str:
    """A home has one IPv4 address, but a whole /64 of IPv6 addresses."""
    if ":" not in host:
        return host
    return str(ipaddress.IPv6Network((host.partition("%")[0], 64), strict=False))
