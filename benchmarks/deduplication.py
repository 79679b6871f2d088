"""Plants edited copies in GSM8K, and measures what `atoll data --dedup near` finds, and how its time grows.

python benchmarks/deduplication.py gsm8k_train.jsonl gsm8k_test.jsonl
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import string
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from data_scaling import peak_mb
from harness import print_table, ratios, spread

from atoll.config.data import DataConfig
from atoll.planning.inspect_data import inspect_data

FACTOR = 10
MIN_FOUND = 0.95
MAX_FALSE_HITS = 0.01
MAX_TIME_RATIO = 11
COPIED_SHARE = 0.3
ORIGINAL = "original"
COLUMNS = ("question", "answer")


def edit_words(row, count, rng, vocabulary):
    """Replaces, drops or inserts words anywhere in the question and the answer."""
    words = {column: row[column].split(" ") for column in COLUMNS}
    for _ in range(count):
        (chosen,) = rng.choices(list(words.values()), [len(each) for each in words.values()])
        start = rng.randrange(len(chosen))
        removed, added = rng.choice([(1, 1), (1, 0), (0, 1)])
        chosen[start : start + removed] = rng.choices(vocabulary, k=added)
    return {column: " ".join(words[column]) for column in COLUMNS}


def with_typos(row, rng, _):
    texts = {column: list(row[column]) for column in COLUMNS}
    for letters in texts.values():
        for _ in range(max(1, len(letters) // 100)):
            letters[rng.randrange(len(letters))] = rng.choice(string.ascii_lowercase)
    return {column: "".join(letters) for column, letters in texts.items()}


def share_of_words(row, share):
    return round(share * sum(len(row[column].split(" ")) for column in COLUMNS))


EDITS = {
    "case and spacing": lambda row, *_: {column: row[column].upper().replace(" ", "  ") for column in COLUMNS},
    "a sentence added": lambda row, *_: row | {"question": f"{row['question']} Think step by step."},
    "1 letter in 100": with_typos,
    "2 words": lambda row, *rest: edit_words(row, 2, *rest),
    "5% of the words": lambda row, *rest: edit_words(row, share_of_words(row, 0.05), *rest),
}
HEAVY_EDITS = {
    "10% of the words": lambda row, *rest: edit_words(row, share_of_words(row, 0.1), *rest),
    "20% of the words": lambda row, *rest: edit_words(row, share_of_words(row, 0.2), *rest),
}
"""They show where the default threshold lies, and are not part of the requirement."""


def plant(originals, edits, seed):
    """The originals and then the copies, each with its kind in the column `planted`."""
    rng = random.Random(seed)
    vocabulary = [word for row in originals for word in row["question"].split()]
    kinds = list(edits)
    copies = []
    for number, row in enumerate(rng.sample(originals, int(COPIED_SHARE * len(originals)))):
        kind = kinds[number % len(kinds)]
        copies.append(edits[kind](row, rng, vocabulary) | {"planted": kind})
    return [row | {"planted": ORIGINAL} for row in originals] + copies


def in_other_letters(rows, shift):
    """Rows with the statistics of these, and other text."""
    alphabets = (string.ascii_lowercase, string.ascii_uppercase, string.digits)
    table = str.maketrans("".join(alphabets), "".join(each[shift:] + each[:shift] for each in alphabets))
    return [row | {column: row[column].translate(table) for column in COLUMNS} for row in rows]


def write(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def measure(path):
    """Runs in a fresh process. The time is that of reading, comparing and writing, without imports."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ATOLL_CACHE"] = folder
        out = Path(folder, "clean.jsonl")
        config = DataConfig(data=str(path), dedup="near", out=str(out))
        start = time.perf_counter()
        inspect_data(config)
        seconds = time.perf_counter() - start
        with out.open() as file:
            kept = Counter(json.loads(line)["planted"] for line in file)
    return {"seconds": seconds, "peak_mb": peak_mb(), "kept": kept}


def removed_share(rows, kept, kinds):
    return 1 - sum(kept[kind] for kind in kinds) / sum(row["planted"] in kinds for row in rows)


def report_accuracy(originals, seed, run, folder):
    plain = plant(originals, EDITS | HEAVY_EDITS, seed)
    system = " ".join(row["answer"] for row in in_other_letters(originals[:8], 1))
    template = f"{system}\nProblem: {{}}\nShow your work, and end with the result after four hash signs."
    cases = {
        "plain": plain,
        f"in a template of {len(template):,} characters": [
            row | {"question": template.replace("{}", row["question"])} for row in plain
        ],
    }
    table = []
    passed = True
    for name, rows in cases.items():
        kept = run(write(rows, folder / "planted.jsonl"))["kept"]
        found = removed_share(rows, kept, EDITS)
        false_hits = removed_share(rows, kept, [ORIGINAL])
        by_kind = [f"{removed_share(rows, kept, [kind]):.1%}" for kind in EDITS | HEAVY_EDITS]
        table.append([name, f"{found:.1%}", f"{false_hits:.2%}", *by_kind])
        passed &= found >= MIN_FOUND and false_hits <= MAX_FALSE_HITS
    print(f"{len(originals):,} originals, and {len(plain) - len(originals):,} copies")
    print_table(["rows", f"found (first {len(EDITS)} kinds)", "false hits", *EDITS, *HEAVY_EDITS], table)
    print(f"\nrequired: at least {MIN_FOUND:.0%} found, and at most {MAX_FALSE_HITS:.0%} false hits")
    return passed


def report_scaling(originals, args, run, folder):
    rows = plant(originals, EDITS, args.seed)
    paths = {}
    for size in (1, FACTOR):
        larger = (row for shift in range(size) for row in in_other_letters(rows, shift))
        paths[size] = write(larger, folder / f"{size}x.jsonl")
    runs = {size: [] for size in paths}
    for _ in range(args.repeats):
        for size, path in paths.items():  # Alternating, so that a busy moment slows both sizes.
            runs[size].append(run(path))
    seconds = {size: [result["seconds"] for result in results] for size, results in runs.items()}
    table = []
    for size, results in runs.items():
        speeds = spread((paths[size].stat().st_size / 1e6 / each for each in seconds[size]), "{:.2f}")
        peaks = spread((result["peak_mb"] for result in results), "{:.0f}")
        table.append([f"{size * len(rows):,}", spread(seconds[size], "{:.2f}"), speeds, peaks])
    print_table(["rows", "seconds", "MB a second", "peak MB"], table)
    print(f"\ntime: {ratios(seconds[FACTOR], seconds[1])} (required: at most {MAX_TIME_RATIO}x)")
    ratio = statistics.median(large / small for large, small in zip(seconds[FACTOR], seconds[1], strict=True))
    return ratio <= MAX_TIME_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+", help="JSON Lines files with the columns question and answer")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each size, or 0 to measure no time")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    originals = [json.loads(line) for path in args.data for line in path.read_text().split("\n") if line]

    # A fork server, since a process that this one starts would inherit its peak memory.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, fresh:

        def run(path):
            return fresh.submit(measure, path).result()

        passed = report_accuracy(originals, args.seed, run, Path(folder))
        if args.repeats:
            passed &= report_scaling(originals, args, run, Path(folder))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
