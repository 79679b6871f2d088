"""Throughput beside one busy process, and on a quiet machine.

`train`: tokens a second of a preset. `serve`: one client's decoded tokens a second, and then prefill's.
"Always spinning" is the default number of threads with the contention monitor switched off.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from harness import print_table, ratios, read_lines, spread
from serve_harness import ask, decode_rate, noise, run_parts, servers, whole_seconds

from atoll.core import device
from atoll.training.learner import Learner

# serve_harness has put the tests' helpers on the path.
from processes import Process, as_flags  # isort: skip


def never_adapt() -> None:
    device.adapt_to_load = lambda *_, **__: None


CONTESTANTS = {"default": ([], None), "--threads 1": ([], 1), "always spinning": ([never_adapt], None)}
"""What the process calls first, and its --threads."""
BASELINES = {"busy": "--threads 1", "quiet": "always spinning"}
BATCH = 8
SEQ_LEN = 256
TURN_S = 0.7
Measure = Callable[[list[str]], dict[str, dict[str, float]]]
"""One run of the named contestants. It gives each one's tokens a second, by kind of work."""


@contextmanager
def busy_process() -> Iterator[None]:
    # In its own session, as another program would be: Linux shares the cores out by session first.
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"], start_new_session=True) as process:
        try:
            yield
        finally:
            process.kill()


def compare(args: argparse.Namespace, measure: Measure) -> None:
    rows = []
    for machine in args.machines:
        baseline = args.baseline or BASELINES[machine]
        with busy_process() if machine == "busy" else nullcontext():
            runs = [measure(["default", baseline][:: -1 if repeat % 2 else 1]) for repeat in range(args.repeats)]
        for work in runs[0]["default"]:
            own = [run["default"][work] for run in runs]
            other = [run[baseline][work] for run in runs]
            rows.append([work, machine, spread(own, "{:,.0f}"), baseline, spread(other, "{:,.0f}"), ratios(own, other)])
    print_table(["", "machine", "default, tokens/s", "baseline", "its tokens/s", "ratio"], rows)


def take_turns(log: Path) -> None:
    """The process stops itself after each turn of whole steps, and logs how many it did in what time."""
    commit = Learner.commit
    turn = {"steps": 0, "began": time.monotonic()}

    def commit_and_stop(*arguments: Any) -> float:
        norm = commit(*arguments)
        turn["steps"] += 1
        seconds = time.monotonic() - turn["began"]
        if seconds >= TURN_S and turn["steps"] > 1:
            with log.open("a") as file:
                print(json.dumps({"steps": turn["steps"], "seconds": seconds}), file=file)
            os.kill(os.getpid(), signal.SIGSTOP)
            turn.update(steps=0, began=time.monotonic())
        return norm

    Learner.commit = commit_and_stop


def finish_turn(run: Process) -> None:
    while True:
        time.sleep(0.1)  # Rarely, so that this process is no load of its own.
        if not run.process.is_alive():
            raise SystemExit(run.errors)
        if run.is_stopped:
            return


def train(args: argparse.Namespace, work: Path) -> None:
    """The two runs take short turns, since a shared core's speed drifts by more than they differ."""

    def measure(names: list[str]) -> dict[str, dict[str, float]]:
        runs = {}
        with ExitStack() as stack:
            for name in names:
                prepare, threads = CONTESTANTS[name]
                folder = Path(tempfile.mkdtemp(dir=work))
                options = {"model": args.preset, "dtype": args.dtype, "threads": threads, "out": folder / "run"}
                flags = as_flags(options | {"batch": BATCH, "seq_len": SEQ_LEN, "steps": 400})
                run = Process(["train", *flags], folder / "log", [*prepare, partial(take_turns, folder / "turns")])
                stack.callback(run.process.join)
                stack.callback(run.process.kill)
                finish_turn(run)  # The first turn loads and warms up, and is not counted.
                runs[name] = run
            deadline = time.monotonic() + 2 * args.seconds
            while time.monotonic() < deadline:
                for run in runs.values():
                    run.signal(signal.SIGCONT)
                    finish_turn(run)
        rates = {}
        for name, run in runs.items():
            turns = read_lines(run.log.with_name("turns"))[1:]
            steps_per_s = sum(turn["steps"] for turn in turns) / sum(turn["seconds"] for turn in turns)
            rates[name] = {"train": steps_per_s * BATCH * SEQ_LEN}
        return rates

    compare(args, measure)


def serve(args: argparse.Namespace, _work: Path) -> None:
    def measure(name: str) -> dict[str, float]:
        prepare, threads = CONTESTANTS[name]
        with servers() as start:
            server = start(prepare, model=args.model, dtype=args.dtype, threads=threads).ready()
            warm_up = decode_rate(ask(server, [(0, noise(16), 24)]))
            decode = decode_rate(ask(server, [(0, noise(16), max(8, round(warm_up * args.seconds)))]))
            return {"serve, decode": decode, "serve, prefill": 512 / whole_seconds(ask(server, [(0, noise(512), 1)]))}

    compare(args, lambda names: {name: measure(name) for name in names})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--machines", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--baseline", choices=BASELINES.values(), help="compare with this one on every machine")
    parser.add_argument("--preset", default="small", help="the model that is trained; --model is served")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--seconds", type=float, default=4, help="of each timing")
    run_parts(parser, train, serve)
