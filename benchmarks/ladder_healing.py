"""What converting a model to Ladder residuals costs in held-out loss, and how much of it fine-tuning wins back.

The unconverted model is tuned in the same way, since tuning lowers the loss on this data whatever the architecture.
"""

import argparse
import tempfile
from pathlib import Path

import harness
from harness import Record, Run, print_table

SETTINGS = ("model", "steps", "batch", "seq_len", "lr", "eval_rows", "dtype", "seed", "threads")


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", required=True)
    add("--data", type=Path, required=True, help="text to heal on")
    add("--eval-data", type=Path, required=True, help="held-out text")
    add("--ladder", type=int, nargs="+", required=True, help="how many of the last blocks to convert, for each run")
    add("--steps", type=int, default=50)
    add("--batch", type=int, default=2, help="rows per step")
    add("--seq-len", type=int, default=256)
    add("--lr", type=float, default=2e-4, help="peak rate")
    add("--eval-rows", type=int, default=32, help="evenly spaced rows of --eval-data")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="bfloat16 is slow on most CPUs")
    add("--seed", type=int, default=0)
    add("--threads", type=int, default=1)
    return parser.parse_args()


def heal(args: argparse.Namespace, ladder: int) -> Record:
    flags = {name: getattr(args, name) for name in (*SETTINGS, "data", "eval_data")}
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        command = harness.python("atoll", "train", out=out, ladder=ladder or None, checkpoint_every=args.steps, **flags)
        harness.run_together([command], Path(scratch), harness.environment(args.threads))
        run = Run.read(out)
    before, after = (run.evaluations[at]["eval_loss"] for at in (0, -1))
    return {"before": before, "after": after, "tokens": run.steps[-1]["tokens"]}


def main() -> None:
    args = parse_flags()
    runs = {ladder: heal(args, ladder) for ladder in sorted({0, *args.ladder})}
    stock = runs[0]
    print(f"{args.model}, tuned on {stock['tokens']:,} tokens of {args.data.name}.")
    head = ["ladder blocks", "held-out loss before tuning", "after tuning", "above the tuned stock model"]
    losses = {n: (run["before"], run["after"], run["after"] - stock["after"]) for n, run in runs.items()}
    print_table(head, [[n, *(f"{loss:.3f}" for loss in row)] for n, row in losses.items()])


if __name__ == "__main__":
    main()
