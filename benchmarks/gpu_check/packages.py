"""Whether this Python has what atoll and its tests need. It imports none of them."""

import re
import tomllib
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from gpu_check.findings import Row

_NOT_USED = ("datasets", "math-verify", "openpyxl")
_FOR_TESTS = ("httpx", "hypothesis", "pytest", "pytest-timeout", "pytest-xdist")


def installed(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _numbers(release: str) -> tuple[int, ...]:
    """2.11.0+cu130 gives (2, 11, 0)."""
    match = re.match(r"\d+(\.\d+)*", release)
    return tuple(map(int, match[0].split("."))) if match else ()


def check_packages(pyproject: Path) -> Row:
    dependencies = tomllib.loads(pyproject.read_text())["project"]["dependencies"]
    problems = []
    wanted = []
    for requirement in [*dependencies, *_FOR_TESTS]:
        specifier, _, marker = requirement.partition(";")
        name, _, lowest = specifier.strip().partition(">=")
        if marker or name in _NOT_USED:
            continue
        release = installed(name)
        if release is None:
            problems.append(f"{name} is missing")
        elif _numbers(release) < _numbers(lowest):
            problems.append(f"{name} {release} is too old")
        else:
            continue
        wanted.append(f"'{requirement}'")
    if not problems:
        return Row("packages", "ok", "all are there, and new enough")
    return Row("packages", "FAILED", f"{', '.join(problems)}. Run: pip install {' '.join(wanted)}")
