"""Ranks are copies of a model in one process. The first runs, and calls the others' regions for their terms."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from families import FAMILIES, tiny_model
from torch import nn
from transformers import AutoModelForCausalLM

from atoll.kernels.select import select_backend
from atoll.models import attention
from atoll.models.flat_params import FlatParams
from atoll.models.fused import Fuse
from atoll.models.loss_model import LossModel
from atoll.models.packing import pack, packed
from atoll.models.transforms import AddLora
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.tensor.split import split_model
from atoll.parallel.tensor.sublayer import FeatureGroups, Heads
from atoll.parallel.tensor.trial import CheckedPlan, check_plan

CPU = torch.device("cpu")
IDS = torch.arange(3, 120, 9)[None]
ROWS = [(np.arange(length) * step, np.ones(length, bool)) for length, step in ((7, 5), (12, 9))]

_LLAMA = FAMILIES["llama"]
_NEOX = FAMILIES["gpt_neox"]
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LATENT = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 8}
MORE_FAMILIES = {
    "cohere": {**_LLAMA, "use_qk_norm": True},
    "olmo2": _LLAMA,
    "falcon": {**_NEOX, "new_decoder_architecture": True, "num_kv_heads": 2},
    "qwen2_moe": {**_LLAMA, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 40},
    "deepseek_v3": {
        **_NEOX,
        **_EXPERTS,
        **_LATENT,
        "num_key_value_heads": 4,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
}
# Of the four sublayers in two blocks.
NUM_SPLIT = {"bloom": 2, "olmo2": 2, "lfm2": 3, "minimax": 3}


@pytest.fixture(autouse=True)
def more_families(monkeypatch):
    for family, config in MORE_FAMILIES.items():
        monkeypatch.setitem(FAMILIES, family, config)


def with_lora(model):
    model = AddLora(rank=2)(model).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.1)
    return model


def split_copies(model, plan, size):
    ranks = [copy.deepcopy(model) for _ in range(size)]
    splits = [split_model(copied, plan, rank, size) for rank, copied in enumerate(ranks)]
    for index, sublayer in enumerate(plan.sublayers):
        join([rank.get_submodule(sublayer.scope) for rank in ranks], [split.regions[index] for split in splits])
    return ranks, splits


class Term(Exception):
    pass


def join(scopes, regions):
    """The others see the first's input and random state. Their other arguments carry no gradient."""
    seen = {}

    def keep_call(_module, args, kwargs):
        seen["call"] = args, kwargs

    def keep_input(_module, args):
        seen["input"], seen["random"] = args, torch.get_rng_state()

    def give_input(_module, _args):
        torch.set_rng_state(seen["random"])
        return seen["input"]

    def stop(_module, _args, output):
        raise Term(output if torch.is_tensor(output) else output[0])

    def add_terms(_module, _args, output):
        random = torch.get_rng_state()
        total = output if torch.is_tensor(output) else output[0]
        for scope, region in zip(scopes[1:], regions[1:], strict=True):
            with (
                region.entry.register_forward_pre_hook(give_input),
                region.exit.register_forward_hook(stop),
                pytest.raises(Term) as term,
            ):
                scope(*seen["call"][0], **seen["call"][1])
            total = total + term.value.args[0]
            assert torch.equal(torch.get_rng_state(), random)
        return total if torch.is_tensor(output) else (total, *output[1:])

    scopes[0].register_forward_pre_hook(keep_call, with_kwargs=True)
    regions[0].entry.register_forward_pre_hook(keep_input)
    regions[0].exit.register_forward_hook(add_terms)


def assert_same_gradients(stock, ranks, splits):
    """Puts them together as the collectives would: summed if `partial`, else each value from one rank."""
    parameters = [dict(rank.named_parameters()) for rank in ranks]
    assert all(split.partial == splits[0].partial for split in splits)
    expected = {name: p.grad for name, p in stock.named_parameters() if p.grad is not None}
    # Sums in another order differ by rounding, relative to the largest gradient.
    tolerance = 2e-5 * max(gradient.abs().max() for gradient in expected.values())
    for name, gradient in expected.items():
        total = torch.zeros_like(gradient)
        holders = len(ranks) if name in splits[0].partial or name in splits[0].cuts else 1
        for own, split in zip(parameters[:holders], splits, strict=False):
            padded = torch.zeros_like(total) if name in split.partial else total
            if name in split.cuts:
                split.cuts[name].put(padded, own[name].grad)
            else:
                padded.copy_(own[name].grad)
            total = total + padded if name in split.partial else padded
        torch.testing.assert_close(total, gradient, rtol=0, atol=tolerance, msg=lambda text, name=name: name + text)


