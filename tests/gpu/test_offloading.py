"""Layer-wise offloading from a GPU, and the optimizer step: the CPU's results, with copies that do not block."""

import signal
import threading

import pytest
import strict
import torch
from alike import STEPS
from families import assert_same_weights, save_model
from faults import hold_at, miss_report, note_follower, signal_at, slow_steps
from processes import column, events, free_address, until
from results import assert_matches, wait
from tiers import force, forced

from atoll.core import device_copies, staging
from atoll.kernels.reference.backend import ReferenceBackend
from atoll.parallel.offload.prefetcher import Prefetcher
from atoll.training.memory import planner
from atoll.training.optim import adamw
from atoll.training.optim.flat import FlatOptimizer, norm, squared_norm_of_parts

ROOMY = "100GB"
ON_HOST = {"weights": "host", "optimizer": "host", "frozen": "host", "activations": "kept"}
ADAMW = {"steps": 2, "lr": 1e-3, "clip": 0.5, "weight_decay": 0.1, "checkpoint_every": 1}


@pytest.fixture
def small_buffers(monkeypatch):
    """Most tensors then cross in several chunks, which end within other tensors."""
    monkeypatch.setattr(device_copies, "_BUFFER_BYTES", 5000 * 4)
    monkeypatch.setattr(staging, "DEVICE_CHUNK_VALUES", 1000)


@pytest.mark.parametrize(
    ("tiers", "options"),
    [
        (ON_HOST | {"round_tokens": 130}, STEPS | {"steps": 2, "batch": 3}),
        ({}, ADAMW | {"clip": 0}),
        ({"weights": "device", "optimizer": "host", "slots": 1, "activations": "recomputed"}, ADAMW),
    ],
    ids=["host", "disk", "optimizer on the host"],
)
def test_every_tier_gives_the_cpus_losses(tiers, options, train, small_buffers, monkeypatch):
    on_cpu = train("cpu", device="cpu", **options)
    force(monkeypatch.setattr, **tiers)
    run = train(memory=ROOMY, **options)
    assert "layer-wise offloading" in events(run, "loaded")[0]["message"]
    assert_matches(run, on_cpu)
    assert_same_weights(run, on_cpu, 2e-4)


@pytest.mark.strict_only
def test_on_mps_offloading_keeps_to_one_thread(train, small_buffers, monkeypatch):
    on_cpu = train("cpu", device="cpu", **ADAMW)
    force(monkeypatch.setattr, weights="device")
    with strict.configured(kind="mps"):
        assert_matches(train(memory=ROOMY, **ADAMW), on_cpu)


