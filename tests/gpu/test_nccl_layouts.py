"""Layouts on GPUs: those that NCCL's first calls would deadlock, the loss of a rank, and what is refused."""

import json

import pytest
import strict
import torch.distributed as dist
from gpu.nccl_faults import connect_lazily, kill_second_rank_in_its_step
from gpu.one_gpu import share_gpu
from processes import events, free_address
from results import assert_matches

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="torch has no NCCL")
SHORT = {"steps": 1, "seq_len": 32, "optimizer": "sgd"}
FIRST_CALLS = [
    pytest.param({"layout": "cp=4", "micro_tokens": 100}, 1, id="a ring of some ranks"),
    pytest.param({"layout": "pp=2", "spread_vocabulary": True}, 2, id="a send before its receive"),
]


@pytest.fixture
def long_samples(tmp_path):
    """Two ranks with 100 tokens each can hold one, so `cp` splits it over only half of its ranks."""
    path = tmp_path / "long.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"Say {n}", "completion": "abc" * 50}) + "\n" for n in range(2)))
    return {**SHORT, "data": path, "seq_len": 128}


@pytest.mark.parametrize(("layout", "batch"), FIRST_CALLS)
def test_a_layout_whose_ranks_begin_at_different_transfers(layout, batch, long_samples, start, train):
    island = start(prepare=[share_gpu], batch=batch, **long_samples | layout)
    alone = train("alone", device="cpu", batch=batch, **long_samples)
    island.wait()
    assert_matches(alone.parent / "run", alone)


@pytest.mark.strict_only
@pytest.mark.parametrize(("layout", "batch"), FIRST_CALLS)
def test_it_would_deadlock_if_its_groups_connected_at_first_use(layout, batch, long_samples, start):
    impatient = {"STRICT_DEADLOCK_S": "1"}
    island = start(prepare=[share_gpu, connect_lazily], environment=impatient, batch=batch, **long_samples | layout)
    island.process.join(120)
    assert island.process.exitcode == 1
    assert "NCCL deadlock" in island.errors and "parallel/group.py" in island.errors


def test_the_first_rank_does_not_wait_for_one_that_has_died(start):
    island = start(prepare=[share_gpu, kill_second_rank_in_its_step], layout="tp=2", **SHORT)
    assert "Rank 1 was killed" in island.wait(1).errors


@pytest.mark.strict_only
def test_a_layout_on_the_cpu_needs_no_gpu_for_each_rank(start, command, recipe, tmp_path):
    assert "has GPUs for only 1" in command("train", code=2, **recipe, out=tmp_path / "refused", layout="tp=2")
    start(layout="tp=2", device="cpu", overlap="halves", **SHORT).wait()
    assert "halves" in events(tmp_path / "run", "loaded")[0]["message"]


def test_two_launched_ranks_cannot_share_a_gpu(start):
    host, port = free_address().split(":")
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    for rank in [start(environment=shared | {"RANK": str(index)}, layout="dp=2") for index in range(2)]:
        assert "Ranks 0 and 1 have the same GPU" in rank.wait(2).errors


def test_what_could_deadlock_nccl_is_refused(command, recipe, tmp_path, monkeypatch):
    options = {**recipe, "out": tmp_path / "run", "code": 2}
    assert "Use --overlap tiles" in command("train", layout="tp=2", overlap="halves", **options)
    monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "8")
    assert "can deadlock a pipeline" in command("train", layout="pp=2", **options)


@pytest.mark.strict_only
def test_a_layout_is_refused_on_mps(command, recipe, tmp_path):
    with strict.configured(kind="mps"):
        assert "cannot run on MPS" in command("train", code=2, **recipe, out=tmp_path / "run", layout="dp=2")
