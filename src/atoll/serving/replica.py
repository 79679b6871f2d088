"""Loads a process's part of the model, sizes the KV cache, and builds engines."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from atoll.config.options import flag
from atoll.config.serve import EngineConfig
from atoll.core.device import num_accelerators, pick_device, pick_dtype, release_memory, reuse_buffers, use_threads
from atoll.core.errors import UserError
from atoll.core.memory_limit import enforce_memory_limit
from atoll.core.memory_model import SERVING_MEMORY_SHARE
from atoll.core.records import ReadNotes
from atoll.kernels.base import Backend
from atoll.kernels.select import select_backend
from atoll.models.adapters.peft_model import merged_folder
from atoll.models.adapters.virtual_tokens import load_virtual_tokens
from atoll.models.loading import source
from atoll.models.loading.weights import make_meta_model, resident_model
from atoll.serving.engine import Engine
from atoll.serving.kv_cache.block_pool import BLOCK_SIZE, blocks_for
from atoll.serving.lookahead import Lookahead, Pipeline
from atoll.serving.messages import FollowTrainer
from atoll.serving.model_info import ModelInfo
from atoll.serving.output_processor import OutputProcessor
from atoll.serving.prompts import read_prompts
from atoll.serving.runner import placement
from atoll.serving.runner.base import PagedRunner, Runner
from atoll.serving.runner.budget import equal_share
from atoll.serving.runner.experts import ExpertHost
from atoll.serving.runner.loading import load_shard, open_serving_weights
from atoll.serving.runner.parallel_plan import ServingPlan, degrees_of, make_serving_plan
from atoll.serving.runner.stage import Stage
from atoll.serving.runner.stock import StockRunner
from atoll.serving.scheduler.base import Scheduler, SchedulerLimits
from atoll.serving.scheduler.targets import TargetScheduler
from atoll.serving.spec_decode import DraftModel, PromptLookup, Proposer
from atoll.serving.weight_sync import TrainedWeights

Say = Callable[[str], None]
_DEFAULT_CACHE_TOKENS = 2**16
_MAX_CACHE_TOKENS = 2**30
_BASE_WEIGHTS_SHARE = 2 / 3
"""Of a GPU's memory for the KV cache, the most that is kept for the base weights into which adapters are merged."""
_OPTIONS_THAT_NEED_PAGED_CACHE = ("memory", "speculate", "draft_model", "top_pages", "prefill_workers")


@dataclass(frozen=True)
class ReplicaPosition:
    """A process's index among those that one command starts on this machine. They share its cores and memory."""

    index: int = 0
    count: int = 1
    gpu_bytes: tuple[int | None, ...] = ()
    """By GPU, what an engine may take of it. Where that is not given, an engine may take what is free.

    The first process measures it for all, since what is free later depends on how far the others have got.
    """

    def bytes_on(self, device: torch.device) -> int | None:
        return self.gpu_bytes[device.index or 0] if self.gpu_bytes else None


def first_position(config: EngineConfig, count: int) -> ReplicaPosition:
    """For the first of `count` processes, before it starts the others. Those on one GPU get equal shares of it."""
    device = pick_device(config.device)
    if device.type == "cpu":
        return ReplicaPosition(0, count)
    num_gpus = num_accelerators(config.device)
    shares = [equal_share(torch.device(device.type, gpu), len(range(gpu, count, num_gpus))) for gpu in range(num_gpus)]
    return ReplicaPosition(0, count, tuple(shares))


def set_up_backend(config: EngineConfig, position: ReplicaPosition, say: Say) -> Backend:
    """Call it on the thread that will compute. A second pool of OpenMP threads would make all of them sleep early."""
    source.quiet_libraries()
    device = pick_device(config.device, position.index)
    use_threads(config.threads, position.count)
    if not config.memory:
        reuse_buffers()
    return select_backend(device, pick_dtype(config.dtype, device), config.kernels, say)


def load_stage(
    config: EngineConfig,
    folder: Path,
    plan: ServingPlan,
    rank: int,
    backend: Backend,
    position: ReplicaPosition,
    weights: Mapping[str, Tensor] | None = None,
) -> Stage:
    shard = load_shard(config, folder, plan, rank, backend, position.count, position.bytes_on(backend.device), weights)
    stage = Stage(config, shard, plan, backend)
    release_memory()
    return stage


