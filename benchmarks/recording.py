"""What the recording costs, and how long `atoll doctor` takes on a simulated recording of many islands.

Two islands train with exact gradients, and the recording is switched off in every second block of steps: timers, meters,
bulletins, the files and the live analysis. Each block that records is set against the mean of its two neighbours, which
cancels a shared machine's drift. A block's first steps are left out, while entries of the one before are still handled.
"""

import argparse
import json
import subprocess
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import harness
from fleet_harness import Forked, lines, write_model
from harness import Record, Results, print_table, spread

# fleet_harness has put the tests' helpers on the path.
from simulated import Simulation  # isort: skip

from atoll.net.meter import Meter
from atoll.training.loop import Loop
from atoll.training.recorder import Recorder
from atoll.training.stopwatch import Stopwatch, _Sample

BLOCKS = {"tiny": (16, 4), "small": (5, 1)}
"""For each model, a block's steps, and how many of those are left out."""


def record_every_second_block(block: int) -> None:
    is_on, between_steps = [True], Loop._between_steps

    def switch(owner: type, name: str, instead: object = None) -> None:
        real = getattr(owner, name)
        setattr(owner, name, lambda *arguments: real(*arguments) if is_on[0] else instead)

    def next_step(loop: Loop) -> None:
        between_steps(loop)
        was_on, is_on[0] = is_on[0], loop.step // block % 2 == 0
        if is_on[0] and not was_on:
            loop.station.stopwatch.restart()

    for name in ("passing", "exchanging"):
        switch(Stopwatch, name, nullcontext())
    for owner, name in ((Loop, "_time"), (_Sample, "keep"), (Meter, "add"), (Recorder, "_beat")):
        switch(owner, name)
    Loop._between_steps = next_step


def cost(args: argparse.Namespace, scratch: Path, preset: str) -> Record:
    (block, skipped), model = BLOCKS[preset], write_model(preset, scratch / preset)
    options = {"model": model, "data": args.data.resolve(), "seq_len": 128, "batch": 8, "dtype": "float32"}
    options |= {"sync": "exact", "share": "equal", "steps": block * (args.blocks + 2), "checkpoint_every": 10**6}
    with Forked(scratch, options, [[partial(record_every_second_block, block)]] * 2) as fleet:
        fleet.wait()
        times = [line["time"] for line in lines(fleet.out)]
    ends = range(block - 1, len(times), block)
    steps_s = [(times[end] - times[end - block + skipped]) / (block - skipped) for end in ends]
    costs = [2 * steps_s[on] / (steps_s[on - 1] + steps_s[on + 1]) - 1 for on in range(2, len(steps_s) - 1, 2)]
    return {"step_s": fmean(steps_s[1:]), "cost": fmean(costs), "error": stdev(costs) / len(costs) ** 0.5}


def scale(args: argparse.Namespace, scratch: Path) -> Record:
    faults = {"compute": {137: 3}, "links": {(612, 611): 20}, "during": range(args.steps // 2, 10**9)}
    if not (run := scratch / "many").exists():
        Simulation(args.islands, args.steps, **faults).write(run)
    start = time.perf_counter()
    printed = subprocess.run(harness.python("atoll", "doctor", str(run), "--json"), capture_output=True, check=True)
    seconds, result = time.perf_counter() - start, json.loads(printed.stdout)
    return {
        "seconds": seconds,
        "megabytes": sum(path.stat().st_size for path in run.rglob("*.jsonl")) / 1e6,
        "steps": result["steps"],
        "found": sorted(f"{finding['kind']} {finding['island']}" for finding in result["findings"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--blocks", type=int, default=60, help="in each run")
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
        ["model", "ms a step", "cost of recording", "mean, with its standard error"],
        [
            [
                name,
                spread((1e3 * r["step_s"] for r in records), "{:.0f}"),
                spread((r["cost"] for r in records), "{:.2%}"),
                f"{fmean(r['cost'] for r in records):.2%} ± {fmean(r['error'] for r in records) / len(records) ** 0.5:.2%}",
            ]
            for name in BLOCKS
            if (records := results.select(contestant=name))
        ],
    )
    if records := results.select(contestant="doctor"):
        seconds, first = spread((r["seconds"] for r in records), "{:.1f}"), records[0]
        print(f"Simulated: {first['megabytes']:.0f} MB, steps {first['steps']}, {seconds} s. Found {first['found']}.")


if __name__ == "__main__":
    main()
