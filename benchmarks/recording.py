"""What the recording costs, and how long `atoll doctor` takes on a simulated recording of many islands.

Two islands train with exact gradients. The cost is taken in two ways:

- Counted: the core time of all that records (timers, meters, the recorder's thread with its files and live analysis,
  and the threads of control connections, heartbeats included), over the time of the steps.
- Switched: the recording is off in every second block of steps, and each block that records is set against the mean
  of its two neighbours. That misses nothing, but a shared machine's noise is larger than the cost. A block's first
  steps are left out, while entries of the one before are still handled.
"""

import argparse
import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import harness
from fleet_harness import Forked, lines, write_model
from harness import Record, Results, print_table, spread

# fleet_harness has put the tests' helpers on the path.
from simulated import Simulation  # isort: skip

from atoll.net.collectives.traffic_meter import TrafficMeter
from atoll.training.loop import TrainingLoop
from atoll.training.telemetry.recorder import TimingRecorder
from atoll.training.telemetry.step_timer import StepTimer, _GradientSample
from atoll.training.telemetry.telemetry import StepRecorder
from atoll.training.work import IslandWork

BLOCKS = {"tiny": (8, 2), "small": (4, 1)}
"""For each model, a block's steps, and how many of those are left out."""


def record_every_second_block(block: int) -> None:
    is_on = [True]
    between_steps = TrainingLoop._between_steps

    def switch(owner: type, name: str, instead: object = None) -> None:
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments: real(*arguments) if is_on[0] else instead)

    def next_step(loop: TrainingLoop) -> None:
        between_steps(loop)
        was_on = is_on[0]
        is_on[0] = loop.step // block % 2 == 0
        if is_on[0] and not was_on:
            loop._telemetry.step_timer.restart()

    for name in ("time_forward_backward", "time_exchange"):
        switch(StepTimer, name, nullcontext())
    for owner, name in (
        (StepRecorder, "record"),
        (_GradientSample, "keep"),
        (TrafficMeter, "add"),
        (TimingRecorder, "_tick"),
    ):
        switch(owner, name)
    TrainingLoop._between_steps = next_step


def count_core_time(path: Path) -> None:
    """Writes the share of the time since the tenth step that recording has taken."""
    spent_s = [0.0]
    first = {}
    between_steps = TrainingLoop._between_steps

    def counted(work: Callable, *arguments: object, clock: Callable = time.thread_time) -> object:
        start = clock()
        result = work(*arguments)
        spent_s[0] += clock() - start
        return result

    @contextmanager
    def counted_context(real: Callable, *arguments: object) -> Iterator[None]:
        counted((context := counted(real, *arguments)).__enter__)
        yield
        counted(context.__exit__, None, None, None)

    def wrap(owner: type, name: str, wrapper: Callable) -> None:
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments: wrapper(real, *arguments))

    def next_step(loop: TrainingLoop) -> None:
        between_steps(loop)
        if loop.step in (10, loop._job.steps - 1):
            threads = [t for t in threading.enumerate() if t.name in ("atoll-recorder", "atoll-peer", "atoll-peers")]
            used_s = spent_s[0] + sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in threads)
            if first.setdefault("at", (used_s, time.perf_counter()))[0] != used_s:
                path.write_text(str((used_s - first["at"][0]) / (time.perf_counter() - first["at"][1])))

    for name in ("time_forward_backward", "time_exchange"):
        wrap(StepTimer, name, counted_context)
    for owner, name in ((StepRecorder, "record"), (IslandWork, "before_all_reduce")):
        wrap(owner, name, counted)
    # Asking for a thread's time takes longer than this call, which comes with every piece.
    wrap(TrafficMeter, "add", partial(counted, clock=time.perf_counter))
    TrainingLoop._between_steps = next_step


def cost(args: argparse.Namespace, scratch: Path, preset: str) -> Record:
    (block, skipped), model = BLOCKS[preset], write_model(preset, scratch / preset)
    options = {"model": model, "data": args.data.resolve(), "seq_len": 128, "batch": 8, "dtype": "float32"}
    options |= {"sync": "exact", "share": "equal", "steps": block * (args.blocks + 2), "checkpoint_every": 10**6}
    with Forked(scratch, options, [[partial(record_every_second_block, block)]] * 2) as fleet:
        fleet.wait()
        times = [line["time"] for line in lines(fleet.out)]
    shares = [scratch / f"share{index}" for index in range(2)]
    with Forked(
        scratch, options | {"steps": 10 + 15 * block}, [[partial(count_core_time, path)] for path in shares]
    ) as fleet:
        fleet.wait()
    ends = range(block - 1, len(times), block)
    steps_s = [(times[end] - times[end - block + skipped]) / (block - skipped) for end in ends]
    costs = [2 * steps_s[on] / (steps_s[on - 1] + steps_s[on + 1]) - 1 for on in range(2, len(steps_s) - 1, 2)]
    return {"step_s": fmean(steps_s[1:]), "counted": max(float(path.read_text()) for path in shares), "switched": costs}


def with_error(records: list[Record]) -> str:
    costs = [cost for record in records for cost in record["switched"]]
    return f"{fmean(costs):.1%} ± {stdev(costs) / len(costs) ** 0.5:.1%}"


def scale(args: argparse.Namespace, scratch: Path) -> Record:
    faults = {"compute": {137: 3}, "links": {(612, 611): 20}, "during": range(args.steps // 2, 10**9)}
    if not (run := scratch / "many").exists():
        Simulation(args.islands, args.steps, **faults).write(run)
    start = time.perf_counter()
    printed = subprocess.run(harness.python("atoll", "doctor", str(run), "--json"), capture_output=True, check=True)
    seconds = time.perf_counter() - start
    result = json.loads(printed.stdout)
    return {
        "seconds": seconds,
        "megabytes": sum(path.stat().st_size for path in run.rglob("*.jsonl")) / 1e6,
        "steps": result["steps"],
        "found": sorted(f"{finding['kind']} {finding['island']}" for finding in result["findings"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--blocks", type=int, default=40, help="in each run")
    parser.add_argument("--islands", type=int, default=1000, help="in the simulated recording; at least 613")
    parser.add_argument("--steps", type=int, default=200, help="in the simulated recording")
    harness.add_common_flags(parser, [*BLOCKS, "doctor"], [*BLOCKS, "doctor"])
    args = parser.parse_args()
    settings = {name: getattr(args, name) for name in ("blocks", "islands", "steps")}
    results = Results(args.out / "recording.json", settings, resume=args.resume, redo=args.redo)
    with tempfile.TemporaryDirectory() as scratch:
        for repeat in range(args.repeats):
            for name in args.only:
                measure = partial(cost, preset=name) if name in BLOCKS else scale
                results.once(partial(measure, args, Path(scratch)), contestant=name, repeat=repeat)
    print(results.caption())
    print_table(
        ["model", "ms a step", "counted", "switched, with its standard error"],
        [
            [
                name,
                spread((1e3 * r["step_s"] for r in records), "{:.0f}"),
                spread((r["counted"] for r in records), "{:.2%}"),
                with_error(records),
            ]
            for name in BLOCKS
            if (records := results.select(contestant=name))
        ],
    )
    if records := results.select(contestant="doctor"):
        seconds = spread((r["seconds"] for r in records), "{:.1f}")
        first = records[0]
        print(f"Simulated: {first['megabytes']:.0f} MB, steps {first['steps']}, {seconds} s. Found {first['found']}.")


if __name__ == "__main__":
    main()
