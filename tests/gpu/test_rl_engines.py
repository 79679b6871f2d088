"""Engines that share a GPU with each other or with a trainer, and how a trainer's adapter reaches them."""

from functools import partial
from types import SimpleNamespace

import pytest
import strict
import torch
from engines import ForkedWorkers, complete, leading, plans_in, record_plans
from families import tiny_model
from peft_adapters import save_adapter
from processes import column
from rollouts import REWARDS, completions_of, write_rows

import atoll
from atoll.config.serve import RolloutEngineConfig
from atoll.models.transforms import AddLora
from atoll.reinforcement.worker_pool import _engine_shares
from atoll.serving.messages import FollowTrainer, Request, SamplingParams
from atoll.serving.runner.base import PagedRunner
from atoll.training.memory import planner

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
CARD_BYTES = 2**31


@pytest.mark.strict_only
@pytest.mark.parametrize(
    ("options", "num_devices"), [({"layout": "tp=2"}, 1), ({"layout": "dp=3", "prefill_workers": 1}, 2)], ids=str
)
def test_processes_on_one_card_plan_for_their_share_of_it(family, monkeypatch, tmp_path, options, num_devices):
    count = num_devices + 1
    ForkedWorkers(monkeypatch, tmp_path, dict.fromkeys(range(1, count), partial(record_plans, tmp_path)))
    record_plans(tmp_path, monkeypatch.setattr)
    with strict.configured(memory_bytes=CARD_BYTES, num_devices=num_devices), leading(family(), **options):
        plans = plans_in(tmp_path, count)
    shares = [num_bytes / CARD_BYTES for name, num_bytes in plans if name.endswith(":0")]
    assert len(shares) == 2 and all(0.2 < share < 0.45 for share in shares)
    assert all(num_bytes > 0.6 * CARD_BYTES for name, num_bytes in plans if name.endswith(":1"))


@pytest.mark.strict_only
def test_the_model_plans_within_what_its_draft_model_leaves(family, monkeypatch, tmp_path):
    record_plans(tmp_path, monkeypatch.setattr)
    with leading(family(), draft_model=str(family())), leading(family(), speculate=4):
        (_, after_draft), (_, after_both), (_, alone) = plans_in(tmp_path, 3)
    reserved = 0.9 * CARD_BYTES - alone
    assert after_both < after_draft - reserved / 2


@pytest.mark.strict_only
def test_an_engine_ends_if_its_gpu_has_failed_for_good(family, monkeypatch):
    def failing(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with leading(family()) as leader:
        engine = leader.next_engine()
        monkeypatch.setattr(PagedRunner, "start", failing)
        assert complete(engine, [Request(0, [1, 2], SamplingParams(max_tokens=1))])[0].finish == "error"
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="illegal memory access"):
            patch.setattr(torch.accelerator, "synchronize", failing)
            complete(engine, [Request(1, [1, 2], SamplingParams(max_tokens=1))])


@pytest.mark.strict_only
def test_a_trainer_measures_only_the_cards_of_its_own_engines(device):
    rl_job = SimpleNamespace(rl=SimpleNamespace(device="auto"), engine_share=lambda gpu: 100 + gpu.index)
    with strict.configured(num_devices=4):
        assert _engine_shares(rl_job, device, [1, 6]) == (None, 101, 102, None)


@pytest.fixture
def rl(family, tmp_path):
    (tmp_path / "reward.py").write_text(REWARDS)
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Say {n}", "bonus": n} for n in range(6)])
    recipe = {"model": family(), "data": data, "reward": f"{tmp_path / 'reward.py'}:varied", "dtype": "float32"}
    recipe |= {"steps": 2, "batch": 1, "group_size": 3, "max_tokens": 3, "optimizer": "sgd", "lr": 1.0, "threads": 1}

    def rl(out, **options):
        atoll.rl(**recipe | {"max_running": 4, "staleness": 0} | options, out=tmp_path / out)
        return tmp_path / out

    return rl


def assert_same_run(run, reference):
    assert completions_of(run) == completions_of(reference)
    # The engine has the weights that the trainer has.
    assert column(run, "log_ratio") == pytest.approx([0, 0], abs=1e-4)


@pytest.mark.strict_only
def test_a_trainer_and_its_worker_divide_their_card(rl, monkeypatch, tmp_path):
    ForkedWorkers(monkeypatch, tmp_path, {1: partial(record_plans, tmp_path)})
    reference = rl("cpu", lora=2, islands=2, device="cpu", kernels="torch")
    trainer_bytes = []
    plan_sizes = planner.plan_sizes

    def recording(*arguments, free_bytes, **options):
        trainer_bytes.append(free_bytes)
        return plan_sizes(*arguments, free_bytes=free_bytes, **options)

    monkeypatch.setattr(planner, "plan_sizes", recording)
    ForkedWorkers(monkeypatch, tmp_path, {1: partial(record_plans, tmp_path)})
    assert_same_run(rl("gpu", lora=2, islands=2, kernels="torch"), reference)
    (first_device, _), (second_device, worker_bytes) = plans_in(tmp_path, 2)
    assert first_device == "cpu" != second_device
    assert trainer_bytes[-1] >= CARD_BYTES / 2 and trainer_bytes[-1] + worker_bytes < CARD_BYTES


@pytest.mark.parametrize(("kind", "kernels"), [("tokens", "auto"), ("dora", "torch")])
def test_a_trainers_own_engine_merges_on_the_gpu_from_the_trainers_weights(
    rl, family, monkeypatch, tmp_path, kind, kernels
):
    save_adapter(tmp_path / "adapter", family(), kind)
    reference = rl("cpu", model=tmp_path / "adapter", device="cpu", kernels="torch")
    set_weights = PagedRunner.set_weights
    uploads = []

    def counting(self, weights):
        with strict.counting() as counts:
            merged = list(weights)
        assert merged and not any(weight.is_cpu for _, weight in merged)
        uploads.append(counts.host_to_device_bytes)
        set_weights(self, merged)

    monkeypatch.setattr(PagedRunner, "set_weights", counting)
    assert_same_run(rl("gpu", model=tmp_path / "adapter", kernels=kernels), reference)
    assert len(uploads) == 2 and max(uploads) < 100


@pytest.mark.strict_only
@pytest.mark.parametrize("has_room", [True, False])
def test_a_worker_uploads_only_the_adapter_after_its_first_merge(family, has_room):
    lora = AddLora(rank=2)
    adapted = lora(tiny_model())
    follow = FollowTrainer({name: tuple(p.shape) for name, p in adapted.named_parameters() if p.requires_grad}, lora)
    # It wants a larger KV cache than fits.
    options = {"cache_tokens": None, "max_running": 4096}
    with strict.configured(memory_bytes=2**28), leading(family(), RolloutEngineConfig, **options) as leader:
        leader.next_engine()
        on_cpu = leader.replica.trained(follow)
        trained = leader.replica.trained(follow)
        leader.replica.merge_here(trained, {})
        if not has_room:
            trained.merge_on(leader.replica._backend, {}, 0)
        flat = trained.initial_flat()
        for _ in range(2):
            flat += torch.randn(len(flat))
            with strict.counting() as counts:
                merged = dict(trained.engine_weights(flat))
            assert not any(weight.is_cpu for weight in merged.values())
            torch.testing.assert_close(merged, dict(on_cpu.engine_weights(flat)), check_device=False)
    base_bytes = 0 if has_room else sum(weight.nbytes for weight in merged.values())
    assert counts.host_to_device_bytes == flat.nbytes + base_bytes
