"""Each of training's GPU kernels against its formula in float64, and the check that guards it."""

import copy

import pytest
import strict
import torch
from families import FAMILIES, tiny_model
from torch.nn import functional as F

from atoll.kernels.base import LogitSettings, PackedSequences
from atoll.kernels.cuda import checks
from atoll.kernels.cuda.backend import CudaBackend
from atoll.kernels.cuda.checks import KernelChecks, empty_output
from atoll.kernels.reference.adamw8bit import AdamW8bitStep
from atoll.kernels.reference.tiled_attention import TiledAttention
from atoll.kernels.select import select_backend
from atoll.models.experts import ExpertLayer, find_experts
from atoll.models.flat_params import FlatParams
from atoll.models.transforms import AddLora
from atoll.parallel.context.group import ContextGroup, attention_blocks

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# A few roundings of the type.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}


@pytest.fixture
def make_backend(device):
    """Its outputs are poisoned as in a trial, and the test fails if a kernel falls back."""
    said = []

    def make(dtype):
        backend = select_backend(device, dtype, say=said.append)
        if not isinstance(backend, CudaBackend):
            pytest.skip("It needs an NVIDIA GPU.")
        if dtype == torch.bfloat16 and backend.capability < (8, 0):
            pytest.skip("It needs bfloat16.")
        return backend

    torch.manual_seed(0)
    token = checks._in_trial.set(True)
    yield make
    checks._in_trial.reset(token)
    assert not said


