"""The `gpu` tier. Its tests run on the strict device (`tests/strict/`), or with `--real-gpu` on the machine's GPU.

`tests/conftest.py` installs the device, for this process and its children. So the fixtures that run a command run it
on the device, unless they are given `device="cpu"`.
"""

import os
from contextlib import suppress

import pytest
from quantized_runs import expanded_run, twins  # noqa: F401
from strict.streams import settle
from training.conftest import chats, command, compare, fleet, model, recipe, reference, start, train  # noqa: F401

from atoll.core.device import device_kind, device_module, pick_device
from atoll.kernels.cuda.checks import KernelChecks

# A machine with a GPU may lack the HTTP client that these need.
with suppress(ModuleNotFoundError):
    from serving.conftest import family, generate, serve  # noqa: F401


@pytest.fixture(scope="session")
def device():
    device = pick_device("auto")
    if device.type == "cpu":
        pytest.fail("--real-gpu was given, but torch finds no GPU.", pytrace=False)
    return device


@pytest.fixture
def cuda(device):
    if device_kind(device) != "cuda" or device_module(device).get_device_capability(device) < (8, 0):
        pytest.skip("It needs an NVIDIA GPU from sm_80 on.")
    return device


@pytest.fixture
def no_verdicts(monkeypatch):
    monkeypatch.setattr(KernelChecks, "verdicts", {})


@pytest.fixture(autouse=True)
def nothing_left_in_flight():
    """The strict device reports some races late, as CUDA does its errors. They belong to the test that made them."""
    yield
    settle()


def pytest_runtest_setup(item):
    # A layout that ran in this process has set it, and a later test's pipeline would inherit and refuse it.
    os.environ.pop("NCCL_LAUNCH_ORDER_IMPLICIT", None)
    if item.config.getoption("real_gpu") and item.get_closest_marker("strict_only"):
        pytest.skip("It needs the strict device.")
