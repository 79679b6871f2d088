"""Machines on a slow link or behind routers, made of network namespaces. Needs Linux, iproute2 and root."""

import functools
import itertools
import secrets
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from delay_line import delay_line

_handles = itertools.count(1)


def _run(command: str, given: str | None = None) -> None:
    subprocess.run(command.split(), input=given, check=True, capture_output=True, text=True)


def _add_namespace(name: str, cleanup: ExitStack) -> None:
    _run(f"ip netns add {name}")
    cleanup.callback(_run, f"ip netns delete {name}")
    _run(f"ip -n {name} link set lo up")


@dataclass(frozen=True)
class Network:
    """Each host has loopback and `eth0`, or also `eth1`, and no route to anything outside this network."""

    names: list[str]
    addresses: list[str]

    def address(self, host: int, path: int) -> str:
        return f"10.77.{path}.{host + 1}"

    def command(self, host: int, argv: Sequence[object]) -> list[str]:
        """`argv`, run on that host. The process keeps its id, so signals reach it."""
        return ["ip", "netns", "exec", self.names[host], *map(str, argv)]

    def ip(self, host: int, arguments: str) -> None:
        """Run `ip` on that host: `link set eth0 down` unplugs it."""
        _run(f"ip -n {self.names[host]} {arguments}")

    def split(self, hosts: Sequence[int]) -> None:
        """These hosts reach only each other, with no word to anybody. An empty list heals. Not for two hosts."""
        switch = f"{self.names[0].rpartition('-')[0]}-switch"
        for host in range(len(self.names)):
            _run(f"ip -n {switch} link set port{host} master br{int(host in hosts)}")

    def set_rate(self, mbit: float | None, hosts: Sequence[int] | None = None, path: int = 0) -> None:
        """Limit what each of the hosts sends; None lifts the limit. Open connections carry on."""
        if mbit is None:
            shape = "pfifo limit 1000"
        else:
            bytes_per_s = mbit * 1e6 / 8
            # A large burst would let a whole small exchange through at once. The queue is a home router's 100 ms.
            burst = max(3200, round(bytes_per_s * 0.002))
            queue = max(32_000, round(bytes_per_s * 0.1))
            shape = f"tbf rate {round(mbit * 1e6)}bit burst {burst} limit {queue}"
        for name in self.names if hosts is None else [self.names[host] for host in hosts]:
            # A new queue: in the old one, a packet that is larger than the new burst would block all others for ever.
            _run(f"tc -n {name} qdisc replace dev eth{path} root handle {next(_handles):x}: {shape}")

    def black_hole(self, path: int) -> None:
        """The path loses every packet, with no word to anybody. `set_rate` heals it."""
        for name in self.names:
            _run(f"tc -n {name} qdisc replace dev eth{path} root pfifo limit 0")


@contextmanager
def slow_link(mbit: float | None, hosts: int = 2, round_trip_s: float = 0.0) -> Iterator[Network]:
    """Hosts that each send at most `mbit` Mbit/s. Two may be far apart. The caller ends what it starts there."""
    prefix = f"atoll-{secrets.token_hex(4)}"
    network = Network([f"{prefix}-{i}" for i in range(hosts)], [f"10.77.0.{i + 1}" for i in range(hosts)])
    with ExitStack() as cleanup:
        for name in network.names:
            _add_namespace(name, cleanup)
        if round_trip_s:
            # The relay could not keep up with a fast link's small packets.
            cleanup.enter_context(delay_line(network.names, round_trip_s / 2, 1500 if mbit and mbit < 50 else 9000))
        elif hosts == 2:
            _run(f"ip -n {network.names[0]} link add eth0 type veth peer name eth0 netns {network.names[1]}")
        else:
            switch = f"{prefix}-switch"
            _add_namespace(switch, cleanup)
            for bridge in ("br0", "br1"):
                _run(f"ip -n {switch} link add {bridge} up type bridge")
            for i, name in enumerate(network.names):
                _run(f"ip -n {switch} link add port{i} type veth peer name eth0 netns {name}")
                _run(f"ip -n {switch} link set port{i} master br0 up")
        for name, address in zip(network.names, network.addresses, strict=True):
            _run(f"ip -n {name} address add {address}/24 dev eth0")
            _run(f"ip -n {name} link set eth0 up")
        if mbit is not None:
            network.set_rate(mbit)
        yield network


