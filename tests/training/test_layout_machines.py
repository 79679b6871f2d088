"""One island on several machines, started as torchrun and Slurm start it."""

import json
import shutil
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest
from families import save_model
from faults import time_products_at
from namespaces import slow_link
from processes import as_flags, column, events, free_address, lines, on_host, until
from results import assert_matches, wait

STEADY = {"schedule": "constant", "warmup": 0, "compile": "never"}


@pytest.fixture
def island(start):
    """Only the first process is given a model, data and a folder that exist."""

    def island(size, per_machine=1, out="run", network=None, cues=None, slurm=False, **options):
        host, port = (network.addresses[0], "29500") if network else free_address().split(":")
        names = (
            ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID") if slurm else ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        )
        started = []
        for rank in range(size):
            environment = dict(zip(names, map(str, (rank, size, rank % per_machine)), strict=True))
            environment |= {"MASTER_ADDR": host, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "eth0" if network else "lo"}
            prepare = [*([on_host(network, rank // per_machine)] if network else []), *(cues or {}).get(rank, ())]
            elsewhere = {"model": "/absent/model", "data": "/absent/data"} if rank else {}
            started.append(start("absent" if rank else out, prepare, environment, **options | elsewhere))
        return started

    return island


def test_four_workers_that_share_no_folder_save_and_one_or_three_resume(island, train, tmp_path):
    """Case 19."""
    first, *others = island(4, layout="fsdp=4", steps=4, json=True, **STEADY)
    wait([first, *others])
    assert json.loads(first.output)["steps"] == 4 and not any(other.output for other in others)
    assert not (tmp_path / "absent").exists()
    shutil.copytree(tmp_path / "run", tmp_path / "three")
    wait(island(3, out="three", slurm=True, layout="tp=3", **STEADY))
    alone = train("alone", **STEADY)
    for run in (train(**STEADY), tmp_path / "three"):
        assert events(run, "resumed")[0]["step"] == 4
        assert_matches(run, alone)


def test_torchrun_itself(recipe, train, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    flags = as_flags({**recipe, "out": tmp_path / "run", "layout": "pp=2", "json": True})
    port = f"--master-port={free_address().split(':')[1]}"
    done = subprocess.run(
        [*torchrun, port, "-m", "atoll", "train", *flags], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0 and json.loads(done.stdout)["steps"] == 8, done.stderr
    assert_matches(tmp_path / "run", train("alone"))


def test_zeropp_sends_under_a_quarter_between_machines_and_its_secondary_partition_is_exact(island, tmp_path):
    options = {"model": "tiny", "layout": "fsdp=4", "steps": 6, "lr": 1e-3}
    for parts in (None, "secondary", "all"):
        wait(island(4, 2, out=str(parts), zeropp=parts, **options))
    plain, secondary, everything = (
        column(tmp_path / str(p), "bytes_between_machines")[-1] for p in (None, "secondary", "all")
    )
    assert everything < plain / 4 and secondary < 0.9 * plain
    assert column(tmp_path / "secondary") == column(tmp_path / "None")
    assert column(tmp_path / "all") == pytest.approx(column(tmp_path / "None"), rel=0.01)


def test_shards_within_machines_cross_them_once_however_many_micro_batches_there_are(island, tmp_path):
    for count in (1, 2):
        wait(island(4, 2, out=str(count), layout="fsdp=4", shard_degrees="2,2", micro_batches=count, batch=8, steps=2))
    one, two = (lines(tmp_path / str(count))[-1] for count in (1, 2))
    assert one["bytes_between_machines"] == two["bytes_between_machines"]
    assert one["bytes_within_machines"] < two["bytes_within_machines"]
    assert one["loss"] == pytest.approx(two["loss"], rel=1e-5)


def test_a_slower_machine_gets_fewer_blocks(island, tmp_path):
    model = save_model(tmp_path / "start", num_hidden_layers=8)
    cues = {0: [partial(time_products_at, 3.0)], 1: [partial(time_products_at, 1.0)]}
    wait(island(2, cues=cues, model=model, layout="pp=2", steps=1))
    assert "stages of 2, 6 blocks" in events(tmp_path / "run", "loaded")[0]["message"]


def test_a_mistake_ends_all_processes_with_its_message(island):
    for process in island(2, layout="fsdp=2", seq_len=10**6):
        assert "--seq-len is 1000000" in process.wait(2).errors


def test_a_signal_to_any_process_saves_the_run(island, tmp_path):
    first, second = island(2, layout="tp=2", steps=10**6, **STEADY)
    until(lambda: lines(tmp_path / "run"))
    second.signal(signal.SIGTERM)
    wait([first, second], 128 + signal.SIGTERM)
    assert f"step {len(column(tmp_path / 'run'))} saved" in first.errors


@pytest.mark.parametrize("victim", [0, 2])
def test_a_lost_process_ends_the_others(island, tmp_path, victim):
    processes = island(3, layout="fsdp=3", steps=10**6, **STEADY)
    until(lambda: lines(tmp_path / "run"))
    processes.pop(victim).signal(signal.SIGKILL)
    for process in processes:
        assert "the same command resumes" in process.wait(1).errors


@pytest.mark.timing
@pytest.mark.netns
def test_a_machine_that_falls_silent_ends_the_island(island, tmp_path):
    with slow_link(100) as network:
        processes = island(2, network=network, layout="fsdp=2", steps=10**6, failure_timeout=0.4, **STEADY)
        until(lambda: lines(tmp_path / "run"))
        network.black_hole(0)
        for process in processes:
            assert "has been silent" in process.wait(1, 30).errors


def test_local_processes_listen_on_loopback_alone(start, tmp_path):
    process = start(layout="fsdp=2", steps=10**6, **STEADY)
    until(lambda: lines(tmp_path / "run"))
    family = [first := psutil.Process(process.process.pid), *first.children()]
    assert {connection.laddr.ip for each in family for connection in each.net_connections()} == {"127.0.0.1"}