@pytest.mark.strict_only
def test_a_model_too_large_for_the_device_is_offloaded_with_few_blocking_copies(train, tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", hidden_size=128, intermediate_size=512, num_hidden_layers=8)
    options = {"model": model, "steps": 2, "batch": 2, "seq_len": 32, "lr": 1e-3, "threads": 2}
    on_cpu = train("cpu", device="cpu", **options)
    threads = set()
    update = adamw.AdamW.update

    def note_threads(*arguments):
        threads.add((threading.current_thread().name.startswith("atoll-prefetcher"), torch.get_num_threads()))
        update(*arguments)

    monkeypatch.setattr(adamw.AdamW, "update", note_threads)
    monkeypatch.setattr(planner, "_swapping_pays", lambda *_: True)  # Its matmul would not fit so small a device.
    with strict.configured(memory_bytes=12 * 10**6), strict.counting() as counts:
        run = train(**options)
    tiers = events(run, "loaded")[0]["tiers"]
    assert (tiers["weights"], tiers["optimizer"]) == ("host", "host")
    assert_matches(run, on_cpu)
    assert (True, 2) in threads and (True, 1) not in threads
    # The checks of kernels, which an earlier test may have made, do not count.
    sites = {site: count for site, count in counts.sync_sites.items() if "kernels/cuda/" not in site}
    blocking = {site: count for site, count in sites.items() if site.startswith(("upload", "download"))}
    print(f"{sum(blocking.values())} blocking copies in loading, two steps and a checkpoint: {blocking}")
    assert sum(blocking.values()) <= 10


@pytest.mark.strict_only
def test_matmul_weights_cross_in_the_compute_type_which_changes_no_bit(train, tmp_path, monkeypatch):
    options = {"model": save_model(tmp_path / "model", "qwen2", intermediate_size=256), "dtype": "bfloat16"}
    options |= {"steps": 2, "batch": 2, "seq_len": 32, "memory": ROOMY}
    force(monkeypatch.setattr, **ON_HOST)
    train("kernel checks", **options | {"steps": 1})
    with strict.counting() as narrow:
        run = train(**options)
    create = Prefetcher.__init__
    monkeypatch.setattr(Prefetcher, "__init__", lambda *arguments: create(*arguments[:-1]))
    with strict.counting() as wide:
        in_float32 = train("float32", **options)
    assert_same_weights(run, in_float32)
    assert narrow.host_to_device_bytes < 0.65 * wide.host_to_device_bytes


def test_an_offloaded_island_joins_a_lossy_run_that_is_under_way(start, tmp_path):
    address = free_address()
    cues = [note_follower(tmp_path / "follower"), hold_at(2, tmp_path / "follower"), slow_steps(0.2)]
    first = start(prepare=cues, device="cpu", listen=address, sync="lowrank", steps=1000, seq_len=32)
    until(lambda: events(tmp_path / "run", "started"))
    joiner = start("joiner", [forced(**ON_HOST)], join=address, memory=ROOMY)
    joiner.wait_for("Islands: ")
    first.signal(signal.SIGINT)
    joiner.signal(signal.SIGINT)
    wait([first, joiner], 130)
    assert events(tmp_path / "joiner", "loaded")[0]["tiers"]["weights"] == "host"
    assert events(tmp_path / "joiner", "received") and not events(tmp_path / "run", "drift")


def test_an_offloaded_island_rebuilds_a_lost_one_from_parity(start, tmp_path):
    address = free_address()
    options = {"sync": "delta", "sync_delay": 0, "snapshot_every": 2, "steps": 4, "seq_len": 32}
    first = start(prepare=[forced(**ON_HOST)], memory=ROOMY, listen=address, min_islands=2, **options)
    start("lost", [signal_at(4, signal.SIGKILL)], join=address, device="cpu")
    first.wait()
    assert events(tmp_path / "run", "rebuilt") and column(tmp_path / "run", "step") == [1, 2, 3, 4]


def test_an_offloaded_island_is_sent_the_message_that_it_missed(start, tmp_path):
    address = free_address()
    options = {"sync": "delta", "steps": 4, "seq_len": 32}
    first = start(device="cpu", listen=address, min_islands=3, **options)
    offloaded = start("offloaded", [forced(**ON_HOST), miss_report(2)], join=address, memory=ROOMY)
    start("lost", [signal_at(4, signal.SIGKILL)], join=address, device="cpu")
    wait([first, offloaded])
    assert not events(tmp_path / "offloaded", "received")
    assert_same_weights(tmp_path / "run", tmp_path / "offloaded", 1e-6)


@pytest.mark.parametrize("kind", ["own", pytest.param("mps", marks=pytest.mark.strict_only)])
def test_clipping_reaches_adamws_moments(kind, device, monkeypatch):
    monkeypatch.setattr(adamw, "_MPS_CHUNK_VALUES", 3000)

    def two_steps(where):
        weights = torch.ones(10_000, device=where)
        backend = ReferenceBackend(weights.device, torch.float32)
        optimizer = FlatOptimizer(adamw.AdamW(clip=1.0), weights, torch.empty_like(weights), (), backend)
        norms = []
        for size in (100.0, 1e-3):
            optimizer.gradients.copy_(size * torch.linspace(-1, 2, 10_000))
            norms.append(optimizer.step(0.1, 0.5))
        return norms, [tensor.cpu() for tensor in optimizer.updated_tensors]

    with strict.configured(**{"kind": "mps"} if kind == "mps" else {}):
        torch.testing.assert_close(two_steps(device), two_steps("cpu"), rtol=1e-4, atol=1e-9)


def test_the_gradient_norm_is_that_of_float64(device):
    values = torch.rand(2**21 + 5, generator=torch.Generator().manual_seed(0))
    expected = values.double().norm().item()
    assert norm(values.to(device)) == pytest.approx(expected, rel=1e-5)
    assert squared_norm_of_parts(list(values.to(device).split(5000))) == pytest.approx(expected**2, rel=1e-4)
    assert norm(values[:3].to(device)) == pytest.approx(values[:3].norm().item())


@pytest.mark.strict_only
def test_the_gradient_norm_takes_a_few_launches_at_any_size(device):
    with strict.shapes_only():
        gradient = torch.empty(8 * 10**9, device=device)
        with strict.counting() as counts:
            norm(gradient)
    assert counts.launches <= 6 and counts.syncs == 1
