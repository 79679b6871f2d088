"""Training on a pool of two machines, each with one thread, 50 ms of round trip apart. Name the tables to measure.

full: SmolLM2-360M in full at 10 Mbit/s. Each machine has memory for 60% of the training state, beside what Python and
torch take, and its page cache must fit in that too. The baseline is one such machine, which offloads to its disk.
lora: SmolLM2-1.7B with LoRA at 1 Mbit/s, against an open link with exact activations.
quality: the held-out loss of that run with int4 activations, which the evaluation has too, over that with exact ones.
gap: the longest time between two steps when one of the two is killed, with LoRA and the weights on both disks.

It needs Linux and root.
"""

import argparse
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

import harness
import psutil
from fleet_harness import PORT, Machines, slow_link, wait_for
from harness import Record, Run, print_table, rate, ratios, spread

from atoll.models.loading import source
from atoll.training.memory.sizing import RUNTIME_BYTES

ROUND_TRIP_S = 0.05
STATE_BYTES_PER_PARAMETER = 16
"""Weights, gradient and AdamW's two moments, in fp32."""


@contextmanager
def running(
    scratch: Path, num_machines: int, mbit: float | None, memory_mb: int | None, **recipe: object
) -> Iterator[Machines]:
    with ExitStack() as stack:
        own: Record = {"threads": 1}
        prefixes: list[list[str]] = [[], []]
        if memory_mb:
            own["memory"] = f"{memory_mb}MB"
            prefixes = [stack.enter_context(harness.control_group(memory_mb * 10**6)) for _ in prefixes]
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))
        network = stack.enter_context(slow_link(mbit, 2, ROUND_TRIP_S))
        machines = stack.enter_context(Machines(network, Path(folder)))
        address = f"{network.addresses[0]}:{PORT}"
        recipe |= {"dtype": "float32", "compile": "never"}
        pool = ["--pool", "--listen", address, "--min-islands", "2"] if num_machines > 1 else []
        machines.start(0, harness.python("atoll", "train", *pool, out=machines.out(0), **own, **recipe), prefixes[0])
        if num_machines > 1:
            machines.start(1, harness.python("atoll", "train", join=address, out=machines.out(1), **own), prefixes[1])
        yield machines


def wait_until(machines: Machines, is_enough: Callable[[Run], object], host: int = 0) -> tuple[Run, int]:
    """That host's run so far, and the largest resident memory that any machine has been seen with."""
    peak_bytes = 0

    def is_over() -> bool:
        nonlocal peak_bytes
        for index, process in machines.running.items():
            if process.poll():
                log = (machines.folder / f"output{index}.log").read_text()
                raise SystemExit(f"Machine {index} exited with {process.returncode}:\n{log[-3000:]}")
            if process.returncode is None:
                peak_bytes = max(peak_bytes, psutil.Process(process.pid).memory_info().rss)
        return bool(is_enough(Run.read(machines.out(host))))

    wait_for(is_over, 7200)
    return Run.read(machines.out(host)), peak_bytes


def timed(
    args: argparse.Namespace, scratch: Path, count: int, mbit: float | None, memory_mb: int | None, **recipe: object
) -> Record:
    """The run is ended after the steps that are timed, since gathering its last checkpoint is no part of a step."""
    recipe |= {"data": args.data, "batch": args.batch, "seq_len": args.seq_len, "steps": 1000}
    with running(scratch, count, mbit, memory_mb, **recipe) as machines:
        run, peak_bytes = wait_until(machines, lambda run: len(run.steps) >= args.steps)
    print(*(event["message"] for event in run.events if event["kind"] in ("loaded", "stages", "risk")), sep="\n")
    steps = run.steps[: args.steps]
    return {
        "rate": rate(steps),
        "peak_mb": peak_bytes / 1e6,
        "codecs": ", ".join(dict.fromkeys(line.get("pool_codec", "") for line in steps[1:])),
        "losses": [line["loss"] for line in steps],
        "busy": steps[-1].get("stage_busy"),
    }


def print_against_first(found: dict[str, list[Record]]) -> None:
    baseline = next(iter(found.values()))
    rows = []
    for name, runs in found.items():
        rates = [run["rate"] for run in runs]
        difference = max(
            abs(ours / theirs - 1) for ours, theirs in zip(runs[0]["losses"], baseline[0]["losses"], strict=True)
        )
        speed = ratios(rates, [run["rate"] for run in baseline])
        peak_mb = max(run["peak_mb"] for run in runs)
        rows.append([name, spread(rates, "{:.1f}"), speed, runs[0]["codecs"], f"{peak_mb:,.0f}", f"{difference:.0e}"])
    print_table(["", "tokens/s", "over the first row", "activations", "peak MB", "losses differ by"], rows)


