"""The options of `rl`."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from atoll.config import combinations, sections
from atoll.config.layout import Degrees
from atoll.config.options import STRICT, Count, NotNegative, Seconds, Size, SmallCount, Sources, Text, listed, make
from atoll.config.pool import TrainingPoolOptions
from atoll.config.rendezvous import fill_in_relay_role
from atoll.config.scopes import ForWorkers, Scope, option_names, options_marked
from atoll.config.sections import NO_TOKENS, IslandCount, LayoutText, Schedule, SeqLen
from atoll.config.stored_order import RL_ORDER
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError

_MAX_ROLLOUTS = 2**20
_CLIP_RANGES = {"grpo": (0.2, 0.2), "dapo": (0.2, 0.28), "dr_grpo": (0.2, 0.2), "gspo": (3e-4, 4e-4)}
"""How far below and above 1 each loss's paper clips the ratio."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    title: ClassVar[str] = "Rollouts and GRPO"

    reward: Sources | None = None
    """One or several reward functions, whose values are added: exact, numeric, or FILE.py:FUNCTION. A function takes
    the completion and the data's row and returns a number, or else has the signature that TRL's GRPOTrainer calls."""
    reward_weights: tuple[Annotated[float, Field(ge=-1e6, le=1e6)], ...] | None = None
    """Weight of each --reward in the sum, in their order. By default, all are 1."""
    loss: Literal["grpo", "dapo", "dr_grpo", "gspo"] | None = None
    """Policy loss. grpo (the default) averages over the step's tokens. dapo adds a higher upper clipping bound
    (clip-higher). dr_grpo divides by neither the rewards' standard deviation nor the number of tokens. gspo has one
    importance ratio for each whole rollout."""
    chat: bool = True
    """Put each `prompt` to the model as a user's turn, if it has a chat template. With --no-chat, the model continues
    the prompt as text."""
    group_size: Annotated[int, Field(ge=2, le=1024)] = 8
    """Rollouts for each prompt. Their rewards are compared with each other."""
    max_tokens: Annotated[int, Field(gt=0, le=2**22)] = 256
    """Maximum length of a completion in tokens, including what its tools return."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """Sampling temperature of the rollouts that are trained on."""
    staleness: Annotated[int, Field(ge=0, le=64)] | None = None
    """Optimizer steps by which a rollout's weights may lag. 0 is on-policy. By default 1 with workers, and otherwise
    0."""
    stream: bool = True
    """Train on each group of rollouts as soon as it has its rewards. With --no-stream, generation and training take
    turns."""
    ratio_clip: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Clipping range (epsilon) of the ratio between a token's probability and the one with which it was sampled. By
    default 0.2, and 0.0003 with --loss gspo."""
    ratio_clip_high: Annotated[float, Field(gt=0, le=100)] | None = None
    """Clipping range above 1. By default it is --ratio-clip, times 1.4 with --loss dapo and 4/3 with gspo."""
    kl: NotNegative = 0.0
    """Coefficient (beta) of the KL penalty toward the model that the run began with."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolOptions:
    title: ClassVar[str] = "Tools and reward calls"

    tools: Text | None = None
    """Tools that the model may call: FILE.py for all its public functions, or FILE.py:FIRST,SECOND for some."""
    max_turns: Annotated[int, Field(gt=0, le=1024)] = 10
    """With --tools, the most turns of the model in a rollout."""
    call_timeout: Annotated[float, Field(gt=0, le=86400)] = 20.0
    """Seconds after which a call of the reward function or of a tool is ended."""
    call_processes: Annotated[int, Field(gt=0, le=1024)] = 16
    """The most reward and tool calls that run at once. Their processes are started as they are needed."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RolloutWorkerOptions:
    """Where `train` has islands that all train, `rl` has trainers, and workers that generate."""

    title: ClassVar[str] = "Trainers and rollout workers"

    trainers: IslandCount = 1
    """Data-parallel trainer islands on this machine. They share each step's prompts and exchange exact gradients. One
    that crashes is started again."""
    islands: ForWorkers[IslandCount] = 1
    """Trainers and rollout workers on this machine. --trainers of them train, and the others generate rollouts. By
    default there are only the trainers, which generate their own."""
    listen: ForWorkers[Text | None] = None
    """HOST:PORT on which to accept rollout workers. Without ATOLL_TOKEN, a token is generated and printed."""
    min_islands: ForWorkers[Count | None] = None
    """Processes to wait for before the first step, counting the trainer."""
    join: ForWorkers[Text | None] = None
    """HOST:PORT of a run to generate rollouts for, which sends the model. lan finds the run on the local network."""
    relay: ForWorkers[Text | None] = None
    """HOST:PORT of an `atoll relay`, through which workers connect that cannot reach the trainer. Without --listen,
    --model, --data or --min-islands, this machine is a worker for the run that has its ATOLL_TOKEN."""
    name: Text | None = None
    """This process's name in logs and findings."""
    layout: ForWorkers[LayoutText | None] = None
    """Parallel layout of each trainer, such as fsdp=2,tp=2, as in train. With --join, that of this worker: tp and
    pp, or else cp."""
    weight_coding: Literal["auto", "fp32", "bf16", "int8", "e3m0", "sign"] = "auto"
    """Compression of the weight updates that a worker gets. auto takes the most precise that its link has time for."""
    max_running: SmallCount | None = None
    """The most rollouts that each of this machine's workers generates at once. By default 32 on a CPU, and otherwise
    256."""
    failure_timeout: ForWorkers[Seconds] = 10.0
    """Seconds of silence after which a worker or a trainer counts as lost."""


