"""Compares the next-token distributions of stock models whose weights stay in their files.

It runs any model that transformers does, in fp32 on the CPU. A few rows of one matrix are in memory at a time, and the
logits never exist whole.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from atoll.core import mapped
from atoll.data.corpus import Sample
from atoll.kernels.quantized.tensor import dequantized
from atoll.kernels.reference.softmax import scale_and_cap
from atoll.models.head import logit_scale_and_cap
from atoll.models.loading.mapped_mode import ReleaseMappedMode

_BATCH_TOKENS = 1024
_TILE_ROWS = 1024
_NARROW_DTYPES = (torch.bfloat16, torch.float16)


class Comparison(NamedTuple):
    """Means over the loss tokens, in nats."""

    num_tokens: int
    kl: float
    """Of the second model from the first."""
    top1_agreement: float
    losses: list[float]
    """One for each model."""


@torch.no_grad()
def compare(models: Sequence[Any], samples: Sequence[Sample]) -> Comparison:
    """The models must have one vocabulary. One that is given twice runs once."""
    sums = torch.zeros(2 + len(models), dtype=torch.float64)
    num_tokens = 0
    for batch in _batches(samples):
        # Padding comes last, where a causal model's earlier positions do not see it.
        ids = nn.utils.rnn.pad_sequence([torch.from_numpy(sample.ids) for sample in batch], batch_first=True)
        masks = nn.utils.rnn.pad_sequence([torch.from_numpy(sample.loss_mask) for sample in batch], batch_first=True)
        is_predictor = masks[:, 1:]
        hidden = {model: _head_input(model, ids[:, :-1])[is_predictor] for model in dict.fromkeys(models)}
        sums += _summed_measures(models, hidden, ids[:, 1:][is_predictor])
        num_tokens += int(is_predictor.sum())
    kl, top1_agreement, *losses = (sums / num_tokens).tolist()
    return Comparison(num_tokens, kl, top1_agreement, losses)


def _batches(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    longest_first = sorted(samples, key=lambda sample: -len(sample.ids))
    while longest_first:
        size = max(_BATCH_TOKENS // len(longest_first[0].ids), 1)
        yield longest_first[:size]
        del longest_first[:size]


class _HeadReached(Exception):
    pass


def _head_input(model: Any, ids: Tensor) -> Tensor:
    def stop(_head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _HeadReached(inputs[0])

    model.config._experts_implementation = "eager"  # It reads one expert at a time.
    try:
        with model.get_output_embeddings().register_forward_pre_hook(stop), _InFloat32():
            model.eval()(input_ids=ids, use_cache=False)
    except _HeadReached as reached:
        return reached.args[0].float()
    raise NotImplementedError("its logits do not come from its output embeddings")


def _summed_measures(models: Sequence[Any], hidden: dict[Any, Tensor], targets: Tensor) -> Tensor:
    """The KL divergence, the agreement of the top tokens and the losses, from one tile of the vocabulary at a time."""
    normalizers = []
    tops = []
    top_ids = []
    gaps = []
    target_logits = torch.zeros(len(models), len(targets))
    for first in range(0, len(models[0].get_output_embeddings().weight), _TILE_ROWS):
        of_model = {model: _logits(model, states, slice(first, first + _TILE_ROWS)) for model, states in hidden.items()}
        logits = torch.stack([of_model[model] for model in models])  # (models, tokens, rows of the tile)
        normalizers.append(logits.logsumexp(-1).double())
        top, top_id = logits[:2].max(-1)
        tops.append(top)
        top_ids.append(top_id + first)
        gaps.append((logits[0].softmax(-1) * (logits[0] - logits[1])).sum(-1))
        (inside,) = torch.where((targets >= first) & (targets < first + _TILE_ROWS))
        target_logits[:, inside] = logits[:, inside, targets[inside] - first]

    by_tile = torch.stack(normalizers)  # (tiles, models, tokens)
    normalizer = by_tile.logsumexp(0)
    kl = (by_tile[:, 0].softmax(0) * torch.stack(gaps)).sum(0) - normalizer[0] + normalizer[1]
    chosen = torch.stack(top_ids).gather(0, torch.stack(tops).argmax(0, keepdim=True))[0]
    agreements = (chosen[0] == chosen[1]).double()
    return torch.stack([kl, agreements, *(normalizer - target_logits)]).sum(-1)


def _logits(model: Any, hidden: Tensor, span: slice) -> Tensor:
    head = model.get_output_embeddings()
    bias = None if head.bias is None else head.bias[span]
    return scale_and_cap(_linear(hidden, head.weight[span], bias), *logit_scale_and_cap(model.config))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    parts = []
    for first in range(0, len(weight), _TILE_ROWS):
        rows = weight[first : first + _TILE_ROWS]
        parts.append(F.linear(input.float(), dequantized(rows, torch.float32)))
        mapped.release(rows)
    return torch.cat(parts, -1) if bias is None else torch.cat(parts, -1) + bias


class _InFloat32(ReleaseMappedMode):
    """Widens 16-bit weights where they meet activations. Casting the model would bring it into memory."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            return _linear(*args, **kwargs or {})
        if func is F.embedding:
            return super().__torch_function__(func, types, args, kwargs).float()
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        narrow = [operand for operand in operands if operand.dtype in _NARROW_DTYPES]
        if narrow and any(operand.dtype == torch.float32 for operand in operands):
            args, kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        return super().__torch_function__(func, types, args, kwargs)


def _widened(tensor: Tensor) -> Tensor:
    if tensor.dtype not in _NARROW_DTYPES:
        return tensor
    wide = tensor.float()
    mapped.release(tensor)
    return wide
