"""The interface between the models and the kernels. Training and serving compute through one `Backend`."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from atoll.config.serve import DEFAULT_BATCH_TOKENS
from atoll.core.device import upload
from atoll.kernels.paged_batch import PagedBatch
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.kernels.reference.adamw8bit import AdamW8bitStep
from atoll.kernels.reference.tiled_attention import ScoreSettings

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]
"""Gives zeroed memory for weights. It may lie in a file, for weights that are streamed."""
Place = Callable[[Tensor], Tensor]
"""Gives the contiguous tensor to compute with, for finished weights. Those in a mapped file may stay where they are."""


@dataclass(frozen=True)
class PackedSequences:
    """Sequences that lie end to end."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def offsets(self) -> Tensor:
        """Where each starts, and then where the last ends."""
        return upload(torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32), self.device)


@dataclass(frozen=True)
class LogitSettings:
    """What turns the head's matmul into the softmax's input: the scale, then the soft cap, then the temperature."""

    dtype: torch.dtype
    """Of the matmuls, and so of the logits' gradient."""
    first_token: int
    """The token of the first column, in a slice of the vocabulary."""
    scale: float
    softcap: float | None
    temperature: float


LogitsGradient = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""Given `factors` (tokens, 1): the probabilities, less 1 at the targets, times the soft cap's slope and the factors.