def exact(*tensors):
    return [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def assert_close(results, expected, dtype):
    for index, (ours, wanted) in enumerate(zip(results, expected, strict=True)):
        assert ours.shape == wanted.shape, index
        assert (ours.detach().cpu().double() - wanted).abs().max() <= TOLERANCES[dtype] * wanted.abs().max(), index


@pytest.mark.parametrize(
    "dtype, stream_dtype, num_tokens, width",
    [
        (torch.bfloat16, torch.float32, 35, 576),
        (torch.float16, torch.float16, 1, 33),
        (torch.float32, torch.float32, 18, 5000),
    ],
)
def test_rms_norm(make_backend, device, dtype, stream_dtype, num_tokens, width):
    backend = make_backend(dtype)
    x, d_total = torch.randn(2, num_tokens, width).to(device, stream_dtype)
    term, dy = torch.randn(2, num_tokens, width).to(device, dtype)
    weight = torch.randn(width + 1).to(device)[1:]  # As in a flat tensor, it need not be aligned.
    total, y, inverse_rms = backend.add_rms_norm(x, term, weight, 0.1, dtype)
    gradients = backend.add_rms_norm_backward(dy, d_total, total, weight, inverse_rms, dtype, True)

    x64, term64, weight64, dy64, d_total64 = exact(x, term, weight, dy, d_total)
    total64 = x64 + term64
    y64 = F.rms_norm(total64, (width,), weight64, 0.1)
    expected = torch.autograd.grad([y64, total64], [x64, term64, weight64], [dy64, d_total64])
    assert_close([total, y, *gradients], [total64, y64, *expected], dtype)
    assert torch.equal(backend.recompute_rms_norm(weight, 0.1, dtype, total, inverse_rms), y)


@pytest.mark.parametrize("dtype, head_size", [(torch.bfloat16, 80), (torch.float16, 8), (torch.float32, 12)])
def test_rope(make_backend, device, dtype, head_size):
    backend = make_backend(dtype)
    heads = [9, 3, 3]
    qkv, dy = torch.randn(2, 5, sum(heads), head_size).to(device, dtype)
    angles = torch.randn(5, 1, head_size // 2).repeat(1, 1, 2)
    cos = angles.cos().to(device, dtype)
    sin = angles.sin().to(device, dtype)
    half = head_size // 2
    outputs = backend.rope_qkv(qkv.split(heads, 1), cos, sin[..., :half], False)
    gradients = backend.rope_qkv([part.contiguous() for part in dy.split(heads, 1)], cos, sin[..., :half], True)

    qkv64, dy64, cos64, sin64 = exact(qkv, dy, cos, sin)
    qk = qkv64[:, :12]
    rotated = qk * cos64 + torch.cat([-qk[..., half:], qk[..., :half]], -1) * sin64
    y64 = torch.cat([rotated, qkv64[:, 12:]], 1)
    (expected,) = torch.autograd.grad(y64, qkv64, dy64)
    assert_close([torch.cat(outputs, 1), torch.cat(gradients, 1)], [y64, expected], dtype)


@pytest.mark.parametrize("dtype, width", [(torch.bfloat16, 257), (torch.float16, 3), (torch.float32, 48)])
def test_swiglu(make_backend, device, dtype, width):
    backend = make_backend(dtype)
    gate_up = (3 * torch.randn(9, 2 * width)).to(device, dtype)
    dy = torch.randn(9, width).to(device, dtype)
    gate_up64, dy64 = exact(gate_up, dy)
    y64 = F.silu(gate_up64[:, :width]) * gate_up64[:, width:]
    (expected,) = torch.autograd.grad(y64, gate_up64, dy64)
    assert_close([backend.swiglu(gate_up), *backend.swiglu_backward(dy, gate_up)], [y64, expected, y64], dtype)


@pytest.mark.parametrize(
    "dtype, width, softcap", [(torch.bfloat16, 4099, None), (torch.float16, 258, 2.0), (torch.float32, 130, None)]
)
def test_cross_entropy_whole_and_in_slices(make_backend, device, dtype, width, softcap):
    backend = make_backend(dtype)
    logits = (2 * torch.randn(3, width)).to(device, dtype)
    targets = torch.tensor([0, width - 1, width // 2]).to(device)
    factors = torch.tensor([[1.0], [-3.0], [0.5]]).to(device)

    def gradient_of(function):
        d_logits, left_over = function(factors)
        return d_logits if left_over is None else d_logits * left_over

    (logits64,) = exact(logits)
    capped = softcap * torch.tanh(0.5 * logits64 / softcap) if softcap else 0.5 * logits64
    logprobs64 = -F.cross_entropy(capped / 0.7, targets.cpu(), reduction="none")
    (expected,) = torch.autograd.grad(logprobs64, logits64, factors[:, 0].cpu().double() * (-0.7 / 0.5))

    logprobs, gradient = backend.target_logprobs(logits.clone(), targets, LogitSettings(dtype, 0, 0.5, softcap, 0.7))
    assert_close([logprobs], [logprobs64], torch.float32)
    assert_close([gradient_of(gradient)], [expected], dtype)

    slices = []
    for start, stop in ((0, width // 2), (width // 2, width)):
        settings = LogitSettings(dtype, start, 0.5, softcap, 0.7)
        slices.append((settings, *backend.partial_softmax(logits[:, start:stop].clone(), targets, settings)))
    logsumexp = torch.logaddexp(*(softmax.logsumexp() for _, softmax, _ in slices))
    logprobs = sum(target_logits for *_, target_logits in slices) - logsumexp
    parts = [gradient_of(lambda f, s=s, p=p: p.gradient(logsumexp, targets, s, f)) for s, p, _ in slices]
    assert_close([logprobs[:, 0]], [logprobs64], torch.float32)
    assert_close([torch.cat(parts, 1)], [expected], dtype)


def test_adamw8bit(make_backend, device):
    """On a span that is not aligned, with gradients of many sizes, of which some are always zero."""
    backend = make_backend(torch.float32)
    size = 2051
    scales = 10 ** (1 - 9 * torch.rand(size))
    scales[::7] = 0
    weights = torch.zeros(size + 1, device=device)[1:]
    codes = torch.zeros(size + 1, dtype=torch.int16, device=device)[1:]
    (expected,) = exact(weights)
    optimizer = torch.optim.AdamW([expected], 0.1, (0.9, 0.95), 1e-8, weight_decay=0)
    for count in range(10):
        gradients = scales * torch.randn(size)
        step = AdamW8bitStep.of(0.1, 0.5, (0.9, 0.95), 1e-8, weights.new_full((), count))
        backend.adamw8bit_update(weights, (2 * gradients).to(device), codes, step)
        expected.grad = gradients.double()
        optimizer.step()

    found = weights.cpu()
    assert (found - expected).norm() < 0.04 * expected.norm()
    assert not found[::7].any()


def test_the_loss_scale_saves_small_probabilities_in_float16(make_backend, device):
    logits = torch.tensor([[0.0, -20.0, 0.0]]).to(device, torch.float16)
    settings = LogitSettings(torch.float16, 0, 1.0, None, 1.0)
    _, gradient = make_backend(torch.float16).target_logprobs(logits, torch.tensor([0]).to(device), settings)
    d_logits, _ = gradient(torch.tensor([[2.0**15]]).to(device))
    assert d_logits[0, 1].item() == pytest.approx(2**14 * torch.e**-20, rel=1e-2)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_infinity_and_nan_get_through_and_stay_in_their_row(make_backend, device, value):
    dtype = torch.float16
    backend = make_backend(dtype)
    good = torch.randn(2, 24).to(dtype)
    bad = good.clone()
    bad[0, 1] = value
    good = good.to(device)
    bad = bad.to(device)
    weight = torch.ones(24).to(device)
    _, _, inverse_rms = backend.add_rms_norm(good, None, weight, 1e-5, dtype)
    dx, _, d_weight = backend.add_rms_norm_backward(bad, None, good, weight, inverse_rms, None, True)
    tables = good[:, None, :8], good[:, None, 8:12]
    settings = LogitSettings(dtype, 0, 1.0, None, 1.0)
    results = [
        backend.add_rms_norm(bad, None, weight, 1e-5, dtype)[1],
        dx,
        backend.rope_qkv(bad.view(2, 3, 8).split(1, 1), *tables, True)[0],
        backend.swiglu(bad),
        backend.swiglu_backward(bad[:, :12], good)[0],
        backend.target_logprobs(bad.clone(), torch.tensor([5, 5]).to(device), settings)[0],
    ]
    assert [[row.isfinite().all().item() for row in result.cpu()] for result in results] == [[False, True]] * 6
    assert not d_weight.isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_weight_gradient_is_added_without_rounding_to_16_bits(make_backend, device, dtype):
    dy, x = torch.randn(2, 33, 7).to(device, dtype)
    total = torch.randn(7, 7).to(device)
    total64, dy64, x64 = exact(total, dy, x)
    backend = make_backend(dtype)
    backend.add_weight_gradient(total, dy, x)
    backend.add_lora_gradient(total.T, dy, x)
    assert_close([total], [total64 + dy64.T @ x64 + x64.T @ dy64], torch.float32)


def exact_attention(q, k, v, lengths, window, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    sequence = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    ahead = torch.arange(len(q))[:, None] - torch.arange(len(q))
    is_visible = (sequence[:, None] == sequence) & (ahead >= 0) & (ahead < (window or len(q)))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~is_visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def assert_exact_attention(attend, device, dtype, lengths, window, value_size=16):
    shapes = [(6, 16), (2, 16), (2, value_size), (6, value_size)]
    *inputs, dy = (torch.randn(sum(lengths), *shape).to(device, dtype).requires_grad_() for shape in shapes)
    output = attend(*inputs)
    *inputs64, dy64 = exact(*inputs, dy)
    output64 = exact_attention(*inputs64, lengths, window, 0.3)
    results = [output, *torch.autograd.grad(output, inputs, dy.detach())]
    assert_close(results, [output64, *torch.autograd.grad(output64, inputs64, dy64)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "lengths, window, value_size", [([1, 130, 2, 33], None, 16), ([40, 1, 7], 7, 16), ([3], 2, 16), ([9, 5], None, 8)]
)
def test_packed_attention(make_backend, device, dtype, lengths, window, value_size):
    backend = make_backend(dtype)

    def attend(q, k, v):
        (output,) = backend.packed_attention(q, k, v, PackedSequences(lengths, device), window, 0.3, 0.0, None)
        return output

    assert_exact_attention(attend, device, dtype, lengths, window, value_size)


@pytest.mark.parametrize("window", [None, 7])
def test_the_efficient_kernel_does_not_pad_many_short_sequences_to_a_long_one(make_backend, device, window):
    backend = make_backend(torch.float32)
    lengths = [2] * 9 + [60] + [3] * 9

    def attend(q, k, v):
        outputs = backend.packed_attention(q, k, v, PackedSequences(lengths, device), window, 0.3, 0.0, None)
        assert [len(output) for output in outputs] == [9 * 2, 60 + 6 * 3, 3 * 3]
        return torch.cat(outputs)

    assert_exact_attention(attend, device, torch.float32, lengths, window)


class AllRanksBlocks:
    """Every block of a context-parallel group of two, in one process."""

    def __init__(self, scores, length):
        self.scores = scores
        chunks = [chunk for rank in range(2) for chunk in ContextGroup((length,), 2).chunks_of(rank)]
        self.blocks = [
            block._replace(
                query_rows=slice(block.queries.start, block.queries.stop),
                key_rows=slice(block.keys.start, block.keys.stop),
            )
            for queries in (chunks[:2], chunks[2:])
            for keys in (chunks[:2], chunks[2:])
            for block in attention_blocks(queries, keys, scores.window)
        ]

    def attend(self, q, k, v, total):
        self.scores.attend(q, k, v, self.blocks, total)

    def gradients(self, *saved):
        gradients = [torch.zeros_like(x, dtype=torch.float32) for x in saved[:3]]
        self.scores.backward(saved, self.blocks, *gradients)
        return gradients


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("length, window", [(43, None), (43, 2), (43, 11), (43, 25), (5, None)])
def test_ring_attentions_blocks_merge_to_the_whole(make_backend, device, dtype, length, window):
    kernel = AllRanksBlocks(make_backend(dtype).block_attention(window, 0.3, None), length)
    assert_exact_attention(lambda *inputs: TiledAttention.apply(kernel, *inputs), device, dtype, [length], window)


@pytest.mark.strict_only
@pytest.mark.parametrize("window", [None, 15])
def test_each_block_of_ring_attention_is_one_call(make_backend, device, window):
    kernel = AllRanksBlocks(make_backend(torch.bfloat16).block_attention(window, 0.3, None), 43)
    q = torch.randn(43, 2, 16).to(device, torch.bfloat16).requires_grad_()
    for _ in range(2):  # The first has the trials.
        with strict.counting() as counts:
            TiledAttention.apply(kernel, q, q, q).sum().backward()
    assert counts.kernels["_flash_attention_forward"] == len(kernel.blocks)
    assert counts.kernels["_flash_attention_backward"] == len(kernel.blocks)
    assert counts.syncs == 0


@pytest.mark.parametrize(
    "family, lora, dtype, held",
    [
        ("mixtral", 0, torch.bfloat16, [range(4)]),
        ("mixtral", 0, torch.float32, [range(2, 4), range(0), range(1)]),
        ("mixtral", 3, torch.bfloat16, [range(1, 3)]),
        ("gpt_oss", 0, torch.float16, [range(3, 4), range(2)]),
    ],
)
def test_experts(make_backend, device, monkeypatch, family, lora, dtype, held):
    """gpt-oss has biases and transposed weights. Expert 2 gets no token, and those not `held` are left out."""
    monkeypatch.setitem(FAMILIES, "gpt_oss", FAMILIES["mixtral"])
    model = tiny_model(family, experts_implementation="eager")
    module = find_experts(AddLora(lora)(model) if lora else model)[1]
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=0.2)
    stock = copy.deepcopy(module).double()
    params = FlatParams(module.to(device))
    layer = ExpertLayer(module, make_backend(dtype))

    def stack_of(ids):
        whole = layer.stack(ids)
        own = slice(ids.start, ids.stop)
        values = {name: value[own] for name, value in whole.values.items()}
        return type(whole)(ids, values, whole.gradient and (lambda name: whole.gradient(name)[own]))

    chosen = torch.tensor([0, 1, 3])[torch.rand(11, 3).argsort()[:, :2]]
    is_held = torch.isin(chosen, torch.tensor([expert for ids in held for expert in ids]))
    x, weights, dy = (torch.rand(11, width).to(device).requires_grad_() for width in (32, 2, 32))
    with layer.backend.autocast():
        y = layer.run(x, chosen.masked_fill(~is_held, 4).to(device), weights, [stack_of(ids) for ids in held])
    y.backward(dy.detach())

    x64, weights64, dy64 = exact(x, weights, dy)
    y64 = stock(x64, chosen, weights64 * is_held)
    y64.backward(dy64.detach())
    gradients64 = torch.cat([stock.get_parameter(name).grad.flatten() for name in params.parameters])
    assert_close([y, x.grad, weights.grad, params.gradients], [y64, x64.grad, weights64.grad, gradients64], dtype)


def one_element_left_out(device):
    output = empty_output((100,), torch.float32, device)
    output[:99].zero_().add_(1)
    yield output, torch.ones(100)


def small_elements_wrong(_):
    reference = torch.cat([torch.ones(1), torch.full((10_000,), 0.02)])
    yield torch.cat([torch.ones(1), torch.zeros(10_000)]), reference


def wrong_shape(_):
    yield torch.ones(3, 1), torch.ones(3)


@pytest.mark.parametrize(
    "trial, reason",
    [(one_element_left_out, "off by nan"), (small_elements_wrong, "off by 0.02"), (wrong_shape, "shape")],
)
def test_a_check_catches(device, monkeypatch, trial, reason):
    monkeypatch.setattr(KernelChecks, "verdicts", {})
    said = []
    for variant in (1, 2, 1):
        assert not KernelChecks(said.append).passes("made_up", variant, torch.bfloat16, lambda: trial(device))
    (message,) = said
    assert "made_up" in message
    assert reason in message


def test_a_trial_is_free_of_its_callers_autograd_and_autocast(device, monkeypatch):
    monkeypatch.setattr(KernelChecks, "verdicts", {})

    def trial():
        x = torch.ones(2, 2, device=device, requires_grad=True)
        assert (x @ x).dtype == torch.float32
        assert not (x @ x).requires_grad
        yield x, torch.ones(2, 2)

    with torch.autocast(device.type, torch.float16):
        assert KernelChecks().passes("made_up", None, torch.float32, trial)
