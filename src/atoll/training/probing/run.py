"""`probe`, from options to a result."""

import secrets
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from atoll.core.device import use_threads
from atoll.core.text import printable
from atoll.diagnose.probe.advice import advise
from atoll.diagnose.probe.bench import Bench
from atoll.diagnose.probe.disk import find_folder
from atoll.diagnose.probe.findings import diagnose
from atoll.diagnose.probe.results import Island, Result
from atoll.diagnose.probe.session import Session, from_this_machine
from atoll.net import address as addresses
from atoll.net.contact import default_name
from atoll.net.membership import new_id
from atoll.net.messages import check_island_name
from atoll.net.transport.token import given_token, listener_token
from atoll.training.probing.config import ProbeConfig
from atoll.training.probing.siblings import Siblings


def probe(config: ProbeConfig) -> Result:
    is_open = config.listen or config.join
    name = check_island_name(config.name or ("island-0" if config.islands > 1 and not is_open else default_name()))
    bench = Bench(find_folder(config.out or "."), config.threads, 0, config.islands)
    token = given_token()
    if not is_open and config.islands == 1:
        conclude = _adviser(config)
        return conclude(diagnose([Island(name, new_id(), bench.measure())], [], [], {}))
    with ExitStack() as stack:
        listener = None
        if not config.join:
            host, port = addresses.split(config.listen or "127.0.0.1:0", "--listen")
            listener = stack.enter_context(addresses.listen_on(host, port, "--listen"))
            token = _announce(config, listener)
        session = Session(bench, name, not config.name, new_id(), token, _say)
        siblings = stack.enter_context(closing(Siblings(session)))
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


def _join(config: ProbeConfig, session: Session, siblings: Siblings) -> Result:
    given = [address.strip() for address in (config.join or "").split(",")]
    for address in given:
        addresses.split(address, "--join")
    if config.advertise:
        addresses.split(config.advertise, "--advertise", default_port=0)
    if config.model:
        _say("note", "The advice is for the --model of the island that listens, not for this one's.")
    return session.join(given, config.advertise, siblings.start)


def _lead(config: ProbeConfig, session: Session, siblings: Siblings, listener: socket.socket) -> Result:
    bound = listener.getsockname()[:2]
    count = max(config.islands, config.min_islands or config.islands + bool(config.listen))
    if count > config.islands:
        _say("waiting", f"Waiting for {count} islands.")
    siblings.start(from_this_machine(addresses.join(*bound)), session.name, bound[0])
    check = partial(siblings.check, alone=count == config.islands)
    return session.lead(listener, count, config.timeout, config.all_pairs, check, partial(_adviser, config))


def _adviser(config: ProbeConfig) -> Callable[[Result], Result]:
    workload = None
    if config.model:
        from atoll.training.probing.workload import Workload  # transformers takes seconds to import.

        workload = Workload(config.as_training())

    def conclude(result: Result) -> Result:
        use_threads(config.threads, config.islands)  # The codecs are timed as an island would run them.
        fit, more = workload.fit(result) if workload else (None, [])
        return replace(result, recommendations=advise(result, config.batch, config.failure_timeout) + more, model=fit)

    return conclude
