"""Loads one rank's shard of a model from its folder, a few MB at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atoll.config.serve import EngineConfig
from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.kernels.base import Backend, InferenceLinear, WeightFormat
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.attention import IMPLEMENTATION
from atoll.models.experts import ExpertLayer, can_run_experts
from atoll.models.families import has_llama_blocks
from atoll.models.loading import source
from atoll.models.loading.block_types import block_types_of, quantize_meta_model
from atoll.models.loading.weights import make_meta_model, open_weights
from atoll.models.staged import StagedModel
from atoll.models.transforms import blocks
from atoll.parallel.tensor.plan import TensorPlan, find_plan
from atoll.parallel.tensor.rules import is_transposed
from atoll.parallel.tensor.split import Region, split_model
from atoll.parallel.tensor_cut import TensorCut, spans
from atoll.serving.runner.budget import ServingBudget, plan_memory, sampling_bytes
from atoll.serving.runner.embedding_and_head import ServingEnds
from atoll.serving.runner.experts import ExpertClient, update_expert_lora, with_int8_experts
from atoll.serving.runner.lora import UNMERGED, BatchedLora
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.stored_weight import StoredWeight
from atoll.serving.runner.window import WeightWindow

_MIN_HEAD_SLICE_BYTES = 16 << 20
_OUTSIDE_BLOCKS = -1
_LINEARS_PER_LLAMA_BLOCK = 7

WeightUpdater = Callable[[Tensor], object]
"""Copies this rank's cut of a whole tensor to one place where it is used."""


@dataclass(frozen=True)
class LoadedShard:
    staged: StagedModel
    blocks: range
    linears: dict[nn.Module, InferenceLinear]
    regions: list[Region]
    adapters: BatchedLora
    window: WeightWindow
    ends: ServingEnds | None
    cache_bytes: int
    """The memory that is left for the KV cache."""
    can_fuse: bool
    """Whether the blocks are fit for `Backend.fuse_blocks`."""
    experts: ExpertClient
    updaters: dict[str, list[WeightUpdater]]
    """By a weight's name in transformers' model."""

    def update_weight(self, name: str, whole: Tensor) -> None:
        for update in self.updaters.get(name, ()):
            update(whole)


def is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or is_transposed(module)


def load_shard(
    config: EngineConfig,
    folder: Path,
    plan: ServingPlan,
    rank: int,
    backend: Backend,
    num_local_ranks: int,
    gpu_bytes: int | None = None,
) -> LoadedShard:
    """The last two arguments are as in `plan_memory`."""
    with open_serving_weights(config, folder) as weights:
        return _ShardLoader(config, folder, weights, plan, rank, backend).load(num_local_ranks, gpu_bytes)


@contextmanager
def open_serving_weights(config: EngineConfig, folder: Path) -> Iterator[Mapping[str, Tensor]]:
    try:
        with open_weights(folder, cache_dir("scratch"), config.seed, config.trust_remote_code) as weights:
            yield weights
    except OSError as error:
        raise UserError(
            f"Cannot keep the weights in {cache_dir('scratch')}: {error.strerror}. Set ATOLL_CACHE to a larger disk."
        ) from None