def full(args: argparse.Namespace, scratch: Path, results: harness.Results) -> None:
    config = source.load_config(source.resolve(args.small_model), False)
    state_bytes = STATE_BYTES_PER_PARAMETER * source.empty_model(config, False).num_parameters()
    memory_mb = round((0.6 * state_bytes + RUNTIME_BYTES) / 1e6)
    print(f"The state takes {state_bytes / 1e6:,.0f} MB, and each machine has --memory {memory_mb}MB.")
    contestants = {"one machine, offloading": 1, "a pool of two": 2}
    for repeat in range(args.repeats):
        for name, count in contestants.items():
            measure = partial(timed, args, scratch, count, 10, memory_mb, model=args.small_model)
            results.once(measure, table="full", contestant=name, repeat=repeat)
    print_against_first({name: results.select(table="full", contestant=name) for name in contestants})


def lora(args: argparse.Namespace, scratch: Path, results: harness.Results) -> None:
    contestants = {"open link": (None, "fp32"), "1 Mbit/s": (1, "auto")}
    for repeat in range(args.repeats):
        for name, (mbit, codec) in contestants.items():
            measure = partial(timed, args, scratch, 2, mbit, None, model=args.large_model, lora=16, pool_codec=codec)
            results.once(measure, table="lora", contestant=name, repeat=repeat)
    print_against_first({name: results.select(table="lora", contestant=name) for name in contestants})


def quality(args: argparse.Namespace, scratch: Path, results: harness.Results) -> None:
    def measure(codec: str) -> Record:
        recipe = {"model": args.large_model, "lora": 16, "data": args.chats, "holdout": 8, "batch": 4, "lr": 1e-3}
        with running(scratch, 2, None, None, **recipe, steps=args.quality_steps, pool_codec=codec) as machines:
            run, _ = wait_until(machines, lambda run: len(run.evaluations) == 2)
        return {"before": run.evaluations[0]["eval_loss"], "after": run.evaluations[1]["eval_loss"]}

    found = {
        codec: results.once(partial(measure, codec), table="quality", contestant=codec) for codec in ("fp32", "int4")
    }
    rows = [
        [codec, f"{run['before']:.4f}", f"{run['after']:.4f}", f"{run['after'] / found['fp32']['after']:.4f}x"]
        for codec, run in found.items()
    ]
    print_table(["activations", "held-out loss before", "after", "over exact"], rows)


def gap(args: argparse.Namespace, scratch: Path, results: harness.Results) -> None:
    def measure(victim: int) -> Record:
        recipe = {"model": args.gap_model, "lora": 16, "data": args.data, "batch": 4, "seq_len": 64, "steps": 1000}
        survivor = 1 - victim
        with running(scratch, 2, None, None, **recipe) as machines:
            before, _ = wait_until(machines, lambda run: len(run.steps) >= 4, survivor)
            step_s = statistics.median(b["time"] - a["time"] for a, b in pairwise(before.steps))
            time.sleep(step_s / 2)
            last = Run.read(machines.out(survivor)).steps[-1]
            machines.signal(victim, signal.SIGKILL)
            after, _ = wait_until(
                machines, lambda run: run.steps and run.steps[-1]["step"] > last["step"] + 1, survivor
            )
        following = [line for line in after.steps if line["step"] > last["step"]]
        return {
            "step_s": step_s,
            "gap_s": following[0]["time"] - last["time"],
            "alone_s": following[1]["time"] - following[0]["time"],
            "repeated": sum(event["steps"] for event in after.events if event["kind"] == "rewound"),
        }

    runs = [
        results.once(partial(measure, repeat % 2), table="gap", contestant="kill", repeat=repeat)
        for repeat in range(args.repeats)
    ]
    cells = [spread([run[key] for run in runs], "{:.1f}") for key in ("step_s", "gap_s", "alone_s", "repeated")]
    print_table(["a step before, s", "until the next new step, s", "a step alone, s", "steps repeated"], [cells])


TABLES = {"full": full, "lora": lora, "quality": quality, "gap": gap}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--chats", type=Path, help="conversations, for quality")
    parser.add_argument("--small-model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--large-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--gap-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3, help="of which the first is not timed")
    parser.add_argument("--quality-steps", type=int, default=6)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=harness.HERE / "results", help="folder for the JSON")
    parser.add_argument("--resume", action="store_true", help="keep the measurements that are already in --out")
    args = parser.parse_args()
    if "quality" in args.tables and not args.chats:
        parser.error("quality needs --chats")
    for table in args.tables:
        results = harness.Results(
            args.out / f"pool_training_{table}.json", {"seq_len": args.seq_len}, resume=args.resume
        )
        with tempfile.TemporaryDirectory() as scratch:
            TABLES[table](args, Path(scratch), results)


if __name__ == "__main__":
    main()
