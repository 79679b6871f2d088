import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from atoll import cli
from atoll.core import containers, device


def v1(quota_us):
    return {"cpu.cfs_quota_us": quota_us, "cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    "own, groups, cores",
    [
        ("0::/", {"": {"cpu.max": "200000 100000"}}, 2),
        ("0::/a/b", {"a/b": {"cpu.max": "max 100000"}, "a": {"cpu.max": "150000 50000"}}, 3),
        ("0::/a/b", {"a/b": {"cpu.max": "800000 100000"}, "a": {"cpu.max": "210000 100000"}}, 2),
        ("0::/hidden/group", {"": {"cpu.max": "10000 100000"}}, 1),
        ("3:cpuset:/job\n2:cpu,cpuacct:/docker/id\n0::/", {"cpu": v1(200000)}, 2),
        ("1:cpu:/a/b", {"cpu/a/b": v1(-1), "cpu/a": v1(150000)}, 2),
        ("1:cpu:/", {"cpu": v1(-1)}, None),
        ("0::/", {"": {"cpu.max": "max 100000"}}, None),
        ("0::/", {}, None),
    ],
    ids=["v2", "v2 parent", "v2 tightest", "a tenth", "v1", "v1 parent", "v1 none", "v2 none", "no files"],
)
def test_the_cpu_quota_is_the_tightest_from_the_own_group_up(own, groups, cores, tmp_path):
    (tmp_path / "own").write_text(own + "\n")
    for group, files in groups.items():
        folder = tmp_path / "root" / group
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")
    assert containers.cpu_quota(tmp_path / "own", tmp_path / "root") == cores


@pytest.fixture
def large_host(monkeypatch):
    """64 cores. It returns the thread counts that torch is given."""
    given = []
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(containers, "num_allowed_cpus", lambda: 64)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(torch, "set_num_threads", given.append)
    monkeypatch.setattr(device, "adapt_to_load", lambda *_, **__: None)
    return given


@pytest.mark.parametrize(
    "quota, variable, flag, processes, threads",
    [
        (None, None, None, 1, 64),
        (2, None, None, 1, 2),
        (8, None, None, 4, 2),
        (None, "1", None, 1, 1),
        (None, "4,2", None, 2, 4),
        (2, "64", None, 1, 2),
        (None, "32", None, 8, 8),
        (None, "0", None, 1, 64),
        (None, "many", None, 1, 64),
        (2, "1", 6, 1, 6),
    ],
)
def test_default_threads_respect_the_quota_and_omp_num_threads(
    quota, variable, flag, processes, threads, large_host, monkeypatch
):
    monkeypatch.setattr(containers, "cpu_quota", lambda: quota)
    if variable:
        os.environ["OMP_NUM_THREADS"] = variable
    assert device.use_threads(flag, processes) == threads
    assert large_host == [threads]


def test_other_pools_get_the_limit_unless_they_have_their_own(large_host, monkeypatch):
    os.environ.clear()
    monkeypatch.setattr(containers, "cpu_quota", lambda: None)
    containers.limit_thread_pools()
    assert not os.environ
    monkeypatch.setattr(containers, "cpu_quota", lambda: 2)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "5"
    containers.limit_thread_pools()
    assert os.environ == {"OMP_NUM_THREADS": "2", "RAYON_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "5"}


def test_the_command_limits_the_pools_before_a_verb_runs(large_host, monkeypatch):
    seen = []
    verb = SimpleNamespace(main=lambda _: seen.append(os.environ["RAYON_NUM_THREADS"]))
    monkeypatch.setattr(cli, "import_module", lambda _: verb)
    monkeypatch.setattr(containers, "cpu_quota", lambda: 2)
    assert cli.run(["data"]) == 0
    assert seen == ["2"]
