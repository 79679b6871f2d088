"""Serving's Triton kernels against float64, the plan of attention's work, and what the compiler makes of them."""

import random
from collections import Counter

import pytest
import strict
import torch
from kv_pages import assert_quantized, poison, read_back

from atoll.core.device import device_kind, device_module
from atoll.kernels.base import LayerCache
from atoll.kernels.cuda.checks import KernelChecks, _in_trial
from atoll.kernels.cuda.serving.attention_plan import (
    ITEM_FIELDS,
    WHOLE,
    AttentionPlanner,
    AttentionShape,
    is_decode_batch,
)
from atoll.kernels.cuda.serving.metadata import NO_SLOT, PassMetadata
from atoll.kernels.reference.kv_pages import TorchKVWriter, page_shapes
from atoll.kernels.select import select_backend
from atoll.serving.kv_cache.block_pool import BLOCK_SIZE, blocks_for
from atoll.serving.kv_cache.cache import KVCache
from atoll.serving.runner.batch import ForwardBatch, SequenceSpan

H100_MULTIPROCESSORS = 132
SMALLEST_SHARED_BYTES = 99 << 10
"""What a program may take on sm_86 and sm_89, which have the least of the cards from sm_80 on."""
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@pytest.fixture(autouse=True)
def poisoned_outputs(device):
    if device_kind(device) != "cuda" or device_module(device).get_device_capability(device) < (8, 0):
        pytest.skip("It needs an NVIDIA GPU from sm_80 on.")
    token = _in_trial.set(True)
    yield
    _in_trial.reset(token)


def assert_near(result, wanted):
    assert (result.cpu().double() - wanted).abs().max() <= TOLERANCES[result.dtype] * wanted.abs().max()


def poisoned(device, dtype, *size):
    return torch.full(size, torch.nan, dtype=dtype, device=device)


def make_batch(lengths, num_shared_pages, num_pages=64):
    """`lengths` has each span's earlier tokens, after the shared pages, and its new ones."""
    free = random.Random(0).sample(range(num_pages), num_pages)
    shared = [free.pop() for _ in range(num_shared_pages)]
    spans = [
        SequenceSpan(len(shared) * BLOCK_SIZE + past, new, shared + [free.pop() for _ in range(blocks_for(past + new))])
        for past, new in lengths
    ]
    return ForwardBatch(spans, share_prefixes=True)


DECODE = [(0, 1), (15, 1), (150, 1), (3, 4)]
PREFILL = [(0, 1), (120, 35), (7, 1)]


@pytest.mark.parametrize(
    ("heads", "sizes", "dtype", "window", "softcap", "lengths"),
    [
        ((6, 2), (64, 64), torch.bfloat16, None, None, DECODE),
        ((3, 1), (80, 80), torch.float32, 40, None, PREFILL),
        ((1, 1), (96, 40), torch.float16, None, 1.5, PREFILL),
        ((4, 1), (128, 128), torch.bfloat16, 140, None, PREFILL),
        ((2, 1), (256, 256), torch.bfloat16, 5, 1.5, DECODE),
        ((20, 1), (8, 8), torch.float32, 500, 1.5, DECODE),
    ],
)
def test_attention_equals_the_formula_and_reads_no_unused_slot(device, heads, sizes, dtype, window, softcap, lengths):
    from atoll.kernels.cuda.serving.attention_kernels import paged_attention

    torch.manual_seed(0)
    shape = AttentionShape(*heads, *sizes, bool(softcap), dtype)
    batch = make_batch(lengths, num_shared_pages=2)
    assert batch.shared_prefixes
    keys, values = (torch.randn(64 * BLOCK_SIZE, heads[1], size).to(dtype) for size in sizes)
    queries = torch.randn(batch.num_tokens, heads[0], sizes[0]).to(dtype)
    layer = LayerCache(
        *(poisoned("cpu", dtype, 64, *each) for each in page_shapes(BLOCK_SIZE, heads[1], *sizes, False))
    )
    wanted = []
    for span, query in zip(batch.spans, queries.split([span.count for span in batch.spans]), strict=True):
        slots = ForwardBatch([SequenceSpan(0, span.start + span.count, span.pages)]).slots
        TorchKVWriter(slots, BLOCK_SIZE, torch.device("cpu")).write(layer, keys[slots], values[slots])
        key, value = (x[slots].repeat_interleave(shape.group, 1).double() for x in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query.double(), key) * 0.3
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        visible = torch.ones(len(key), len(key), dtype=torch.bool).tril().triu(1 - (window or len(key)))
        weights = scores.masked_fill(~visible[span.start :], -torch.inf).softmax(-1)
        wanted.append(torch.einsum("hqk,khd->qhd", weights, value).flatten(1))

    plan = AttentionPlanner(shape, H100_MULTIPROCESSORS).plan(batch, window, is_decode_batch(batch))
    metadata = PassMetadata.of(batch, {window: plan}).upload(device)
    layer = LayerCache(*(tensor.to(device) for tensor in layer))
    assert_near(paged_attention(queries.to(device), layer, metadata, shape, window, 0.3, softcap), torch.cat(wanted))


