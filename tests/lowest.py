"""Installs the lowest versions that pyproject.toml allows into a folder, to be put on PYTHONPATH: `make test-lowest`.

The environment itself is not changed. torch stays at its installed version, because another one is several GB.
"""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[1]
_DEVELOPER_EXTRAS = ("dev", "bench")


def requirements(skipped_extras=()):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = list(project["dependencies"])
    for extra, listed in project["optional-dependencies"].items():
        if extra not in skipped_extras:
            lines += listed
    return [requirement for requirement in map(Requirement, lines) if requirement.name != project["name"]]


def lower_bound(requirement):
    return next((clause.version for clause in requirement.specifier if clause.operator in (">=", "==")), None)


def lowest_pins():
    """Of everything that users install, except torch."""
    wanted = [requirement for requirement in requirements(_DEVELOPER_EXTRAS) if requirement.name != "torch"]
    # Each release of s3fs requires the fsspec of the same version.
    wanted += [requirement for requirement in requirements() if requirement.name == "s3fs"]
    return [f"{requirement.name}=={lower_bound(requirement)}" for requirement in wanted]


def install(folder, pins):
    pip = [sys.executable, "-m", "pip", "install", "--quiet"]
    # A dry run checks that the bounds fit together, and lists the indirect dependencies that must change with them.
    resolve = [*pip, "--dry-run", "--report", "-", "--constraint", ROOT / "constraints.txt", *pins]
    report = json.loads(subprocess.run(resolve, check=True, stdout=subprocess.PIPE).stdout)
    changed = [f"{item['metadata']['name']}=={item['metadata']['version']}" for item in report["install"]]
    subprocess.run([*pip, "--no-deps", "--target", folder, *changed], check=True)
    print(f"Installed in {folder}: {' '.join(sorted(changed))}")


if __name__ == "__main__":
    install(sys.argv[1], lowest_pins())
