"""`rl` with a sharded or an offloaded trainer, against one process."""

import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from families import assert_same_weights, save_model
from processes import column, events, free_address
from rollouts import completions_of, groups_of
from tiers import forced

from atoll.config.rl import RlConfig


def assert_as_one_process(run, alone):
    assert completions_of(run) == completions_of(alone)
    assert min(column(alone, "grad_norm")) > 0
    for key in ("grad_norm", "kl", "eval_reward", "tokens"):
        assert column(run, key) == pytest.approx(column(alone, key), rel=1e-3, abs=1e-7)
    assert max(column(run, "log_ratio")) < 1e-5
    assert_same_weights(run, alone, 2e-6)


@pytest.mark.parametrize("kl", [0, 2])
@pytest.mark.parametrize("layout", ["fsdp=2", "pp=2"])
def test_a_sharded_trainer_gives_the_weights_of_one_process(layout, kl, start, rl, tmp_path):
    start(layout=layout, kl=kl, holdout=3).wait()
    assert layout in events(tmp_path / "run", "loaded")[0]["message"]
    assert_as_one_process(tmp_path / "run", rl("alone", kl=kl, holdout=3))


def test_adapters_of_a_tensor_parallel_trainer_reach_a_joiner(start_with_workers, rl, tmp_path):
    for process in start_with_workers((), layout="tp=2", lora=2, staleness=0, weight_coding="fp32"):
        process.wait()
    assert {group["island"] for group in groups_of(tmp_path / "run")} == {"w0"}
    assert_as_one_process(tmp_path / "run", rl("alone", lora=2))


def test_ranks_that_torchrun_has_started_train_one_run(start, rl, tmp_path):
    host, port = free_address().split(":")
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": host, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    first, second = (
        start(environment=shared | {"RANK": rank, "LOCAL_RANK": rank}, layout="fsdp=2", json=True) for rank in "01"
    )
    assert '"samples":48' in first.wait().output
    assert second.wait().output == ""
    assert_as_one_process(tmp_path / "run", rl("alone"))


@pytest.mark.parametrize("options", [{}, {"kl": 2}, {"kl": 2, "lora": 2}], ids=str)
def test_an_offloaded_trainer_gives_the_weights_of_one_process(options, start, rl, tmp_path):
    start([forced()], memory="4GB", holdout=3, **options).wait()
    run = tmp_path / "run"
    assert events(run, "loaded")[0]["tiers"]["weights"] == "disk"
    assert {group["island"] for group in groups_of(run)} == {"island-1"}
    assert_as_one_process(run, rl("alone", holdout=3, **options))


def peak_bytes_until_exit(process):
    """The peak resident memory of the command's process and of each that it starts, as the kernel has counted it."""
    root = psutil.Process(process.process.pid)
    peaks = {}
    while process.process.is_alive():
        with suppress(psutil.Error, OSError):
            for each in [root, *root.children(recursive=True)]:
                found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{each.pid}/status").read_text())
                if found:
                    peaks[each.pid] = 1024 * int(found[1])
        time.sleep(0.05)
    return list(peaks.values())


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak memory from /proc.")
def test_the_ceiling_that_a_refusal_names_holds_for_the_trainer_and_the_engine(start, tmp_path):
    # 67M parameters, so that one copy of the weights too many is more than the margin.
    model = save_model(tmp_path / "start", hidden_size=1024, intermediate_size=4096, num_hidden_layers=5)
    options = {"model": model, "steps": 2, "batch": 1, "max_tokens": 4, "lr": 1e-3}
    errors = start(memory="300MB", **options).wait(2).errors
    needed_mb = int(re.search(r"rollout engine.*The smallest that works is --memory (\d+)MB", errors)[1])
    process = start(memory=f"{needed_mb}MB", **options)
    peaks = peak_bytes_until_exit(process)
    process.wait()
    assert events(tmp_path / "run", "loaded")[0]["tiers"]
    assert max(column(tmp_path / "run", "log_ratio")) < 1e-4 < min(column(tmp_path / "run", "grad_norm"))
    assert needed_mb * 1e6 / 2 < max(peaks) <= needed_mb * 1e6


@pytest.mark.parametrize(
    ("options", "workers", "lag"),
    [
        ({"islands": 3}, [[0, 1]], 1),
        ({"trainers": 2}, [[], []], 0),
        ({"trainers": 2, "islands": 5}, [[0], [1, 2]], 1),
        ({"trainers": 2, "memory": "1GB"}, [[0], [1]], 0),
        ({"memory": "1GB", "listen": "127.0.0.1:0"}, [[]], 1),
    ],
    ids=str,
)
def test_the_local_workers_of_each_trainer(options, workers, lag):
    config = RlConfig(**options)
    assert [list(config.workers_of(trainer)) for trainer in range(config.trainers)] == workers
    assert config.lag == lag
