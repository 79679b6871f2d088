"""Throughput beside one busy process, and on a quiet machine.

`train`: tokens a second of a preset. `serve`: one client's decoded tokens a second, and then prefill's.
"Always spinning" is the default number of threads with the contention monitor switched off.
"""

import argparse
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from harness import print_table, rate, ratios, spread
from serve_harness import ask, decode_rate, noise, run_parts, servers, until, whole_seconds

from atoll.core import device

# serve_harness has put the tests' helpers on the path.
from processes import Process, as_flags, lines  # isort: skip


def never_adapt() -> None:
    device.adapt_to_load = lambda *_, **__: None


CONTESTANTS = {"default": ([], None), "--threads 1": ([], 1), "always spinning": ([never_adapt], None)}
"""What the process calls first, and its --threads."""
BASELINES = {"busy": "--threads 1", "quiet": "always spinning"}
Measure = Callable[[list[Any], int | None], dict[str, float]]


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
        rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        with busy_process() if machine == "busy" else nullcontext():
            for repeat in range(args.repeats):
                for name in ("default", baseline) if repeat % 2 else (baseline, "default"):
                    for work, tokens_per_s in measure(*CONTESTANTS[name]).items():
                        rates[work][name].append(tokens_per_s)
        for work, by_name in rates.items():
            own, other = by_name["default"], by_name[baseline]
            rows.append([work, machine, spread(own, "{:,.0f}"), baseline, spread(other, "{:,.0f}"), ratios(own, other)])
    print_table(["", "machine", "default, tokens/s", "baseline", "its tokens/s", "ratio"], rows)


def train(args: argparse.Namespace, work: Path) -> None:
    def measure(prepare: list[Any], threads: int | None) -> dict[str, float]:
        out = work / f"run{time.monotonic_ns()}"
        flags = as_flags({"model": args.preset, "dtype": args.dtype, "threads": threads, "steps": 300, "out": out})
        run = Process(["train", *flags], out.with_suffix(".log"), prepare)

        def is_done() -> bool:
            steps = lines(out)
            assert run.process.is_alive() or steps, run.errors
            return len(steps) > 2 and (steps[-1]["time"] - steps[1]["time"] > args.seconds or len(steps) == 300)

        try:
            # Rarely, so that this process is no load of its own.
            until(lambda: time.sleep(0.5) or is_done())
        finally:
            run.process.kill()
            run.process.join()
        return {"train": rate(lines(out)[1:])}

    compare(args, measure)


def serve(args: argparse.Namespace, _work: Path) -> None:
    def measure(prepare: list[Any], threads: int | None) -> dict[str, float]:
        with servers() as start:
            server = start(prepare, model=args.model, dtype=args.dtype, threads=threads).ready()
            warm_up = decode_rate(ask(server, [(0, noise(16), 24)]))
            decode = decode_rate(ask(server, [(0, noise(16), max(8, round(warm_up * args.seconds)))]))
            return {"serve, decode": decode, "serve, prefill": 512 / whole_seconds(ask(server, [(0, noise(512), 1)]))}

    compare(args, measure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--machines", nargs="+", choices=BASELINES, default=list(BASELINES))
    parser.add_argument("--baseline", choices=BASELINES.values(), help="compare with this one on every machine")
    parser.add_argument("--preset", default="small", help="the model that is trained; --model is served")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--seconds", type=float, default=4, help="of each timing")
    run_parts(parser, train, serve)
