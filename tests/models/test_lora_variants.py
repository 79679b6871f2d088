"""LoRA's targets, dropout, rsLoRA and DoRA in the fused step, against stock peft on the same weights."""

import copy
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from families import make_rows, stock_loss, tiny_model
from torch import nn

from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.kernels.quantized.block_types import Q4_0
from atoll.kernels.quantized.tensor import set_data
from atoll.kernels.select import select_training_backend
from atoll.models.adapters.lora_dropout import KeyedDropout
from atoll.models.dropout import token_keys
from atoll.models.flat_params import FlatParams
from atoll.models.fused import Fuse, _is_fused
from atoll.models.loss_model import LossModel
from atoll.models.packing import pack, packed
from atoll.models.transforms import AddLora, Recompute, blocks
from atoll.quantization.rounding import quantize

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

CPU = torch.device("cpu")
SEED = 11
PEFT_NAMES = {"dropout": "lora_dropout", "rslora": "use_rslora", "dora": "use_dora"}


class GivenMask(nn.Module):
    """In place of peft's random draw: the mask that atoll gives the one sample that is being run."""

    def __init__(self, ours):
        super().__init__()
        self.ours = ours
        self.ids = None

    def forward(self, x):
        mask = self.ours.mask(torch.from_numpy(token_keys(self.ids, SEED)), x)
        return x * mask.view(x.shape) / (1 - self.ours.probability)


def twins(family, peft_targets, is_quantized=False, **options):
    """atoll's model and peft's, with equal adapters that look trained."""
    stock = tiny_model(family, **{"hidden_size": 64, "head_dim": 16, "intermediate_size": 96} if is_quantized else {})
    ours = copy.deepcopy(stock)
    for name, parameter in ours.named_parameters():
        if is_quantized and name.endswith("_proj.weight"):
            set_data(parameter.requires_grad_(False), quantize(parameter, Q4_0))
            stock.get_parameter(name).data = parameter.dequantize()
    settings = {PEFT_NAMES[name]: value for name, value in options.items() if name in PEFT_NAMES}
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=peft_targets, **settings)
    stock = peft.get_peft_model(stock, config).get_base_model().eval()
    ours = AddLora(4, **options)(ours)
    trained = {name: parameter for name, parameter in stock.named_parameters() if parameter.requires_grad}
    assert {name for name, parameter in ours.named_parameters() if parameter.requires_grad} == set(trained)
    with torch.no_grad():
        for name, parameter in trained.items():
            if "magnitude" in name:
                torch.testing.assert_close(ours.get_parameter(name), parameter)
            ours.get_parameter(name).copy_(parameter.add_(0.1 * torch.randn_like(parameter)))
    return ours, stock


def peft_loss(stock, ours, rows):
    masks = []
    for name, module in ours.named_modules():
        if isinstance(module, KeyedDropout):
            masks.append(GivenMask(module))
            stock.set_submodule(name, masks[-1])
            stock.get_submodule(name.rsplit(".", 2)[0]).training = True
    total = 0
    for row in rows:
        for mask in masks:
            mask.ids = row[0]
        total = total + stock_loss(stock, [row])
    return total


def assert_pefts_step(ours, stock, recompute=False):
    rows = make_rows(prefix=6)
    expected = peft_loss(stock, ours, rows)
    expected.backward()
    loss_model = LossModel(ours, select_training_backend(CPU, torch.float32, "torch"))
    Fuse(loss_model.backend, loss_model.packed)(ours)
    if recompute:
        Recompute()(ours)
    flat = FlatParams(ours)
    micro_batches = [rows] if loss_model.packed else [[row] for row in rows]
    loss = sum(loss_model.loss(samples, 1.0, lora_dropout_seed=SEED) for samples in micro_batches)
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    for name, parameter in flat.parameters.items():
        wanted = stock.get_parameter(name).grad
        assert (parameter.grad - wanted).norm() <= 2e-5 * (wanted.norm() + 1e-2 * flat.gradients.norm()), name
    return loss_model