It may leave out the factors and return them second, for the caller to apply to a narrower tensor. Call it only once.
"""


class PartialSoftmax(Protocol):
    """A chunk's softmax over one slice of the vocabulary. It is a named tuple of tensors, so it can be offloaded."""

    def __iter__(self) -> Iterator[Tensor | None]: ...

    def logsumexp(self) -> Tensor:
        """(tokens, 1), over this slice."""
        ...

    def gradient(
        self, logsumexp: Tensor, targets: Tensor, settings: LogitSettings, factors: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """As a `LogitsGradient`, given the `logsumexp` of the whole vocabulary."""
        ...


@dataclass(frozen=True)
class ExpertStack:
    """Some experts' tensors, stacked, by transformers' names, such as `down_proj` and `down_proj_bias`."""

    ids: Sequence[int]
    """Of the expert at each index."""
    values: Mapping[str, Tensor]
    gradient: Callable[[str], Tensor] | None = None
    """Gives the tensor that a gradient is added to. Call it as late as possible, since that may not exist yet."""


@dataclass(frozen=True)
class ExpertMlps:
    """The experts of one layer. Each computes `down_proj(activation(up(x)))`."""

    count: int
    stacks: Sequence[ExpertStack]
    """Those that this rank can run."""
    up_name: str
    activation: Callable[[Tensor], Tensor]
    is_transposed: bool
    """Whether the matrices are (inputs, outputs)."""
    lora_factors: Mapping[str, tuple[Tensor, Tensor]]
    """By a matrix's name, the two factors that the input is multiplied by. They are stacked for all experts."""


class WeightChunks(Protocol):
    """A matrix of (outputs, inputs) that is read a few rows at a time."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype:
        """The type in which it is stored."""
        ...

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        """Contiguous runs of rows in fp32, each with the index of its first row, which is a multiple of 64."""
        ...


@dataclass(frozen=True)
class WeightFormat:
    is_int8: bool = False
    is_updated: bool = False
    """Whether a trainer will replace the weights, with values that the stored type may not hold."""


class InferenceLinear(ABC):
    """A linear layer without gradients, with its weights in the form that the backend reads fastest."""

    weight: Tensor
    """The tensor that takes the memory. It may be moved between calls."""
    bias: Tensor | None
    """It may be followed by padding."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.matmul(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)

    @abstractmethod
    def matmul(self, x: Tensor) -> Tensor:
        """From (tokens, inputs) to (tokens, outputs)."""

    def fill(self, stored: WeightChunks) -> None:
        """Replace the weights, in place. Only a layer whose format `is_updated` needs it."""
        raise NotImplementedError


class PageTensor(NamedTuple):
    """One page of one tensor of a `LayerCache`."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class LayerCache(NamedTuple):
    """One layer's KV cache. The first dimension of each tensor is the page, and the backend chooses the others."""

    keys: Tensor
    values: Tensor
    key_means: Tensor
    """Each full page's mean key. It has no elements unless attention is sparse."""
    key_anchors: Tensor = torch.empty(0)
    scales: Tensor = torch.empty(0)
    """These two have no elements unless the cache is quantized."""

    @property
    def is_quantized(self) -> bool:
        return not self.keys.dtype.is_floating_point

    @property
    def key_size(self) -> int:
        return self.key_anchors.shape[-1] if self.is_quantized else self.keys.shape[2]


GetLayerCache = Callable[[int, Tensor, Tensor], LayerCache]
"""Gives a layer's cache, from its index and from keys and values that show its shape."""


class KVWriter(Protocol):
    def write(self, layer: LayerCache, key: Tensor, value: Tensor) -> None: ...


class PagedAttention(Protocol):
    """The attention of one forward pass. Each call is for the next layer, and first stores its keys and values."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None, softcap: float | None
    ) -> Tensor:
        """From (tokens, heads, head size) to (tokens, heads x head size)."""
        ...


class FusedBlocks(Protocol):
    """Whole Llama-like blocks, run by the backend's kernels. Indices count from the first of them.

    RoPE's `cos` and `sin` are (1, tokens, head size), in the host's memory.
    """

    def forward(self, batch: PagedBatch, cos: Tensor, sin: Tensor, hidden: Tensor) -> Tensor:
        """Run all the blocks, whose weights must be in memory. `hidden` is contiguous, and may be overwritten."""
        ...

    def prepare(self, batch: PagedBatch, cos: Tensor, sin: Tensor) -> Any:
        """What `run` and `sublayer` need to know of a forward pass."""
        ...

    def run(self, first: int, count: int, prepared: Any, hidden: Tensor) -> Tensor:
        """Run `count` blocks. `hidden` is contiguous, and may be overwritten."""
        ...

    def sublayer(self, block: int, index: int, prepared: Any, hidden: Tensor) -> Tensor:
        """What a block's attention (0) or MLP (1) adds to the residual stream.

        Its last linear layer is called as a module, so that tensor parallelism can all-reduce the result.
        """
        ...


class Backend(ABC):
    """The kernels of one device. Matmuls run in `dtype`, and gradients add up in fp32."""

    groups_experts = False
    """Whether `mix_experts` is faster than transformers' own code, so that it serves without `ep` too."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.weight_dtype = dtype
        """The type that `--dtype` asks for. Serving's kernels may compute in a wider one."""
        self.uses_host_memory = device.type == "cpu"
        self.schedule_weight_gradient: Callable[[Callable[[], None]], None] = operator.call
        """Runs the work that makes a weight's gradient. A pipeline replaces it, to put that work off (zero bubble)."""

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def exact_matmuls(self) -> AbstractContextManager[None]:
        """Within it, the inputs of matmuls with quantized weights are not rounded to int8."""
        return nullcontext()

    # Training. These work outside autograd, unless they say otherwise.

    @abstractmethod
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x` has the type `dtype`. The weight and the bias may have another, and the weight may be quantized."""

    @abstractmethod
    def input_gradient(self, dy: Tensor, weight: Tensor) -> Tensor:
        """`dy @ weight`."""

    @abstractmethod
    def quantized_linear(self, x: Tensor, weights: Sequence[QuantizedTensor], bias: Tensor | None = None) -> Tensor:
        """`linear` for weights that read the same input, with their outputs side by side. It may round `x` to int8."""

    @abstractmethod
    def quantized_input_gradient(self, dy: Tensor, weights: Sequence[QuantizedTensor]) -> Tensor:
        """The gradient of `quantized_linear` for its `x`."""

    @abstractmethod
    def add_weight_gradient(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        """`total += dy.T @ x`."""

    @abstractmethod
    def lora_matmuls(self, inputs: Sequence[Tensor], matrices: Sequence[Tensor], scale: float) -> Tensor:
        """`scale * input @ matrix` for each pair, side by side."""

    @abstractmethod
    def add_lora_gradient(self, total: Tensor, dy: Tensor, x: Tensor) -> None:
        """As `add_weight_gradient`, for a `total` of few rows, which may be a transposed view."""

    @abstractmethod
    def select_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        """`x[indices]`, differentiable. Backward adds as `add_rows` does."""

    @abstractmethod
    def add_rows(self, total: Tensor, indices: Tensor, rows: Tensor) -> None:
        """`total[indices] += rows`. The rows of an index that repeats are added in the same order every time."""

    @abstractmethod
    def add_rms_norm(
        self, x: Tensor, term: Tensor | None, weight: Tensor, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The total `x + term`, its RMSNorm in `dtype`, and one over each token's root mean square."""

    @abstractmethod
    def recompute_rms_norm(
        self, weight: Tensor, eps: float, dtype: torch.dtype, total: Tensor, inverse_rms: Tensor
    ) -> Tensor:
        """The second result of `add_rms_norm`, from the other two."""

    @abstractmethod
    def add_rms_norm_backward(
        self,
        dy: Tensor,
        d_total: Tensor | None,
        total: Tensor,
        weight: Tensor,
        inverse_rms: Tensor,
        term_dtype: torch.dtype | None,
        trains_weight: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of `x` (tokens, width), of the term if there was one, and of the weight if it is trained."""

    @abstractmethod
    def rope_qkv(self, qkv: Sequence[Tensor], cos: Tensor, sin: Tensor, is_backward: bool) -> Sequence[Tensor]:
        """Rotates the queries and keys (tokens, heads, head size), whose halves pair up, and passes the values on.

        `sin` is half as wide as `cos`. In forward no result is a part of a larger tensor, which it would keep alive.
        """

    @abstractmethod
    def swiglu(self, gate_up: Tensor) -> Tensor:
        """SiLU of the first half of the last dimension, times the second half."""

    @abstractmethod
    def swiglu_backward(self, dy: Tensor, gate_up: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of `gate_up`, and the output again, which is cheaper to recompute than to keep."""

    @abstractmethod
    def packed_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sequences: PackedSequences,
        window: int | None,
        scale: float | None,
        dropout: float,
        softcap: float | None,
    ) -> list[Tensor]:
        """Differentiable causal attention within sequences that lie end to end, as (tokens, heads, head size).

        The result comes in consecutive pieces. Backward keeps those anyway, so the caller need not keep their join.
        """

    @abstractmethod
    def block_attention(self, window: int | None, scale: float, softcap: float | None) -> ScoreSettings:
        """The kernels for the blocks of ring attention, which give and take log-sum-exps."""

    @abstractmethod
    def partial_softmax(
        self, logits: Tensor, targets: Tensor, settings: LogitSettings
    ) -> tuple[PartialSoftmax, Tensor]:
        """For a slice of the vocabulary. The targets' logits (tokens, 1) come second, and are 0 outside the slice.

        `logits` are the head's matmul, and may be overwritten.
        """

    @abstractmethod
    def target_logprobs(
        self, logits: Tensor, targets: Tensor, settings: LogitSettings
    ) -> tuple[Tensor, LogitsGradient]:
        """The same for the whole vocabulary: the targets' log-probabilities, and the way back."""

    @abstractmethod
    def mix_experts(self, x: Tensor, chosen: Tensor, weights: Tensor, mlps: ExpertMlps, /) -> Tensor:
        """Each token's weighted sum over its `chosen` experts, differentiable.

        If the stacks lack some experts, those are chosen as `mlps.count`, and left out. No other choice may be that.
        """

    @abstractmethod
    def adamw8bit_update(self, weights: Tensor, gradients: Tensor, codes: Tensor, step: AdamW8bitStep) -> None:
        """One step of AdamW, in place, on flat tensors. Each int16 of `codes` holds both moments of a weight."""

    @abstractmethod
    def try_compiling(self) -> None:
        """For `--compile`: from now on, use compiled kernels where they are faster."""

    # Serving.

    @property
    def default_batch_tokens(self) -> int:
        """The token budget of a forward pass, unless `--batch-tokens` sets it."""
        return DEFAULT_BATCH_TOKENS

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory that stays for long, for weights and the KV cache."""

    @abstractmethod
    def bytes_per_weight(self, stored_dtype: torch.dtype, weight_format: WeightFormat) -> float:
        """What `inference_linear` will take for each element of a matrix."""

    @abstractmethod
    def inference_linear(
        self, stored: WeightChunks, bias: Tensor | None, weight_format: WeightFormat, allocate: Allocate
    ) -> InferenceLinear:
        """The layer copies the weights and the bias."""

    def quantized_bytes(self, weight: QuantizedTensor) -> int:
        """What `quantized_inference_linear` will take."""
        return weight.nbytes

    @abstractmethod
    def quantized_inference_linear(self, stored: QuantizedTensor, bias: Tensor | None, place: Place) -> InferenceLinear:
        """For a matrix that is quantized already. It is on the host, and the layer keeps its values as they are."""

    def join_linears(
        self,
        stored: Sequence[WeightChunks],
        biases: Sequence[Tensor | None],
        weight_format: WeightFormat,
        allocate: Allocate,
    ) -> list[InferenceLinear] | None:
        """Layers that read the same input, as one matrix for `fuse_blocks`. With None, each is made alone."""
        return None

    def inference_norm(self, module: Any) -> Callable[[Tensor], Tensor]:
        """Runs a Llama-like model's RMSNorm on fp32 (tokens, width), for a linear layer to read."""
        return module

    @abstractmethod
    def kv_page_tensors(
        self, page_size: int, num_heads: int, key_size: int, value_size: int, dtype: torch.dtype, keep_key_means: bool
    ) -> Sequence[PageTensor]:
        """One page of each tensor of a `LayerCache`, whose keys and values have the type `dtype`."""

    @abstractmethod
    def kv_writer(self, slots: Sequence[int], page_size: int) -> KVWriter:
        """Stores keys and values that another rank has computed."""

    @abstractmethod
    def paged_attention(self, batch: PagedBatch, get_layer: GetLayerCache) -> PagedAttention: ...

    @abstractmethod
    def paged_attention_bytes(self, num_heads: int, kv_width: int) -> int:
        """The working memory of `paged_attention`. `kv_width` is the number of key heads times their size."""

    @abstractmethod
    def fuse_blocks(
        self,
        blocks: Sequence[Any],
        linears: Mapping[nn.Module, InferenceLinear],
        windows: Sequence[int | None],
        caches: Sequence[LayerCache],
    ) -> FusedBlocks | None:
        """For transformers' Llama-like blocks. With None, the model's own code runs them."""

    def fused_blocks_bytes(self, width: int, widest: int) -> int:
        """The memory that `fuse_blocks` keeps. `widest` is the largest dimension of a block's matrices."""
        return 0
