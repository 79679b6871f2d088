"""The tiers of the test suite, and what keeps its tests fast and independent of each other.

| tier | tests | command |
| --- | --- | --- |
| quick | those with none of the markers below, and those marked `smoke` | `make test` |
| slow | `slow`, `e2e`, `process` and `netns` | `make test-slow` |
| timing | `timing`. They decide from real times, so they get a run of their own | `make test-slow` |
| gpu | all in `tests/gpu/`. They run on the strict device, which changes torch for good | `make test-slow` |

Without `--tier`, pytest runs every test that it is given. It leaves out `tests/gpu/` unless it is given only that.
"""

import compileall
import gc
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import settings
from namespaces import nat_unavailable, unavailable

# Tiny models gain nothing from a second thread, and it would spin on a core that another test needs.
# This must precede the import of torch. A test of threads sets their number itself.
os.environ["OMP_NUM_THREADS"] = "1"
# No multicast may leave this machine. A test of announcements turns them on inside its own network namespaces.
os.environ["ATOLL_ANNOUNCE"] = "0"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

_TESTS = Path(__file__).parent
_GPU_TESTS = _TESTS / "gpu"
_IS_GPU_TIER = pytest.StashKey[bool]()
_MARKED_FIXTURES = {
    "process": {"start", "serve", "server"},
    "e2e": {"train", "command", "rl", "generate", "reference"},
}
"""A test gets the marker if it uses one of these fixtures, also through another."""
_RELATIVE_COST = {"e2e": 10, "slow": 40, "process": 40, "netns": 80}
"""Of a test with that marker, where an unmarked test costs 1."""


def pytest_addoption(parser):
    parser.addoption("--tier", choices=["quick", "slow", "timing", "gpu"], help="Run only the tests of this tier.")
    parser.addoption("--real-gpu", action="store_true", help="Run the gpu tier on a GPU, not on the strict device.")
    parser.addoption("--require-netns", action="store_true", help="Fail, not skip, without network namespaces.")


def pytest_configure(config):
    config.stash[_IS_GPU_TIER] = _is_gpu_tier(config)
    # xdist's controller runs no tests.
    runs_tests = hasattr(config, "workerinput") or not config.getoption("numprocesses", None)
    if config.stash[_IS_GPU_TIER] and runs_tests and not config.getoption("real_gpu"):
        import strict

        strict.activate()


def _is_gpu_tier(config):
    paths = [Path(config.invocation_params.dir, arg.partition("::")[0]).resolve() for arg in config.args]
    are_gpu_tests = [path.is_relative_to(_GPU_TESTS.resolve()) for path in paths]
    tier = config.getoption("tier")
    if any(are_gpu_tests) and not (all(are_gpu_tests) and tier in (None, "gpu")):
        raise pytest.UsageError("The tests in tests/gpu/ need a run of their own, since they install a torch device.")
    return tier == "gpu" or any(are_gpu_tests)


def pytest_ignore_collect(collection_path, config):
    if collection_path.parent == _TESTS and (collection_path == _GPU_TESTS) != config.stash[_IS_GPU_TIER]:
        return True
    return None


def pytest_sessionstart(session):
    # Under nohup, the commands that tests start would ignore their hangups too. A handler is not inherited.
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    # Under PYTHONDONTWRITEBYTECODE, each of the thousands of processes that tests start would compile what it imports.
    if not hasattr(session.config, "workerinput"):
        compileall.compile_dir(_TESTS.parent / "src", quiet=2)
        compileall.compile_dir(_TESTS, maxlevels=0, quiet=2)
        compileall.compile_dir(_TESTS / "strict", quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The million objects that imports make last for ever. Each `gc.collect()` in atoll would otherwise visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # Before `-m` looks at the markers.
def pytest_collection_modifyitems(config, items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        used = set(item.fixturenames).difference(parameters)
        for marker, fixtures in _MARKED_FIXTURES.items():
            if fixtures & used:
                item.add_marker(marker)
    if tier := config.getoption("tier"):
        config.hook.pytest_deselected(items=[item for item in items if _tier_of(item) != tier])
        items[:] = [item for item in items if _tier_of(item) == tier]
    if hasattr(config, "workerinput"):
        _put_long_files_first(items)


def _markers_of(item):
    return {marker.name for marker in item.iter_markers()}


def _tier_of(item):
    if item.path.is_relative_to(_GPU_TESTS):
        return "gpu"
    markers = _markers_of(item)
    if "timing" in markers:
        return "timing"
    if "smoke" in markers or markers.isdisjoint(_RELATIVE_COST):
        return "quick"
    return "slow"


def _put_long_files_first(items):
    """xdist hands out whole files in this order, so that no worker starts a long one when the others have finished."""
    costs = Counter()
    for item in items:
        costs[item.path] += max((_RELATIVE_COST.get(marker, 1) for marker in _markers_of(item)), default=1)
    items.sort(key=lambda item: (-costs[item.path], item.path))


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("netns")
    if not marker:
        return
    reason = unavailable()
    if not reason and marker.kwargs.get("nat"):
        reason = nat_unavailable()
    if reason:
        if item.config.getoption("require_netns"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    cache = tmp_path_factory.mktemp("cache")
    if hasattr(pytestconfig, "cache"):
        # Compiled kernels are named by a hash of their source and compiler, so all workers and runs can share them.
        (cache / "kernels").symlink_to(pytestconfig.cache.mkdir("kernels"))
    os.environ["ATOLL_CACHE"] = str(cache)
    for secret in ("ATOLL_TOKEN", "ATOLL_API_KEY", "ATOLL_METRICS_KEY"):
        os.environ.pop(secret, None)


@pytest.fixture(scope="module", autouse=True)
def settle_after_module():
    """Go back to one thread, and keep the collector away from what the module has imported or cached."""
    yield
    if device := sys.modules.get("atoll.core.device"):
        device.use_threads(1)
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def process_is_not_atolls():
    """The command takes its process for its own. After that, `atoll.train` would fork ranks from pytest's process."""
    yield
    if imports := sys.modules.get("atoll.core.imports"):
        imports.owns_process = False
