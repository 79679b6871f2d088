"""From a folder to one rank's part of a model, a few MB at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atoll.config.serve import EngineConfig
from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.models import source
from atoll.models.attention import IMPLEMENTATION
from atoll.models.kernels import Kernels
from atoll.models.staged import StagedModel
from atoll.models.transforms import blocks
from atoll.models.weights import open_weights, skeleton
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.tensor.rules import is_transposed
from atoll.parallel.tensor.split import Region, split_model
from atoll.parallel.tensor_cut import TensorCut, spans
from atoll.serving.runner.budget import share_out
from atoll.serving.runner.embedding_and_head import ServingEnds
from atoll.serving.runner.experts import ExpertClient
from atoll.serving.runner.fused import is_recognised
from atoll.serving.runner.linear import Allocate, Arithmetic, Linear, StoredWeight
from atoll.serving.runner.lora import BatchedLora
from atoll.serving.runner.paged import GATHERED_TOKENS, PAIRS
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.window import WeightWindow

_SLICE_BYTES = 16 << 20
_OUTSIDE = -1
Fill = Callable[[Tensor], object]


@dataclass(frozen=True)
class LoadedShard:
    opened: StagedModel
    blocks: range
    linears: dict[nn.Module, Linear]
    regions: list[Region]
    adapters: BatchedLora
    window: WeightWindow
    ends: ServingEnds | None
    cache_bytes: int
    can_fuse: bool
    experts: ExpertClient
    fills: dict[str, list[Fill]]
    """By a weight's stock name: what puts this rank's cut of it wherever it is used."""

    def refill(self, name: str, whole: Tensor) -> None:
        for fill in self.fills.get(name, ()):
            fill(whole)


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or is_transposed(module)


def load_part(
    config: EngineConfig, folder: Path, division: ServingPlan, rank: int, arithmetic: Arithmetic, neighbours: int
) -> LoadedShard:
    with weights_of(config, folder) as weights:
        return _Loader(config, folder, weights, division, rank, arithmetic).load(neighbours)


@contextmanager
def weights_of(config: EngineConfig, folder: Path) -> Iterator[Mapping[str, Tensor]]:
    try:
        with open_weights(folder, cache_dir("scratch"), config.seed, config.trust_remote_code) as weights:
            yield weights
    except OSError as error:
        raise UserError(
            f"Cannot keep the weights in {cache_dir('scratch')}: {error.strerror}. Set ATOLL_CACHE to a larger disk."
        ) from None


class _Loader:
    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        weights: Mapping[str, Tensor],
        division: ServingPlan,
        rank: int,
        arithmetic: Arithmetic,
    ) -> None:
        self._config = config
        self._weights = weights
        self._division = division
        self._arithmetic = arithmetic
        self._own = division.blocks_of(rank)
        self._has_ends = rank == 0
        model = skeleton(source.load_config(folder, config.trust_remote_code), config.trust_remote_code).eval()
        model.set_attn_implementation(IMPLEMENTATION)
        self._model = model.requires_grad_(False)
        found = find_plan(model).sublayers
        # A layer outside the plan, such as a router, may have its weight read by other code than its own.
        self._planned = {each.path(piece.name) for each in found for piece in each.pieces if piece.dim is None}
        plan = TensorPlan(tuple(found[index] for index in division.sublayers))
        self._split = split_model(model, plan, rank % division.tp, division.tp)
        self._kernels = Kernels(arithmetic.device, arithmetic.compute_dtype)
        self._experts = ExpertClient(model, division.placement, self._kernels)
        self._split.cuts.update(self._experts.cuts)
        self._names = {module: name for name, module in model.named_modules()}
        self._embedding = model.get_input_embeddings()
        self._head = model.get_output_embeddings()
        self._table, self._outputs = (weights[f"{self._names[end]}.weight"] for end in (self._embedding, self._head))
        self._fills: dict[Tensor, list[Fill]] = {}
        """By the tensor in the files, which tied weights share."""
        self._units = dict.fromkeys(model.modules(), _OUTSIDE)
        for index, block in enumerate(blocks(model)):
            self._units |= dict.fromkeys(block.modules(), index)

    def load(self, neighbours: int) -> LoadedShard:
        model = self._model
        arithmetic = self._arithmetic
        modules = [m for m, unit in self._units.items() if unit in self._own or unit == _OUTSIDE]
        modules = [module for module in modules if module not in (self._embedding, self._head)]
        sizes = dict.fromkeys([_OUTSIDE, *self._own], 0)
        for module in modules:
            sizes[self._units[module]] += self._bytes_of(module)
        head_bytes = int(self._outputs.numel() * arithmetic.itemsize(self._outputs.dtype)) * self._has_ends
        count = -(-head_bytes // max(_SLICE_BYTES, *(sizes[index] for index in self._own)))
        slices = dict(enumerate(spans(len(self._outputs), count), start=len(blocks(model))))
        sizes |= dict.fromkeys(slices, head_bytes // max(count, 1))
        other_bytes = sizes.pop(_OUTSIDE) + self._work_bytes()
        slots = 2 + (self._division.overlap == "halves")
        budget = share_out(self._config, arithmetic.device, neighbours, sizes, other_bytes, slots)
        if budget.streamed and arithmetic.changes:
            raise UserError(
                "The engine's weights do not fit in the memory that is left. Have workers --join from elsewhere."
            )
        window = WeightWindow(arithmetic.device, budget.streamed)
        adapters = BatchedLora(arithmetic.device)
        linears = {}

        for module in modules:
            name = self._names[module]
            make = window.allocator(self._units[module])
            if self._is_packed(module):
                module.forward = linears[module] = self._pack(module, make)
            else:
                self._fill(module, make)
            if is_linear(module) and self._units[module] != _OUTSIDE:
                module.forward = adapters.wrap(name, self._stored(module).cut, module.forward)
            window.leave(self._units[module])
        self._fill_the_rest()
        opened = StagedModel(model, self._kernels, self._division.traits)
        is_plain = is_recognised(model)
        ends = None
        cache_bytes = budget.cache_bytes
        if self._has_ends:
            table = self._table
            if arithmetic.changes or (not window.is_streaming and 4 * table.nbytes < cache_bytes):
                # The files may then be replaced while the model is served.
                table = torch.empty(table.shape, dtype=torch.float32 if arithmetic.changes else table.dtype)
                mapped.copy(table, self._table)
                self._fills.setdefault(self._table, []).append(table.copy_)
                cache_bytes -= table.nbytes * (arithmetic.device.type == "cpu")
            slices = slices if window.is_streaming else {min(slices): slice(None)}
            head = {unit: self._head_slice(rows, unit, window) for unit, rows in slices.items()}
            ends = ServingEnds(opened, table, head, window, is_plain, adapters)
        can_fuse = is_plain and bool(arithmetic.code) and len(linears) == 7 * len(self._own)
        regions = [region for region in self._split.regions if self._units[region.exit] in self._own]
        fills = {name: self._fills[each] for name, each in self._weights.items() if each in self._fills}
        return LoadedShard(
            opened, self._own, linears, regions, adapters, window, ends, cache_bytes, can_fuse, self._experts, fills
        )

    def _pack(self, layer: nn.Module, make: Allocate, rows: slice | None = None) -> Linear:
        """`rows` are those of a slice of the head."""
        name = self._names[layer]
        stored = self._stored(layer)
        bias = None if layer.bias is None else self._take(f"{name}.bias")
        if rows:
            stored = StoredWeight(stored.whole[rows])
            bias = None if bias is None else bias[rows]
        linear = self._arithmetic.linear(stored, bias, make)
        cut = stored.cut
        turns = is_transposed(layer)
        fills = self._fills.setdefault(self._weights[f"{name}.weight"], [])
        fills.append(lambda whole: linear.fill(StoredWeight(whole.T if turns else whole, cut)))
        if bias is not None and linear.bias is not None:
            self._keep_filled(f"{name}.bias", linear.bias[: len(bias)])
        return linear

    def _keep_filled(self, name: str, tensor: Tensor) -> None:
        cut = self._split.cuts.get(name)
        fills = self._fills.setdefault(self._weights[name], [])
        fills.append(lambda whole: tensor.copy_(cut.take(whole) if cut else whole))

    def _is_packed(self, module: nn.Module) -> bool:
        return is_linear(module) and self._names[module] in self._planned

    def _stored(self, layer: nn.Module) -> StoredWeight:
        name = f"{self._names[layer]}.weight"
        whole = self._weights[name]
        cut = self._split.cuts.get(name)
        if is_transposed(layer):
            return StoredWeight(whole.T, cut and replace(cut, dim=1 - cut.dim))
        return StoredWeight(whole, cut)

    def _take(self, name: str) -> Tensor:
        cut: TensorCut | None = self._split.cuts.get(name)
        return cut.take(self._weights[name]) if cut else self._weights[name]

    def _bytes_of(self, module: Any) -> int:
        if self._is_packed(module):
            return int(module.weight.numel() * self._arithmetic.itemsize(self._stored(module).whole.dtype))
        return sum(p.numel() * self._dtype_of(p).itemsize for p in module.parameters(recurse=False))

    def _dtype_of(self, parameter: Tensor) -> torch.dtype:
        return self._arithmetic.compute_dtype if parameter.ndim > 1 else parameter.dtype

    def _work_bytes(self) -> int:
        """Of a pass: a block's activations, torch's copies of the cache, and the logits with the sampler's copy."""
        config = self._config
        matrices = [p for p in blocks(self._model)[self._own[0]].parameters() if p.ndim > 1]
        widest = max((max(matrix.shape[-2:]) for matrix in matrices), default=0)
        rows = min(config.max_running * (1 + config.num_guesses), config.batch_tokens) * self._has_ends
        text = self._model.config.get_text_config()
        heads = getattr(text, "num_attention_heads", 1)
        keys = self._table.shape[1] * (getattr(text, "num_key_value_heads", None) or heads) // heads
        gathered = 0 if self._arithmetic.code else 3 * GATHERED_TOKENS * keys + 3 * PAIRS * heads
        return 4 * (8 * config.batch_tokens * widest + gathered + 3 * rows * len(self._outputs))

    def _fill(self, module: nn.Module, make: Allocate) -> None:
        prefix = f"{self._names[module]}." if self._names[module] else ""
        for key, parameter in list(module.named_parameters(recurse=False)):
            if parameter.ndim > 1:
                mapped.copy(tensor := make(parameter.shape, self._dtype_of(parameter)), self._take(prefix + key))
            else:
                tensor = self._take(prefix + key).to(self._arithmetic.device, parameter.dtype, copy=True)
            mapped.release(self._weights[prefix + key])
            self._keep_filled(prefix + key, tensor)
            setattr(module, key, tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False))

    def _fill_the_rest(self) -> None:
        """Code that reads a weight which is not there gets NaN, which the first pass reports."""
        device = self._arithmetic.device
        for module, name in self._names.items():
            for key, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta:
                    nothing = torch.full((), torch.nan, device=device).expand(parameter.shape)
                    setattr(module, key, nn.Parameter(nothing, False))
            for key, buffer in list(module.named_buffers(recurse=False)):
                stored = self._weights.get(f"{name}.{key}", buffer)
                setattr(module, key, stored.to(device, buffer.dtype, copy=True))

    def _head_slice(self, rows: slice, unit: int, window: WeightWindow) -> Linear:
        linear = self._pack(self._head, window.allocator(unit), rows)
        window.leave(unit)
        return linear