def assert_stock_result(stock, plan, size):
    ranks, splits = split_copies(stock, plan, size)
    flags = [[(name, p.requires_grad) for name, p in model.named_parameters()] for model in (stock, ranks[0])]
    assert flags[0] == flags[1]
    ours, expected = (model(input_ids=IDS, labels=IDS, use_cache=False) for model in (ranks[0], stock))
    torch.testing.assert_close(ours.logits, expected.logits, rtol=0, atol=2e-5)
    ours.loss.backward()
    expected.loss.backward()
    assert_same_gradients(stock, ranks, splits)
    return splits


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("family", [*(family for family in FAMILIES if family != "mamba"), *MORE_FAMILIES])
def test_ranks_add_up_to_the_stock_model(family, size):
    wider = {"phi3": {"num_key_value_heads": 4}, "falcon": {"num_kv_heads": 4}}
    wider["qwen3_moe"] = {"moe_intermediate_size": 24}  # Grouped products need rows of a multiple of 16 bytes.
    model = tiny_model(family, **wider.get(family, {}) if size == 3 else {})
    checked = check_plan(model, find_plan(model), size)
    assert len(checked.plan.sublayers) == NUM_SPLIT.get(family, 4)
    assert checked.allows_sequence_parallel == (family not in NUM_SPLIT)
    assert_stock_result(copy.deepcopy(model), checked.plan, size)
    assert_stock_result(with_lora(model), checked.plan, size)


@pytest.mark.parametrize(
    ("queries", "keys", "size", "expected"),
    [
        (9, 3, 2, [(3, 1), (6, 2)]),
        (9, 3, 4, [(3, 1), (3, 1), (1, 1), (2, 1)]),
        (4, 1, 3, [(1, 1), (1, 1), (2, 1)]),
        (4, 2, 4, [(1, 1)] * 4),
    ],
)
def test_uneven_shares(queries, keys, size, expected):
    shape = {"hidden_size": 36, "intermediate_size": 37, "num_attention_heads": queries, "num_key_value_heads": keys}
    model = tiny_model("qwen2", **shape)
    splits = assert_stock_result(model, find_plan(model), size)
    modules = [split.regions[0].entry for split in splits]
    assert [(module.q_proj.out_features // 8, module.k_proj.out_features // 8) for module in modules] == expected
    assert ("model.layers.0.self_attn.k_proj.bias" in splits[0].partial) == (size > keys)


@pytest.mark.parametrize("family", ["llama", "phi", "gpt_neox"])
def test_inferred_plan_equals_the_shipped_plan(family):
    model = tiny_model(family)
    shipped = {name: style for name, style in model.config.base_model_tp_plan.items() if name.startswith("layers.")}
    from_shipped = find_plan(model)
    model.config.base_model_tp_plan = None
    plan = find_plan(model)
    styles = {
        f"layers.*.{sublayer.scope.rpartition('.')[2]}.{piece.name}": "rowwise" if piece.is_row_parallel else "colwise"
        for sublayer in plan.sublayers
        for piece in sublayer.layer_splits
    }
    assert styles == shipped
    assert plan == from_shipped


def test_shipped_plan_names_layers_that_the_rules_do_not_know():
    model = tiny_model()
    mlp = model.model.layers[0].mlp
    mlp.back = mlp.down_proj
    del mlp.down_proj
    assert len(find_plan(model).sublayers) == 3
    model.config.base_model_tp_plan = {**model.config.base_model_tp_plan, "layers.*.mlp.back": "rowwise"}
    assert len(find_plan(model).sublayers) == 4


@pytest.mark.parametrize(
    ("family", "max_degree", "reason"),
    [("llama", 4, "4 attention heads"), ("phi3", 2, "2 key/value heads"), ("mamba", 1, "no attention or MLP")],
)
def test_refusals(family, max_degree, reason):
    plan = find_plan(tiny_model(family))
    assert plan.max_degree == max_degree
    assert plan.refusal(max_degree) is None
    assert reason in plan.refusal(max_degree + 1)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_meta_model_takes_the_cuts_of_the_whole_weights(family):
    whole = tiny_model(family)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(whole.config))
    config = model.config.to_dict()
    split = split_model(model, find_plan(model), 1, 2)
    real = copy.deepcopy(whole)
    assert split_model(real, find_plan(real), 1, 2).cuts == split.cuts
    assert model.config.to_dict() == config
    for name, cut in split.cuts.items():
        part = real.get_parameter(name)
        assert torch.equal(part, cut.take(whole.get_parameter(name)))
        assert part.untyped_storage().nbytes() == part.nbytes
        assert model.get_parameter(name).is_meta and model.get_parameter(name).shape == part.shape


def stand_in(family, dtype=torch.float32):
    """Frozen, with every parameter a view of the same small noise."""
    model = tiny_model(family).to(dtype).requires_grad_(False)
    noise = (0.02 * torch.randn(max(p.numel() for p in model.parameters()))).to(dtype)
    for parameter in model.parameters():
        parameter.data = noise[: parameter.numel()].view(parameter.shape)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["qwen3", "mixtral", "lfm2"])
