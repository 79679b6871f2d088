"""What the benchmarks of fleets share: a small model, and islands that can be started and signalled one by one."""

import contextlib
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import harness
import psutil
import torch
from harness import Record
from transformers import AutoModelForCausalLM

from atoll.models.loading.presets import byte_tokenizer, preset_config

sys.path.append(str(harness.HERE.parent / "tests"))
from faults import machine
from namespaces import Network, slow_link
from processes import Process, as_flags, free_address, lines, on_host

__all__ = [
    "Forked",
    "Machines",
    "Network",
    "free_address",
    "largest_difference",
    "lines",
    "machine",
    "on_host",
    "slow_link",
    "wait_for",
    "write_model",
]
PORT = 29400
TOKEN = "a secret for benchmarks"
ENDLESS = {"steps": 10**6, "warmup": 0, "schedule": "constant", "dtype": "float32"}
"""With these, a run can be stopped at any step and compared with one of that length, to fp32's rounding."""


def write_model(preset: str, folder: Path) -> Path:
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(preset_config(preset)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def wait_for(condition: Callable[[], object], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.25)
    return True


def largest_difference(found: Sequence[Record], reference: Sequence[Record]) -> float:
    """Between two runs' losses, relative, over the steps that both have. Their rows must be the same."""
    pairs = list(zip(found, reference, strict=False))
    if any((ours["step"], ours["tokens"]) != (theirs["step"], theirs["tokens"]) for ours, theirs in pairs):
        raise SystemExit("A step is missing, doubled, or has other rows than in the undisturbed run.")
    return max(abs(ours["loss"] / theirs["loss"] - 1) for ours, theirs in pairs)


class Machines(contextlib.AbstractContextManager):
    """One command on each host. All are killed at the end."""

    def __init__(self, network: Network, folder: Path) -> None:
        self.network = network
        self.folder = folder
        self.running: dict[int, subprocess.Popen[bytes]] = {}
        self._env = harness.environment(threads=1) | {
            "ATOLL_TOKEN": TOKEN,
            "GLOO_SOCKET_IFNAME": "eth0",
        }

    def out(self, host: int) -> Path:
        return self.folder / str(host)

    def start(self, host: int, command: Sequence[str], prefix: Sequence[str] = ()) -> None:
        """`prefix` runs outside the host's namespace."""
        with (self.folder / f"output{host}.log").open("ab") as log:
            self.running[host] = subprocess.Popen(
                [*prefix, *self.network.command(host, command)], stdout=log, stderr=log, env=self._env
            )

    def signal(self, host: int, number: int) -> None:
        """To all the processes of that host, as a fault of the machine would be."""
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.running[host].pid)
            for process in [parent, *parent.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        if number == signal.SIGKILL:
            self.running.pop(host).wait()

    def __exit__(self, *_: object) -> None:
        for host in list(self.running):
            self.signal(host, signal.SIGKILL)


class Forked(contextlib.AbstractContextManager):
    """Islands of one thread that start in milliseconds, and can be given cues. All are killed at the end."""

    def __init__(
        self,
        scratch: Path,
        options: Record,
        cues: Sequence[Sequence[Callable[[], None]]],
        own: Sequence[Record] = (),
        address: str | None = None,
    ) -> None:
        """There is an island for each list of `cues`. The first gets the `options`, and each its `own`."""
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        address = address or free_address()
        self.out = self.folder / "0"
        self.processes = []
        for index, prepare in enumerate(cues):
            flags = {"join": address} if index else options | {"listen": address, "min_islands": len(cues)}
            flags |= {"out": self.folder / str(index), "name": f"i{index}", "threads": 1, **(own[index] if own else {})}
            environment = {"ATOLL_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": ""}
            self.processes.append(
                Process(["train", *as_flags(flags)], self.folder / f"log{index}", prepare, environment)
            )

    def wait(self, enough: Callable[[], object] = lambda: False) -> harness.Run:
        """Until the first island has ended, or it is `enough`."""
        first = self.processes[0]
        wait_for(
            lambda: (
                enough() or any(island.process.exitcode for island in self.processes) or not first.process.is_alive()
            ),
            7200,
        )
        for island in self.processes:
            if island.process.exitcode:
                raise SystemExit(f"An island exited with {island.process.exitcode}:\n{island.errors[-3000:]}")
        return harness.Run.read(self.out)

    def __exit__(self, *_: object) -> None:
        for island in self.processes:
            island.process.kill()
            island.process.join()
