"""8-bit AdamW and Muon: against plain PyTorch in one process, and against one process everywhere else."""

import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
from families import assert_same_weights, final_weights, save_model, stock_loss, tiny_model
from processes import column, events, free_address
from results import wait
from safetensors.torch import load_file
from tiers import forced, shards_do_not_fit
from transformers import AutoModelForCausalLM, AutoTokenizer

import atoll
from atoll.config.options import make
from atoll.data.order import SampleOrder
from atoll.data.prepare import ReadOptions, prepare
from atoll.models.hidden_matrices import hidden_matrix_shapes
from atoll.models.transforms import AddLora
from atoll.training.memory.sizing import plan_sizes
from atoll.training.optim.lr_schedule import learning_rate
from atoll.training.optim.muon import Muon

OPTIMIZERS = ("adamw8bit", "muon")
RECIPE = {"steps": 4, "warmup": 0, "schedule": "constant", "clip": 0.1, "weight_decay": 0.1}
ADAM = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-5}
TOLERANCE = {"adamw8bit": 2e-3, "muon": 2e-4}
"""Of the change in the weights. A gradient's last bit may round one of the 8-bit moments to the next code."""


def is_hidden(name, parameter):
    return ".layers." in name and parameter.ndim == 2


def torch_adamw(named):
    groups = [
        {"params": [each for each in named.values() if (each.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (False, True)
    ]
    return [torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-5)]


def torch_muon(named):
    hidden = [each for name, each in named.items() if is_hidden(name, each)]
    others = {name: each for name, each in named.items() if not is_hidden(name, each)}
    muon = torch.optim.Muon(hidden, lr=0.01, weight_decay=0.1, momentum=0.7, adjust_lr_fn="match_rms_adamw")
    return [muon, *torch_adamw(others)]


def plain_loop(folder, data, make_optimizers):
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    corpus = prepare(str(data), AutoTokenizer.from_pretrained(folder), ReadOptions(256))
    optimizers = make_optimizers(dict(model.named_parameters()))
    for step in range(1, RECIPE["steps"] + 1):
        samples = [corpus[index] for index in SampleOrder(len(corpus), 4, 0).rows(step)]
        model.zero_grad()
        (stock_loss(model, samples) / sum(int(sample.loss_mask.sum()) for sample in samples)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), RECIPE["clip"])
        for optimizer in optimizers:
            optimizer.step()
    return model.state_dict()


def worst_error(found, expected, start):
    """Among the tensors, as a share of the tensor's change."""
    errors = [(found[name] - expected[name]).norm() / (expected[name] - start[name]).norm() for name in found]
    return torch.stack(errors).max().item()


def stored(run, group):
    return load_file(max((run / "checkpoints").glob("step-*")) / f"{group}.safetensors")


def assert_same_training(run, alone, optimizer):
    assert column(run) == pytest.approx(column(alone), rel=1e-4)
    found = stored(run, "weights")
    expected = stored(alone, "weights")
    assert found.keys() == expected.keys()
    typical_change = 0.01 * math.sqrt(sum(tensor.numel() for tensor in found.values()))
    error = torch.cat([(found[name] - expected[name]).flatten() for name in found]).norm()
    assert error < TOLERANCE[optimizer] * typical_change

    state = stored(run, "optimizer")
    expected_state = stored(alone, "optimizer")
    assert state.keys() == expected_state.keys()
    for name, tensor in state.items():
        if tensor.is_floating_point():
            assert (tensor - expected_state[name]).norm() <= 2e-3 * expected_state[name].norm(), name
        else:
            assert (tensor == expected_state[name]).float().mean() > 0.9, name


@pytest.fixture(scope="module")
def alone(recipe, tmp_path_factory):
    """One process's run."""
    runs = {}

    def alone(**options):
        key = str(sorted(options.items()))
        if key not in runs:
            runs[key] = tmp_path_factory.mktemp("alone") / "run"
            atoll.train(**recipe | RECIPE | ADAM | options, out=runs[key])
        return runs[key]

    return alone


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("options", "make_optimizers", "tolerance"),
    [
        ({"optimizer": "adamw"}, torch_adamw, 1e-4),
        ({"optimizer": "adamw8bit"}, torch_adamw, 0.05),
        ({"optimizer": "muon", "muon_momentum": 0.7}, torch_muon, 1e-3),
    ],
    ids=["adamw", "adamw8bit", "muon"],
)
def test_one_process_trains_as_torchs_optimizers_do(options, make_optimizers, tolerance, alone, model, chats):
    # torch's Muon always iterates in bfloat16, whose rounding would hide small faults.
    with patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        expected = plain_loop(model, chats, make_optimizers)
    assert worst_error(final_weights(alone(**options)), expected, load_file(model / "model.safetensors")) < tolerance