@pytest.mark.parametrize(
    ("heads", "sizes", "dtype", "cache_dtype", "window", "softcap"),
    [
        ((2, 2), (64, 64), torch.bfloat16, "int8", None, None),
        ((3, 1), (80, 24), torch.float32, "int4", None, 1.5),
        ((1, 1), (24, 128), torch.float16, "int8", 20, None),
        ((2, 1), (8, 8), torch.float32, "bfloat16", None, None),
        ((2, 1), (8, 8), torch.float16, "float32", None, None),
    ],
)
def test_attention_on_a_cache_dtype_equals_the_formula(device, heads, sizes, dtype, cache_dtype, window, softcap):
    torch.manual_seed(0)
    shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])
    query, key, value = tensors = [torch.randn(37, *shape).to(dtype) for shape in shapes]
    backend = select_backend(device, dtype, "native", pytest.fail)
    cache = KVCache(backend, keep_key_means=False, dtype_name=cache_dtype)
    cache.layer(0, key, value)
    cache.resize(5)
    poison(cache.layers[0])
    results = []
    for start, stop in ((0, 19), (19, 36), (36, 37)):
        attend = backend.paged_attention(ForwardBatch([SequenceSpan(start, stop - start, [3, 0, 4])]), cache.layer)
        results.append(attend(*(each[start:stop].to(device) for each in tensors), window, 0.3, softcap).cpu())

    stored = read_back(cache.layers[0], [3, 0, 4], key, value)
    assert_quantized(stored, key, value, cache_dtype)
    keys, values = (each.repeat_interleave(heads[0] // heads[1], 1) for each in stored)
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * 0.3
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    visible = torch.ones(37, 37, dtype=torch.bool).tril().triu(1 - (window or 37))
    wanted = torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), values).flatten(1)
    assert_near(torch.cat(results), wanted)


def test_a_token_with_more_partial_results_than_one_merge_step_takes(device):
    from atoll.kernels.cuda.serving.attention_kernels import paged_attention

    torch.manual_seed(0)
    shape = AttentionShape(1, 1, 16, 256, False, torch.float32)
    batch = ForwardBatch([SequenceSpan(40 * BLOCK_SIZE - 1, 1, list(range(40)))])
    layer = LayerCache(*(torch.randn(40, *each) for each in page_shapes(BLOCK_SIZE, 1, 16, 256, False)))
    layer.keys[-1] *= 2  # So that the last step has the largest score.
    query = torch.randn(1, 1, 16)
    wanted = (layer.keys.mT.reshape(-1, 16).double() @ query[0, 0].double()).softmax(0) @ layer.values.view(
        -1, 256
    ).double()
    plan = AttentionPlanner(shape, H100_MULTIPROCESSORS).plan(batch, None, is_decode=True)
    assert plan.num_partials == 5
    metadata = PassMetadata.of(batch, {None: plan}).upload(device)
    layer = LayerCache(*(tensor.to(device) for tensor in layer))
    assert_near(paged_attention(query.to(device), layer, metadata, shape, None, 1.0, None), wanted)


