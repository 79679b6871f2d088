"""No test runs the benchmarks, so this one at least notices when a name that they import is gone."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
OPTIONAL_PACKAGES = {"atheris", "bitsandbytes", "deepspeed", "matplotlib", "torchft", "trl"}
IMPORT_ALL = f"""
import importlib, sys, traceback

for name in sys.argv[1:]:
    try:
        importlib.import_module(name)
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and error.name in {OPTIONAL_PACKAGES}):
            traceback.print_exc()
            continue
    print(name)
"""


def test_every_benchmark_whose_dependencies_are_installed_can_be_imported():
    scripts = sorted([*BENCHMARKS.glob("*.py"), *BENCHMARKS.glob("peers/[!_]*.py")])
    names = [".".join(script.relative_to(BENCHMARKS).with_suffix("").parts) for script in scripts]
    assert "harness" in names
    # Not in pytest's process: the scripts change `sys.path`, and some share a name with a folder of tests.
    result = subprocess.run([sys.executable, "-c", IMPORT_ALL, *names], cwd=BENCHMARKS, capture_output=True, text=True)
    assert set(names) - set(result.stdout.split()) == set(), result.stderr
