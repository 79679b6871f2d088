"""The teacher's output layer, which turns its stored hidden states back into logits, a slice at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from atoll.core import mapped
from atoll.core.files import flush, retry_while_in_use, scratch_beside
from atoll.kernels.base import Backend
from atoll.kernels.quantized.tensor import dequantized
from atoll.models.head import Head
from atoll.models.logits_loss import scaled_and_capped
from atoll.training.teacher.targets import HEAD_FILE, TeacherSpec, TeacherTargets, reading_targets

NO_LOGIT = -1e30
"""Stands for minus infinity, which would make gradients NaN."""
_TILE_ROWS = 2048
_TOP_K_TOKENS = 1024


class TeacherHead:
    """It holds only the slice that was last asked for: all of it, a rank's share, or one offloaded tile."""

    def __init__(self, targets: TeacherTargets) -> None:
        self._spec = targets.spec
        self._path = targets.folder / HEAD_FILE
        self._tokens = range(0)
        self._weight = torch.empty(0)
        self._bias = torch.empty(0)

    def products(self, hidden_bytes: Tensor, tokens: range, backend: Backend) -> Tensor:
        """The matmul for those of `tokens` that the teacher has."""
        hidden = hidden_bytes.view(self._spec.torch_dtype).to(backend.dtype)
        tokens = range(tokens.start, min(tokens.stop, self._spec.num_tokens))
        if not tokens:
            return hidden[:, :0]
        if tokens != self._tokens:
            self._load(tokens, backend)
        return backend.linear(hidden, self._weight, self._bias)

    def logits(self, products: Tensor) -> Tensor:
        return scaled_and_capped(products.float(), self._spec.scale, self._spec.softcap)

    def _load(self, tokens: range, backend: Backend) -> None:
        spec = self._spec
        with reading_targets(self._path):
            if self._path.stat().st_size != spec.disk_bytes(0):
                raise ValueError("it has the wrong size")
            stored = mapped.file_bytes(self._path, 0).view(spec.torch_dtype).view(spec.num_tokens, -1)
        rows = stored[tokens.start : tokens.stop]
        self._weight = torch.empty(len(tokens), spec.hidden_size, dtype=backend.dtype, device=backend.device)
        self._bias = self._weight.new_empty(len(tokens))
        for target, source in ((self._weight, rows[:, :-1]), (self._bias, rows[:, -1])):
            mapped.copy(target, source)
        self._tokens = tokens


def write_head(path: Path, slices: Iterable[Head], spec: TeacherSpec) -> None:
    """One row for each token: its weights, and then its bias."""
    with scratch_beside(path) as scratch:
        with scratch.open("wb") as file:
            for _, weight, bias in _tiles(slices, spec):
                file.write(torch.cat([weight, bias[:, None]], 1).cpu().view(torch.uint8).numpy().data)
        flush(scratch)
        retry_while_in_use(scratch.replace, path)


def top_k_logprobs(
    hidden: Tensor, slices: Iterable[Head], spec: TeacherSpec, backend: Backend
) -> tuple[Tensor, Tensor]:
    """The ids (tokens, k) of the likeliest tokens, and their log-probabilities followed by that of all others."""
    assert spec.top_k and spec.temperature
    top_logits = hidden.new_full((len(hidden), spec.top_k), NO_LOGIT, dtype=torch.float32)
    top_ids = torch.zeros_like(top_logits, dtype=torch.int64)
    others = top_logits[:, :1].clone()
    for first_token, weight, bias in _tiles(slices, spec):
        tile_ids = torch.arange(first_token, first_token + len(weight), device=hidden.device)
        for start in range(0, len(hidden), _TOP_K_TOKENS):
            rows = slice(start, start + _TOP_K_TOKENS)
            logits = scaled_and_capped(backend.linear(hidden[rows], weight, bias).float(), spec.scale, spec.softcap)
            candidates = torch.cat([top_logits[rows], logits / spec.temperature], 1)
            candidate_ids = torch.cat([top_ids[rows], tile_ids.expand(len(logits), -1)], 1)
            top_logits[rows], columns = candidates.topk(spec.top_k)
            top_ids[rows] = candidate_ids.gather(1, columns)
            left_out = candidates.scatter_(1, columns, NO_LOGIT).logsumexp(1, keepdim=True)
            others[rows] = torch.logaddexp(others[rows], left_out)
    return top_ids.int(), torch.cat([top_logits, others], 1).log_softmax(1)


def _tiles(slices: Iterable[Head], spec: TeacherSpec) -> Iterator[tuple[int, Tensor, Tensor]]:
    """The first token, the unquantized weights and the bias of each tile of the tokens that `spec` covers."""
    dtype = spec.torch_dtype
    for head in slices:
        num_rows = min(len(head.weight), spec.num_tokens - head.first_token)
        for start in range(0, num_rows, _TILE_ROWS):
            stop = min(start + _TILE_ROWS, num_rows)
            weight = dequantized(head.weight.detach()[start:stop], dtype)
            if head.rows:
                is_inside = (head.rows.columns >= start) & (head.rows.columns < stop)
                weight = weight.index_copy(0, head.rows.columns[is_inside] - start, head.rows.values(dtype)[is_inside])
            bias = weight.new_zeros(len(weight)) if head.bias is None else head.bias.detach()[start:stop].to(dtype)
            yield head.first_token + start, weight, bias
