"""From the options to a job whose rows are prompts, with every default filled in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from atoll.config.options import check_utf8
from atoll.config.rl import SHARED, RlConfig
from atoll.config.serve import EngineConfig
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.models import source
from atoll.models.adapter_limits import obstacle_to_merging_each_step
from atoll.models.weights import skeleton
from atoll.reinforcement.prompts import PromptSet, PromptSettings, Row
from atoll.reinforcement.prompts_v1 import prompts_fingerprint_v1
from atoll.serving.model_info import ModelInfo
from atoll.training.adapter_options import adapters
from atoll.training.job import Job, JobInputs, open_inputs, prepare_job
from atoll.training.objectives.base import Objective
from atoll.training.objectives.grpo import Grpo

_PROMPT_TOKENS = 2048
_RATE_TIMES_PARAMETERS, _RATES, _ADAPTERS_FASTER = 1000, (1e-6, 1e-2), 10
"""This gives the usual 1e-6 from 1B parameters on, and lets a toy model learn in a few dozen steps."""


@dataclass(frozen=True)
class _Inputs(JobInputs):
    asking: PromptSettings | None = None

    def read(self, data: str | Sequence[str]) -> PromptSet:
        assert self.asking
        return PromptSet(data, self.asking, self.purpose)

    def fingerprint_v1(self, data: str | Sequence[str]) -> str:
        assert self.asking
        return prompts_fingerprint_v1(data, self.asking)


@dataclass(frozen=True, kw_only=True)
class RlJob(Job):
    measure: ClassVar[str] = "reward"
    is_online: ClassVar[bool] = True
    rl: RlConfig
    model_info: ModelInfo

    @cached_property
    def objective(self) -> Objective:
        return Grpo(self.rl.temperature, self.rl.ratio_clip, self.rl.kl)

    @property
    def samples_per_step(self) -> int:
        return self.order.batch * self.rl.group_size

    @property
    def eval_batch(self) -> int:
        return len(self.held_out[1])

    @property
    def options(self) -> RlConfig:
        resolved = {name: getattr(self.config, name) for name in SHARED - {"threads"}}
        return replace(self.rl, **resolved, reward=_absolute(self.rl.reward), tools=_absolute(self.rl.tools))

    @property
    def summary(self) -> str:
        return f"Read {self.corpus.stats.rows:,} prompts of {self.corpus.stats.tokens:,} tokens."

    @property
    def identity(self) -> dict[str, Any]:
        """A function is known by its name, so that it can be mended before the run resumes."""
        own = {name: getattr(self.rl, name) for name in ("group_size", "max_tokens", "temperature", "ratio_clip", "kl")}
        return super().identity | own | {"reward": Path(self.rl.reward or "").name}


def prepare(rl: RlConfig, config: TrainConfig, tools: list[dict[str, Any]], check: Callable[[Row], object]) -> RlJob:
    """`config` is the trainer's. The other two are as in `PromptSettings`."""

    def opener(config: TrainConfig, folder: Path) -> _Inputs:
        inputs = open_inputs(config, folder)
        model_info = ModelInfo(
            EngineConfig(chat_template=config.chat_template, trust_remote_code=config.trust_remote_code), folder
        )
        model_info.set_date(inputs.reading.today)
        seq_len = min(config.seq_len or _PROMPT_TOKENS + rl.max_tokens, model_info.context)
        as_chat = bool(tools or (rl.chat and model_info.tokenizer.chat_template))
        asking = PromptSettings(model_info, as_chat, config.column_names(), tools, seq_len, rl.max_tokens, check)
        reading = replace(inputs.reading, seq_len=seq_len)
        return _Inputs(inputs.folder, inputs.model_config, inputs.tokenizer, reading, inputs.notes, asking)

    job = prepare_job(config, opener=opener)
    assert isinstance(job.inputs, _Inputs) and job.inputs.asking
    _check_adapter(job)
    resolved = replace(job.config, lr=_default_rate(job) if rl.lr is None else rl.lr)
    rl_job = RlJob(
        resolved, job.inputs, job.model_id, job.corpus, job.eval_corpus, rl=rl, model_info=job.inputs.asking.model_info
    )
    check_utf8(vars(rl_job.options))  # Its paths now include the working folder.
    return rl_job


def _check_adapter(job: Job) -> None:
    lora = adapters(job.config, job.inputs.folder)
    if not (lora and lora.continued):
        return
    obstacle = obstacle_to_merging_each_step(lora(skeleton(job.inputs.model_config, job.config.trust_remote_code)))
    if obstacle:
        raise UserError(
            f"rl cannot continue {job.config.model}: {obstacle}. Merge it with `atoll export ADAPTER --out DIR`, and "
            "give --model that."
        )


def _default_rate(job: Job) -> float:
    model = source.empty_model(job.inputs.model_config, job.config.trust_remote_code)
    rate = max(_RATE_TIMES_PARAMETERS / model.num_parameters(exclude_embeddings=True), _RATES[0])
    return min(float(f"{rate * (_ADAPTERS_FASTER if job.config.lora else 1):.0e}"), _RATES[1])


def _absolute(functions: str | None) -> str | None:
    """So that a run's config means the same from any folder."""
    return str(Path(functions).expanduser().absolute()) if functions and ".py" in functions else functions
