"""Coverage-guided fuzzing of one of atoll's parsers with atheris, under a memory cap.

TARGET names the module tests/fuzz/TARGET_target.py, which has two functions. `seeds()` returns valid inputs as a list
of bytes. `run(data)` returns if the input is read or cleanly refused, and raises otherwise. A module may also have
`mutate(data, max_size, seed)`, which replaces libFuzzer's mutator.

A finding is an exception, a crash, an input that takes longer than --timeout, or resident memory above --memory. The
first finding ends the run with exit code 1, and its input is saved for --replay.
"""

import argparse
import importlib
import multiprocessing
import os
import re
import resource
import sys
import tempfile
from pathlib import Path

import psutil

TESTS = Path(__file__).resolve().parents[1] / "tests"
TARGETS = sorted(path.name.removesuffix("_target.py") for path in (TESTS / "fuzz").glob("*_target.py"))


def load_target(name: str):
    # Replaces this script's folder, where the name `fuzz` means this file.
    sys.path[0] = str(TESTS)
    return importlib.import_module(f"fuzz.{name}_target")


def fuzz(args: argparse.Namespace, scratch: Path, log: Path) -> None:
    """Runs in a child process, because libFuzzer never returns."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    tempfile.tempdir = str(scratch)
    os.environ["ATOLL_CACHE"] = str(scratch / "cache")
    import atheris

    with atheris.instrument_imports(include=["atoll"], enable_loader_override=False):
        target = load_target(args.target)
        seeds = target.seeds()
        # Modules that atoll imports on first use are instrumented too.
        for seed in seeds:
            target.run(seed)
    corpus = log.parent / "corpus"
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    # libFuzzer reads the peak resident size once a second. This limit protects the machine in between.
    limit = psutil.Process().memory_info().data + args.memory * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    flags = {
        "max_total_time": args.seconds,
        "rss_limit_mb": args.memory,
        "timeout": args.timeout,
        "seed": args.seed,
        "max_len": max(4096, 2 * max(map(len, seeds))),
        "artifact_prefix": f"{log.parent}/",
        "print_final_stats": 1,
    }
    mutator = {"custom_mutator": target.mutate} if hasattr(target, "mutate") else {}
    atheris.Setup(["fuzz", str(corpus), *(f"-{name}={value}" for name, value in flags.items())], target.run, **mutator)
    atheris.Fuzz()


def last_match(pattern: str, text: str) -> str:
    return (re.findall(pattern, text) or ["?"])[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=600, help="How long to fuzz.")
    parser.add_argument("--memory", type=int, default=2048, help="Cap on resident memory, in MB.")
    parser.add_argument("--timeout", type=int, default=20, help="Seconds that one input may take.")
    parser.add_argument("--seed", type=int, default=0, help="libFuzzer's seed; 0 picks one at random.")
    parser.add_argument("--out", type=Path, default=Path("runs/fuzz"), help="Folder for the log, corpus and findings.")
    parser.add_argument("--replay", type=Path, help="Run this one saved input instead of fuzzing.")
    args = parser.parse_args()
    if args.replay:
        load_target(args.target).run(args.replay.read_bytes())
        print(f"{args.replay} is read or cleanly refused.")
        return

    log = args.out.resolve() / args.target / "log.txt"
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        child = multiprocessing.get_context("spawn").Process(target=fuzz, args=(args, Path(scratch), log))
        child.start()
        child.join()

    text = log.read_text(errors="replace")
    runs = last_match(r"stat::number_of_executed_units: *(\d+)", text)
    edges = last_match(r" cov: (\d+)", text)
    peak_mb = last_match(r"stat::peak_rss_mb: *(\d+)", text)
    print(f"{args.target}: {runs} runs, {edges} edges covered, peak memory {peak_mb} MB of {args.memory} MB.")
    if child.exitcode == 0:
        print(f"No finding in {args.seconds} s.")
        return
    details = [line for line in text.splitlines() if not line.startswith(("#", "INFO:", "stat::", "Base64:"))]
    print("\n".join(line[:300] for line in details[-40:]))
    saved = re.search(r"Test unit written to (.+)", text)
    sys.exit(f"Finding: repeat it with --replay {saved[1]}" if saved else f"The fuzzer failed. Its log is {log}")


if __name__ == "__main__":
    main()