def test_the_items_give_each_token_its_keys_once_and_fit_a_graph():
    draw = random.Random(0)
    for _ in range(200):
        shape = AttentionShape(2 * draw.choice([1, 3, 8, 20]), 2, 64, 64, False, torch.bfloat16)
        planner = AttentionPlanner(shape, draw.choice([1, 8, H100_MULTIPROCESSORS]))
        lengths = [(draw.choice([0, 40, 3000]), draw.choice([1, 1, 1, 5, 70])) for _ in range(draw.randint(1, 7))]
        batch = make_batch(lengths, draw.choice([0, 2, 50]), num_pages=1500)
        window = draw.choice([None, None, 30, 1000])
        plan = planner.plan(batch, window, is_decode_batch(batch))
        tables = PassMetadata.of(batch, {}).page_tables
        pages_of = [span.pages for span in batch.spans for _ in range(span.count)]
        ranges = [[] for _ in pages_of]
        partials = Counter()
        for index in range(0, len(plan.items), ITEM_FIELDS):
            first, count, table, start, stop, part = plan.items[index : index + ITEM_FIELDS]
            assert 0 < count * shape.group <= plan.tile_rows and start % BLOCK_SIZE == 0
            for token in plan.tokens[first : first + count]:
                assert tables[table : table + blocks_for(stop)] == pages_of[token][: blocks_for(stop)]
                ranges[token].append((start, stop))
                partials.update([] if part == WHOLE else [plan.first_partials[token] + part])
        for position, own in zip(batch.positions, ranges, strict=True):
            starts, stops = zip(*sorted(own), strict=True)
            assert starts[1:] == stops[:-1] and stops[-1] > position
            assert starts[0] <= max(position + 1 - (window or position + 1), 0)
        assert partials == Counter(range(plan.num_partials))
        padded = planner.pad(plan, batch.num_tokens, planner.max_items(batch.num_tokens))
        assert padded.num_partials >= plan.num_partials


def test_one_long_request_fills_an_h100_and_a_shared_prefix_is_read_once_for_each_tile():
    planner = AttentionPlanner(AttentionShape(32, 8, 128, 128, False, torch.bfloat16), H100_MULTIPROCESSORS)
    alone = planner.plan(make_batch([(8191, 1)], 0, num_pages=512), None, is_decode=True)
    assert 8 * alone.num_items >= 2 * H100_MULTIPROCESSORS
    items = planner.plan(make_batch([(15, 1)] * 8, 128, num_pages=136), None, is_decode=True).items
    assert sum(items[4::ITEM_FIELDS]) - sum(items[3::ITEM_FIELDS]) == 2 * 2048 + 8 * 16


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight


