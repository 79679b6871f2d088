"""The strict device's versions of the kernels that only CUDA has, against their formulas in float64."""

import pytest
import strict
import torch
from torch.nn import functional as F
from torch.nn.attention.varlen import AuxRequest, varlen_attn

pytestmark = pytest.mark.strict_only

STARTS = [0, 5, 6, 19]


def draw(*shapes, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def assert_matches_float64(on_device, formula, inputs, device, tolerance=0.02):
    """Both the outputs and the gradients. Returns the counts."""
    results = []
    with strict.counting() as counts:
        for function, where in ((on_device, device), (formula, torch.float64)):
            leaves = [each.to(where).requires_grad_() for each in inputs]
            output = function(*leaves)
            results.append([output, *torch.autograd.grad(output, leaves, output.detach())])
    for found, expected in zip(*results, strict=True):
        assert found.dtype == inputs[0].dtype
        assert (found.cpu().double() - expected).abs().max() <= tolerance * expected.abs().max()
    return counts


def packed_mask(left):
    positions = torch.arange(STARTS[-1])
    sequence = torch.bucketize(positions, torch.tensor(STARTS), right=True)
    distance = positions[:, None] - positions
    return (sequence[:, None] == sequence) & (distance >= 0) & (distance <= (left if left >= 0 else len(positions)))


def packed(query, key, value, starts=STARTS, longest=13, **options):
    starts = torch.tensor(starts, dtype=torch.int32, device=query.device)
    return varlen_attn(query, key, value, starts, starts, longest, longest, enable_gqa=True, **options)


@pytest.mark.parametrize("left", [-1, 3])
def test_varlen_attention(device, left):
    def formula(*inputs):
        heads_first = [each.transpose(0, 1) for each in inputs]
        return F.scaled_dot_product_attention(*heads_first, packed_mask(left), enable_gqa=True).transpose(0, 1)

    inputs = draw((19, 4, 16), (19, 2, 16), (19, 2, 16))
    counts = assert_matches_float64(lambda *each: packed(*each, window_size=(left, 0)), formula, inputs, device)
    assert counts.kernels["_flash_attention_forward"] == counts.kernels["_flash_attention_backward"] == 1

    _, lse = packed(*[each.to(device) for each in inputs], window_size=(left, 0), return_aux=AuxRequest(lse=True))
    scores = torch.einsum("qhd,khd->hqk", inputs[0].float(), inputs[1].float().repeat_interleave(2, 1)) / 4
    torch.testing.assert_close(lse.cpu(), scores.masked_fill(~packed_mask(left), -torch.inf).logsumexp(-1))


def test_memory_efficient_attention_on_packed_sequences(device):
    def attention(*inputs):
        starts = torch.tensor(STARTS, dtype=torch.int32, device=device)
        forward = torch.ops.aten._efficient_attention_forward
        output, lse, *_ = forward(*inputs, None, starts, starts, 13, 13, 0.0, 1, True, window_size=4)
        assert lse.shape == (3, 2, 32)
        return output

    def formula(*inputs):
        heads_first = [each.transpose(1, 2) for each in inputs]
        return F.scaled_dot_product_attention(*heads_first, packed_mask(3)).transpose(1, 2)

    inputs = draw(*[(1, 19, 2, 16)] * 3, dtype=torch.float32)
    torch.testing.assert_close(attention(*[each.to(device) for each in inputs]).cpu(), formula(*inputs))


FLASH_REFUSALS = {
    "float32": (lambda x: packed(*[x.float()] * 3), "only support fp16 and bf16"),
    "head size": (lambda x: packed(*[x[..., :12]] * 3), "head_size must be a multiple of 8"),
    "alignment": (lambda x: packed(*[x[..., 4:12]] * 3), "misaligned address"),
    "strides": (lambda x: packed(*[x[..., ::2]] * 3), "must have contiguous last dimension"),
    "too long": (lambda x: packed(x, x, x, longest=12), "longer than max_q or max_k"),
    "outside": (lambda x: packed(x, x, x, starts=[0, 10, 20]), "cu_seqlens points outside"),
}


@pytest.mark.parametrize("name", FLASH_REFUSALS)
def test_varlen_attention_refuses(device, name):
    work, message = FLASH_REFUSALS[name]
    with pytest.raises(RuntimeError, match=message):
        work(draw((19, 2, 16))[0].to(device))


def test_old_cards_have_no_flash_attention(device):
    inputs = [each.to(device) for each in draw(*[(19, 2, 16)] * 3, dtype=torch.float16)]
    with strict.configured(capability=(7, 5)), pytest.raises(RuntimeError, match="only supports Ampere GPUs or newer"):
        packed(*inputs)


@pytest.mark.parametrize(
    ("dtype", "key_heads", "has_mask", "kernel"),
    [
        (torch.bfloat16, 2, False, "_scaled_dot_product_flash_attention"),
        (torch.float16, 4, True, "_scaled_dot_product_efficient_attention"),
        (torch.float32, 4, False, "_scaled_dot_product_efficient_attention"),
        (torch.float32, 2, False, "bmm"),
    ],
)
def test_sdpa_takes_the_kernel_that_cuda_would(device, dtype, key_heads, has_mask, kernel):
    def attention(query, key, value):
        mask = packed_mask(3).to(query.device) if has_mask else None
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=not has_mask, enable_gqa=True)

    inputs = draw((2, 4, 19, 16), *[(2, key_heads, 19, 16)] * 2, dtype=dtype)
    counts = assert_matches_float64(attention, attention, inputs, device, 1e-5 if dtype == torch.float32 else 0.02)
    assert counts.kernels[kernel]


