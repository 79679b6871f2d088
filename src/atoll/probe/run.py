"""`probe`, from options to a result."""

import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from atoll.config.probe import ProbeConfig
from atoll.core.device import use_threads
from atoll.core.text import printable
from atoll.diagnose.probe_results import ProbedIsland, ProbeResult
from atoll.net import address as addresses
from atoll.net.membership.contact import default_name
from atoll.net.membership.state_machine import new_id
from atoll.net.messages import check_island_name
from atoll.net.transport.token import given_token, listener_token
from atoll.probe.advice import advise
from atoll.probe.allocation import DeviceAllocation
from atoll.probe.disk import find_folder
from atoll.probe.findings import diagnose
from atoll.probe.local_islands import LocalIslands
from atoll.probe.session import ProbeSession, from_this_machine


def probe(config: ProbeConfig) -> ProbeResult:
    is_open = config.listen or config.join
    name = check_island_name(config.name or ("island-0" if config.islands > 1 and not is_open else default_name()))
    bench = DeviceAllocation(find_folder(config.out or "."), config.threads, 0, config.islands)
    token = given_token()
    if not is_open and config.islands == 1:
        conclude = _adviser(config)
        return conclude(diagnose([ProbedIsland(name, new_id(), bench.measure())], [], [], {}))
    with ExitStack() as stack:
        listener = None
        if not config.join:
            host, port = addresses.split(config.listen or "127.0.0.1:0", "--listen")
            listener = stack.enter_context(addresses.listen_on(host, port, "--listen"))
            token = _announce(config, listener)
        session = ProbeSession(bench, name, not config.name, new_id(), token, _say)
        siblings = stack.enter_context(closing(LocalIslands(session)))
        return _lead(config, session, siblings, listener) if listener else _join(config, session, siblings)


def _announce(config: ProbeConfig, listener: socket.socket) -> str:
    """Say how to join, and return the token."""
    if not config.listen:
        return secrets.token_hex(16)  # Nobody else is meant to come in, not even from this machine.
    address = addresses.join(*listener.getsockname()[:2])
    token, how_to_join = listener_token("probe", str(Path.cwd()), address)
    _say("listening", f"Listening on {address}.\n{how_to_join}")
    return token


def _say(_kind: str, message: str, **_details: object) -> None:
    sys.stderr.write(f"{printable(message)}\n")


def _join(config: ProbeConfig, session: ProbeSession, siblings: LocalIslands) -> ProbeResult:
    given = [address.strip() for address in (config.join or "").split(",")]
    for address in given:
        addresses.split(address, "--join")
    if config.advertise:
        addresses.split(config.advertise, "--advertise", default_port=0)
    if config.model:
        _say("note", "The advice is for the --model of the island that listens, not for this one's.")
    return session.join(given, config.advertise, siblings.start)


def _lead(config: ProbeConfig, session: ProbeSession, siblings: LocalIslands, listener: socket.socket) -> ProbeResult:
    bound = listener.getsockname()[:2]
    count = max(config.islands, config.min_islands or config.islands + bool(config.listen))
    if count > config.islands:
        _say("waiting", f"Waiting for {count} islands.")
    siblings.start(from_this_machine(addresses.join(*bound)), session.name, bound[0])
    check = partial(siblings.check, alone=count == config.islands)
    return session.lead(listener, count, config.timeout, config.all_pairs, check, partial(_adviser, config))


def _adviser(config: ProbeConfig) -> Callable[[ProbeResult], ProbeResult]:
    workload = None
    if config.model:
        from atoll.probe.workload import ProbeWorkload  # transformers takes seconds to import.

        workload = ProbeWorkload(config.as_training())

    def conclude(result: ProbeResult) -> ProbeResult:
        use_threads(config.threads, config.islands)  # The codecs are timed as an island would run them.
        fit, more = workload.fit(result) if workload else (None, [])
        return replace(result, recommendations=advise(result, config.batch, config.failure_timeout) + more, model=fit)

    return conclude
