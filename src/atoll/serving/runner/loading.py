"""Loads one rank's shard of a model from its folder, a few MB at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from atoll.config.serve import EngineConfig
from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.kernels.base import Backend, InferenceLinear
from atoll.kernels.quantized.tensor import QuantizedTensor
from atoll.models.experts import ExpertLayer, can_run_experts
from atoll.models.loading.weights import open_weights
from atoll.models.staged import StagedModel
from atoll.models.transforms import blocks
from atoll.parallel.tensor.rules import is_transposed
from atoll.parallel.tensor.split import Region
from atoll.serving.runner.embedding_and_head import ServingEnds
from atoll.serving.runner.experts import ExpertClient, update_expert_lora
from atoll.serving.runner.lora import BatchedLora
from atoll.serving.runner.meta_shard import OUTSIDE_BLOCKS, MetaShard, is_linear
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.shard_memory import plan_shard_memory
from atoll.serving.runner.stored_weight import StoredWeight
from atoll.serving.runner.updaters import UpdaterRegistry, WeightUpdater
from atoll.serving.runner.window import WeightWindow

_LINEARS_PER_LLAMA_BLOCK = 7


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


def load_shard(
    config: EngineConfig,
    folder: Path,
    plan: ServingPlan,
    rank: int,
    backend: Backend,
    num_local_ranks: int,
    gpu_bytes: int | None = None,
    weights: Mapping[str, Tensor] | None = None,
) -> LoadedShard:
    """`num_local_ranks` and `gpu_bytes` are as in `plan_memory`. Without `weights`, it opens those in the folder."""
    with nullcontext(weights) if weights else open_serving_weights(config, folder) as opened:
        return _ShardLoader(MetaShard(config, folder, opened, plan, rank, backend)).load(num_local_ranks, gpu_bytes)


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
    """Fills in the weights that this rank holds."""

    def __init__(self, shard: MetaShard) -> None:
        self._shard = shard
        self._updaters = UpdaterRegistry(shard)

    def load(self, num_local_ranks: int, gpu_bytes: int | None) -> LoadedShard:
        shard = self._shard
        budget, head_slices = plan_shard_memory(shard, num_local_ranks, gpu_bytes)
        window = WeightWindow(shard.backend, budget.streamed_units)
        adapters = BatchedLora(shard.backend.device)
        linears = self._load_modules(window, adapters)
        has_built_in_adapter = adapters.load_built_in(shard.model.config, shard.folder) or self._updaters.has_adapters
        has_all_linears = len(linears) == _LINEARS_PER_LLAMA_BLOCK * len(shard.own_blocks)
        self._fill_the_rest()
        is_on_gpu = not shard.backend.uses_host_memory
        staged = StagedModel(shard.model, shard.backend, shard.plan.traits, gives_mask=is_on_gpu)

        ends = None
        cache_bytes = budget.cache_bytes
        if shard.has_ends:
            table = shard.embedding_weight
            head = self._load_head(head_slices, window)
            is_resident = shard.format.is_updated or (not window.is_streaming and 4 * table.nbytes < cache_bytes)
            if self._head_is_table_in_place(window):
                is_resident = True
            elif is_resident:
                table = table if isinstance(table, QuantizedTensor) else self._copy_embedding()
                if shard.backend.uses_host_memory:
                    cache_bytes -= table.nbytes
            ends = ServingEnds(staged, table, is_resident, head, window, shard.is_llama_like, adapters)
            for end, module in (("embedding", shard.embedding), ("head", shard.head)):
                self._updaters.add_adapter(f"{shard.names[module]}.weight", partial(adapters.update_built_in_rows, end))

        return LoadedShard(
            staged=staged,
            blocks=shard.own_blocks,
            linears=linears,
            regions=[region for region in shard.split.regions if shard.unit_of[region.exit] in shard.own_blocks],
            adapters=adapters,
            window=window,
            ends=ends,
            cache_bytes=cache_bytes,
            can_fuse=shard.is_llama_like and has_all_linears and not has_built_in_adapter,
            experts=shard.experts,
            updaters=self._updaters.by_name(),
        )

    def _load_modules(self, window: WeightWindow, adapters: BatchedLora) -> dict[nn.Module, InferenceLinear]:
        shard = self._shard
        linears = self._load_joined_linears(window) if shard.is_llama_like else {}
        for module in shard.own_modules():
            unit = shard.unit_of[module]
            if shard.is_backend_linear(module):
                if module not in linears:
                    linears[module] = self._load_linear(module, window, unit)
                module.forward = linears[module]
            else:
                self._load_parameters(module, window, unit)
            if is_linear(module) and (unit != OUTSIDE_BLOCKS or shard.format.is_updated):
                self._add_adapters(module, adapters)
            window.leave(unit)
        return linears

    def _add_adapters(self, layer: nn.Module, adapters: BatchedLora) -> None:
        shard = self._shard
        name = shard.names[layer]
        layer.forward = adapters.wrap(name, shard.stored_weight(layer).cut, layer.forward)
        num_inputs = shard.weights[f"{name}.weight"].shape[0 if is_transposed(layer) else 1]
        self._updaters.add_adapter(f"{name}.weight", partial(adapters.update_built_in, name, num_inputs))

    def _load_joined_linears(self, window: WeightWindow) -> dict[nn.Module, InferenceLinear]:
        """Those layers of Llama-like blocks that the backend keeps in one matrix, since they read the same input."""
        shard = self._shard
        linears: dict[nn.Module, InferenceLinear] = {}
        for unit in shard.own_blocks:
            block: Any = blocks(shard.model)[unit]
            attention = block.self_attn
            mlp = block.mlp
            for layers in ([attention.q_proj, attention.k_proj, attention.v_proj], [mlp.gate_proj, mlp.up_proj]):
                if not all(map(shard.is_backend_linear, layers)):
                    continue
                stored = [shard.stored_weight(layer) for layer in layers]
                if any(each.is_packed for each in stored):
                    continue
                biases = [shard.own_bias(layer) for layer in layers]
                joined = shard.backend.join_linears(stored, biases, shard.format, window.allocator(unit))
                if joined is None:
                    return linears
                for layer, linear, bias in zip(layers, joined, biases, strict=True):
                    self._updaters.add_linear(layer, linear, bias)
                    linears[layer] = linear
                window.leave(unit)
        return linears

    def _load_linear(
        self, layer: nn.Module, window: WeightWindow, unit: int, head_rows: slice | None = None
    ) -> InferenceLinear:
        shard = self._shard
        stored = shard.stored_weight(layer)
        bias = shard.own_bias(layer)
        if head_rows:
            stored = StoredWeight(stored.whole[head_rows])
            bias = None if bias is None else bias[head_rows]
        if stored.is_packed:
            linear = shard.backend.quantized_inference_linear(stored.packed(), bias, window.placer(unit))
        else:
            linear = shard.backend.inference_linear(stored, bias, shard.format, window.allocator(unit))
        self._updaters.add_linear(layer, linear, bias)
        return linear

    def _load_parameters(self, module: Any, window: WeightWindow, unit: int) -> None:
        shard = self._shard
        for name, parameter in list(module.named_parameters(shard.names[module], recurse=False)):
            stored = shard.stored(name)
            if stored.is_packed:
                packed = stored.packed()
                blocks = window.placer(unit)(packed.blocks)
                tensor: Tensor = QuantizedTensor(blocks, packed.block_type, shard.backend.dtype)
                # A parameter would be another view of the blocks, which the window would not move.
                module._parameters[name.rpartition(".")[2]] = tensor
                continue
            if parameter.ndim > 1:
                tensor = window.allocator(unit)(parameter.shape, shard.dtype_of(parameter))
                mapped.copy(tensor, shard.own_cut(name))
            else:
                tensor = shard.own_cut(name).to(shard.backend.device, parameter.dtype, copy=True)
            mapped.release(shard.weights[name])
            self._updaters.add_tensor(name, tensor)
            tensor = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
            setattr(module, name.rpartition(".")[2], tensor)
        names = dict(module.named_parameters(shard.names[module], recurse=False))
        if any(isinstance(shard.weights[name], QuantizedTensor) for name in names):
            self._use_quantized_kernels(module)

    def _use_quantized_kernels(self, module: Any) -> None:
        """The module's own code would expand its weights for each call."""
        shard = self._shard
        backend = shard.backend
        if type(module) is nn.Linear:
            module.forward = partial(_linear_forward, module, backend)  # type: ignore[method-assign]
        elif can_run_experts(module) and not shard.plan.placement:
            layer = ExpertLayer(module, backend)
            module.forward = layer.run_all
            for key, _ in module.named_parameters():
                name = f"{shard.names[module]}.{key}"
                shape = shard.weights[name].shape
                self._updaters.add_adapter(
                    name, partial(update_expert_lora, layer, key, shape, shard.split.cuts.get(name))
                )

    def _fill_the_rest(self) -> None:
        """Loads the buffers. Code that reads a weight which this rank lacks gets NaN, which the trial run reports."""
        shard = self._shard
        device = shard.backend.device
        for module, name in shard.names.items():
            for key, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta:
                    placeholder = torch.full((), torch.nan, device=device).expand(parameter.shape)
                    setattr(module, key, nn.Parameter(placeholder, False))
            for key, buffer in list(module.named_buffers(recurse=False)):
                stored = shard.weights.get(f"{name}.{key}", buffer)
                setattr(module, key, stored.to(device, buffer.dtype, copy=True))

    def _head_is_table_in_place(self, window: WeightWindow) -> bool:
        """Whether the head computes on the embedding's own mapped blocks, which must then stay in memory."""
        shard = self._shard
        is_tied = shard.head_weight is shard.embedding_weight and isinstance(shard.head_weight, QuantizedTensor)
        return is_tied and shard.backend.uses_host_memory and not window.is_streaming

    def _copy_embedding(self) -> Tensor:
        """Into the host's memory. The files may then be replaced while the model is served."""
        stored = self._shard.embedding_weight
        table = torch.empty(stored.shape, dtype=torch.float32 if self._shard.format.is_updated else stored.dtype)
        mapped.copy(table, stored)
        self._updaters.add(stored, table.copy_)
        return table

    def _load_head(self, slices: dict[int, slice], window: WeightWindow) -> dict[int, InferenceLinear]:
        if not window.is_streaming:
            slices = {min(slices): slice(None)}
        head = {}
        for unit, rows in slices.items():
            head[unit] = self._load_linear(self._shard.head, window, unit, rows)
            window.leave(unit)
        return head


def _linear_forward(layer: nn.Linear, backend: Backend, x: Tensor) -> Tensor:
    tokens = x.reshape(-1, x.shape[-1]).to(backend.dtype)
    return backend.linear(tokens, layer.weight, layer.bias).view(*x.shape[:-1], -1)
