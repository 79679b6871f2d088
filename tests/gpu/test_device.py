"""`--device`, and what `core/device.py` says of a GPU's memory, precision and threads."""

import json
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
import strict
import torch
from families import save_model
from served import write_prompts

import atoll
from atoll.checkpoint.base import Snapshot
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.saver import AsyncSaver
from atoll.config.train import TrainConfig
from atoll.core import containers
from atoll.core import device as devices
from atoll.core.errors import UserError
from atoll.training.memory.planner import memory_budget
from atoll.training.memory.sizing import USABLE_MEMORY_SHARE

pytestmark = pytest.mark.strict_only

MIB = 2**20


def arguments_of(verb, model, chats, tmp_path):
    (tmp_path / "reward.py").write_text("def length(completion, row):\n    return len(completion)\n")
    training = {"model": model, "data": chats, "steps": 1, "batch": 2, "out": tmp_path / "run"}
    return {
        "train": training,
        "data": {"model": model, "data": chats},
        "eval": {"model": model, "data": chats},
        "rl": training | {"reward": f"{tmp_path / 'reward.py'}:length", "group_size": 2, "max_tokens": 2},
        "generate": {"model": model, "prompts": write_prompts(tmp_path / "prompts.jsonl", ["Hi"]), "max_tokens": 2},
        "serve": {"model": model, "listen": "127.0.0.1:0"},
        "probe": {"out": tmp_path},
    }[verb]


