"""Serving's tensor parallelism between the GPUs of one machine."""

from functools import partial

import pytest
import strict
from engines import ForkedWorkers, complete, die_at_sum, leading, refuse_nccl, tokens_of
from safetensors.torch import load_file
from served import PROMPTS, TOKENIZER

from atoll.config.serve import RolloutEngineConfig
from atoll.core.errors import PeerLost
from atoll.serving.messages import Request, SamplingParams, SetWeights

pytestmark = pytest.mark.strict_only

REQUESTS = [
    Request(index, TOKENIZER.encode(prompt), SamplingParams(4, temperature=0.5 * index, seed=index))
    for index, prompt in enumerate(PROMPTS[:2])
]
SUMS_PER_LAYER = 2


@pytest.fixture(scope="module")
def wanted(family):
    with leading(family(), device="cpu") as leader:
        return tokens_of(complete(leader.next_engine(), REQUESTS))


@pytest.mark.parametrize(("layout", "layers_per_stage", "victim"), [("tp=2", 2, 1), ("tp=2,pp=2", 1, 3)])
def test_ranks_sum_on_their_gpus_and_recover_from_a_kill(
    family, wanted, monkeypatch, tmp_path, layout, layers_per_stage, victim
):
    # In the third pass's last sum, so that no later call to NCCL fails, and the logits are garbage.
    workers = ForkedWorkers(monkeypatch, tmp_path, {victim: partial(die_at_sum, 3 * SUMS_PER_LAYER * layers_per_stage)})
    kernels = "auto" if layout == "tp=2" else "torch"
    with strict.configured(num_devices=4), leading(family(), layout=layout, kernels=kernels) as leader:
        before = {}
        with pytest.raises(PeerLost, match=f"Lost worker {victim}"):
            complete(leader.next_engine(), REQUESTS, before)
        assert any(tokens_of(before)) and not any(total.finish for total in before.values())
        assert all(whole[: len(part)] == part for part, whole in zip(tokens_of(before), wanted, strict=True))

        workers.restart(victim)
        engine = leader.next_engine()
        assert tokens_of(complete(engine, REQUESTS)) == wanted
        with strict.counting() as counts:
            assert tokens_of(complete(engine, REQUESTS[:1])) == wanted[:1]
    assert counts.kernels["nccl"] == 4 * (1 + SUMS_PER_LAYER * layers_per_stage)
    if layout == "tp=2":
        assert counts.syncs == 4 and counts.device_to_host_bytes < 100, counts.sync_sites


def test_new_weights_reach_the_other_rank_without_the_host(family, device, monkeypatch, tmp_path):
    changed = {name: -each for name, each in load_file(family() / "model.safetensors").items() if "o_proj" in name}
    with leading(family(), RolloutEngineConfig, device="cpu") as leader:
        engine = leader.next_engine()
        engine.send(SetWeights(1, changed.items()))
        wanted = tokens_of(complete(engine, REQUESTS))
    ForkedWorkers(monkeypatch, tmp_path)
    options = {"layout": "tp=2", "overlap": "halves"}
    with strict.configured(num_devices=2), leading(family(), RolloutEngineConfig, **options) as leader:
        engine = leader.next_engine()
        reports = []
        engine.send(SetWeights(1, [(name, weight.to(device)) for name, weight in changed.items()]))
        with strict.counting() as counts:
            engine.run(reports.append, lambda: reports[-1].version == 1)
        assert counts.device_to_host_bytes == 0
        assert tokens_of(complete(engine, REQUESTS)) == wanted


@pytest.mark.parametrize(("num_devices", "cues"), [(1, {}), (2, {1: refuse_nccl})], ids=["one card", "NCCL fails"])
def test_ranks_without_nccl_keep_the_channel(family, wanted, monkeypatch, tmp_path, num_devices, cues):
    ForkedWorkers(monkeypatch, tmp_path, cues)
    said = []
    with strict.configured(num_devices=num_devices), leading(family(), say=said.append, layout="tp=2") as leader:
        engine = leader.next_engine()
        with strict.counting() as counts:
            assert tokens_of(complete(engine, REQUESTS)) == wanted
    assert not counts.kernels["nccl"]
    assert any("through the host" in line for line in said) == bool(cues)
