"""Tests atoll on this machine's GPU, times it beside transformers, and prints one table. It needs no network.

No failure stops it. The exit status is 1 if anything failed, or if a fast kernel fell back to the reference.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from pathlib import Path

from harness import HERE, Record, print_table

from gpu_check.findings import Kernels, Row
from gpu_check.jobs import JobFailed, Jobs, OutOfTime
from gpu_check.packages import check_packages, installed
from gpu_check.suite import run_tests
from gpu_check.timings import Timings
from gpu_check.workloads import GB, REHEARSAL, WORKLOADS

ROOT = HERE.parent
_TESTS_SHARE = 0.55
"""Of the time. The timings get the rest, and whatever the tests leave."""
_BYTES_PER_WORKER = 3 * GB
"""A test starts up to four processes, each with a CUDA context."""


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    add = parser.add_argument
    add("--minutes", type=float, default=9.5, help="time limit; what it leaves out is reported (default: 9.5)")
    add("--only", choices=["tests", "timings"], help="run only this part")
    add("--tests", nargs="+", default=["tests/gpu"], help="files or ids of the tests to run (default: all)")
    add("--workers", type=int, help="tests that run at once (default: by the cores and the GPU's memory)")
    add("--out", type=Path, default=HERE / "results/gpu_check", help="folder for the table and the logs")
    add("--rehearse", action="store_true", help="take tiny sizes, for the strict device of the tests")
    return parser.parse_args()


def _commit() -> str:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
    return "unknown"


def _software() -> str:
    names = ("torch", "triton", "transformers", "peft", "liger-kernel")
    releases = [f"{name} {installed(name)}" for name in names if installed(name)]
    return ", ".join([platform.platform(terse=True), f"Python {platform.python_version()}", *releases])


def _describe_gpu(gpu: Record) -> str:
    capability = "sm_{}{}, ".format(*gpu["capability"]) if gpu["capability"] else ""
    return (
        f"{gpu['count']} x {gpu['name']}, {capability}{gpu['free_bytes'] / GB:.0f} GB free; copies at "
        f"{gpu['bytes_per_s'] / GB:,.0f} GB/s, read and written; {gpu['flops'] / 1e12:,.1f} TFLOP/s in {gpu['dtype']}"
    )


def _checks(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    deadline = time.monotonic() + 60 * args.minutes
    kernels = Kernels()
    jobs = Jobs(args.out, deadline, kernels)
    yield Row("commit", "ok", f"{_commit()}; {_software()}")
    yield check_packages(ROOT / "pyproject.toml")

    sizes = (2**16, 64) if args.rehearse else (2**29, 4096)
    try:
        gpu, forking = _find_gpu(jobs, sizes)
    except (JobFailed, OutOfTime) as error:
        yield Row("GPU", "FAILED", str(error) or "out of time")
        return
    yield Row("GPU", "ok", _describe_gpu(gpu))
    yield from forking

    if args.only != "timings":
        total_s = (deadline - time.monotonic()) * (1 if args.only else _TESTS_SHARE)
        print(time.strftime("%H:%M:%S"), f"tests, for up to {total_s:.0f} s", file=sys.stderr, flush=True)
        yield from run_tests(_pytest_arguments(args, gpu, scratch), ROOT, args.out, kernels, total_s=total_s)
    if args.only != "tests":
        timings = Timings(jobs, gpu, scratch)
        for work in REHEARSAL if args.rehearse else WORKLOADS:
            yield from timings.rows(work)
    has_fast_kernels = gpu["kind"] == "cuda" and gpu["capability"] >= [8, 0]
    yield from kernels.rows(expects_some=has_fast_kernels and args.only != "tests")


def _find_gpu(jobs: Jobs, sizes: tuple[int, int]) -> tuple[Record, list[Row]]:
    """Its description, and a row if a forked process cannot use it. --layout forks its ranks too."""
    try:
        return jobs.run("GPU", "gpu_check.measure:describe", *sizes), []
    except JobFailed as error:
        if not jobs.forks:
            raise
        jobs.forks = False
        gpu = jobs.run("GPU, without forking", "gpu_check.measure:describe", *sizes)
        return gpu, [Row("fork after the imports", "FAILED", str(error))]


def _pytest_arguments(args: argparse.Namespace, gpu: Record, scratch: Path) -> list[str]:
    workers = args.workers
    if workers is None:
        workers = max(1, min(12, (os.cpu_count() or 1) * 3 // 4, gpu["free_bytes"] // _BYTES_PER_WORKER))
    on_real_gpu = [] if args.rehearse else ["--real-gpu", "-m", "not strict_only"]
    return [*args.tests, *on_real_gpu, f"--numprocesses={workers}", f"--basetemp={scratch / 'tests'}"]


def main() -> None:
    args = parse_flags()
    args.out = args.out.absolute()
    args.out.mkdir(parents=True, exist_ok=True)
    began = time.monotonic()
    rows = []
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        # Tests change the working folder, so the import path must be absolute.
        folders = [ROOT / "src", HERE, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(folder).absolute()) for folder in folders)
        os.environ["ATOLL_CACHE"] = str(Path(scratch, "cache"))
        os.environ["HF_HUB_OFFLINE"] = "1"
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or asking whether there is a GPU would start CUDA.
        try:
            for row in _checks(args, Path(scratch)):
                rows.append(row)
                if row.result == "FAILED":
                    print(f"{row.check} failed: {row.detail}", file=sys.stderr, flush=True)
        except KeyboardInterrupt:
            rows.append(Row("the rest", "FAILED", "interrupted"))

    table = args.out / "table.md"
    with table.open("w") as file, redirect_stdout(file):
        print_table(["check", "result", "details"], [row.cells() for row in rows])
    print(table.read_text(), end="")
    num_failed = sum(row.result == "FAILED" for row in rows)
    num_left_out = sum(row.result == "not run" for row in rows)
    seconds = time.monotonic() - began
    print(
        f"{num_failed} failed and {num_left_out} not run, in {seconds:.0f} s. The table and the logs are in {args.out}."
    )
    sys.exit(1 if num_failed else 0)


if __name__ == "__main__":
    main()
