"""The other islands of `probe --islands`. Each is a child process that runs this module and joins the probe."""

import sys
import time
from pathlib import Path

from atoll.core.errors import AtollError
from atoll.probe.allocation import DeviceAllocation
from atoll.probe.session import ProbeSession
from atoll.runtime.oom import require_memory_for
from atoll.runtime.parent_pipe import ParentPipe
from atoll.runtime.supervisor import ChildExit, Supervisor

_JOIN_TIMEOUT_S = 120.0


class LocalIslands:
    def __init__(self, session: ProbeSession) -> None:
        self._session = session
        self._supervisor = Supervisor[str](new_session=True)
        self._deadline = time.monotonic() + _JOIN_TIMEOUT_S

    def start(self, coordinator_address: str, own_name: str, host: str | None = None) -> None:
        """Start the islands, which are named after this one. `host` is where they listen, if that is known."""
        session = self._session
        allocation = session.allocation
        require_memory_for(allocation.num_islands - 1, f"--islands {allocation.num_islands}")
        for index in range(1, allocation.num_islands):
            name = f"island-{index}" if own_name == "island-0" else f"{own_name[:60]}-{index}"
            start_message = {
                "name": name,
                "index": index,
                "num_islands": allocation.num_islands,
                "device": allocation.device_name,
                "threads": allocation.threads,
                "folder": str(allocation.folder),
                "machine": session.machine,
                "token": session.token,
                "coordinator_address": coordinator_address,
                "host": host,
                "relay": session.relay,
            }
            self._supervisor.start(name, __name__, start_message)

    def check(self, alone: bool) -> None:
        """Call it while the probe waits for islands. If this machine is `alone`, only these can be late."""
        event = self._supervisor.poll(timeout_s=0)
        if isinstance(event, ChildExit):
            raise AtollError(f"Local island {event.key} {event.description} before the probe began.")
        if alone and time.monotonic() > self._deadline:
            raise AtollError(f"The local islands have not all joined in {_JOIN_TIMEOUT_S:g} s. Try fewer --islands.")

    def close(self) -> None:
        self._supervisor.close()


def main() -> None:
    message = ParentPipe().start_message
    allocation = DeviceAllocation(
        Path(message["folder"]), message["device"], message["threads"], message["index"], message["num_islands"]
    )
    session = ProbeSession(
        allocation,
        message["name"],
        may_rename=True,
        machine=message["machine"],
        token=message["token"] or None,
        report=lambda *_, **__: None,
        relay=message["relay"],
    )
    try:
        session.join([message["coordinator_address"]], None, lambda *_: None, message["host"])
    except AtollError as error:
        sys.exit(error.exit_code)  # The coordinator says what became of this island.


if __name__ == "__main__":
    main()