def test_rms_norm_is_fused(device):
    def norm(inputs, weight):
        return F.rms_norm(inputs, [24], weight, 1e-5)

    counts = assert_matches_float64(norm, norm, draw((3, 5, 24), (24,)), device)
    assert counts.kernels == {"_fused_rms_norm": 1, "_fused_rms_norm_backward": 1}


def test_matmuls_with_a_wider_output(device):
    left, right = [each.to(device) for each in draw((5, 24), (24, 7))]
    total = torch.mm(left, right, out_dtype=torch.float32)
    with strict.counting() as counts:
        torch.addmm(total, left, right, out_dtype=torch.float32, alpha=2, out=total)
    assert counts.launches == 1
    torch.testing.assert_close(total, 3 * left.float() @ right.float())
    with pytest.raises(RuntimeError, match="out_dtype must be the same as input dtype or fp32"):
        torch.mm(left.float(), right.float(), out_dtype=torch.bfloat16)


@pytest.mark.parametrize(("capability", "syncs"), [((9, 0), 0), ((8, 0), 1)])
def test_grouped_matmul_is_fused_only_on_new_cards(device, capability, syncs):
    rows, weights = [each.to(device) for each in draw((12, 16), (2, 16, 8))]
    offsets = torch.tensor([3, 10], dtype=torch.int32, device=device)
    with strict.configured(capability=capability), strict.counting() as counts:
        result = F.grouped_mm(rows, weights, offs=offsets)
    assert counts.syncs == syncs
    torch.testing.assert_close(result[:10], torch.cat([rows[:3] @ weights[0], rows[3:10] @ weights[1]]))
    assert result[10:].isnan().all()


@pytest.mark.parametrize("found_inf", [0.0, 1.0])
def test_fused_adamw_unscales_and_skips(device, found_inf):
    start, gradient = draw((40,), (40,), dtype=torch.float32)
    expected = start.clone()
    expected.grad = gradient
    if not found_inf:
        torch.optim.AdamW([expected], lr=0.1, eps=1.0).step()
    weight = start.to(device)
    weight.grad = 8 * gradient.to(device)
    optimizer = torch.optim.AdamW([weight], lr=0.1, eps=1.0, fused=True)
    optimizer.grad_scale = weight.new_tensor(8.0)
    optimizer.found_inf = weight.new_tensor(found_inf)
    with strict.counting() as counts:
        optimizer.step()
    assert (counts.kernels["_fused_adamw_"], counts.syncs) == (1, 0)
    torch.testing.assert_close(weight.cpu(), expected)


def test_attention_can_be_captured(device):
    query, key, value = [each.to(device) for each in draw(*[(1, 2, 19, 16)] * 3)]
    graph = torch.strict.CUDAGraph()
    with torch.strict.graph(graph):
        output = F.scaled_dot_product_attention(F.rms_norm(query, [16]), key, value)
    graph.replay()
    assert torch.equal(output, F.scaled_dot_product_attention(F.rms_norm(query, [16]), key, value))
