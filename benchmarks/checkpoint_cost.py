"""What checkpoints cost a full fine-tuning run, and how long they block it, against `torch.save` of the same state.

The cost is the time that training waited, plus all the CPU time of the background threads, over the time between two
checkpoints. That counts every second of those threads as lost to all the cores. The step after each checkpoint is also
compared with the same step of a run that saves nothing, which the machine's own drift blurs.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import harness
import torch
from harness import Run, print_table, spread

from atoll.checkpoint.format import read


def train(args: argparse.Namespace, out: Path, every: int) -> Run:
    flags = {name: getattr(args, name) for name in ("model", "data", "batch", "threads")}
    steps = args.every * args.checkpoints + 2
    command = harness.python("atoll", "train", out=out, steps=steps, checkpoint_every=every, dtype="float32", **flags)
    harness.run_together([command], out.parent, harness.environment(args.threads))
    return Run.read(out)


def torch_save_s(state: object, path: Path) -> tuple[float, float]:
    """Until it returns, and until the file is on the disk, as atoll's are when they count."""
    start = time.perf_counter()
    with path.open("wb") as file:
        torch.save(state, file)
        returned = time.perf_counter()
        os.fsync(file.fileno())
    seconds = returned - start, time.perf_counter() - start
    path.unlink()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=8, help="rows per step")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--checkpoints", type=int, default=3, help="how many are timed")
    parser.add_argument("--paired", action="store_true", help="also run without checkpoints")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = train(args, out := Path(scratch) / "saving", args.every)
        plain = train(args, Path(scratch) / "plain", 10**6) if args.paired else None
        mapped = read(max((out / "checkpoints").iterdir())).tensors
        state = {group: {name: tensor.clone() for name, tensor in named.items()} for group, named in mapped.items()}
        saves = [torch_save_s(state, Path(scratch) / "state.pt") for _ in range(3)]
    times = [line["time"] for line in run.steps]
    between_s = args.every * (times[-1] - times[0]) / (len(times) - 1)
    events = [event for event in run.events if event["kind"] == "checkpoint"][: args.checkpoints]
    returns_s = statistics.median(returned for returned, _ in saves)
    size = sum(tensor.nbytes for named in state.values() for tensor in named.values())
    print(f"{args.model}: {size / 1e9:.2f} GB every {between_s:.0f} s. {harness.machine()['cpu']}. Median (range).")
    rows = [
        ["atoll: training waits, s", spread((event["blocked_s"] for event in events), "{:.3f}")],
        ["atoll: CPU in the background, s", spread((event["cpu_s"] for event in events), "{:.2f}")],
        ["atoll: until durable, s", spread((event["writing_s"] for event in events), "{:.2f}")],
        ["torch.save: until it returns, s", spread((returned for returned, _ in saves), "{:.2f}")],
        ["torch.save: until durable, s", spread((durable for _, durable in saves), "{:.2f}")],
        ["cost", spread(((event["blocked_s"] + event["cpu_s"]) / between_s for event in events), "{:.2%}")],
        ["blocking over torch.save's", spread((event["blocked_s"] / returns_s for event in events), "{:.4f}")],
    ]
    if plain:
        after = [[r.steps[e["step"]]["time"] - r.steps[e["step"] - 1]["time"] for r in (run, plain)] for e in events]
        rows.append(["cost, by the step after", spread(((a - b) / between_s for a, b in after), "{:.2%}")])
    print_table(["", "measured"], rows)


if __name__ == "__main__":
    main()
