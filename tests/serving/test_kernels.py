"""Each backend's serving kernels, against the formulas."""

import platform
import random
import shutil
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kv_pages import assert_quantized, poison, read_back

from atoll.kernels.base import WeightFormat
from atoll.kernels.cpu.backend import NativeCpuBackend
from atoll.kernels.reference.backend import ReferenceBackend
from atoll.kernels.select import select_backend
from atoll.serving.kv_cache.block_pool import BLOCK_SIZE, blocks_for
from atoll.serving.kv_cache.cache import KVCache
from atoll.serving.runner.batch import RECENT_PAGES, ForwardBatch, SequenceSpan
from atoll.serving.runner.stored_weight import StoredWeight

CPU = torch.device("cpu")
NARROWER = ["-march=x86-64", "-mavx2 -mfma"] if platform.machine() == "x86_64" else []


@pytest.fixture(scope="module", params=["reference", "-march=native", *NARROWER])
def backend(request):
    torch.set_num_threads(2)
    if request.param == "reference":
        return ReferenceBackend(CPU, torch.float32)
    if not shutil.which("cc") or ("avx2" in request.param and not torch.cpu._is_avx2_supported()):
        pytest.skip("It needs a C compiler, and a CPU with these instructions.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CFLAGS", request.param)
        return select_backend(CPU, torch.float32, "native")


def linear_of(backend, weight, bias=None, is_int8=False):
    return backend.inference_linear(StoredWeight(weight), bias, WeightFormat(is_int8), backend.zeros)


@given(st.integers(1, 60), st.integers(1, 200), st.integers(1, 100), st.sampled_from(["float32", "bfloat16", "int8"]))
def test_products_of_any_shape(backend, rows, inputs, outputs, kind):
    torch.manual_seed(rows)
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(rows, inputs)
    weight = weight.bfloat16() if kind == "bfloat16" else weight
    linear = linear_of(backend, weight, bias, is_int8=kind == "int8")
    wanted = x.double() @ weight.double().T + bias
    assert (linear(x) - wanted).abs().max() < (0.05 if kind == "int8" else 1e-5) * inputs**0.5
    if isinstance(backend, NativeCpuBackend):
        assert torch.equal(linear(x[-1:]), linear(x)[-1:])


@given(st.integers(1, 14), st.integers(1, 200), st.sampled_from([[127], [-127, 127], range(-127, 128)]))
def test_int8_sums_whole_numbers_exactly_up_to_the_largest(backend, rows, inputs, values):
    torch.manual_seed(rows)
    weight, x = (torch.tensor(values).float()[torch.randint(len(values), (count, inputs))] for count in (40, rows))
    weight[:, ::64], x[:, ::64] = 127, -127  # Every scale is then 1.
    linear = linear_of(backend, weight, is_int8=True)
    assert torch.equal(linear(x), x @ weight.T)


def test_a_product_of_more_rows_than_one_block(backend):
    weight, x = torch.randn(70, 1500), torch.randn(300, 1500)
    linear = linear_of(backend, weight)
    torch.testing.assert_close(linear(x), x @ weight.T, rtol=0, atol=1e-3)


def formula(query, key, value, visible, softcap=None):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1).double() for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * 0.3
    scores = torch.tanh(scores / softcap) * softcap if softcap else scores
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value).flatten(1).float()


class Pool:
    """Shuffled pages, which begin full of NaN."""

    def __init__(self, backend, key, value, top_pages=0, cache_dtype="auto"):
        self.backend = backend
        self.top_pages = top_pages
        self.cache = KVCache(backend, keep_key_means=bool(top_pages), dtype_name=cache_dtype)
        self.cache.layer(0, key, value)
        self.cache.resize(200)
        poison(self.cache.layers[0])
        self.free = random.Random(0).sample(range(200), 200)

    def take(self, count):
        return [self.free.pop() for _ in range(count)]

    def attend(self, spans, tensors, window=None, softcap=None):
        self.batch = batch = ForwardBatch(spans, True, self.top_pages)
        attend = self.backend.paged_attention(batch, self.cache.layer)
        parts = [
            [x[span.start : span.start + span.count] for x in own] for span, own in zip(spans, tensors, strict=True)
        ]
        return attend(*map(torch.cat, zip(*parts, strict=True)), window, 0.3, softcap)


