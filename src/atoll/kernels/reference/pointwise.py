"""RMSNorm, RoPE and SwiGLU with their gradients. `Backend` describes the arguments."""

import torch
from torch import Tensor
from torch.nn import functional as F


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.float()
    inverse_rms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
    return (x * inverse_rms).mul_(weight), inverse_rms


def rms_norm_backward(dy: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> tuple[Tensor, Tensor]:
    dy = dy.float()
    weight = weight.float()
    dy_x = dy * x
    along_x = (dy_x @ weight)[:, None] * inverse_rms.square() / x.shape[-1]
    dx = (dy * weight).addcmul_(x, along_x, value=-1).mul_(inverse_rms)
    return dx, inverse_rms[:, 0] @ dy_x


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    y = x * cos
    y[..., :half].addcmul_(x[..., half:], sin, value=-1)
    y[..., half:].addcmul_(x[..., :half], sin)
    return y


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def swiglu_backward(dy: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.chunk(2, dim=-1)
    activated = F.silu(gate)
    if torch.compiler.is_compiling():
        return torch.cat([torch.ops.aten.silu_backward(dy * up, gate), dy * activated], dim=-1), activated * up
    d_gate_up = torch.empty_like(gate_up)
    d_gate, d_up = d_gate_up.chunk(2, dim=-1)
    torch.mul(dy, activated, out=d_up)
    torch.mul(dy, up, out=d_gate)
    torch.ops.aten.silu_backward.grad_input(d_gate, gate, grad_input=d_gate)
    return d_gate_up, activated.mul_(up)