class _ShardLoader:
    """Builds the model on the meta device, splits it, and then fills in the weights that this rank holds."""

    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        weights: Mapping[str, Tensor],
        plan: ServingPlan,
        rank: int,
        backend: Backend,
    ) -> None:
        self._config = config
        self._folder = folder
        self._plan = plan
        self._backend = backend
        self._format = WeightFormat(is_int8=config.quantize == "int8", is_updated=config.changes)
        self._own_blocks = plan.blocks_of(rank)
        self._has_ends = rank == 0

        model = make_meta_model(source.load_config(folder, config.trust_remote_code), config.trust_remote_code).eval()
        model.set_attn_implementation(IMPLEMENTATION)
        self._model = model.requires_grad_(False)
        self._weights = with_int8_experts(config, model, weights)
        quantize_meta_model(model, block_types_of(self._weights))  # So that tp cuts an MLP at the edges of blocks.
        sublayers = find_plan(model).sublayers
        # A layer outside the tensor plan, such as a router, may have its weight read by other code than its own.
        self._planned = {
            each.path(piece.name) for each in sublayers for piece in each.layer_splits if piece.dim is None
        }
        tensor_plan = TensorPlan(tuple(sublayers[index] for index in plan.sublayers))
        self._split = split_model(model, tensor_plan, rank % plan.tp, plan.tp)
        self._experts = ExpertClient(model, plan.placement, backend)
        self._split.cuts.update(self._experts.cuts)

        self._names = {module: name for name, module in model.named_modules()}
        self._embedding = model.get_input_embeddings()
        self._head = model.get_output_embeddings()
        self._embedding_weight = weights[f"{self._names[self._embedding]}.weight"]
        self._head_weight = weights[f"{self._names[self._head]}.weight"]
        self._updaters: dict[Tensor, list[WeightUpdater]] = {}
        """By the tensor in the files, which tied weights share."""
        self._adapter_updaters: dict[Tensor, list[WeightUpdater]] = {}
        """The same for quantized weights, which stay as they are. A trainer's adapter is applied beside them."""
        self._is_llama_like = has_llama_blocks(model)
        self._unit_of = dict.fromkeys(model.modules(), _OUTSIDE_BLOCKS)
        for index, block in enumerate(blocks(model)):
            self._unit_of |= dict.fromkeys(block.modules(), index)

    def load(self, num_local_ranks: int, gpu_bytes: int | None) -> LoadedShard:
        modules = [
            module
            for module, unit in self._unit_of.items()
            if (unit in self._own_blocks or unit == _OUTSIDE_BLOCKS) and module not in (self._embedding, self._head)
        ]
        budget, head_slices = self._plan_memory(modules, num_local_ranks, gpu_bytes)
        window = WeightWindow(self._backend, budget.streamed_units)
        adapters = BatchedLora(self._backend.device)
        linears = self._load_modules(modules, window, adapters)
        has_built_in_adapter = adapters.load_built_in(self._model.config, self._folder) or bool(self._adapter_updaters)
        has_all_linears = len(linears) == _LINEARS_PER_LLAMA_BLOCK * len(self._own_blocks)
        self._fill_the_rest()
        is_on_gpu = not self._backend.uses_host_memory
        staged = StagedModel(self._model, self._backend, self._plan.traits, gives_mask=is_on_gpu)

        ends = None
        cache_bytes = budget.cache_bytes
        if self._has_ends:
            table = self._embedding_weight
            head = self._load_head(head_slices, window)
            is_resident = self._format.is_updated or (not window.is_streaming and 4 * table.nbytes < cache_bytes)
            if self._head_is_table_in_place(window):
                is_resident = True
            elif is_resident:
                table = table if isinstance(table, QuantizedTensor) else self._copy_embedding()
                if self._backend.uses_host_memory:
                    cache_bytes -= table.nbytes
            ends = ServingEnds(staged, table, is_resident, head, window, self._is_llama_like, adapters)
            for end, module in (("embedding", self._embedding), ("head", self._head)):
                self._add_adapter_updater(f"{self._names[module]}.weight", partial(adapters.update_built_in_rows, end))

        return LoadedShard(
            staged=staged,
            blocks=self._own_blocks,
            linears=linears,
            regions=[region for region in self._split.regions if self._unit_of[region.exit] in self._own_blocks],
            adapters=adapters,
            window=window,
            ends=ends,
            cache_bytes=cache_bytes,
            can_fuse=self._is_llama_like and has_all_linears and not has_built_in_adapter,
            experts=self._experts,
            updaters=self._by_name(self._updaters) | self._by_name(self._adapter_updaters, UNMERGED),
        )

    def _plan_memory(
        self, modules: list[nn.Module], num_local_ranks: int, gpu_bytes: int | None
    ) -> tuple[ServingBudget, dict[int, slice]]:
        """It also gives the head's rows by unit, in slices of about a block's size."""
        unit_bytes = dict.fromkeys([_OUTSIDE_BLOCKS, *self._own_blocks], 0)
        for module in modules:
            unit_bytes[self._unit_of[module]] += self._module_bytes(module)
        other_bytes = unit_bytes.pop(_OUTSIDE_BLOCKS) + self._activation_bytes()
        head_bytes = self._linear_bytes(StoredWeight(self._head_weight)) if self._has_ends else 0
        num_slices = -(-head_bytes // max(_MIN_HEAD_SLICE_BYTES, *unit_bytes.values()))
        head_slices = dict(enumerate(spans(len(self._head_weight), num_slices), start=len(blocks(self._model))))
        unit_bytes |= dict.fromkeys(head_slices, head_bytes // max(num_slices, 1))
        window_units = 3 if self._plan.overlap == "halves" else 2
        rollout_cache_bytes = None
        if self._format.is_updated:
            rollout_cache_bytes = self._rollout_cache_bytes()
            if self._config.memory:
                # A new weight arrives whole and in fp32, and merging an adapter into it takes as much again.
                other_bytes += 8 * max(
                    weight.numel() for weight in self._weights.values() if not isinstance(weight, QuantizedTensor)
                )
        budget = plan_memory(
            self._config,
            self._backend,
            num_local_ranks,
            gpu_bytes,
            unit_bytes,
            other_bytes,
            window_units,
            rollout_cache_bytes,
        )
        return budget, head_slices

    def _rollout_cache_bytes(self) -> int:
        """The KV cache of the longest rollout, and the fp32 embeddings that `load` takes out of the same budget."""
        text = self._model.config.get_text_config()
        num_heads = getattr(text, "num_attention_heads", 1)
        num_key_heads = getattr(text, "num_key_value_heads", None) or num_heads
        head_dim = getattr(text, "head_dim", None) or self._embedding_weight.shape[1] // num_heads
        num_floats = 2 * len(self._own_blocks) * num_key_heads * head_dim * (self._config.context or 0) // self._plan.tp
        table = self._embedding_weight
        if self._has_ends and self._backend.uses_host_memory:
            num_floats += table.nbytes // 4 if isinstance(table, QuantizedTensor) else table.numel()
        return 4 * num_floats

    def _module_bytes(self, module: Any) -> int:
        if self._is_backend_linear(module):
            return self._linear_bytes(self._stored_weight(module))
        total = 0
        for name, parameter in module.named_parameters(self._names[module], recurse=False):
            stored = StoredWeight(self._weights[name], self._split.cuts.get(name))
            if stored.is_packed:
                total += stored.packed().nbytes
            else:
                total += parameter.numel() * self._dtype_of(parameter).itemsize
        return total

    def _linear_bytes(self, stored: StoredWeight) -> int:
        if stored.is_packed:
            return self._backend.quantized_bytes(stored.packed())
        return int(math.prod(stored.shape) * self._backend.bytes_per_weight(stored.dtype, self._format))

    def _activation_bytes(self) -> int:
        """One forward pass needs a block's activations, attention's copies, and the logits with the sampler's."""
        config = self._config
        matrices = [p for p in blocks(self._model)[self._own_blocks[0]].parameters() if p.ndim > 1]
        widest = max((max(matrix.shape[-2:]) for matrix in matrices), default=0)
        batch_tokens = config.batch_tokens or self._backend.default_batch_tokens
        num_logits = min(config.max_running * (1 + config.num_draft_tokens), batch_tokens) if self._has_ends else 0
        text = self._model.config.get_text_config()
        num_heads = getattr(text, "num_attention_heads", 1)
        num_key_heads = getattr(text, "num_key_value_heads", None) or num_heads
        width = self._embedding_weight.shape[1]
        kv_width = width * num_key_heads // num_heads
        block_bytes = 4 * 8 * batch_tokens * widest
        logits_bytes = sampling_bytes(num_logits * len(self._head_weight), self._backend.device, config.changes)
        fused_bytes = self._backend.fused_blocks_bytes(width, widest) if self._is_llama_like else 0
        return block_bytes + logits_bytes + fused_bytes + self._backend.paged_attention_bytes(num_heads, kv_width)

    def _load_modules(
        self, modules: list[nn.Module], window: WeightWindow, adapters: BatchedLora
    ) -> dict[nn.Module, InferenceLinear]:
        linears = self._load_joined_linears(window) if self._is_llama_like else {}
        for module in modules:
            unit = self._unit_of[module]
            if self._is_backend_linear(module):
                if module not in linears:
                    linears[module] = self._load_linear(module, window, unit)
                module.forward = linears[module]
            else:
                self._load_parameters(module, window, unit)
            if is_linear(module) and (unit != _OUTSIDE_BLOCKS or self._format.is_updated):
                self._add_adapters(module, adapters)
            window.leave(unit)
        return linears

    def _add_adapters(self, layer: nn.Module, adapters: BatchedLora) -> None:
        name = self._names[layer]
        layer.forward = adapters.wrap(name, self._stored_weight(layer).cut, layer.forward)
        num_inputs = self._weights[f"{name}.weight"].shape[0 if is_transposed(layer) else 1]
        self._add_adapter_updater(f"{name}.weight", partial(adapters.update_built_in, name, num_inputs))

    def _load_joined_linears(self, window: WeightWindow) -> dict[nn.Module, InferenceLinear]:
        """Those layers of Llama-like blocks that the backend keeps in one matrix, since they read the same input."""
        linears: dict[nn.Module, InferenceLinear] = {}
        for unit in self._own_blocks:
            block: Any = blocks(self._model)[unit]
            attention = block.self_attn
            mlp = block.mlp
            for layers in ([attention.q_proj, attention.k_proj, attention.v_proj], [mlp.gate_proj, mlp.up_proj]):
                if not all(map(self._is_backend_linear, layers)):
                    continue
                stored = [self._stored_weight(layer) for layer in layers]
                if any(each.is_packed for each in stored):
                    continue
                biases = [self._own_bias(layer) for layer in layers]
                joined = self._backend.join_linears(stored, biases, self._format, window.allocator(unit))
                if joined is None:
                    return linears
                for layer, linear, bias in zip(layers, joined, biases, strict=True):
                    self._add_linear_updaters(layer, linear, bias)
                    linears[layer] = linear
                window.leave(unit)
        return linears

    def _load_linear(
        self, layer: nn.Module, window: WeightWindow, unit: int, head_rows: slice | None = None
    ) -> InferenceLinear:
        stored = self._stored_weight(layer)
        bias = self._own_bias(layer)
        if head_rows:
            stored = StoredWeight(stored.whole[head_rows])
            bias = None if bias is None else bias[head_rows]
        if stored.is_packed:
            linear = self._backend.quantized_inference_linear(stored.packed(), bias, window.placer(unit))
        else:
            linear = self._backend.inference_linear(stored, bias, self._format, window.allocator(unit))
        self._add_linear_updaters(layer, linear, bias)
        return linear

    def _add_linear_updaters(self, layer: nn.Module, linear: InferenceLinear, bias: Tensor | None) -> None:
        name = self._names[layer]
        cut = self._stored_weight(layer).cut
        transposed = is_transposed(layer)
        updaters = self._updaters.setdefault(self._weights[f"{name}.weight"], [])
        updaters.append(lambda whole: linear.fill(StoredWeight(whole.T if transposed else whole, cut)))
        if bias is not None and linear.bias is not None:
            self._add_updater(f"{name}.bias", linear.bias[: len(bias)])

    def _load_parameters(self, module: Any, window: WeightWindow, unit: int) -> None:
        for name, parameter in list(module.named_parameters(self._names[module], recurse=False)):
            stored = StoredWeight(self._weights[name], self._split.cuts.get(name))
            if stored.is_packed:
                packed = stored.packed()
                blocks = window.placer(unit)(packed.blocks)
                tensor: Tensor = QuantizedTensor(blocks, packed.block_type, self._backend.dtype)
                # A parameter would be another view of the blocks, which the window would not move.
                module._parameters[name.rpartition(".")[2]] = tensor
                continue
            if parameter.ndim > 1:
                tensor = window.allocator(unit)(parameter.shape, self._dtype_of(parameter))
                mapped.copy(tensor, self._own_cut(name))
            else:
                tensor = self._own_cut(name).to(self._backend.device, parameter.dtype, copy=True)
            mapped.release(self._weights[name])
            self._add_updater(name, tensor)
            tensor = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
            setattr(module, name.rpartition(".")[2], tensor)
        names = dict(module.named_parameters(self._names[module], recurse=False))
        if any(isinstance(self._weights[name], QuantizedTensor) for name in names):
            self._use_quantized_kernels(module)

    def _use_quantized_kernels(self, module: Any) -> None:
        """The module's own code would expand its weights for each call."""
        backend = self._backend
        if type(module) is nn.Linear:
            module.forward = partial(_linear_forward, module, backend)
        elif can_run_experts(module) and not self._plan.placement:
            layer = ExpertLayer(module, backend)
            module.forward = layer.run_all
            for key, _ in module.named_parameters():
                name = f"{self._names[module]}.{key}"
                shape = self._weights[name].shape
                self._add_adapter_updater(
                    name, partial(update_expert_lora, layer, key, shape, self._split.cuts.get(name))
                )

    def _fill_the_rest(self) -> None:
        """Loads the buffers. Code that reads a weight which this rank lacks gets NaN, which the trial run reports."""
        device = self._backend.device
        for module, name in self._names.items():
            for key, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta:
                    placeholder = torch.full((), torch.nan, device=device).expand(parameter.shape)
                    setattr(module, key, nn.Parameter(placeholder, False))
            for key, buffer in list(module.named_buffers(recurse=False)):
                stored = self._weights.get(f"{name}.{key}", buffer)
                setattr(module, key, stored.to(device, buffer.dtype, copy=True))

    def _head_is_table_in_place(self, window: WeightWindow) -> bool:
        """Whether the head computes on the embedding's own mapped blocks, which must then stay in memory."""
        is_tied = self._head_weight is self._embedding_weight and isinstance(self._head_weight, QuantizedTensor)
        return is_tied and self._backend.uses_host_memory and not window.is_streaming

    def _copy_embedding(self) -> Tensor:
        """Into the host's memory. The files may then be replaced while the model is served."""
        stored = self._embedding_weight
        table = torch.empty(stored.shape, dtype=torch.float32 if self._format.is_updated else stored.dtype)
        mapped.copy(table, stored)
        self._updaters.setdefault(stored, []).append(table.copy_)
        return table

    def _load_head(self, slices: dict[int, slice], window: WeightWindow) -> dict[int, InferenceLinear]:
        if not window.is_streaming:
            slices = {min(slices): slice(None)}
        head = {}
        for unit, rows in slices.items():
            head[unit] = self._load_linear(self._head, window, unit, rows)
            window.leave(unit)
        return head

    def _add_updater(self, name: str, tensor: Tensor) -> None:
        cut = self._split.cuts.get(name)
        updaters = self._updaters.setdefault(self._weights[name], [])
        updaters.append(lambda whole: tensor.copy_(cut.take(whole) if cut else whole))

    def _add_adapter_updater(self, name: str, update: WeightUpdater) -> None:
        stored = self._weights[name]
        if self._format.is_updated and isinstance(stored, QuantizedTensor):
            self._adapter_updaters.setdefault(stored, []).append(update)

    def _by_name(self, updaters: dict[Tensor, list[WeightUpdater]], suffix: str = "") -> dict[str, list[WeightUpdater]]:
        return {name + suffix: updaters[each] for name, each in self._weights.items() if each in updaters}

    def _is_backend_linear(self, module: nn.Module) -> bool:
        return is_linear(module) and self._names[module] in self._planned

    def _stored_weight(self, layer: nn.Module) -> StoredWeight:
        name = f"{self._names[layer]}.weight"
        whole = self._weights[name]
        cut = self._split.cuts.get(name)
        if is_transposed(layer):
            return StoredWeight(whole.T, cut and replace(cut, dim=1 - cut.dim))
        return StoredWeight(whole, cut)

    def _own_bias(self, layer: nn.Module) -> Tensor | None:
        return None if layer.bias is None else self._own_cut(f"{self._names[layer]}.bias")

    def _own_cut(self, name: str) -> Tensor:
        cut: TensorCut | None = self._split.cuts.get(name)
        return cut.take(self._weights[name]) if cut else self._weights[name]

    def _dtype_of(self, parameter: Tensor) -> torch.dtype:
        return self._backend.dtype if parameter.ndim > 1 else parameter.dtype


def _linear_forward(layer: nn.Linear, backend: Backend, x: Tensor) -> Tensor:
    tokens = x.reshape(-1, x.shape[-1]).to(backend.dtype)
    return backend.linear(tokens, layer.weight, layer.bias).view(*x.shape[:-1], -1)
