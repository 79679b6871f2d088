"""Parses and formats `HOST:PORT` addresses, and listens on them."""

import errno
import ipaddress
import socket
from urllib.parse import urlsplit

import psutil

from atoll.core.errors import UserError

_EVERY_INTERFACE = ("0.0.0.0", "::")
_LOCAL_BRIDGES = ("docker", "br-", "veth", "virbr", "cni", "podman", "lxc", "lxd", "vmnet", "vboxnet", "bridge")
_TUNNELS = ("tun", "tap", "wg", "tailscale", "utun", "zt")


def split(address: str, flag: str, default_port: int | None = None) -> tuple[str, int]:
    """`HOST:PORT` as a pair. An IPv6 host goes in brackets."""
    try:
        parts = urlsplit(f"//{address}")
        port = default_port if parts.port is None else parts.port
        if parts.hostname and port is not None and parts.netloc == address and "@" not in address:
            parts.hostname.encode("idna")
            return parts.hostname, port
    except ValueError:
        pass
    raise UserError(f"{flag} {address!r} is not an address. Write HOST:PORT, such as 192.168.1.5:7600 or [::1]:7600.")


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def as_seen_from(address: str, host: str) -> str:
    """An address as the island at `host` gave it. Every interface, and loopback, mean that island's machine."""
    own_host, port = split(address, "An island's address")
    is_relative = own_host in _EVERY_INTERFACE or (is_loopback(own_host) and not is_loopback(host))
    return join(host, port) if is_relative else address


def for_other_machines(address: str) -> str:
    """A listener's address as a joiner would type it. For every interface, that is the likeliest: LAN before VPN."""
    host, port = split(address, "--listen")
    if host not in _EVERY_INTERFACE:
        return address
    ranked = _ranked_hosts(host)
    return join(ranked[0][1], port) if ranked else address


def hosts_for_other_machines(bound_host: str) -> list[str]:
    """The addresses at which other machines may reach a listener that is bound to this one, the likeliest first."""
    if bound_host not in _EVERY_INTERFACE:
        return [] if is_loopback(bound_host) else [bound_host]
    return [host for (is_down, is_local, _), host in _ranked_hosts(bound_host) if not (is_down or is_local)]


def is_absolute(address: str) -> bool:
    """Whether it means the same on every machine, as loopback and every interface do not."""
    host, _ = split(address, "An island's address")
    return not (host in _EVERY_INTERFACE or is_loopback(host))


def _ranked_hosts(every_interface: str) -> list[tuple[tuple[bool, bool, bool], str]]:
    """This machine's addresses in that family, each after whether it is down, local to the machine, or a tunnel."""
    family = socket.AF_INET6 if every_interface == "::" else socket.AF_INET
    interface_stats = psutil.net_if_stats()
    candidates = []
    for interface, entries in psutil.net_if_addrs().items():
        is_down = interface in interface_stats and not interface_stats[interface].isup
        for entry in entries:
            if entry.family == family:
                ip = ipaddress.ip_address(entry.address)
                is_local = ip.is_loopback or ip.is_link_local or interface.startswith(_LOCAL_BRIDGES)
                preference = (is_down, is_local, interface.startswith(_TUNNELS))
                candidates.append((preference, entry.address))
    return sorted(candidates, key=lambda candidate: candidate[0])


def is_loopback(host: str) -> bool:
    """Names are not resolved: what a name means here says nothing of what it means on another machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_own(host: str) -> bool:
    """Whether `host` is an address of this machine, as opposed to that of a router in front of it."""
    try:
        family, _, _, _, target = socket.getaddrinfo(host, 0, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family) as probe:
            probe.bind(target)
    except OSError:
        return False
    return True


def listen_on(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, _, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        _refuse_own_name_on_loopback(host, str(target[0]), port, flag)
        return socket.create_server(target, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"Port {port} on {host} is taken. Choose another port with {flag}.") from None
        raise UserError(
            f"Cannot listen on {join(host, port)}: {error.strerror}. Give {flag} an address of this machine."
        ) from None


def _refuse_own_name_on_loopback(host: str, resolved: str, port: int, flag: str) -> None:
    """Debian and Ubuntu map a machine's name to 127.0.1.1. Whoever gives that name expects other machines to call."""
    short_name = socket.gethostname().partition(".")[0].lower()
    if is_loopback(resolved) and not is_loopback(host) and host.partition(".")[0] == short_name:
        raise UserError(
            f"On this machine, {host} resolves to {resolved}, which no other machine can reach. "
            f"Give {flag} 0.0.0.0:{port} or an IP address of this machine, or 127.0.0.1:{port} to stay local."
        )
