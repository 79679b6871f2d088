"""Announces a listener on the local network by multicast DNS, and finds the one that has a given token.

An announcement holds a random name, the addresses and the port, and a tag: an HMAC of those and of the verb, keyed by
the stretched token. So it says nothing about the run, and a joiner calls only listeners that know its token.
"""

import hmac
import ipaddress
import os
import queue
import secrets
import socket
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NamedTuple

import psutil

from atoll.core.errors import UserError, describe
from atoll.net import address as addresses
from atoll.net.transport.listener import OnEvent
from atoll.net.transport.token import stretched
from atoll.net.waiting import start

if TYPE_CHECKING:
    from zeroconf import Zeroconf

SERVICE_TYPE = "_atoll._tcp.local."
_MAX_HOSTS = 5
"""What fits in one entry of a TXT record."""
_SETTLE_S = 1.5
"""How long others may take to answer after the first match. A responder repeats itself at most once a second."""
_RESOLVE_MS = 1000


class LanRecord(NamedTuple):
    name: str
    hosts: tuple[str, ...]
    port: int
    is_first: bool
    """Whether that machine started the run."""

    def properties(self, token: str, verb: str) -> dict[str, str]:
        """The entries of the TXT record."""
        return {"hosts": ",".join(self.hosts), "first": str(int(self.is_first)), "tag": self._tag(token, verb)}

    @classmethod
    def read(
        cls, name: str, port: int, properties: Mapping[bytes, bytes | None], token: str, verb: str
    ) -> "LanRecord | None":
        """None unless a listener with this token and verb made it."""
        hosts = (properties.get(b"hosts") or b"").decode(errors="replace").split(",")
        record = cls(name, tuple(hosts), port, properties.get(b"first") == b"1")
        is_authentic = hmac.compare_digest(properties.get(b"tag") or b"", record._tag(token, verb).encode())
        return record if is_authentic else None

    def _tag(self, token: str, verb: str) -> str:
        text = f"announcement of {verb} {self.name} {','.join(self.hosts)} {self.port} {int(self.is_first)}"
        return hmac.digest(stretched(token).encode(), text.encode(errors="replace"), "sha256")[:16].hex()


class LanAnnouncement:
    """Announces a listener until `close`, unless it is on loopback or `ATOLL_ANNOUNCE` is 0."""

    def __init__(self, bound: tuple[str, int], token: str, verb: str, is_first: bool, report: OnEvent) -> None:
        self._report = report
        hosts = addresses.hosts_for_other_machines(bound[0])[:_MAX_HOSTS] if is_announcing_on() else []
        record = LanRecord(secrets.token_hex(8), tuple(hosts), bound[1], is_first)
        # The tag is made here, so that stretching the token takes its memory before the model does.
        properties = record.properties(token, verb) if hosts else {}
        self._responder = start(lambda: self._announce(record, properties))

    def close(self) -> None:
        if responder := self._responder.result():
            responder.close()

    def _announce(self, record: LanRecord, properties: dict[str, str]) -> "Zeroconf | None":
        interfaces = _multicast_sources(record.hosts)
        if not interfaces:
            return None
        import zeroconf

        service = zeroconf.ServiceInfo(
            SERVICE_TYPE,
            f"{record.name}.{SERVICE_TYPE}",
            record.port,
            properties=properties,
            server=f"{record.name}.local.",
            parsed_addresses=list(record.hosts),
        )
        responder = None
        try:
            responder = zeroconf.Zeroconf(interfaces)
            # The name is random, so there is no need to probe for another service that has it.
            responder.register_service(service, cooperating_responders=True)
        except zeroconf.EventLoopBlocked:
            pass  # This process is busy. The registration goes on without being waited for.
        except (OSError, zeroconf.Error) as error:
            self._report("warning", f"--join lan will not find this machine: {describe(error)}.")
        return responder


class LanSearch(NamedTuple):
    address: str | None
    num_others: int
    """How many listeners were seen that have another token or verb."""


def is_announcing_on() -> bool:
    value = os.environ.get("ATOLL_ANNOUNCE") or "1"
    if value not in ("0", "1"):
        raise UserError(f"ATOLL_ANNOUNCE is {value!r}. Set it to 0 to stay unannounced on the local network, or to 1.")
    return value == "1"


def search(token: str, verb: str, timeout_s: float) -> LanSearch:
    """Look for the run with this token: for its first machine, or for any other if that is gone."""
    try:
        # On a thread of its own, since zeroconf would attach itself to the caller's event loop, as in a notebook.
        records = start(lambda: _browse(token, verb, timeout_s)).result()
    except (OSError, RuntimeError) as error:
        raise UserError(f"Cannot search the local network: {describe(error)}. Give --join HOST:PORT.") from None
    matches = [record for record in records if record]
    first_machines = sorted({_nearest_address(record) for record in matches if record.is_first})
    if len(first_machines) > 1:
        raise UserError(
            f"Several runs on the local network have this token: {', '.join(first_machines)}. "
            "Give --join the address of one."
        )
    found = first_machines or [_nearest_address(record) for record in matches]
    return LanSearch(found[0] if found else None, len(records) - len(matches))


def _browse(token: str, verb: str, timeout_s: float) -> list[LanRecord | None]:
    """One entry for each listener that was seen, which is None if it has another token or verb."""
    import zeroconf

    names: queue.SimpleQueue[str] = queue.SimpleQueue()
    records: dict[str, LanRecord | None] = {}
    deadline = time.monotonic() + timeout_s
    with closing(zeroconf.Zeroconf()) as resolver:
        browser = zeroconf.ServiceBrowser(
            resolver,
            SERVICE_TYPE,
            handlers=[lambda name, **_: names.put(name)],
            # A unicast answer would reach only one of the processes that share this machine's port 5353.
            question_type=zeroconf.DNSQuestionType.QM,
        )
        while (left_s := deadline - time.monotonic()) > 0:
            with suppress(queue.Empty, zeroconf.Error):
                name = names.get(timeout=left_s)
                service = resolver.get_service_info(SERVICE_TYPE, name, _RESOLVE_MS, zeroconf.DNSQuestionType.QM)
                if not service:
                    records.pop(name, None)
                    continue
                instance = name.removesuffix(f".{SERVICE_TYPE}")
                records[name] = LanRecord.read(instance, service.port or 0, service.properties, token, verb)
                if records[name]:
                    deadline = min(deadline, time.monotonic() + _SETTLE_S)
        browser.cancel()
    return list(records.values())


def _multicast_sources(hosts: tuple[str, ...]) -> list[str]:
    """An IPv4 address of each interface that has one of these hosts."""
    sources = []
    for entries in psutil.net_if_addrs().values():
        if any(entry.address in hosts for entry in entries):
            sources += [entry.address for entry in entries if entry.family == socket.AF_INET][:1]
    return sources


def _nearest_address(record: LanRecord) -> str:
    """Of a listener's addresses, one in a subnet of this machine if there is any."""
    subnets = [
        ipaddress.IPv4Network((entry.address, entry.netmask), strict=False)
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family == socket.AF_INET and entry.netmask
    ]
    near = (host for host in record.hosts if any(ipaddress.ip_address(host) in subnet for subnet in subnets))
    return addresses.join(next(near, record.hosts[0]), record.port)