@pytest.mark.parametrize(("size", "dtype", "has_norms"), [(24, torch.float32, True), (80, torch.bfloat16, False)])
def test_rope_equals_the_formula_and_only_the_tokens_slots_are_written(device, size, dtype, has_norms):
    from atoll.kernels.cuda.serving.rope_and_store import rotate_and_store

    torch.manual_seed(0)
    qkv = torch.randn(3, 7, size).to(dtype)
    angles = 100 * torch.rand(3, 1, size // 2, dtype=torch.float64)
    norms = torch.randn(size), torch.randn(size)
    query, key, value = qkv.double().split([3, 2, 2], 1)
    if has_norms:
        query, key = rms_norm(query, norms[0]), rms_norm(key, norms[1])
    query, key = (torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles) for x in (query, key))
    query, key = (torch.cat([x.real, x.imag], -1) for x in (query, key))

    layer = LayerCache(*(poisoned(device, dtype, 3, *each) for each in page_shapes(BLOCK_SIZE, 2, size, size, False)))
    rotations = torch.cat([angles.cos(), angles.sin()], -1).float().to(device)
    slots = torch.tensor([2 * BLOCK_SIZE + 15, NO_SLOT, 1], dtype=torch.int32).to(device)
    norms = tuple(norm.to(device) for norm in norms) if has_norms else None
    assert_near(rotate_and_store(qkv.to(device), rotations, slots, norms, 0.1, layer), query)
    keys, values = layer.keys.cpu(), layer.values.cpu()
    assert_near(keys[[2, 0], :, :, [15, 1]], key[[0, 2]])
    assert_near(values[[2, 0], :, [15, 1], :size], value[[0, 2]])
    assert keys.isfinite().sum() == values.isfinite().sum() == 2 * 2 * size


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "dtype"),
    [
        (1, 300, 37, torch.bfloat16),
        (70, 80, 65, torch.float16),
        (130, 80, 9, torch.bfloat16),
        (17, 33, 1, torch.float32),
    ],
)
def test_the_int8_matmul_equals_the_formula(device, tokens, inputs, outputs, dtype):
    from atoll.kernels.cuda.serving.int8_matmul import INPUT_MULTIPLE, int8_matmul

    torch.manual_seed(0)
    weight = torch.randint(-127, 128, (outputs, inputs + -inputs % INPUT_MULTIPLE), dtype=torch.int8)
    x, scales = torch.randn(tokens, inputs).to(dtype), torch.rand(outputs)
    bias = (500 * torch.randn(outputs)).to(dtype) if tokens > 1 else None
    wanted = x.double() @ weight[:, :inputs].double().T * scales + (0 if bias is None else bias.double())
    arguments = [None if tensor is None else tensor.to(device) for tensor in (x, weight, scales, bias)]
    assert_near(int8_matmul(*arguments), wanted)


@pytest.mark.strict_only
def test_the_kernels_of_135m_and_8b_models_pass_their_checks_and_compile_without_spills(device, monkeypatch):
    from atoll.kernels.cuda.serving import attention, int8_matmul, rope_and_store

    monkeypatch.setattr(KernelChecks, "verdicts", {})
    checks = KernelChecks(pytest.fail)
    dtype = torch.bfloat16
    with strict.triton_launches() as launches:
        for width, mlp_width, heads, size in ((576, 1536, (9, 3), 64), (4096, 14336, (32, 8), 128)):
            shape = AttentionShape(*heads, size, size, False, dtype)
            assert attention.attention_passes(checks, shape, device)
            assert rope_and_store.rotate_and_store_passes(checks, shape, BLOCK_SIZE, size == 128, device)
            assert int8_matmul.int8_matmul_passes(checks, mlp_width, width, dtype, device)
    reports = strict.compile_launches(launches)
    assert {report.name for report in reports} == {"_attend", "_merge", "_rotate_and_store", "_int8_matmul"}
    print(*reports, sep="\n")
    assert [report for report in reports if report.spill_bytes or report.shared_bytes > SMALLEST_SHARED_BYTES] == []


@pytest.mark.strict_only
@pytest.mark.parametrize("cache_dtype", [torch.int8, torch.uint8])
def test_the_kernels_of_a_quantized_cache_compile_without_spills(device, monkeypatch, cache_dtype):
    from atoll.kernels.cuda.serving import attention, rope_and_store

    monkeypatch.setattr(KernelChecks, "verdicts", {})
    checks = KernelChecks(pytest.fail)
    shape = AttentionShape(32, 8, 128, 128, False, torch.bfloat16, cache_dtype)
    with strict.triton_launches() as launches:
        assert attention.attention_passes(checks, shape, device)
        assert rope_and_store.rotate_and_store_passes(checks, shape, BLOCK_SIZE, False, device)
    reports = strict.compile_launches(launches)
    assert {"_attend", "_quantize_and_store"} < {report.name for report in reports}
    assert [report for report in reports if report.spill_bytes or report.shared_bytes > SMALLEST_SHARED_BYTES] == []