@contextmanager
def two_paths(mbit: float | None) -> Iterator[Network]:
    """Two hosts with two wires between them, each of `mbit` Mbit/s."""
    with slow_link(mbit) as network:
        network.ip(0, f"link add eth1 type veth peer name eth1 netns {network.names[1]}")
        for host in range(2):
            network.ip(host, f"address add {network.address(host, 1)}/24 dev eth1")
            network.ip(host, "link set eth1 up")
        network.set_rate(mbit, path=1)
        yield network


_ROUTER_RULES = """
table ip home {
    chain outgoing { type nat hook postrouting priority srcnat; oifname wan masquerade random; }
    chain passing { type filter hook forward priority filter; iifname wan ct state new,invalid drop; }
    chain incoming { type filter hook input priority filter; iifname wan drop; }
}
"""


@contextmanager
def behind_routers(homes: Sequence[int]) -> Iterator[Network]:
    """Host i is in the home `homes[i]`, behind a NAT router that lets no connection in. One more host is public.

    Calls to another home's addresses get no answer, as on the internet. Needs nftables.
    """
    prefix = f"atoll-{secrets.token_hex(4)}"
    names = [f"{prefix}-{i}" for i in range(len(homes) + 1)]
    network = Network(names, [*(f"10.78.{home}.{i + 2}" for i, home in enumerate(homes)), "10.77.0.1"])
    public = names[-1]
    with ExitStack() as cleanup:
        for name in names:
            _add_namespace(name, cleanup)
        _run(f"ip -n {public} link add eth0 up type bridge")
        _run(f"ip -n {public} address add {network.addresses[-1]}/24 dev eth0")
        _set_forwarding(public, False)
        for home in set(homes):
            router = f"{prefix}-router{home}"
            _add_namespace(router, cleanup)
            _run(f"ip -n {public} link add port{home} up master eth0 type veth peer name wan netns {router}")
            _run(f"ip -n {router} link set wan up")
            _run(f"ip -n {router} address add 10.77.0.{home + 2}/24 dev wan")
            _run(f"ip -n {router} route add default via {network.addresses[-1]}")
            _run(f"ip -n {router} link add lan up type bridge")
            _run(f"ip -n {router} address add 10.78.{home}.1/24 dev lan")
            _set_forwarding(router, True)
            _run(f"ip netns exec {router} nft -f /dev/stdin", _ROUTER_RULES)
        for host, home in enumerate(homes):
            router = f"{prefix}-router{home}"
            _run(f"ip -n {router} link add port{host} up master lan type veth peer name eth0 netns {names[host]}")
            network.ip(host, f"address add {network.addresses[host]}/24 dev eth0")
            network.ip(host, "link set eth0 up")
            network.ip(host, f"route add default via 10.78.{home}.1")
        yield network


def _set_forwarding(name: str, is_on: bool) -> None:
    _run(f"ip netns exec {name} tee /proc/sys/net/ipv4/ip_forward", str(int(is_on)))


@functools.cache
def nat_unavailable() -> str | None:
    """Why `behind_routers` cannot work on a machine where `slow_link` does, or None if it can."""
    if not shutil.which("nft"):
        return "needs `nft` from nftables"
    try:
        with behind_routers([0]):
            return None
    except subprocess.CalledProcessError as error:
        return f"cannot make a NAT router: {error.stderr.strip()}"


@functools.cache
def unavailable() -> str | None:
    """Why `slow_link` cannot work on this machine, or None if it can."""
    if not (shutil.which("ip") and shutil.which("tc")):
        return "needs `ip` and `tc` from iproute2"
    try:
        with slow_link(10, hosts=3):
            return None
    except subprocess.CalledProcessError as error:
        return f"cannot make shaped network namespaces: {error.stderr.strip()}"
