"""Each backend's serving kernels, against the formulas."""

import platform
import random
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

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

    def __init__(self, backend, key, value, top_pages=0):
        self.backend = backend
        self.top_pages = top_pages
        self.cache = KVCache(backend, keep_key_means=bool(top_pages))
        self.cache.layer(0, key, value)
        self.cache.resize(200)
        for tensor in self.cache.layers[0]:
            tensor.fill_(torch.nan)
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
    st.sampled_from([(1, 1, 8, 8), (6, 2, 16, 16), (16, 1, 24, 40), (3, 3, 64, 48)]),
    st.sampled_from([0, 2, 9]),
    st.sampled_from([None, None, 5, 40]),
    st.sampled_from([None, 1.5]),
)
def test_paged_attention_with_shared_prefixes(backend, lengths, shape, shared, window, softcap):
    torch.manual_seed(0)
    heads, key_heads, width, value_width = shape
    sizes = (heads, width), (key_heads, width), (key_heads, value_width)
    opening = [torch.randn(shared * BLOCK_SIZE, *size) for size in sizes]
    tensors = [[torch.cat([x, torch.randn(sum(own), *x.shape[1:])]) for x in opening] for own in lengths]
    pool = Pool(backend, *tensors[0][1:])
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
        visible = torch.ones(len(key), len(key), dtype=torch.bool).tril().triu(1 - (window or len(key)))
        wanted = formula(query[span.start :], key, value, visible[span.start :], softcap)
        torch.testing.assert_close(result, wanted, rtol=0, atol=2e-5)


@pytest.mark.parametrize("length", [100, 30 * BLOCK_SIZE, 30 * BLOCK_SIZE + 5])
def test_sparse_attention_reads_the_best_pages_also_after_they_are_used_again(backend, length):
    pool = Pool(backend, torch.empty(1, 2, 16), torch.empty(1, 2, 16), top_pages=3)
    pages = pool.take(count := blocks_for(length))
    for seed, planted in ((0, 2), (1, 1)):
        torch.manual_seed(seed)
        query, key, value = tensors = [torch.randn(length, heads, 16) for heads in (4, 2, 2)]
        mean_query = query[-1].view(2, 2, 16).mean(1)
        key[planted * BLOCK_SIZE : (planted + 1) * BLOCK_SIZE] += 0.3 * mean_query
        pool.attend([SequenceSpan(0, length - 1, pages)], [tensors])
        result = pool.attend([SequenceSpan(length - 1, 1, pages, is_decode=True)], [tensors])
        means = key[: (count - RECENT_PAGES) * BLOCK_SIZE].unflatten(0, (-1, BLOCK_SIZE)).mean(1)
        scores = (means * mean_query).sum(-1)[1:].T
        best = scores.topk(min(3, scores.shape[1])).indices + 1
        assert all(planted in chosen for chosen in best)
        read = torch.zeros(2, count, dtype=torch.bool).scatter(1, best, True)
        read[:, 0] = read[:, -RECENT_PAGES:] = True
        visible = read.repeat_interleave(BLOCK_SIZE, 1)[:, None, :length].repeat_interleave(2, 0)
        assert visible.all() == (length == 100)
        torch.testing.assert_close(result, formula(query[-1:], key, value, visible), rtol=0, atol=2e-5)
