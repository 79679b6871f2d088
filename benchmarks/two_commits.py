"""Fine-tuning and decoding throughput, and peak memory, of this checkout beside another one.

Make the other with `git worktree add FOLDER COMMIT`. Both run in this environment, in turns.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import harness
from harness import Record, print_table, ratios, spread

PROMPT = "Write a long story about a lighthouse keeper."


def run(source: Path, threads: int, verb: str, folder: Path, *words: str, **flags: object) -> int:
    """The command's peak memory in bytes."""
    environment = harness.environment(threads) | {"PYTHONPATH": str(source / "src")}
    return harness.run_together([harness.python("atoll", verb, *words, **flags)], folder, environment)


def fine_tune(source: Path, args: argparse.Namespace, folder: Path, lora: int | None) -> Record:
    flags = {"model": args.model, "data": args.data, "steps": args.steps, "batch": args.batch, "lora": lora}
    peak_bytes = run(source, args.threads, "train", folder, out=folder / "run", compile="never", **flags)
    return {"tokens_per_s": harness.rate(harness.Run.read(folder / "run").steps), "peak_bytes": peak_bytes}


def decode(source: Path, args: argparse.Namespace, folder: Path) -> Record:
    prompts = folder / "prompts.jsonl"
    prompts.write_text(json.dumps({"prompt": PROMPT}) + "\n")
    flags = {"model": args.model, "prompts": prompts, "max_tokens": args.new_tokens, "out": folder / "out.jsonl"}
    peak_bytes = run(source, args.threads, "generate", folder, "--ignore-eos", "--json", **flags)
    summary = json.loads((folder / "output0.log").read_text().splitlines()[-1])
    return {"tokens_per_s": args.new_tokens / summary["seconds"], "peak_bytes": peak_bytes}


WORKLOADS = {
    "full": lambda *given: fine_tune(*given, lora=None),
    "lora": lambda *given: fine_tune(*given, lora=16),
    "decode": decode,
}


def measure(workload: str, args: argparse.Namespace) -> list[str]:
    sources = {"this": harness.HERE.parent, "other": args.other.resolve()}
    records: dict[str, list[Record]] = {name: [] for name in sources}
    for repeat in range(args.repeats):
        # The machine's speed drifts, so each goes first in turn.
        for name in sorted(sources, reverse=repeat % 2 == 1):
            with tempfile.TemporaryDirectory() as folder:
                records[name].append(WORKLOADS[workload](sources[name], args, Path(folder)))
    speeds = [[record["tokens_per_s"] for record in records[name]] for name in sources]
    peaks = [[record["peak_bytes"] / 1e6 for record in records[name]] for name in sources]
    return [workload, spread(speeds[0], "{:.1f}"), ratios(*speeds), spread(peaks[0], "{:,.0f}"), ratios(*peaks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--data", type=Path, required=True, help="conversations to fine-tune on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=400)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    rows = [measure(workload, args) for workload in args.only]
    print_table(["workload", "tokens/s", "over the other's", "peak MB", "over the other's"], rows)


if __name__ == "__main__":
    main()
