"""Generates with the weights of a run that is under way. The engine exists only meanwhile, to save memory."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import torch

from atoll.checkpoint.base import Snapshot
from atoll.config.serve import EngineConfig, RolloutEngineConfig
from atoll.core import mapped
from atoll.core.device import pick_dtype, release_memory
from atoll.core.errors import UserError
from atoll.core.files import scratch_folder
from atoll.core.memory_limit import runtime_bytes
from atoll.core.progress import ProgressDisplay
from atoll.evaluation.decoding import GreedyDecoder, engine_options
from atoll.kernels.base import Backend
from atoll.kernels.select import select_backend
from atoll.models.adapters.limits import obstacle_to_merging_each_step, obstacle_to_unmerged_rollouts
from atoll.models.loading.block_types import stored_block_types
from atoll.models.loading.weights import make_meta_model
from atoll.scoring.prompts import EvalPrompt
from atoll.scoring.responses import Response
from atoll.serving.engine import Engine
from atoll.serving.messages import FollowTrainer, SetWeights
from atoll.serving.replica import ReplicaPosition, ServingReplica
from atoll.training.adapter_options import adapters
from atoll.training.artifacts.base_weights import needs_base
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.artifacts.weight_export import write_model
from atoll.training.executors.base import Executor, ParamStore
from atoll.training.job import Job
from atoll.training.memory.generation import generation_bytes


class TrainedWeightsGenerator:
    """A `CompletionGenerator`. As in `rl`, the engine loads the starting model and takes the trained weights in memory.

    Where that does not fit, or the adapter cannot be applied that way, the model is exported to a scratch folder. The
    engine can then stream it from the disk.
    """

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job = job
        self._device = device
        self._lora = adapters(job.config, job.inputs.folder)
        self._options = engine_options(job.config, device, job.eval_prompts.context(job.max_new_tokens))
        self._position = ReplicaPosition(device.index or 0, job.config.islands)
        self._say = cache(ProgressDisplay(quiet=job.index > 0).say)  # Each engine would repeat the first one's remarks.

    def generate(
        self, executor: Executor, params: ParamStore, prompts: Sequence[EvalPrompt], on_pass: Callable[[int], None]
    ) -> list[Response]:
        params.replica.refresh(False)
        params.apply_deferred()
        release_memory()
        try:
            with scratch_folder(RunDirectory(self._job.config.out or "").path) as scratch:
                engine = self._engine_in_memory(executor, params, len(prompts))
                if engine is None:
                    engine = self._engine_on_export(executor, params, len(prompts), scratch)
                try:
                    return self._decoder.decode(engine, prompts, on_pass)
                finally:
                    del engine  # Windows cannot remove files that are mapped.
        finally:
            release_memory()

    @cached_property
    def _decoder(self) -> GreedyDecoder:
        return GreedyDecoder(EngineConfig(**self._options), self._job.inputs.folder, self._job.max_new_tokens)

    @cached_property
    def _backend(self) -> Backend:
        config = self._job.config
        return select_backend(self._device, pick_dtype(config.dtype, self._device), config.kernels, self._say)

    @cached_property
    def _can_swap_weights(self) -> bool:
        job = self._job
        if job.config.memory:
            return False
        if not self._lora:
            return True
        trusted = job.config.trust_remote_code
        model = self._lora(make_meta_model(job.inputs.model_config, trusted))
        quantized_names = stored_block_types(job.inputs.folder, trusted)
        return not (obstacle_to_merging_each_step(model) or obstacle_to_unmerged_rollouts(model, quantized_names))

    def _engine_in_memory(self, executor: Executor, params: ParamStore, num_prompts: int) -> Engine | None:
        if not self._can_swap_weights:
            return None
        replica = self._replica(RolloutEngineConfig(**self._options), self._job.inputs.folder)
        if self._job.is_qlora and not replica.plan:
            return None  # A model that runs by its own code takes no adapter beside its packed weights.
        frozen_weights = executor.frozen_weights_on_gpu()
        try:
            engine = self._decoder.open_engine(replica, num_prompts)
        except UserError:  # Too little memory. Any other cause comes again.
            return None
        trained = replica.trained(FollowTrainer(params.replica.layout.shapes, self._lora))
        trained.merge_on(self._backend, frozen_weights, spare_bytes=0)
        engine.send(SetWeights(0, trained.engine_weights(params.replica.weights)))
        return engine

    def _engine_on_export(self, executor: Executor, params: ParamStore, num_prompts: int, scratch: Path) -> Engine:
        job = self._job
        config = job.config
        release_memory()
        allocator = mapped.MmapAllocator(scratch)
        weights = params.named_weights() | executor.buffers()
        on_host = {name: weight if weight.is_cpu else allocator.put(weight) for name, weight in weights.items()}
        base = job.inputs.folder if needs_base(config, job.inputs.model_config) else None
        run = RunDirectory(config.out or "")
        snapshot = Snapshot(0, {}, {"weights": on_host})
        write_model(run, snapshot, base, scratch / "model", scratch / "adapter", config.trust_remote_code)
        mapped.release(params.replica.weights)
        release_memory()

        engine_config = EngineConfig(**self._options)
        if config.memory_bytes:
            # The plan has left this much free. If it has missed something, a warning is better than ending the run.
            limit_bytes = max(config.memory_bytes, runtime_bytes() + generation_bytes(job))
            engine_config = replace(engine_config, memory=f"{math.ceil(limit_bytes / 1e6)}MB")
        return self._decoder.open_engine(self._replica(engine_config, scratch / "model"), num_prompts)

    def _replica(self, config: EngineConfig, folder: Path) -> ServingReplica:
        model_info = copy.copy(self._decoder.model_info)
        model_info.folder = folder
        return ServingReplica(config, model_info, self._position, False, self._say, self._backend)
