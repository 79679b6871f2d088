"""From the options of `rl` to a job whose corpus holds prompts, with every default filled in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from atoll.config.layout import Degrees
from atoll.config.options import check_utf8, listed
from atoll.config.rl import TRAINER_OPTIONS, RlConfig
from atoll.config.serve import EngineConfig
from atoll.config.train import TrainConfig
from atoll.core.device import free_memory, num_accelerators, pick_dtype
from atoll.core.errors import UserError
from atoll.core.memory_model import SERVING_MEMORY_SHARE
from atoll.core.user_functions import absolute
from atoll.models.adapters.limits import obstacle_to_merging_each_step, obstacle_to_unmerged_rollouts
from atoll.models.loading import source
from atoll.models.loading.block_types import stored_block_types
from atoll.models.loading.weights import make_meta_model
from atoll.reinforcement.prompts import PromptSet, PromptSettings, RlPrompt, RowCheck
from atoll.reinforcement.prompts_v1 import prompts_fingerprint_v1
from atoll.serving.model_info import ModelInfo
from atoll.serving.runner.budget import equal_share, sampling_bytes
from atoll.serving.runner.parallel_plan import make_serving_plan
from atoll.training.adapter_options import adapters
from atoll.training.job import Job, JobInputs, open_inputs, prepare_job, read_job
from atoll.training.objectives.grpo import Grpo

_DEFAULT_PROMPT_TOKENS = 2048
_LR_TIMES_PARAMETERS = 1000
"""This gives the usual 1e-6 from 1B parameters on, and lets a toy model learn in a few dozen steps."""
_MIN_LR = 1e-6
_MAX_LR = 1e-2
_LORA_LR_FACTOR = 10
_RECIPE = ("group_size", "max_tokens", "temperature", "ratio_clip", "kl")
_MAX_RUNNING_ON_CPU = 32
_MAX_RUNNING_ON_ACCELERATOR = 256


def max_running(rl: RlConfig, device: torch.device) -> int:
    return rl.max_running or (_MAX_RUNNING_ON_CPU if device.type == "cpu" else _MAX_RUNNING_ON_ACCELERATOR)


@dataclass(frozen=True, kw_only=True)
class _PromptInputs(JobInputs):
    settings: PromptSettings

    def read(self, data: str | Sequence[str]) -> PromptSet:
        return PromptSet(data, self.settings, self.purpose)

    def fingerprint_v1(self, data: str | Sequence[str]) -> str:
        return prompts_fingerprint_v1(data, self.settings)


@dataclass(frozen=True, kw_only=True)
class RlJob(Job):
    measure: ClassVar[str] = "reward"
    is_online: ClassVar[bool] = True
    rl: RlConfig
    model_info: ModelInfo

    @property
    def prompts(self) -> list[RlPrompt]:
        assert isinstance(self.corpus, PromptSet)
        return self.corpus.prompts

    @property
    def all_prompts(self) -> list[RlPrompt]:
        """With those of the validation data."""
        held_out = self.eval_corpus.prompts if isinstance(self.eval_corpus, PromptSet) else []
        return self.prompts + held_out

    @cached_property
    def objective(self) -> Grpo:
        rl = self.rl
        low, high = rl.clip_range
        return Grpo(rl.temperature, low, rl.kl, loss=rl.loss or "grpo", ratio_clip_high=high, max_tokens=rl.max_tokens)

    @property
    def samples_per_step(self) -> int:
        return self.order.batch * self.rl.group_size

    @property
    def eval_batch(self) -> int:
        _, rows = self.held_out
        return len(rows)

    @property
    def options(self) -> RlConfig:
        resolved = {name: getattr(self.config, name) for name in TRAINER_OPTIONS - {"threads"}}
        rewards = tuple(map(absolute, listed(self.rl.reward)))
        return replace(self.rl, **resolved, reward=rewards, tools=self.rl.tools and absolute(self.rl.tools))

    @property
    def summary(self) -> str:
        return f"Read {self.corpus.stats.rows:,} prompts of {self.corpus.stats.tokens:,} tokens."

    @property
    def identity(self) -> dict[str, Any]:
        """The reward is known by its name, so that it can be fixed before the run resumes."""
        rl = self.rl
        recipe = {name: getattr(rl, name) for name in _RECIPE}
        recipe["reward"] = " ".join(Path(spec).name for spec in listed(rl.reward))
        if rl.loss not in (None, "grpo"):
            recipe["loss"] = rl.loss
        low, high = rl.clip_range
        if high != low:
            recipe["ratio_clip_high"] = high
        if set(rl.weights_of_rewards) != {1}:
            recipe["reward_weights"] = ",".join(map(str, rl.weights_of_rewards))
        return super().identity | recipe

    def reserved_bytes(self, device: torch.device) -> int:
        """For the engines that share the trainer's device."""
        if device.type != "cpu":
            num_ranks, num_engines = self._count_on(device)
            return num_engines * (self.engine_share(device) or 0) // max(num_ranks, 1)
        num_engines = 1 if self._has_own_engine(self.index) else len(self.rl.workers_of(self.index))
        # An engine holds the weights, and as much again for its KV cache or its copy of what is trained.
        return num_engines * 2 * self._weight_bytes(device) // Degrees.parse(self.rl.layout).size

    def engine_share(self, gpu: torch.device) -> int | None:
        """The bytes that each of the run's engines on this GPU may take, or None if it has no neighbor to allow for.

        Beside a trainer, the engines together get from a quarter to half of what is free, by the size of the model.
        """
        num_ranks, num_engines = self._count_on(gpu)
        if not (num_ranks and num_engines):
            return equal_share(gpu, num_engines)
        # The weights, and as much again for the KV cache. A worker also keeps the base weights, to merge adapters.
        num_bytes = (3 if self.rl.num_workers else 2) * self._weight_bytes(gpu)
        num_bytes += sampling_bytes(max_running(self.rl, gpu) * self.model_info.vocab_size, gpu, is_for_rollouts=True)
        wanted = int(num_engines * num_bytes / SERVING_MEMORY_SHARE)
        free = free_memory(gpu)
        return min(max(wanted, free // 4), free // 2) // num_engines

    def _count_on(self, gpu: torch.device) -> tuple[int, int]:
        """The trainers' ranks and the engines on a GPU. Processes take the GPUs in turn, and the trainers go first."""
        rl = self.rl
        ranks = range(rl.num_trainer_processes)
        first_ranks = ranks[:: Degrees.parse(rl.layout).size]
        own_engines = [rank for trainer, rank in enumerate(first_ranks) if self._has_own_engine(trainer)]
        engines = [*own_engines, *range(len(ranks), rl.num_processes)]
        here = range(gpu.index or 0, rl.num_processes, num_accelerators(rl.device))
        return sum(index in here for index in ranks), sum(index in here for index in engines)

    def _has_own_engine(self, trainer: int) -> bool:
        return not (self.rl.workers_of(trainer) or self.rl.min_workers)

    def _weight_bytes(self, device: torch.device) -> int:
        if source.is_quantized(self.inputs.folder):
            return sum(path.stat().st_size for path in source.weight_files(self.inputs.folder))
        return pick_dtype(self.rl.dtype, device).itemsize * self._num_parameters

    @cached_property
    def _num_parameters(self) -> int:
        return source.empty_model(self.inputs.model_config, self.config.trust_remote_code).num_parameters()


def prepare_rl_job(rl: RlConfig, config: TrainConfig, tools: list[dict[str, Any]], check_row: RowCheck) -> RlJob:
    """`config` is the trainer's. `tools` and `check_row` are as in `PromptSettings`."""
    job = prepare_job(config, opener=partial(_open_prompt_inputs, rl, tools, check_row))
    _check_adapter(job)
    check_quantized_base(job)
    lr = _default_lr(job) if rl.lr is None else rl.lr
    rl_job = _as_rl_job(replace(job, config=replace(job.config, lr=lr)), rl)
    check_utf8(vars(rl_job.options))  # Its paths now include the working folder.
    return rl_job


def reopen_rl_job(
    rl: RlConfig, config: TrainConfig, tools: list[dict[str, Any]], check_row: RowCheck, folder: Path, model_id: str
) -> RlJob:
    """The job that the first trainer has prepared, with the prompts read again. `config` is that job's."""
    inputs = _open_prompt_inputs(rl, tools, check_row, config, folder)
    return _as_rl_job(read_job(config, inputs, model_id, config.data, config.eval_data), rl)


def _open_prompt_inputs(
    rl: RlConfig, tools: list[dict[str, Any]], check_row: RowCheck, config: TrainConfig, folder: Path
) -> _PromptInputs:
    inputs = open_inputs(config, folder)
    engine_config = EngineConfig(chat_template=config.chat_template, trust_remote_code=config.trust_remote_code)
    model_info = ModelInfo(engine_config, folder)
    model_info.set_date(inputs.reading.today)
    seq_len = min(config.seq_len or _DEFAULT_PROMPT_TOKENS + rl.max_tokens, model_info.context)
    as_chat = bool(tools or (rl.chat and model_info.tokenizer.chat_template))
    settings = PromptSettings(model_info, as_chat, config.column_names(), tools, seq_len, rl.max_tokens, check_row)
    reading = replace(inputs.reading, seq_len=seq_len)
    return _PromptInputs(inputs.folder, inputs.model_config, inputs.tokenizer, reading, inputs.notes, settings=settings)


def _as_rl_job(job: Job, rl: RlConfig) -> RlJob:
    assert isinstance(job.inputs, _PromptInputs)
    model_info = job.inputs.settings.model_info
    return RlJob(job.config, job.inputs, job.model_id, job.corpus, job.eval_corpus, rl=rl, model_info=model_info)


def _check_adapter(job: Job) -> None:
    lora = adapters(job.config, job.inputs.folder)
    if not (lora and lora.continued):
        return
    obstacle = obstacle_to_merging_each_step(
        lora(make_meta_model(job.inputs.model_config, job.config.trust_remote_code))
    )
    if obstacle:
        raise UserError(
            f"rl cannot continue {job.config.model}: {obstacle}. Merge it with `atoll export ADAPTER --out DIR`, and "
            "give --model that."
        )


def check_quantized_base(job: Job) -> None:
    """Before `--quantize` has run, it checks the layers that are sure to be quantized. Call it again afterwards."""
    lora = adapters(job.config, job.inputs.folder)
    if not (job.is_qlora and lora):
        return
    trusted = job.config.trust_remote_code
    model_config = job.inputs.model_config
    model = make_meta_model(model_config, trusted)
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding)]
    quantized_names = stored_block_types(job.inputs.folder, trusted) or [f"{name}.weight" for name in layers]
    obstacle = obstacle_to_unmerged_rollouts(lora(model), quantized_names)
    try:
        make_serving_plan(EngineConfig(trust_remote_code=trusted), model_config)
    except NotImplementedError as error:
        obstacle = f"this model is served by its own code, since {error}"
    if obstacle:
        fix = "Leave out --train-embeddings, or give" if job.config.train_embeddings else "Give"
        raise UserError(
            f"rl keeps a quantized base packed and applies the adapter beside it, which cannot work here: {obstacle}. "
            f"{fix} --model an unquantized model, without --quantize."
        )


def _default_lr(job: Job) -> float:
    model = source.empty_model(job.inputs.model_config, job.config.trust_remote_code)
    lr = max(_LR_TIMES_PARAMETERS / model.num_parameters(exclude_embeddings=True), _MIN_LR)
    if job.config.lora:
        lr *= _LORA_LR_FACTOR
    return min(float(f"{lr:.0e}"), _MAX_LR)
