"""How preparation time and peak memory grow when one data file becomes ten times as long.

python benchmarks/data_scaling.py chats.jsonl HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import HERE, spread

from atoll.core.errors import UserError
from atoll.data.readers.files import format_of

FACTOR = 10
MAX_TIME_RATIO = 11
MAX_MEMORY_RATIO = 1.2


def repeat(source: Path, copies: int, folder: Path) -> Path:
    """One file that holds `source` several times. The readers take joined JSON arrays and repeated headers."""
    target = folder / f"{copies}x-{source.name}"
    if format_of(source) == "parquet":
        import pyarrow.parquet as pq

        table = pq.read_table(source)
        with pq.ParquetWriter(target, table.schema) as writer:
            for _ in range(copies):
                writer.write_table(table)
        return target
    with target.open("wb") as out:
        for _ in range(copies):
            with source.open("rb") as file:
                shutil.copyfileobj(file, out)
            out.write(b"" if source.suffix.lower() == ".gz" else b"\n")
    return target


def measure(path: Path, args: argparse.Namespace) -> dict[str, float]:
    """Runs in a fresh process, with an empty cache. The time leaves out imports; the memory is the whole process's."""
    from transformers import AutoTokenizer

    from atoll.data.prepare import ReadOptions, prepare
    from atoll.models.loading.presets import PRESETS, byte_tokenizer

    tokenizer = byte_tokenizer() if args.model in PRESETS else AutoTokenizer.from_pretrained(args.model)
    columns = dict(pair.split("=", 1) for pair in args.columns.split(",") if pair)
    with tempfile.TemporaryDirectory(dir=path.parent) as cache:
        os.environ["ATOLL_CACHE"] = cache
        before_mb = peak_mb()
        start = time.perf_counter()
        tokens = prepare(str(path), tokenizer, ReadOptions(args.seq_len, columns)).stats.tokens
        seconds = time.perf_counter() - start
    return {"tokens": tokens, "seconds": seconds, "peak_mb": peak_mb(), "added_mb": peak_mb() - before_mb}


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def plot(results: list[dict[str, float]], path: Path) -> None:
    # Here, so that the measured processes do not load it.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.5), layout="constrained")
    for axes, key, label in zip(figure.subplots(1, 2), ("seconds", "peak_mb"), ("seconds", "peak MB"), strict=True):
        axes.scatter([result["tokens"] for result in results], [result[key] for result in results])
        axes.set(xlabel="tokens", ylabel=label, xlim=0, ylim=(0, 1.1 * max(result[key] for result in results)))
    figure.savefig(path, dpi=150)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="one data file")
    parser.add_argument("model", help="hub name, folder or preset")
    parser.add_argument("--columns", default="", help="as for atoll data")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--copies", type=int, default=1, help="copies of the file in the smaller size")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=HERE / "results", help="folder for the JSON and the plot")
    args = parser.parse_args()
    if not args.data.is_file():
        parser.error(f"{args.data} is not a file")

    runs: dict[int, list[dict[str, float]]] = {1: [], FACTOR: []}
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:
        # Not in this process, whose peak memory the others would inherit.
        paths = {size: fresh.submit(repeat, args.data, size * args.copies, Path(folder)).result() for size in runs}
        for _ in range(args.runs):
            for size, path in paths.items():  # Alternating, so that a busy moment slows both sizes.
                try:
                    runs[size].append(fresh.submit(measure, path, args).result())
                except UserError as error:
                    parser.error(str(error))
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "data_scaling.json").write_text(json.dumps(runs, indent=2))
    plot([result for results in runs.values() for result in results], args.out / "data_scaling.png")

    print(f"{args.data.name} with {args.model}, {os.cpu_count()} cores; median (range) of {args.runs} runs\n")
    print("| data | tokens | seconds | peak MB | of which added by preparing |\n| --- | --- | --- | --- | --- |")
    for size, results in runs.items():
        cells = [spread([result[key] for result in results], "{:.2f}") for key in ("seconds", "peak_mb", "added_mb")]
        print(f"| {size}x | {results[0]['tokens']:,} | {' | '.join(cells)} |")
    print()
    passed = True
    for name, key, limit in (("time", "seconds", MAX_TIME_RATIO), ("peak memory", "peak_mb", MAX_MEMORY_RATIO)):
        small, large = (statistics.median(result[key] for result in results) for results in runs.values())
        print(f"{name}: {large / small:.2f}x (required: at most {limit}x)")
        passed &= large / small <= limit
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