@pytest.mark.parametrize("shape", [(3, 24, 40), (3, 40, 24), (1, 4, 64)], ids=str)
def test_muons_update_is_the_quintic_of_the_singular_values(shape):
    directions = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    directions[0] *= 1e-4
    left, values, right = torch.linalg.svd(directions.double(), full_matrices=False)
    values /= values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = 0.2 * math.sqrt(max(shape[1:])) * left @ torch.diag_embed(values) @ right
    torch.testing.assert_close(Muon().transform(directions, torch.float32), expected.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "is_replicated"),
    [({}, False), ({"islands": 2}, True), ({"sync": "powersgd"}, True), ({"islands": 2, "sync": "diloco"}, False)],
    ids=str,
)
def test_islands_that_must_agree_iterate_in_fp32(options, is_replicated):
    muon = Muon.from_config(make(atoll.TrainConfig, options))
    directions = torch.randn(1, 8, 16, generator=torch.Generator().manual_seed(0))
    updates = [muon.transform(directions.clone(), dtype) for dtype in (torch.bfloat16, torch.float32)]
    assert torch.equal(*updates) == is_replicated


def test_hidden_matrices_are_those_that_blocks_multiply_by():
    def kinds(model):
        return {name.split(".0.")[1].removesuffix(".weight") for name in hidden_matrix_shapes(model) if ".0." in name}

    assert kinds(tiny_model("gpt2")) == {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"}
    assert kinds(tiny_model("mamba")) == {"mixer.in_proj", "mixer.x_proj", "mixer.dt_proj", "mixer.out_proj"}
    assert {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"} < kinds(tiny_model("mixtral"))
    adapted = AddLora(4)(tiny_model())
    assert set(hidden_matrix_shapes(adapted)) == {name for name, _ in adapted.named_parameters() if "lora_" in name}


@pytest.mark.parametrize(
    ("optimizer", "shared", "options", "prepare"),
    [
        ("adamw8bit", {}, {"memory": "100GB"}, [forced()]),
        ("adamw8bit", {"clip": 0}, {"memory": "100GB"}, [forced()]),
        ("adamw8bit", {}, {"layout": "fsdp=2"}, [shards_do_not_fit]),
        ("adamw8bit", {}, {"layout": "tp=2,pp=2"}, []),
        ("muon", {}, {"memory": "100GB"}, [forced()]),
        ("muon", {}, {"layout": "fsdp=2"}, [shards_do_not_fit]),
        ("muon", {}, {"layout": "tp=2,pp=2"}, []),
        ("muon", {}, {"layout": "dp=2"}, []),
        ("muon", {"lora": 4}, {"memory": "100GB"}, [forced(weights="device", optimizer="device")]),
        ("muon", {"lora": 4}, {"layout": "tp=2"}, []),
    ],
    ids=lambda value: " ".join(map(str, value.values())) if isinstance(value, dict) else None,
)
def test_every_executor_gives_one_processs_checkpoint(optimizer, shared, options, prepare, alone, start, tmp_path):
    start(prepare=prepare, **RECIPE | ADAM | shared | options, optimizer=optimizer).wait()
    message = events(tmp_path / "run", "loaded")[0]["message"]
    assert ("layer-wise offloading" in message) == ("memory" in options)
    assert ("runs during backward" in message) == ("clip" in shared)
    assert_same_training(tmp_path / "run", alone(optimizer=optimizer, **shared), optimizer)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("mixture"), "mixtral", num_hidden_layers=1)


@pytest.mark.parametrize("layout", ["ep=2", "fsdp=2,tp=2"])
def test_muon_takes_each_expert_as_a_matrix_however_it_is_split(layout, mixture, alone, start, tmp_path):
    start(**RECIPE | ADAM, model=mixture, optimizer="muon", layout=layout).wait()
    assert_same_training(tmp_path / "run", alone(optimizer="muon", model=mixture), "muon")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_run_resumes_exactly(optimizer, alone, train):
    train(**RECIPE | ADAM | {"steps": 2}, optimizer=optimizer)
    assert_same_weights(train(**RECIPE | ADAM, optimizer=optimizer), alone(optimizer=optimizer))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_run_resumes_under_another_layout(optimizer, alone, train, start, tmp_path):
    train(**RECIPE | ADAM | {"steps": 2}, optimizer=optimizer)
    start(**RECIPE | ADAM, optimizer=optimizer, layout="tp=2").wait()
    assert_same_training(tmp_path / "run", alone(optimizer=optimizer), optimizer)


@pytest.mark.parametrize(("optimizer", "sync"), [("adamw8bit", "exact"), ("adamw8bit", "delta"), ("muon", "exact")])
def test_a_joiner_takes_the_optimizer_and_its_state_from_the_run(optimizer, sync, alone, train, start, tmp_path):
    options = RECIPE | ADAM | {"optimizer": optimizer, "sync": sync}
    train(**options | {"steps": 2})
    address = free_address()
    wait([start(**options, listen=address, min_islands=2), start("joiner", join=address)])
    assert events(tmp_path / "joiner", "received")
    assert not events(tmp_path / "run", "drift")
    assert_same_weights(tmp_path / "joiner", tmp_path / "run")
    if sync == "exact":
        assert_same_training(tmp_path / "joiner", alone(optimizer=optimizer), optimizer)


def test_islands_share_one_8_bit_state_once_they_stop_stepping_alone(start, tmp_path):
    def train_together(**options):
        address = free_address()
        first = start(**RECIPE | options, optimizer="adamw8bit", listen=address, min_islands=2)
        wait([first, start("joiner", join=address)])
        states = [stored(tmp_path / island, "optimizer") for island in ("run", "joiner")]
        return all(torch.equal(tensor, states[1][name]) for name, tensor in states[0].items())

    assert not train_together(sync="delta", steps=2)
    assert train_together(sync="exact", steps=4)
    assert not events(tmp_path / "joiner", "received")


@pytest.mark.parametrize("sync", ["diloco", "fedavg"])
def test_muon_takes_local_steps(sync, start, chats, tmp_path):
    address = free_address()
    first = start(optimizer="muon", sync=sync, sync_every=2, steps=4, holdout=2, listen=address, min_islands=2)
    wait([first, start("joiner", join=address, data=chats)])
    assert_same_weights(tmp_path / "joiner", tmp_path / "run")
    before, *_, after = column(tmp_path / "run", "eval_loss")
    assert after < 0.9 * before


def test_each_run_of_a_sweep_has_its_own_momentum(alone, train):
    run = train(**RECIPE | ADAM, optimizer="muon", sweep="muon-momentum=0.95,0.7")
    assert column(run)[0::2] == column(alone(optimizer="muon"))
    assert column(run)[1::2] == column(alone(optimizer="muon", muon_momentum=0.7))


@pytest.mark.e2e
def test_the_planner_counts_the_state_that_a_checkpoint_holds(alone):
    for optimizer in ("adamw", *OPTIMIZERS):
        run = alone(optimizer=optimizer)
        tensors = [*stored(run, "weights").values(), *stored(run, "optimizer").values()]
        expected = sum(tensor.nbytes for tensor in tensors)
        assert events(run, "loaded")[0]["checkpoint_bytes"] == pytest.approx(expected, abs=8)


def test_saving_memory_bounds_the_activations_of_a_large_model_only():
    def sizes(**shape):
        with torch.device("meta"):
            meta_model = tiny_model(**shape)
        size = partial(plan_sizes, meta_model, torch.device("cpu"), torch.float32, free_bytes=2**36, longest_sample=400)
        return size(), size(saves_memory=True), size(saves_memory=True, recompute="none")

    usual, saving, _ = sizes()
    assert saving == usual
    usual, saving, overridden = sizes(hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
    assert saving.memory_bytes < overridden.memory_bytes < usual.memory_bytes
    assert 0 < saving.kept_tokens < 400
    assert not (usual.recompute or overridden.recompute)


def test_only_changed_settings_make_another_run(train):
    train(steps=1)
    train(steps=2, adam_beta1=0.9)
    with pytest.raises(atoll.UserError, match="beta2"):
        train(steps=3, adam_beta2=0.99)


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
@pytest.mark.parametrize(("min_lr", "last"), [(None, 0.2), (0.0, 0.0), (0.5, 0.5)])
def test_the_learning_rate_decays_to_its_minimum(schedule, min_lr, last):
    config = make(atoll.TrainConfig, {"lr": 2.0, "min_lr": min_lr, "warmup": 2, "schedule": schedule})
    rates = [learning_rate(config, step, 10) for step in (1, 2, 6, 10)]
    assert rates == pytest.approx([1.0, 2.0, (2.0 + last) / 2, last])
