"""`probe`, from options to a result."""

import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from atoll.config.platforms import check_platform
from atoll.config.probe import ProbeConfig
from atoll.core.device import pick_device, use_threads
from atoll.core.text import printable
from atoll.diagnose.probe_results import ProbedIsland, ProbeResult
from atoll.net import address as addresses
from atoll.net.membership.contact import default_name
from atoll.net.membership.state_machine import new_id
from atoll.net.messages import check_island_name
from atoll.net.rendezvous import join_addresses
from atoll.net.transport.token import given_token, listener_token
from atoll.probe.advice import advise
from atoll.probe.allocation import DeviceAllocation
from atoll.probe.disk import find_folder
from atoll.probe.findings import diagnose
from atoll.probe.local_islands import LocalIslands
from atoll.probe.session import ProbeSession, from_this_machine


def probe(config: ProbeConfig) -> ProbeResult:
    check_platform("probe", config)
    is_open = config.listen or config.join
    fallback_name = "island-0" if config.islands > 1 and not is_open else default_name()
    name = check_island_name(config.name or fallback_name)
    pick_device(config.device)  # A device that is missing is the user's mistake, and no finding about the machine.
    folder = find_folder(config.out or ".")
    allocation = DeviceAllocation(folder, config.device, config.threads, index=0, num_islands=config.islands)
    token = given_token()
    if not is_open and config.islands == 1:
        add_advice = _prepare_advice(config)
        return add_advice(diagnose([ProbedIsland(name, new_id(), allocation.measure())], [], [], {}))
    with ExitStack() as stack:
        listener = None
        if not config.join:
            host, port = addresses.split(config.listen or "127.0.0.1:0", "--listen")
            listener = stack.enter_context(addresses.listen_on(host, port, "--listen"))
            token = _announce(config, listener)
        session = ProbeSession(
            allocation, name, may_rename=not config.name, machine=new_id(), token=token, report=_say, relay=config.relay
        )
        local_islands = stack.enter_context(closing(LocalIslands(session)))
        if listener:
            return _coordinate(config, session, local_islands, listener)
        return _join(config, session, local_islands)


def _announce(config: ProbeConfig, listener: socket.socket) -> str:
    """Say how to join, and return the token."""
    if not config.listen:
        return secrets.token_hex(16)  # Nobody else is meant to come in, not even from this machine.
    address = addresses.join(*listener.getsockname()[:2])
    token, how_to_join = listener_token("probe", str(Path.cwd()), address, config.relay)
    _say("listening", f"Listening on {address}.\n{how_to_join}")
    return token


def _say(_kind: str, message: str, **_details: object) -> None:
    sys.stderr.write(f"{printable(message)}\n")


def _join(config: ProbeConfig, session: ProbeSession, local_islands: LocalIslands) -> ProbeResult:
    candidates = join_addresses(config.join or "", config.relay, session.token, "probe")
    if config.advertise:
        addresses.split(config.advertise, "--advertise", default_port=0)
    if config.model:
        _say("note", "The advice is for the --model of the island that listens, not for this one's.")
    return session.join(candidates, config.advertise, local_islands.start)


def _coordinate(
    config: ProbeConfig, session: ProbeSession, local_islands: LocalIslands, listener: socket.socket
) -> ProbeResult:
    host, port = listener.getsockname()[:2]
    default_count = config.islands + 1 if config.listen else config.islands
    count = max(config.islands, config.min_islands or default_count)
    if count > config.islands:
        _say("waiting", f"Waiting for {count} islands.")
    local_islands.start(from_this_machine(addresses.join(host, port)), session.name, host)
    check = partial(local_islands.check, alone=count == config.islands)
    return session.coordinate(
        listener, count, config.timeout, config.all_pairs, check, partial(_prepare_advice, config)
    )


def _prepare_advice(config: ProbeConfig) -> Callable[[ProbeResult], ProbeResult]:
    """Read the model, if one is candidates, and return a function that adds recommendations to a result."""
    workload = None
    if config.model:
        from atoll.probe.workload import ProbeWorkload  # transformers takes seconds to import.

        workload = ProbeWorkload(config.as_training())

    def add_advice(result: ProbeResult) -> ProbeResult:
        use_threads(config.threads, config.islands)  # The codecs are timed as an island would run them.
        recommendations = advise(result, config.batch, config.failure_timeout)
        if workload is None:
            return replace(result, recommendations=recommendations)
        fit, model_advice = workload.fit(result)
        return replace(result, recommendations=recommendations + model_advice, model=fit)

    return add_advice
