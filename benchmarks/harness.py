"""What the benchmarks share: starting contestants, reading their run folders, and keeping and printing results."""

import argparse
import contextlib
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
Record = dict[str, Any]


def add_common_flags(parser: argparse.ArgumentParser, contestants: Sequence[str], default: Sequence[str]) -> None:
    parser.add_argument("--only", nargs="+", choices=contestants, default=list(default), help="contestants to run")
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each timing")
    parser.add_argument("--seed", type=int, default=0, help="the same for every contestant and repeat")
    parser.add_argument("--out", type=Path, default=HERE / "results", help="folder for the JSON and the plots")
    parser.add_argument("--resume", action="store_true", help="keep the measurements that are already in --out")
    parser.add_argument("--redo", nargs="+", choices=contestants, default=[], help="resume, but measure these again")


def python(module: str, *words: str, **flags: object) -> list[str]:
    """The command that runs a module; `seq_len=8` becomes `--seq-len 8`, and None leaves a flag out."""
    pairs = [(f"--{name.replace('_', '-')}", str(value)) for name, value in flags.items() if value is not None]
    return [sys.executable, "-m", module, *words, *(word for pair in pairs for word in pair)]


def environment(threads: int) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    # Hiding the GPU keeps every contestant on the CPU that the results name.
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}


def run_together(
    commands: Sequence[Sequence[str]],
    logs: Path,
    env: Mapping[str, str],
    *,
    until: Callable[[], bool] = lambda: False,
    timeout_s: float = 3600,
) -> int:
    """Run the commands side by side until all end, or `until()` holds.

    Returns the largest peak memory in bytes. Linux starts a child's peak at its parent's, so keep the caller small.
    """
    logs.mkdir(parents=True, exist_ok=True)
    running: dict[subprocess.Popen[bytes], Path] = {}
    peak_bytes = 0
    deadline = time.monotonic() + timeout_s
    try:
        for index, command in enumerate(commands):
            log = logs / f"output{index}.log"
            with log.open("wb") as stream:
                running[subprocess.Popen(command, stdout=stream, stderr=stream, env=env, process_group=0)] = log
        while running and not until():
            time.sleep(0.25)
            for process, log in list(running.items()):
                pid, status, usage = os.wait4(process.pid, os.WNOHANG)
                if pid:
                    process.returncode = os.waitstatus_to_exitcode(status)
                    peak_bytes = max(peak_bytes, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
                    del running[process]
                if process.returncode or time.monotonic() > deadline:
                    how = f"exited with {process.returncode}" if process.returncode else f"ran past {timeout_s} s"
                    raise SystemExit(f"{process.args} {how}:\n{log.read_text(errors='replace')[-3000:]}")
    finally:
        for process in running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return peak_bytes


def read_lines(path: Path) -> list[Record]:
    # What follows the last newline is still being written.
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@dataclass(frozen=True)
class Run:
    """A run folder. The peers write the same files as atoll, so one clock times them all."""

    steps: list[Record]
    evaluations: list[Record]
    events: list[Record]

    @classmethod
    def read(cls, folder: Path) -> "Run":
        lines = read_lines(folder / "metrics.jsonl")
        steps = [line for line in lines if "tokens" in line and "eval_loss" not in line]
        return cls(steps, [line for line in lines if "eval_loss" in line], read_lines(folder / "events.jsonl"))

    def time_of(self, kind: str) -> float | None:
        return next((event["time"] for event in self.events if event["kind"] == kind), None)

    def seconds_to(self, step: int) -> float:
        """Training time to the end of `step`: without evaluations, and with the final merge if it is the last."""
        if step == 0:
            return 0.0
        finished = self.time_of("finished") if step == self.steps[-1]["step"] else None
        end = finished or next(line["time"] for line in self.steps if line["step"] == step)
        evaluating = sum(line["seconds"] for line in self.evaluations if 0 < line["step"] < step)
        started = self.time_of("started")
        assert started is not None
        return end - started - evaluating

    def curve(self) -> list[Record]:
        losses = {line["step"]: line["eval_loss"] for line in self.evaluations}
        return [{"step": step, "seconds": self.seconds_to(step), "loss": loss} for step, loss in losses.items()]


def time_to_target(curve: Iterable[Record], target: float) -> float:
    """The time of the first evaluation at or below the target. A miss is infinite, as in AlgoPerf."""
    return next((point["seconds"] for point in curve if point["loss"] <= target), float("inf"))


def machine() -> Record:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.split(":", 1)[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    packages = {name: version(name) for name in ("torch", "transformers", "trl", "torchft") if find_spec(name)}
    return {"cpu": cpu, "cores": os.cpu_count(), **packages}


class Results:
    """Measurements by key, saved after each one."""

    def __init__(self, path: Path, settings: Record, *, resume: bool, redo: Sequence[str] = ()) -> None:
        self.path = path
        self.header = {"machine": machine(), "settings": settings}
        self.records: list[Record] = []
        if (resume or redo) and path.exists():
            saved = json.loads(path.read_text())
            if any(saved[name] != value for name, value in self.header.items()):
                raise SystemExit(f"{path} comes from another machine or other settings. Give another --out.")
            self.records = [record for record in saved["records"] if record["contestant"] not in redo]

    def select(self, **key: object) -> list[Record]:
        return [record for record in self.records if key.items() <= record.items()]

    def once(self, measure: Callable[[], Record], **key: object) -> Record:
        """The measurement under this key, taken now unless it is already here."""
        if not self.select(**key):
            print(time.strftime("%H:%M:%S"), *(f"{k}={v}" for k, v in key.items()), file=sys.stderr, flush=True)
            self.records.append({**key, **measure()})
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_suffix(".partial")
            draft.write_text(json.dumps({**self.header, "records": self.records}, indent=1))
            draft.replace(self.path)
        return self.select(**key)[0]

    def caption(self) -> str:
        about = dict(self.header["machine"])
        cpu = f"{about.pop('cpu')}, {about.pop('cores')} cores"
        return f"{cpu}; {', '.join(f'{name} {release}' for name, release in about.items())}"


def median(records: Iterable[Record], field: str) -> float:
    return statistics.median(record[field] for record in records)


def spread(values: Iterable[float], style: str) -> str:
    """The median, then the range in brackets where there are several values."""
    ordered = sorted(values)
    middle, low, high = (
        "never" if value == float("inf") else style.format(value)
        for value in (statistics.median(ordered), ordered[0], ordered[-1])
    )
    return f"{middle} ({low} to {high})" if len(ordered) > 1 else middle


def rate(steps: Sequence[Record]) -> float:
    """Tokens a second, without the first step."""
    return (steps[-1]["tokens"] - steps[0]["tokens"]) / (steps[-1]["time"] - steps[0]["time"])


def ratios(above: Sequence[float], below: Sequence[float]) -> str:
    return spread((a / b for a, b in zip(above, below, strict=True)), "{:.2f}x")


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (head, ["---"] * len(head), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


@contextlib.contextmanager
def control_group(limit_bytes: int) -> Iterator[list[str]]:
    """Words to put before a command, so that its memory and its cached files share this limit."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" not in own:
        yield ["systemd-run", "--quiet", "--scope", f"--property=MemoryMax={limit_bytes}"]
        return
    (group := Path(f"/sys/fs/cgroup/memory{own['memory']}/atoll-{uuid.uuid4().hex}")).mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(limit_bytes))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()