def test_trial_on_a_stand_in_changes_nothing(family, dtype):
    model = stand_in(family, dtype).train()
    before, random, plan = copy.deepcopy(model), torch.get_rng_state(), find_plan(model)
    assert check_plan(model, plan, 2) == CheckedPlan(plan, allows_sequence_parallel=family != "lfm2")
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert model.training and not any(p.requires_grad for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize(
    ("family", "index", "parts"),
    [
        ("gpt2", 0, (FeatureGroups(4, 24),)),  # As if query, key and value were interleaved.
        ("gpt_neox", 0, (FeatureGroups(4, 8),) * 3),  # As if they were not.
        ("phi3", 1, (FeatureGroups(48, 2),)),
        ("mixtral", 1, (FeatureGroups(48, 2),)),
        ("llama", 1, (FeatureGroups(24),)),  # Raises.
    ],
)
def test_wrong_cut_is_dropped(family, index, parts):
    model = stand_in(family)
    sublayers = list(find_plan(model).sublayers)
    first, *rest = sublayers[index].layer_splits
    sublayers[index] = replace(sublayers[index], layer_splits=(replace(first, parts=parts), *rest))
    checked = check_plan(model, TensorPlan(tuple(sublayers)), 2)
    assert list(checked.plan.sublayers) == sublayers[:index] + sublayers[index + 1 :]
    assert checked.allows_sequence_parallel == (index == 1)


def test_sublayers_with_other_modules_inside_are_tried_apart():
    model = tiny_model()
    model.model.layers[0].mlp.act_fn = nn.Softmax(-1)
    plan = find_plan(model)
    assert check_plan(model, plan, 2).plan.sublayers == (plan.sublayers[0], *plan.sublayers[2:])


def test_norm_across_heads_is_dropped_even_without_weights():
    model = stand_in("olmo2")
    for block in model.model.layers:
        block.self_attn.q_norm = block.self_attn.k_norm = Apply(lambda x: x / x.std(-1, keepdim=True))
    plan = find_plan(model)
    assert [sublayer.heads for sublayer in plan.sublayers] == [Heads(4, 2, 8), None] * 2
    assert check_plan(model, plan, 2).plan.sublayers == plan.sublayers[1::2]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class OddMlp(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(32, 48), nn.Linear(48, 32)
        self.gain, self.finish = nn.Parameter(torch.ones(32)), finish

    def forward(self, x):
        return self.finish(self, x, self.fc2(self.fc1(x).relu()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("finish", "kept", "allows_sequence_parallel"),
    [
        (lambda mlp, x, y: y, True, True),
        (lambda mlp, x, y: x + y, False, True),
        (lambda mlp, x, y: mlp.gain * y, False, True),
        (lambda mlp, x, y: y.view(x.shape), True, False),
        (lambda mlp, x, y: y + 1e-12 * y.roll(1, 1), True, False),
    ],
    ids=["plain", "residual inside", "weight after the exit", "length from the input", "faint mixing"],
)
def test_code_after_the_exit(finish, kept, allows_sequence_parallel):
    model = tiny_model()
    model.model.layers[1].mlp = OddMlp(finish)
    plan = find_plan(model)
    assert len(plan.sublayers) == 4
    assert check_plan(model, plan, 2) == CheckedPlan(
        plan if kept else TensorPlan(plan.sublayers[:3]), allows_sequence_parallel
    )


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_split_modules_can_be_fused(family, lora):
    stock = tiny_model(family, attention_bias=True)
    plan, backend = find_plan(stock), select_backend(CPU, torch.float32)
    stock = with_lora(stock) if lora else stock
    ranks = [copy.deepcopy(stock) for _ in range(3)]
    scorers = [LossModel(model, backend) for model in (stock, *ranks)]
    splits = [split_model(model, plan, rank, 3) for rank, model in enumerate(ranks)]
    for model in ranks:
        Fuse(backend, packed=True)(model)
    for sublayer in plan.sublayers:
        # A fused module runs its row layer itself, so the region ends with the module.
        scopes = [model.get_submodule(sublayer.scope) for model in ranks]
        assert "forward" in vars(scopes[0])
        join(scopes, [replace(splits[0].regions[0], entry=scope, exit=scope) for scope in scopes])
    for model in (stock, *ranks):
        FlatParams(model)
    torch.testing.assert_close(scorers[1].loss(ROWS, 1.0), scorers[0].loss(ROWS, 1.0))
    assert_same_gradients(stock, ranks, splits)


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_dropout_draws_the_masks_of_one_process(family, size):
    stock = tiny_model(family, **{"attn_pdrop" if family == "gpt2" else "attention_dropout": 0.5})
    ranks, splits = split_copies(stock, find_plan(stock), size)
    for model in (stock, *ranks):
        model.train().set_attn_implementation(attention.IMPLEMENTATION)
    packing, results = pack(ROWS, CPU), []
    for model in (ranks[0], stock):
        torch.manual_seed(1)
        with packed(packing):
            logits = model(input_ids=packing.ids[None], position_ids=packing.positions[None], use_cache=False).logits
        logits.square().mean().backward()
        results.append((logits, torch.get_rng_state()))
    torch.testing.assert_close(*results)
    assert_same_gradients(stock, ranks, splits)