@given(
    st.lists(st.tuples(st.integers(0, 170), st.sampled_from([1, 1, 1, 2, 40, 140])), min_size=1, max_size=6),
    st.sampled_from([(1, 1, 8, 8), (6, 2, 16, 16), (16, 1, 24, 40), (3, 3, 64, 48), (7, 1, 128, 80), (5, 1, 10, 6)]),
    st.sampled_from([0, 2, 9]),
    st.sampled_from([None, None, 5, 40]),
    st.sampled_from([None, 1.5]),
    st.sampled_from(["auto", "bfloat16", "int8", "int4"]),
)
def test_paged_attention_with_shared_prefixes(backend, lengths, shape, shared, window, softcap, cache_dtype):
    torch.manual_seed(0)
    heads, key_heads, width, value_width = shape
    sizes = (heads, width), (key_heads, width), (key_heads, value_width)
    opening = [torch.randn(shared * BLOCK_SIZE, *size) for size in sizes]
    tensors = [[torch.cat([x, torch.randn(sum(own), *x.shape[1:])]) for x in opening] for own in lengths]
    pool = Pool(backend, *tensors[0][1:], cache_dtype=cache_dtype)
    common = pool.take(shared)
    spans = [
        SequenceSpan(shared * BLOCK_SIZE + past, new, common + pool.take(blocks_for(past + new)))
        for past, new in lengths
    ]
    for span, own in zip(spans, tensors, strict=True):
        if span.start:
            pool.attend([SequenceSpan(0, span.start, span.pages)], [own])
    results = pool.attend(spans, tensors, window, softcap).split([span.count for span in spans])
    assert bool(pool.batch.shared_prefixes) == (shared > 0 and sum(span.count == 1 for span in spans) > 1)
    for result, span, (query, key, value) in zip(results, spans, tensors, strict=True):
        if cache_dtype != "auto":
            stored = read_back(pool.cache.layers[0], span.pages, key, value)
            assert_quantized(stored, key, value, cache_dtype)
            key, value = stored
        visible = torch.ones(len(key), len(key), dtype=torch.bool).tril().triu(1 - (window or len(key)))
        wanted = formula(query[span.start :], key, value, visible[span.start :], softcap)
        torch.testing.assert_close(result, wanted, rtol=0, atol=2e-5)


@pytest.mark.parametrize("length", [100, 30 * BLOCK_SIZE, 30 * BLOCK_SIZE + 5])
@pytest.mark.parametrize("cache_dtype", ["auto", "bfloat16", "int8", "int4"])
def test_sparse_attention_reads_the_best_pages_also_after_they_are_used_again(backend, length, cache_dtype):
    pool = Pool(backend, torch.empty(1, 2, 16), torch.empty(1, 2, 16), top_pages=3, cache_dtype=cache_dtype)
    pages = pool.take(count := blocks_for(length))
    for seed, planted in ((0, 2), (1, 1)):
        torch.manual_seed(seed)
        query, key, value = tensors = [torch.randn(length, heads, 16) for heads in (4, 2, 2)]
        mean_query = query[-1].view(2, 2, 16).mean(1)
        key[planted * BLOCK_SIZE : (planted + 1) * BLOCK_SIZE] += 0.3 * mean_query
        pool.attend([SequenceSpan(0, length - 1, pages)], [tensors])
        result = pool.attend([SequenceSpan(length - 1, 1, pages, is_decode=True)], [tensors])
        key, value = read_back(pool.cache.layers[0], pages, key, value)
        means = key[: (count - RECENT_PAGES) * BLOCK_SIZE].unflatten(0, (-1, BLOCK_SIZE)).mean(1)
        scores = (means * mean_query).sum(-1)[1:].T
        best = scores.topk(min(3, scores.shape[1])).indices + 1
        assert all(planted in chosen for chosen in best)
        read = torch.zeros(2, count, dtype=torch.bool).scatter(1, best, True)
        read[:, 0] = read[:, -RECENT_PAGES:] = True
        visible = read.repeat_interleave(BLOCK_SIZE, 1)[:, None, :length].repeat_interleave(2, 0)
        assert visible.all() == (length == 100)
        torch.testing.assert_close(result, formula(query[-1:], key, value, visible), rtol=0, atol=2e-5)


