"""`make gpu-check`, rehearsed on the strict device at tiny sizes, and with failures on cue."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.strict_only

ROOT = Path(__file__).parents[2]
ONE_TEST = "tests/gpu/test_end_to_end.py::test_the_table_has_every_verb_and_sync_preset"
FAULTY_TESTS = """
import os, sys, time

def test_fails():
    assert False

def test_crashes():
    os._exit(1)

def test_hangs():
    time.sleep(600)

def test_falls_back():
    print("Using the slower reference in place of the GPU kernel rope, since its result is off by 3.", file=sys.stderr)
"""


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "benchmarks"), prepend=os.pathsep)
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)


def test_the_rehearsal_prints_one_table(tmp_path):
    flags = f"--rehearse --workers 0 --minutes 30 --tests {ONE_TEST} --out {tmp_path}"
    command = ["make", "--silent", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={flags}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "table.md").read_text() in done.stdout
    cells = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("|")]
    rows = {check: f"{result}: {detail}" for check, result, detail in cells}
    assert "sm_90" in rows["GPU"]
    assert rows["end to end: the table has every verb and sync preset"] == "ok: 1 passed"
    assert rows["train 8B, LoRA"] == "not run: it needs 22 GB of GPU memory"
    assert "tokens/s" in rows["train tiny, LoRA"]
    assert "times as fast" in rows["train tiny, LoRA, transformers and peft"]
    assert rows["train tiny, LoRA, transformers and peft with Liger"].startswith("not run")
    assert "of the memory bandwidth" in rows["decode tiny, 2 at once"]
    assert rows["kernels at the timed sizes"].startswith("ok")


def test_no_failure_stops_the_tests_and_a_kernel_that_fell_back_is_one(tmp_path, monkeypatch):
    from gpu_check.findings import Kernels
    from gpu_check.suite import run_tests

    (tmp_path / "test_a.py").write_text(FAULTY_TESTS)
    (tmp_path / "test_b.py").write_text("import a_package_that_is_missing")
    (tmp_path / "test_c.py").write_text("def test_passes():\n    pass\n")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    kernels = Kernels(passed={"rope", "swiglu"})
    arguments = ["-p", "xdist.plugin", "-p", "pytest_timeout", "--numprocesses=1"]
    rows = run_tests(arguments, tmp_path, tmp_path, kernels, total_s=200, each_s=2)
    assert [row.cells() for row in rows] == [
        ["a", "FAILED", "1 passed, 3 failed. See failures.log: test_fails, test_crashes, test_hangs"],
        ["b", "FAILED", "1 failed. See failures.log: test_b.py"],
        ["c", "ok", "1 passed"],
    ]
    assert [row.cells() for row in kernels.rows(expects_some=True)] == [
        ["kernels at the timed sizes", "ok", "swiglu"],
        ["rope", "FAILED", "fell back, since its result is off by 3."],
    ]


def test_a_job_that_fails_crashes_or_hangs_is_reported(tmp_path, monkeypatch):
    from gpu_check import jobs
    from gpu_check.findings import Kernels

    monkeypatch.setattr("multiprocessing.set_forkserver_preload", lambda _: None)
    runner = jobs.Jobs(tmp_path, time.monotonic() + 600, Kernels())
    runner.forks = False
    with pytest.raises(jobs.JobFailed, match="ModuleNotFoundError: No module named 'absent'"):
        runner.run("fails", "absent:function")
    with pytest.raises(jobs.JobFailed, match="it exited with 3"):
        runner.run("crashes", "os:_exit", 3)
    monkeypatch.setattr(jobs, "_MAX_JOB_S", 1)
    with pytest.raises(jobs.JobFailed, match="it ran past 1 s"):
        runner.run("hangs", "time:sleep", 600)
    with pytest.raises(jobs.OutOfTime):
        jobs.Jobs(tmp_path, time.monotonic(), Kernels()).run("late", "builtins:dict")


def test_a_package_that_is_missing_or_too_old_is_named_with_the_fix(monkeypatch):
    from gpu_check import packages

    releases = {"transformers": "5.17.0", "torch": "2.11.0+cu130", "msgspec": None, "datasets": None}
    monkeypatch.setattr(packages, "installed", lambda name: releases.get(name, "9999"))
    row = packages.check_packages(ROOT / "pyproject.toml")
    assert row.result == "FAILED"
    assert row.detail.startswith("transformers 5.17.0 is too old, msgspec is missing. Run: pip install 'transformers>=")


def test_the_rate_of_decoding_leaves_out_prefill():
    from gpu_check.measure import steady_rate

    assert steady_rate([[1, 5, 6, 7, 8], [5.01, 6.01, 7.01, 8.01, 9]]) == 2