@pytest.mark.parametrize("is_quantized", [False, True], ids=["float", "quantized"])
@pytest.mark.parametrize(
    "options",
    [{"rslora": True}, {"dropout": 0.3}, {"dora": True}, {"dora": True, "dropout": 0.3}],
    ids=lambda options: "+".join(options),
)
def test_adapters_on_some_layers_give_pefts_step_in_fused_blocks(options, is_quantized):
    targets = ["q_proj", "v_proj", "up_proj", "down_proj"]
    ours, stock = twins("qwen2", targets, is_quantized, targets=",".join(targets), **options)
    loss_model = assert_pefts_step(ours, stock, recompute=is_quantized)
    assert all(_is_fused(block) for block in (blocks(ours)[0].self_attn, blocks(ours)[0].mlp))
    assert loss_model.num_tokens == 9 + 23 + 14 - 3 + 6  # Packed, with the shared prefix once.


@pytest.mark.parametrize("family", ["gpt2", "phi3", "bloom"])
def test_other_families_give_pefts_step(family):
    assert_pefts_step(*twins(family, "all-linear", dora=True, dropout=0.3))


@pytest.mark.parametrize(
    ("family", "targets", "peft_targets"),
    [
        ("llama", "attention", ["q_proj", "k_proj", "v_proj", "o_proj"]),
        ("llama", "mlp,q_proj", ["gate_proj", "up_proj", "down_proj", "q_proj"]),
        ("llama", r".*\.1\..*[qo]_proj", r".*\.1\..*[qo]_proj"),
        ("gpt2", "attention", ["c_attn", "attn.c_proj"]),
        ("opt", "mlp", ["fc1", "fc2"]),
        ("mixtral", "mlp", ["w1", "w2", "w3"]),
        ("qwen3_moe", "down_proj,v_proj", ["down_proj", "v_proj"]),
    ],
)
def test_targets_choose_the_layers_that_peft_does(family, targets, peft_targets):
    assert_pefts_step(*twins(family, peft_targets, targets=targets))


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"targets": "q_proj,qproj"}, "qproj matches no linear layer .* q_proj, k_proj, .* attention, mlp"),
        ("llama", {"targets": "[qv]_proj"}, "must match a whole name"),
        ("llama", {"targets": "lm_head,q_proj"}, "--train-embeddings"),
        ("mamba", {"targets": "x_proj"}, "Its layers are in_proj, and"),
        ("mixtral", {"targets": "w1"}, "in one matrix"),
        ("mixtral", {"dora": True}, "no --dora for experts"),
        ("mixtral", {"dropout": 0.1}, "no --lora-dropout for experts"),
    ],
)
def test_what_a_model_cannot_take_is_refused(family, options, reason):
    with pytest.raises(UserError, match=reason):
        AddLora(4, **options)(tiny_model(family))


def test_the_same_targets_have_one_spelling():
    def parsed(targets):
        return make(TrainConfig, {"lora": 4, "lora_targets": targets}).lora_targets

    assert parsed("v_proj, q_proj") == parsed(["q_proj", "v_proj", "q_proj"]) == "q_proj,v_proj"
    assert parsed("all-linear") is None
    assert parsed(r".*\.\d{1,2}\..*") == r".*\.\d{1,2}\..*"
    for wrong in ("(q_proj", ",", 3, ["a.*", "b"], "all-linear,lm_head"):
        with pytest.raises(UserError, match="--lora-targets"):
            parsed(wrong)


def test_dropout_is_independent_between_tokens_layers_samples_and_steps():
    rows = [(np.full(401, token), np.ones(401, bool)) for token in (5, 6)]
    x = torch.ones(800, 200)

    def kept(layer="a", seed=SEED):
        with packed(pack(rows, CPU, lora_dropout_seed=seed)):
            return KeyedDropout(0.25, layer)(x)

    first = kept()
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert (first.mean(0) - 1).abs().max() < 0.1
    for other in (kept(layer="b"), kept(seed=SEED + 1), first.roll(1, 0), first.roll(1, 1), first.roll(400, 0)):
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 0.02
    assert kept(seed=None) is x
    with packed(replace(pack(rows, CPU), lora_dropout_keys=torch.zeros(3))), pytest.raises(UserError, match="once"):
        KeyedDropout(0.25, "a")(x)