def load_expert_host(
    config: EngineConfig, folder: Path, plan: ServingPlan, rank: int, backend: Backend, position: ReplicaPosition
) -> ExpertHost:
    own_experts = {
        layer: [expert for expert, owner in enumerate(owners) if owner == rank]
        for layer, owners in plan.placement.items()
    }
    with open_serving_weights(config, folder) as weights:
        host = ExpertHost(
            config, folder, weights, own_experts, backend, position.count, position.bytes_on(backend.device)
        )
    release_memory()
    return host


def under_memory_limit(config: EngineConfig, say: Say) -> AbstractContextManager[None]:
    return enforce_memory_limit(
        config.memory_bytes, lambda taken: say(f"This process took {taken / 1e6:,.0f} MB, above --memory.")
    )


def blocks_that_fit(stage: Stage, *others: Stage) -> int:
    """How many blocks of KV cache fit in the memory that `stage` leaves, if the `others` each need as many."""
    return stage.loaded.cache_bytes // max(sum(each.cache.page_bytes for each in (stage, *others)), 1)


class ServingReplica:
    """Rank 0 of a replica: its part of the model, any draft model, and the settings of its engines.

    Every machine of a pool has one, since any of them may get the first stage.
    """

    def __init__(
        self,
        config: EngineConfig,
        model_info: ModelInfo,
        position: ReplicaPosition,
        has_remote_ranks: bool,
        say: Say,
        backend: Backend | None = None,
        is_pooled: bool = False,
    ) -> None:
        """With a `backend`, the process's threads and allocator stay as its owner has set them."""
        self._config = config
        self._model_info = model_info
        self._position = position
        self._say = say
        self._is_pooled = is_pooled
        self._backend = backend or set_up_backend(config, position, say)
        self.device = self._backend.device
        self.dtype_name: Any = str(self._backend.weight_dtype).removeprefix("torch.")
        self.batch_tokens = config.batch_tokens or self._backend.default_batch_tokens
        self.plan: ServingPlan | None = None
        """None for a model that cannot use the paged KV cache, such as Mamba. It then has no `stage` either."""
        self.stage: Stage | None = None
        self._draft_stage: Stage | None = None
        self._num_blocks = 0
        self._proposer: Proposer | None = PromptLookup() if config.num_draft_tokens else None
        try:
            self.plan = make_serving_plan(config, model_info.model_config, has_remote_ranks)
        except NotImplementedError as error:
            if is_pooled:
                raise UserError(f"This model cannot take --pool: {error}. Serve it on one machine.") from None
            self._refuse_paged_options(str(error))
            say(f"This model runs one request at a time in each forward pass, with no prefix cache: {error}.")
        if self.plan and config.affinity:
            self.plan = replace(self.plan, placement=self._place_experts(config.affinity, self.plan))

    @property
    def backend(self) -> Backend:
        return self._backend

    def load(self) -> None:
        config = self._config
        backend = self._backend
        folder = self._model_info.folder
        if not self.plan:
            model = resident_model(folder, backend.weight_dtype, config.seed, config.trust_remote_code)
            load_virtual_tokens(model, folder)
            self._stock_runner = StockRunner(model, backend.device, self._say)
            return
        self.load_draft()
        self._load_stage(config, self.plan, 0)

    def load_draft(self) -> None:
        """Loads the draft model, if there is one."""
        if self._config.draft_model and self._config.num_draft_tokens:
            self._draft_stage, self._proposer = self._load_draft_model(self._config.draft_model)

    @property
    def pool_stage_config(self) -> EngineConfig:
        """It sizes a pool's stage. `Lookahead` bounds the logits, and the KV cache may take all that is left."""
        config = self._config
        return replace(
            config,
            speculate=None,
            draft_model=None,
            max_running=max(config.max_running, 1 + config.num_draft_tokens),
            cache_tokens=self.wanted_kv_blocks() * BLOCK_SIZE,
        )

    def load_pool_stage(self, plan: ServingPlan, rank: int, weights: Mapping[str, Tensor]) -> None:
        self._load_stage(self.pool_stage_config, plan, rank, weights)

    def unload_stage(self) -> None:
        self.stage = None
        if self._draft_stage:
            self._draft_stage.open(1)
        release_memory()

    def trained(self, follow: FollowTrainer) -> TrainedWeights:
        """The mapping from a trainer's parameters to this model's weights."""
        meta_model = partial(make_meta_model, self._model_info.model_config, self._config.trust_remote_code)
        with open_serving_weights(self._config, self._model_info.folder) as files:
            return TrainedWeights(follow, dict(files), meta_model, on_disk=bool(self._config.memory))

    def merge_here(self, trained: TrainedWeights, resident: Mapping[str, Tensor]) -> None:
        """From now on `trained` merges on this replica's device, and may use the memory that the KV cache leaves.

        `resident` has the base weights that this process already holds there.
        """
        stage = self.stage
        spare_bytes = stage.loaded.cache_bytes - self._num_blocks * stage.cache.page_bytes if stage else 0
        trained.merge_on(self._backend, resident, spare_bytes)

    def wanted_kv_blocks(self) -> int:
        """The size of the KV cache in blocks, if memory does not limit it."""
        config = self._config
        context = self._model_info.context
        if self.plan and not config.cache_tokens and not self._backend.uses_host_memory:
            return blocks_for(min(config.max_running * context, _MAX_CACHE_TOKENS))
        return blocks_for(config.cache_tokens or max(_DEFAULT_CACHE_TOKENS, 4 * context))

    def max_kv_blocks(self) -> int:
        """How many blocks of KV cache this process has room for."""
        return blocks_that_fit(*self._stages)

    def num_kv_blocks(self, other_limits: list[int], keeps_base_weights: bool) -> int:
        """The size of the KV cache in blocks, given how many the other ranks have room for."""
        config = self._config
        context = self._model_info.context
        wanted = self.wanted_kv_blocks()
        if not self.stage:
            return wanted
        max_blocks = min([self.max_kv_blocks(), *other_limits])
        required = {"--cache-tokens": config.cache_tokens, "--context": config.context, "A KV cache of": BLOCK_SIZE}
        for what, num_tokens in required.items():
            if num_tokens and blocks_for(num_tokens) > max_blocks:
                raise UserError(
                    f"{what} {num_tokens} does not fit: the memory that is left holds {max_blocks * BLOCK_SIZE} tokens."
                )
        merges = keeps_base_weights and not source.is_quantized(self._model_info.folder)
        if merges and not self._backend.uses_host_memory:
            wanted = min(wanted, max(self._blocks_beside_base_weights(self.stage), blocks_for(context)))
        return min(wanted, max_blocks)

    def engine(
        self, num_blocks: int, multi_rank_runner: Runner | None = None, pipeline: Pipeline | None = None
    ) -> Engine:
        """A new engine with an empty KV cache. It keeps draft tokens in flight through a pool's `pipeline`."""
        self._num_blocks = num_blocks
        for stage in self._stages:
            stage.open(num_blocks)
        runner = multi_rank_runner or (PagedRunner(self.stage) if self.stage else self._stock_runner)
        scheduler = self._scheduler(num_blocks, runner.depth)
        return Engine(
            runner,
            scheduler,
            OutputProcessor(self._model_info.grammars, self.device),
            self._proposer,
            self.device,
            context=min(self._model_info.context, num_blocks * BLOCK_SIZE),
            is_multi_rank=multi_rank_runner is not None,
            say=self._say,
            lookahead=Lookahead(scheduler, self._proposer, pipeline) if self._is_pooled and self._proposer else None,
        )

    @property
    def _stages(self) -> list[Stage]:
        return [stage for stage in (self.stage, self._draft_stage) if stage]

    def _load_stage(
        self, config: EngineConfig, plan: ServingPlan, rank: int, weights: Mapping[str, Tensor] | None = None
    ) -> None:
        position = self._position
        if self._draft_stage and not self._backend.uses_host_memory:
            # The draft model's activations and graphs have no memory yet, so what is free now would be too much.
            left = int(self._draft_stage.loaded.cache_bytes / SERVING_MEMORY_SHARE)
            position = replace(position, gpu_bytes=(left,) * num_accelerators(config.device))
        self.stage = load_stage(config, self._model_info.folder, plan, rank, self._backend, position, weights)
        if self.stage.loaded.window.is_streaming:
            self._say("The weights do not all fit in memory, so some are read from disk in every forward pass.")

    def _blocks_beside_base_weights(self, stage: Stage) -> int:
        model = make_meta_model(self._model_info.model_config, self._config.trust_remote_code)
        base_bytes = model.num_parameters(exclude_embeddings=True) * self._backend.weight_dtype.itemsize
        cache_bytes = stage.loaded.cache_bytes
        return (cache_bytes - min(base_bytes, int(_BASE_WEIGHTS_SHARE * cache_bytes))) // stage.cache.page_bytes

    def _scheduler(self, num_blocks: int, depth: int) -> Scheduler:
        config = self._config
        limits = SchedulerLimits(
            num_blocks=num_blocks,
            batch_tokens=self.batch_tokens,
            max_running=config.max_running,
            num_draft_tokens=config.num_draft_tokens,
            depth=depth,
            prefix_cache=config.prefix_cache and bool(self.stage),
            caches_completions=not config.top_pages,
            pipelines_prefill=self._is_pooled,
        )
        if config.ttft or config.tpot:
            return TargetScheduler(limits, config.ttft, config.tpot)
        return Scheduler(limits)

    def _place_experts(self, prompts_file: str, plan: ServingPlan) -> dict[int, list[int]]:
        """Gives the same rank to experts that the file's tokens often choose together."""
        config = self._config
        prompts = read_prompts(prompts_file, self._model_info, False, ReadNotes())
        chosen = placement.trace_expert_choices(
            self._model_info.folder, (prompt.ids for prompt in prompts), config.seed, config.trust_remote_code
        )

        def mean_hops(owners: dict[int, list[int]]) -> float:
            return fmean(placement.mean_remote_ranks(chosen[layer], owners[layer]) for layer in owners)

        placed = {
            layer: placement.affinity_placement(chosen[layer], owners) for layer, owners in plan.placement.items()
        }
        before = mean_hops(plan.placement)
        after = mean_hops(placed)
        self._say(f"By --affinity, a token makes {after:.2f} trips to other ranks in a layer, and not {before:.2f}.")
        release_memory()
        return placed

    def _refuse_paged_options(self, reason: str) -> None:
        given = [flag(name) for name in _OPTIONS_THAT_NEED_PAGED_CACHE if getattr(self._config, name)]
        if self._config.cache_dtype != "auto":
            given.append(flag("cache_dtype"))
        if self._config.quantize == "int8":
            given.append("--quantize int8")
        degrees = degrees_of(self._config)
        if degrees.size > degrees.dp:
            given.append(str(replace(degrees, dp=1)))
        if given:
            raise UserError(f"This model cannot take {given[0]}: {reason}.")

    def _load_draft_model(self, name: str) -> tuple[Stage, Proposer]:
        # It stays whole in memory, and the target model gets what is then left under --memory.
        config = replace(
            self._config, layout=None, overlap="auto", stages=None, affinity=None, context=None, memory=None
        )
        if not self._backend.uses_host_memory:
            config = replace(config, speculate=None, draft_model=None)  # It has one row of logits for each sequence.
        folder = source.require_weights(merged_folder(name, trust_remote_code=config.trust_remote_code))
        model_info = ModelInfo(config, folder)
        if model_info.tokenizer.get_vocab() != self._model_info.tokenizer.get_vocab():
            raise UserError(
                f"--draft-model {name} has another tokenizer than the model. Leave it out, and use --speculate."
            )
        if model_info.context < self._model_info.context:
            raise UserError(f"--draft-model {name} has a shorter context. Add --context {model_info.context}.")
        try:
            plan = make_serving_plan(config, model_info.model_config)
        except NotImplementedError as error:
            raise UserError(f"--draft-model {name} cannot propose draft tokens: {error}.") from None
        stage = load_stage(config, model_info.folder, plan, 0, self._backend, self._position)
        return stage, DraftModel(PagedRunner(stage), min(model_info.vocab_size, self._model_info.vocab_size))