@pytest.mark.parametrize("verb", ["train", "data", "eval", "rl", "generate"])
def test_device_cpu_leaves_the_gpu_alone(verb, command, model, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_picked_accelerators", set())
    asked = []
    for name in ("is_available", "set_device_index", "get_memory_info", "synchronize", "current_stream"):
        monkeypatch.setattr(torch.accelerator, name, lambda *_, name=name: asked.append(name))
    monkeypatch.setattr(torch.strict, "empty_cache", lambda: asked.append("empty_cache"))
    with strict.counting() as counts:
        command(verb, device="cpu", threads=1, **arguments_of(verb, model, chats, tmp_path))
    assert asked == []
    assert counts.launches == counts.host_to_device_bytes == 0


@pytest.mark.parametrize("verb", ["train", "data", "eval", "rl", "generate", "serve", "probe"])
def test_a_device_that_is_not_there_is_refused(verb, command, model, chats, tmp_path):
    errors = command(verb, code=2, device="mps", **arguments_of(verb, model, chats, tmp_path))
    assert "--device mps is not available" in errors
    assert "built without MPS" in errors
    assert "--device cuda" in errors


def test_a_cuda_build_without_a_card_says_where_to_look(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert devices.pick_device("auto").type == "cpu"
    with pytest.raises(UserError, match=r"finds no GPU\. Check nvidia-smi .* --device cpu"):
        devices.pick_device("cuda")


def test_a_plan_for_this_machine_probes_the_device_that_it_is_given(command, monkeypatch):
    commands = []

    def refuse(arguments, **_):
        commands.append(arguments)
        raise UserError("on cue")

    monkeypatch.setattr("atoll.planning.hardware.probed.subprocess.run", refuse)
    with strict.configured(num_devices=3):
        command("plan", code=2, model="tiny", device="cuda")
        command("plan", code=2, model="tiny", device="cpu", threads=64)
    assert "--islands 3 --device cuda" in " ".join(commands[0])
    assert "--islands 1 --device cpu" in " ".join(commands[1])


def test_a_run_that_began_on_cuda_resumes_from_its_config_where_there_is_none(train, command, monkeypatch):
    run = train(device="cuda", steps=1, batch=1)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    assert json.loads(command("train", run / "config.toml", steps=2, json=True))["steps"] == 2


def test_a_run_that_was_kept_off_the_gpu_stays_off_it(train):
    assert tomllib.loads((train(device="cpu", steps=1) / "config.toml").read_text())["device"] == "cpu"


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_cached_blocks_count_as_free_and_are_released(kind):
    with strict.configured(kind=kind, memory_bytes=512 * MIB):
        device = devices.pick_device(kind)
        module = devices.device_module(device)
        held_bytes = module.driver_allocated_memory if kind == "mps" else torch.accelerator.memory_reserved
        devices.release_memory()
        free = devices.free_memory(device)
        held = held_bytes()
        block = torch.empty(8 * MIB, dtype=torch.uint8, device=device)
        assert devices.free_memory(device) == free - 8 * MIB
        del block
        assert devices.free_memory(device) == free
        assert held_bytes() == held + 8 * MIB
        devices.release_memory()
        assert held_bytes() == held


def test_unified_memory_is_counted_once(monkeypatch):
    monkeypatch.setattr(containers, "free_host_memory", lambda: 1000 * MIB)
    with strict.configured(kind="mps", memory_bytes=4000 * MIB):
        device = devices.pick_device("mps")
        budget = memory_budget(TrainConfig(), device)
        assert devices.free_memory(device) == 1000 * MIB
    assert budget.host + budget.device == pytest.approx(USABLE_MEMORY_SHARE * 1000 * MIB)
    assert 0 < budget.host < budget.device


@pytest.mark.parametrize(
    ("chip", "dtype"),
    [("Apple M1 Pro", torch.float32), ("Apple M2", torch.float32), ("Apple M3 Max", torch.bfloat16)],
)
def test_a_mac_gets_bfloat16_only_where_it_is_native(chip, dtype, monkeypatch):
    with strict.configured(kind="mps"):
        monkeypatch.setattr(torch.backends.mps, "get_name", lambda: chip)
        assert devices.pick_dtype("auto", devices.pick_device("mps")) == dtype
        monkeypatch.undo()


def test_on_mps_a_side_task_runs_on_its_callers_thread():
    with strict.configured(kind="mps"):
        thread = devices.side_thread("side", devices.pick_device("mps"))
    assert thread.submit(threading.get_ident).result() == threading.get_ident()
    assert isinstance(thread.submit(int, "no number").exception(), ValueError)


def test_on_mps_a_checkpoint_larger_than_its_buffers_is_copied_before_save_returns(tmp_path, monkeypatch):
    monkeypatch.setattr("atoll.checkpoint.capture.CHUNK_BYTES", 4096)
    store = FolderStore(tmp_path / "checkpoints", 1, print)
    heartbeats = []
    saver = AsyncSaver(store, lambda *_: None, lambda: heartbeats.append(None))
    values = torch.arange(20_000.0)
    with strict.configured(kind="mps"):
        weights = values.to(devices.pick_device("mps"))
        tensors = {"weights": {"w": weights}, "optimizer": {}, "sync": {}}
        saver.save(Snapshot(1, {}, tensors), unhurried_s=1e9, max_bytes=0, start=0.0)
        weights.zero_()
        saver.wait()
    assert torch.equal(store.latest().tensors["weights"]["w"], values)
    assert len(heartbeats) >= 20


def test_no_verb_fetches_kernels_from_the_hub_for_a_model_on_the_device(chats, tmp_path, monkeypatch, command):
    """GPT-2 has dropout, so training switches its mode. Mamba is served by its own code."""
    swapped = []
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *args, **_: swapped.append(args))
    gpt2 = save_model(tmp_path / "gpt2", "gpt2", n_layer=1, n_positions=40)
    atoll.train(model=gpt2, data=chats, steps=1, batch=1, holdout=1, sample="Say", out=tmp_path / "run")
    command("eval", model=gpt2, data=chats)
    prompts = write_prompts(tmp_path / "prompts.jsonl", ["Hi"])
    atoll.generate(model=save_model(tmp_path / "mamba", "mamba"), prompts=prompts, max_tokens=1)
    assert swapped == []


def test_the_thread_that_copies_a_checkpoint_does_not_return_to_the_first_gpu():
    """CUDA would make a context there, in memory that another island has planned with."""
    with strict.configured(num_devices=2), ThreadPoolExecutor(1) as thread:
        source = torch.ones(3, device="strict:1")
        target = torch.zeros(3)
        thread.submit(devices.host_copier([source.device]), target, source).result()
        assert thread.submit(torch.accelerator.current_device_index).result() == 1
        del source
    assert target.tolist() == [1, 1, 1]