@pytest.mark.parametrize("cache_dtype", ["bfloat16", "int8", "int4"])
def test_a_narrow_cache_holds_the_same_bytes_however_a_prompt_is_cut_and_after_a_hand_over(backend, cache_dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(48, heads, 10) for heads in (3, 1, 1)]
    rejected = [torch.randn_like(tensor) for tensor in tensors]
    whole, cut, receiver = (Pool(backend, *tensors[1:], top_pages=9, cache_dtype=cache_dtype) for _ in range(3))
    wanted = whole.attend([SequenceSpan(0, 48, [4, 2, 9])], [tensors])
    results = []
    for start, stop in pairwise([0, 1, 15, 17, 32, 33, 48]):
        cut.attend([SequenceSpan(start, 5, [1, 2, 3])], [rejected])  # As draft tokens would be.
        results.append(cut.attend([SequenceSpan(start, stop - start, [1, 2, 3])], [tensors]))
    torch.testing.assert_close(torch.cat(results), wanted, rtol=0, atol=1e-5)
    stored = read_back(whole.cache.layers[0], [4, 2, 9], *tensors[1:])
    assert all(map(torch.equal, read_back(cut.cache.layers[0], [1, 2, 3], *tensors[1:]), stored))

    content = whole.cache.read([4, 2, 9])
    assert len(content) == 3 * whole.cache.page_bytes
    receiver.cache.write([7], whole.cache.read([4]))
    receiver.cache.write([5, 6], content)
    last = receiver.attend([SequenceSpan(47, 1, [7, 5, 6])], [tensors])
    torch.testing.assert_close(last, wanted[-1:], rtol=0, atol=1e-5)


@pytest.mark.parametrize(("cache_dtype", "max_error"), [("int8", 0.02), ("int4", 0.3)])
def test_a_huge_key_bias_or_a_key_of_zeros_costs_a_quantized_cache_little(backend, cache_dtype, max_error):
    torch.manual_seed(0)
    query, key, value = (torch.randn(100, 2, 64) for _ in range(3))
    key[:, 0, [30, 31, 63]] += torch.tensor([300.0, -120, 200])
    key[16, 1] = value[20] = 0
    pool = Pool(backend, key, value, cache_dtype=cache_dtype)
    result = pool.attend([SequenceSpan(0, 100, pool.take(7))], [(query, key, value)])
    wanted = formula(query, key, value, torch.ones(100, 100, dtype=torch.bool).tril())
    assert (result - wanted).norm() < max_error * wanted.norm()


@pytest.mark.parametrize("cache_dtype", ["bfloat16", "int8", "int4"])
@pytest.mark.parametrize("damaged", [1, 2])
def test_a_narrow_cache_does_not_hide_a_nan(backend, cache_dtype, damaged):
    tensors = [torch.randn(3, 1, 16) for _ in range(3)]
    tensors[damaged][1, 0, 5] = torch.nan
    pool = Pool(backend, *tensors[1:], cache_dtype=cache_dtype)
    assert pool.attend([SequenceSpan(0, 3, [0])], [tensors])[-1].isnan().any()