@dataclass(frozen=True, kw_only=True, config=STRICT)
class RlConfig(
    sections.TrackerOptions,
    sections.KernelOptions,
    sections.MemoryOptions,
    sections.RecomputeOptions,
    TrainingPoolOptions,
    RolloutWorkerOptions,
    sections.HubOptions,
    sections.CheckpointOptions,
    sections.EvaluationOptions,
    sections.LoraOptions,
    sections.OptimizerOptions,
    sections.ScheduleOptions,
    ToolOptions,
    RolloutOptions,
    sections.RunOptions,
    sections.DataOptions,
    sections.QuantizationOptions,
):
    """The options of `atoll rl`. Those below have another default or meaning than in `train`."""

    stored_order: ClassVar[str] = RL_ORDER
    refusals: ClassVar[tuple[combinations.Refusal, ...]] = combinations.RL

    data: Sources | None = None
    """One or several files, folders, globs or hub data sets whose rows have `prompt` or `messages`."""
    columns: Text | None = None
    """Column mapping, such as prompt=problem,answer=solution."""
    seq_len: SeqLen | None = None
    """Maximum length of a prompt and its completion in tokens. By default 2048 more than --max-tokens, within the
    model's context length."""
    batch: Annotated[int, Field(gt=0, le=2**16)] = 8
    """Batch size in prompts. An optimizer step has --group-size rollouts for each."""
    lr: NotNegative | None = None
    """Peak learning rate. By default 1000 divided by the number of parameters outside the embeddings (9e-6 at 135M),
    from 1e-6 to 1e-2, and ten times that with LoRA."""
    warmup: NotNegative = 0.0
    schedule: Schedule = "constant"
    optimizer: Text = "adamw"
    """Optimizer: adamw, adamw8bit, muon, sgd, or a plug-in in ATOLL_PLUGINS. sgd keeps no state, and needs a far
    higher --lr."""
    eval_data: Sources | None = None
    """Validation prompts, on which the reward is measured before and after training."""
    memory: Size | None = None
    """Limit on each process's resident memory, such as 1200MB. A trainer offloads what does not fit to disk, and
    leaves generation to a worker, whose weights must fit. By default, the free memory."""
    pool: bool = False
    """Split the training state into pipeline stages over this machine and those that --join it. They then are trainers,
    not rollout workers, and run the same command with --join in place of --listen."""

    @model_validator(mode="after")
    def _check_rl(self) -> "RlConfig":
        fill_in_relay_role(self)
        combinations.check(self.refusals, self)
        if self.ratio_clip is None:
            object.__setattr__(self, "ratio_clip", self.clip_range[0])
        num_rewards = len(listed(self.reward))
        if len(self.weights_of_rewards) != num_rewards:
            raise UserError(
                f"--reward-weights has {len(self.weights_of_rewards)} numbers, but --reward has {num_rewards} "
                "functions. Give one weight for each, as in --reward A B --reward-weights 1 0.5."
            )
        self.for_trainer()
        Degrees.parse(self.layout)
        if 1 < self.islands < self.trainers:
            raise UserError(
                f"--islands {self.islands} is less than --trainers {self.trainers}. It counts the trainers and their "
                "workers, so raise it or leave it out."
            )
        if (self.min_islands or 1) > max(self.islands, self.trainers) and not (self.listen or self.joins_pool):
            raise UserError(f"--min-islands {self.min_islands} would wait for ever. Add --listen HOST:PORT.")
        if self.batch * self.group_size * (1 + self.lag) > _MAX_ROLLOUTS:
            raise UserError(f"More than {_MAX_ROLLOUTS:,} rollouts would be under way. Lower --batch or --group-size.")
        return self

    @property
    def clip_range(self) -> tuple[float, float]:
        """How far below and above 1 the ratio is clipped."""
        default_low, default_high = _CLIP_RANGES[self.loss or "grpo"]
        low = self.ratio_clip or default_low
        scaled_high = low if default_high == default_low else round(low * default_high / default_low, 12)
        return low, self.ratio_clip_high or scaled_high

    @property
    def weights_of_rewards(self) -> tuple[float, ...]:
        return self.reward_weights or (1.0,) * len(listed(self.reward))

    @property
    def accepts_workers(self) -> bool:
        return bool(self.listen) and not self.pool

    @property
    def joins_pool(self) -> bool:
        return bool(self.join) and self.pool

    @property
    def is_worker(self) -> bool:
        return bool(self.join) and not self.pool

    @property
    def lag(self) -> int:
        """The staleness, with its default."""
        if self.staleness is not None:
            return self.staleness
        has_workers = self.islands > self.trainers or self.accepts_workers
        return 1 if has_workers and self.stream else 0

    @property
    def num_workers(self) -> int:
        """How many rollout workers the command starts on this machine."""
        asked = max(self.islands - self.trainers, 0)
        # An engine needs a ceiling of its own, so under --memory no trainer generates.
        return max(asked, self.trainers) if self.memory and not self.accepts_workers else asked

    @property
    def min_workers(self) -> int:
        """With --listen, how many workers the first step waits for."""
        if self.pool:
            return 0
        return max((self.min_islands or 1) - self.trainers, 1 if self.memory else 0)

    @property
    def num_trainer_processes(self) -> int:
        return self.trainers * Degrees.parse(self.layout).size

    @property
    def num_processes(self) -> int:
        return self.num_trainer_processes + self.num_workers

    def workers_of(self, trainer: int) -> range:
        """The indices of the local workers that generate for the trainer with this index."""
        return range(self.num_workers * trainer // self.trainers, self.num_workers * (trainer + 1) // self.trainers)

    def for_trainer(self, **changes: Any) -> TrainConfig:
        """The trainers are the run's islands. Dropout would make them another policy than the one that was sampled."""
        own = {name: getattr(self, name) for name in TRAINER_OPTIONS}
        own["islands"] = self.trainers
        own["layout"] = None if self.is_worker else self.layout
        if self.pool:
            own |= {option: getattr(self, option) for option in ("listen", "join", "relay", "min_islands")}
        if self.trainers > 1 or self.layout or self.pool:
            own["failure_timeout"] = self.failure_timeout
        if self.trainers > 1 or self.pool:
            # A trainer must know its share of later steps, since their rollouts may start early.
            own |= {"share": "equal", "set_aside": False}
        # A stop token that the model has not learned is never sampled, so its rows would get no reward.
        own["train_tokens"] = NO_TOKENS
        return make(TrainConfig, own | {"dropout": False, "balance": "none", "sync": "exact"} | changes)


_WORKER_OPTIONS = options_marked(RlConfig, Scope.ROLLOUT_WORKERS)
TRAINER_OPTIONS = set(option_names(RlConfig)).intersection(option_names(TrainConfig)).difference(_WORKER_OPTIONS)
"""The options that mean to the trainer what they do in `train`."""
