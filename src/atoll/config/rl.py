"""The options of `rl`."""

from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from atoll.config.options import STRICT, Count, Day, NotNegative, Positive, Sources, Text, flag, make
from atoll.config.train import NO_TOKENS, TrainConfig
from atoll.core.errors import UserError

_OF_THE_WORKERS = ("islands", "listen", "min_islands", "join", "layout", "failure_timeout")
_MAX_ANSWERS = 2**20


@dataclass(frozen=True, kw_only=True, config=STRICT)
class RlConfig:
    model: Text | None = None
    """A hub NAME or NAME@REVISION, a folder, or a preset with random weights: tiny, small (the default) or medium.
    Also a peft adapter, which training continues."""
    base: Text | None = None
    """The base model of an adapter that --model names. By default, the one in its adapter_config.json."""
    data: Sources | None = None
    """A file, folder, glob or hub data set whose rows have `prompt` or `messages`. Give several to read them all."""
    reward: Text | None = None
    """FILE.py:FUNCTION, which takes the completion and the row and returns a number. Or exact, or numeric."""
    out: Text | None = None
    """The run's folder. Run again with the same one to resume. By default, a folder under runs/."""
    columns: Text | None = None
    """Your names for the columns, such as prompt=problem,answer=solution."""
    chat_template: Text | None = None
    """A chat template to use in place of the model's: a Jinja file, or another model's name or folder."""
    template_date: Day | None = None
    """The date that the chat template prints, if it prints one, as YYYY-MM-DD. By default, the day the run started."""
    chat: bool = True
    """Put each `prompt` to the model as a user's turn, if it has a chat template. With --no-chat it continues."""

    steps: Count | None = None
    """How many steps to train for. It may be raised to go on with a finished run."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Or how many passes over the prompts. The default is one."""
    batch: Annotated[int, Field(gt=0, le=2**16)] = 8
    """Prompts per step."""
    group_size: Annotated[int, Field(ge=2, le=1024)] = 8
    """Answers to each prompt, which are compared with each other."""
    max_tokens: Annotated[int, Field(gt=0, le=2**22)] = 256
    """The most tokens in an answer, with what its tools return."""
    seq_len: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """The most tokens in a prompt and its answer. By default 2048 more than --max-tokens, or the model's limit."""
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    """Of the answers that are trained on."""
    staleness: Annotated[int, Field(ge=0, le=64)] | None = None
    """How many updates an answer's weights may lag. 0 is on-policy. By default 1 with workers, and otherwise 0."""
    stream: bool = True
    """Train on each group as soon as it is scored. With --no-stream, generating and training take turns."""
    ratio_clip: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """A token gets no push beyond this change from the probability with which it was drawn."""
    kl: NotNegative = 0.0
    """The weight of a penalty for moving away from the model that the run began with."""

    tools: Text | None = None
    """FILE.py, whose public functions the model may call, or FILE.py:FIRST,SECOND for some of them."""
    max_turns: Annotated[int, Field(gt=0, le=1024)] = 10
    """With --tools: the most turns of the model in an answer."""
    call_timeout: Annotated[float, Field(gt=0, le=86400)] = 20.0
    """Seconds after which a call of the reward or of a tool is ended."""
    call_processes: Annotated[int, Field(gt=0, le=1024)] = 16
    """The most such calls at once. Processes for them are started only as they are needed."""

    lr: NotNegative | None = None
    """The learning rate. By default it follows from the model's size: 9e-6 at 135M, and ten times that with LoRA."""
    warmup: NotNegative = 0.0
    """Steps of rising rate; below 1, a share of all steps."""
    schedule: Literal["cosine", "linear", "constant"] = "constant"
    """How the rate then falls, to a tenth."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """sgd keeps no state, and needs a far higher --lr."""
    weight_decay: NotNegative = 0.0
    """Decoupled, and on matrices only."""
    clip: NotNegative = 1.0
    """The largest norm of a step's gradient. 0 turns clipping off."""
    lora: Annotated[int, Field(gt=0, le=4096)] | None = None
    """Train adapters of this rank on every linear layer, and leave the weights as they are."""
    lora_alpha: Positive | None = None
    """Twice the rank by default."""
    train_embeddings: bool = False
    """With --lora: train the embeddings and the head too."""
    seed: int = 0
    """Decides the order of prompts, the answers and random weights."""

    eval_data: Sources | None = None
    """Prompts on which to measure the reward, before and after training."""
    holdout: Positive | None = None
    """Hold out this many rows of --data for evaluation, in place of --eval-data; below 1, a share."""
    holdout_split: Literal["sample", "last"] | None = None
    """Which rows --holdout takes: a seeded sample that keeps rows with one prompt together (default), or the last."""
    eval_every: Count | None = None
    """Also evaluate after every so many steps."""
    eval_rows: Count | None = None
    """Evaluate on this many evenly spaced rows only."""
    checkpoint_every: Count | None = None
    """In steps. By default it follows from what a checkpoint costs."""
    keep_checkpoints: Count = 2
    """How many of the latest checkpoints are kept. The one with the highest held-out reward is kept too."""
    store: Text | None = None
    """Also keep checkpoints in this folder or fsspec URL, and resume from there."""
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the metrics to these trackers."""

    islands: Annotated[int, Field(gt=0, le=256)] = 1
    """Processes on this machine: one trains, and the others are workers, which write the answers."""
    listen: Text | None = None
    """HOST:PORT on which to accept workers. Without ATOLL_TOKEN, a token is generated and printed."""
    min_islands: Count | None = None
    """Wait for this many before the first step, counting the trainer."""
    join: Text | None = None
    """HOST:PORT of a run to write answers for, which sends the model."""
    name: Text | None = None
    """This process's name in logs and findings."""
    layout: Annotated[Text, Field(max_length=256)] | None = None
    """With --join: divide this worker's model among processes, such as tp=2,pp=2."""
    weight_coding: Literal["auto", "fp32", "bf16", "int8", "e3m0", "sign"] = "auto"
    """How changes of the weights travel to a worker. auto takes the finest that its link has time for."""
    max_running: Annotated[int, Field(gt=0, le=4096)] | None = None
    """The most answers that this machine's workers each write at once. By default 32 on a CPU, and otherwise 256."""
    failure_timeout: Annotated[float, Field(ge=0.2, le=86400)] = 10.0
    """Seconds of silence after which a worker counts as lost."""

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type to compute in. auto is bfloat16 where the device has it natively."""
    kernels: Literal["auto", "native", "torch"] = "auto"
    """Of the engine. auto uses atoll's own on a CPU, if a C compiler is there to build them."""
    threads: Annotated[int, Field(gt=0, le=4096)] | None = None
    """For each process. By default the cores are shared out."""
    micro_tokens: Count | None = None
    """The most tokens in one of the trainer's passes. By default, what is fastest and fits."""
    recompute: Literal["auto", "all", "none"] = "auto"
    """Activation checkpointing. auto uses it if the longest row would not fit otherwise."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    json: bool = False
    """Print one JSON object on standard output, and nothing else there."""

    @model_validator(mode="after")
    def _check_combinations(self) -> "RlConfig":
        self.for_trainer()
        if self.join:
            for name in ("listen", "min_islands", "data", "reward", "tools"):
                if getattr(self, name):
                    raise UserError(f"{flag(name)} is the trainer's to set. Leave it out with --join.")
            if self.islands > 1:
                raise UserError("A joiner is one worker. Leave out --islands, and start a joiner for each.")
        elif self.layout:
            raise UserError("In rl, --layout divides a worker that has --join. The trainer is one process.")
        if (self.min_islands or 1) > self.islands and not self.listen:
            raise UserError(f"--min-islands {self.min_islands} would wait for ever. Add --listen HOST:PORT.")
        if self.staleness and not self.stream:
            raise UserError("--no-stream takes turns, so no answer is stale. Leave out --staleness.")
        if self.batch * self.group_size * (1 + self.lag) > _MAX_ANSWERS:
            raise UserError(f"More than {_MAX_ANSWERS:,} answers would be under way. Lower --batch or --group-size.")
        return self

    @property
    def lag(self) -> int:
        """The staleness, with its default."""
        has_workers = self.islands > 1 or bool(self.listen)
        return int(has_workers and self.stream) if self.staleness is None else self.staleness

    def for_trainer(self, **changes: Any) -> TrainConfig:
        """The trainer is a run's only island. Dropout would make it another policy than the one that answered."""
        own = {name: getattr(self, name) for name in SHARED}
        # A stop token that the model has not learned is never sampled, so its rows would get no reward.
        own["train_tokens"] = NO_TOKENS
        return make(TrainConfig, own | {"dropout": False, "balance": "none", "sync": "exact"} | changes)


SHARED = ({f.name for f in fields(RlConfig)} & {f.name for f in fields(TrainConfig)}) - set(_OF_THE_WORKERS)
"""The options that mean to the trainer what they do in `train`."""
