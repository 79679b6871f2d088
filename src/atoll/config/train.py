"""Every option, as typed data. Flags, TOML keys and Python arguments all come from these classes."""

import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tomli_w
from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from atoll.config.options import (
    FORMAT,
    STRICT,
    Count,
    Day,
    Listed,
    NotNegative,
    Positive,
    Size,
    Sources,
    Text,
    column_names,
    flag,
    listed,
    size_bytes,
)
from atoll.config.parts import OBJECTIVES, OPTIMIZERS
from atoll.config.sync_presets import FEDERATED_KINDS, SYNC_PRESETS
from atoll.core.errors import UserError
from atoll.core.urls import refuse_mistyped, refuse_secret

NO_TOKENS = "none"
_RIVALS = (("steps", "epochs"), ("eval_data", "holdout"), ("listen", "join"), ("zero", "shard_degrees"))


if TYPE_CHECKING:
    _SyncName = str
else:
    _SyncName = Literal[("auto", *SYNC_PRESETS)]


@dataclass(frozen=True, kw_only=True, config=STRICT)
class EvalConfig:
    model: Text | None = None
    """A hub NAME or NAME@REVISION, a folder, or a preset with random weights: tiny, small (the default) or medium.
    Also a peft adapter, which training continues."""
    base: Text | None = None
    """The base model of an adapter that --model names. By default, the one in its adapter_config.json."""
    data: Sources | None = None
    """A file, folder, glob or hub data set. Give several to read them all. A preset needs none."""
    columns: Text | None = None
    """Your names for the columns, such as prompt=mr,completion=ref. NAME=- leaves the column NAME out."""
    seq_len: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """The most tokens in a sequence. By default 2048, doubled until every conversation fits, within the model's
    context and the memory; 256 without --data."""
    overlong: Literal["cut", "drop"] = "cut"
    """What happens to a conversation that is longer."""
    chat_template: Text | None = None
    """A chat template to use in place of the model's: a Jinja file, or another model's name or folder."""
    allow_dropped_text: bool = False
    """Keep conversations of which the chat template drops text, such as the words beside a tool call."""
    template_date: Day | None = None
    """The date that the chat template prints, if it prints one, as YYYY-MM-DD. By default, the day the run started."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type to compute in. auto is bfloat16 where the device has it natively."""
    threads: Annotated[int, Field(gt=0, le=4096)] | None = None
    """For each process. By default the cores are shared out."""
    micro_tokens: Count | None = None
    """The most tokens in one forward pass. By default, what is fastest and fits."""
    memory: Size | None = None
    """A ceiling on each process's resident memory, such as 1200MB. By default, what is free."""
    seed: int = 0
    """Decides the order of rows, random weights and dropout."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    json: bool = False
    """Print one JSON object on standard output, and nothing else there."""

    @property
    def memory_bytes(self) -> int | None:
        return size_bytes(self.memory)

    def column_names(self) -> dict[str, str]:
        return column_names(self.columns)


@dataclass(frozen=True, kw_only=True, config=STRICT)
class TrainConfig(EvalConfig):
    out: Text | None = None
    """The run's folder. Run again with the same one to resume. By default, a folder under runs/."""
    steps: Count | None = None
    """How many steps to train for. It may be raised to go on with a finished run."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Or how many passes over the data. The default is one."""
    batch: Annotated[int, Field(gt=0, le=2**20)] = 8
    """Rows per step, in the whole fleet."""
    lr: NotNegative | None = None
    """The peak learning rate. By default 1e-3 from random weights, 2e-4 with LoRA, and otherwise 5e-5; less for zo."""
    warmup: NotNegative = 0.05
    """Steps of rising rate; below 1, a share of all steps."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate then falls, to a tenth."""
    objective: Text = "auto"
    """The loss. auto is sft: the mean cross-entropy of the loss tokens."""
    optimizer: Text = "adamw"
    """adamw, sgd or zo. zo needs forward passes only, and islands then exchange a few numbers a step."""
    zo_epsilon: Annotated[float, Field(ge=1e-7)] | None = None
    """How far zo moves the weights to measure a slope. By default 1e-3, or 1e-2 with LoRA."""
    zo_directions: Annotated[int, Field(gt=0, le=256)] = 1
    """How many directions zo tries in a step, each on its own part of the rows."""
    zo_parallel: Literal["auto", "data", "perturbation"] = "auto"
    """What islands divide under zo: the rows, or in pairs the two signs, and the rows among the pairs."""
    weight_decay: NotNegative = 0.0
    """Decoupled, and on matrices only."""
    clip: NotNegative = 1.0
    """The largest norm of a step's gradient. 0 turns clipping off."""
    dropout: bool = True
    """Apply the dropout in the model's config. Such a model runs one row at a time, so --no-dropout is faster."""
    balance: Literal["global", "island", "none"] = "global"
    """Over which rows a mixture of experts takes its balancing loss: all of a step's, each island's own, or none."""
    lora: Annotated[int, Field(gt=0, le=4096)] | None = None
    """Train adapters of this rank on every linear layer, and leave the weights as they are."""
    lora_alpha: Positive | None = None
    """Twice the rank by default."""
    train_embeddings: bool = False
    """With --lora: train the embeddings and the head too."""
    train_tokens: Listed | None = None
    """With LoRA: the ids of tokens whose rows in the embedding and the head are trained too, such as 2,7, or none.
    By default, an end-of-turn token that the model has not learned. Added tokens always are."""
    add_tokens: Annotated[tuple[Annotated[Text, Field(max_length=1024)], ...], Field(max_length=2**16)] = ()
    """Add these tokens to the tokenizer, resize the embeddings, and train their rows."""
    ladder: Annotated[int, Field(gt=0, le=4096)] | None = None
    """Change the architecture: give this many of the last blocks Ladder residuals, which hide tp's communication."""
    recompute: Literal["auto", "all", "none"] = "auto"
    """Activation checkpointing. auto uses it if the longest row would not fit otherwise."""
    compile: Literal["auto", "always", "never"] = "auto"
    """Compile the pointwise kernels, and use those that measure faster. auto does so for runs over half an hour."""

    layout: Annotated[Text, Field(max_length=256)] | None = None
    """Divide the model among an island's processes, such as fsdp=2,tp=2,pp=2. dp copies it, cp splits long rows, and
    ep divides experts. auto takes the planner's choice."""
    hardware: Text | None = None
    """For plan and --layout auto: a preset such as h100, a TOML file, or a probe's JSON. By default this machine."""
    zero: Literal[1, 2, 3] | None = None
    """What fsdp shards: the optimiser (1), the gradients too (2), or also the weights (3, the default).
    cp and ep shard too, by default 1 unless fsdp is given."""
    shard_degrees: Listed | None = None
    """Or over how many neighbouring processes the weights and the gradients are sharded, such as 2,8."""
    zeropp: Listed | None = None
    """ZeRO++ sends less between machines: all, or some of weights,secondary,gradients. Only secondary is exact."""
    overlap: Literal["auto", "none", "tiles", "halves", "ladder"] = "auto"
    """How tp hides its transfers: T3's tiles, TokenWeave's halves, or the residuals of --ladder."""
    sequence_parallel: bool = True
    """With tp: split the tokens between sublayers too, where the model allows it."""
    pipeline: Literal["1f1b", "interleaved", "zero-bubble", "v-half", "v-min", "breadth-first"] = "zero-bubble"
    """The schedule of pp."""
    pipeline_chunks: Annotated[int, Field(gt=0, le=256)] | None = None
    """For interleaved and breadth-first: the stages on each process. By default 2."""
    micro_batches: Annotated[int, Field(gt=0, le=4096)] | None = None
    """With --layout: the fewest in a step. By default 4 for each process of a pipeline."""
    stages: Listed | None = None
    """How many blocks each stage of pp gets, such as 10,20. By default they follow costs and speeds."""
    spread_vocabulary: bool = False
    """Give every process of pp a slice of the embedding and of the head."""
    cp_method: Literal["auto", "ring", "token-ring", "ulysses", "ulysses-ring"] = "auto"
    """How cp attends within a split row. auto takes what moves the fewest bytes."""
    cp_states: Literal["scan", "gather"] = "scan"
    """How cp passes the states of linear attention: ZeCO's All-Scan, or LASP-2's one gather."""
    split_rows: Literal["needed", "all"] = "needed"
    """Which rows cp splits: those that need it, over as few processes as will do, or all over all."""
    expert_chunks: Annotated[int, Field(gt=0, le=64)] | None = None
    """In how many chunks ep sends tokens. By default it follows from measured times."""
    hot_experts: Annotated[int, Field(ge=0, le=4096)] | None = None
    """The most experts of a layer that ep copies to all its processes. By default half of what one holds."""

    sweep: Annotated[Text, Field(max_length=4096)] | None = None
    """Train several runs in turn on the same islands, such as lr=1e-4,3e-4. The best becomes the run's model."""

    eval_data: Sources | None = None
    """Data to evaluate on, before and after training."""
    holdout: Positive | None = None
    """Hold out this many rows of --data for evaluation, in place of --eval-data; below 1, a share."""
    holdout_split: Literal["sample", "last"] | None = None
    """Which rows --holdout takes: a seeded sample that keeps rows with one prompt together (default), or the last."""
    eval_every: Count | None = None
    """Also evaluate after every so many steps."""
    eval_rows: Count | None = None
    """Evaluate on this many evenly spaced rows only."""
    checkpoint_every: Count | None = None
    """In steps. By default it follows from what a checkpoint costs and how often islands are lost."""
    keep_checkpoints: Count = 2
    """How many of the latest checkpoints are kept. The one with the lowest held-out loss is kept too."""
    store: Text | None = None
    """Also keep checkpoints in this folder or fsspec URL, such as s3://bucket/run, and resume from there."""
    sample: str | None = None
    """At the end, show how the model continues or answers this."""
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the metrics to these trackers."""

    islands: Annotated[int, Field(gt=0, le=256)] = 1
    """How many islands to start on this machine. One that crashes is started again."""
    listen: Text | None = None
    """HOST:PORT on which to accept other islands. Without ATOLL_TOKEN, a token is generated and printed."""
    min_islands: Count | None = None
    """Wait for this many islands before the first step."""
    join: Text | None = None
    """HOST:PORT of any island of a run, which sends the config, model and data. Give several with commas: those of
    one island are paths, and share the traffic."""
    name: Text | None = None
    """This island's name in logs."""
    advertise: Text | None = None
    """With --join: the HOST or HOST:PORT at which other islands can reach this one, or several with commas."""
    failure_timeout: Annotated[float, Field(ge=0.2, le=86400)] = 2.5
    """Seconds of silence after which an island counts as lost. One that only makes no progress gets ten times that."""
    snapshot_every: Count | None = None
    """Keep each island's own weights in the others' memory, as parity, every so many steps. Not used by exact."""
    share: Literal["takeover", "speed", "equal"] = "takeover"
    """How a step's rows are shared: equally, by measured speed, or also taken over from an island that stalls."""
    set_aside: bool = True
    """Let an island that costs the others more than it gives step aside until it has recovered."""
    sync: _SyncName = "auto"
    """How islands keep together. auto measures the link and chooses."""
    sync_every: Count | None = None
    """Steps between exchanges. This and the next options change the preset that --sync names."""
    sync_delay: Annotated[int, Field(ge=0, le=10**6)] | None = None
    """Steps that an exchange has to arrive in."""
    sync_codec: Literal["fp32", "bf16", "int8", "e3m0", "sign", "topk", "mask", "lowrank"] | None = None
    """How a message is coded."""
    sync_feedback: Literal["none", "plain", "ef21", "econtrol"] | None = None
    """How later messages make up for what the codec missed."""
    sync_rank: Annotated[int, Field(gt=0, le=4096)] | None = None
    """For lowrank and powersgd."""
    sync_bits: Literal[1, 2, 4, 8, 16] | None = None
    """For lowrank, and for topk, which also takes 16."""
    sync_density: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of the values that topk and mask keep."""
    sync_fragments: Annotated[int, Field(gt=0, le=4096)] | None = None
    """For streaming: into how many parts the model is cut, which are exchanged in turn."""
    outer_lr: Positive | None = None
    """The rate at which the islands' mean change is applied."""
    outer_momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Its momentum. For ef, ef21 and econtrol, that of the running mean of gradients which they code."""
    stragglers: Annotated[int, Field(gt=0, le=4096)] | None = None
    """How many late islands a gradient code bears: in each round for coded, in each --window for the others."""
    burst: Annotated[int, Field(gt=0, le=64)] | None = None
    """For sr-sgc and m-sgc: for how many rounds an island may stay late."""
    window: Annotated[int, Field(ge=2, le=64)] | None = None
    """For sr-sgc and m-sgc, in rounds. By default one more than --burst."""
    grace: Annotated[float, Field(ge=0, le=1000)] | None = None
    """For sr-sgc and m-sgc: an island is late once a round has lasted 1 + grace times the fastest island's time."""
    delay_profile: Text | None = None
    """An earlier run's folder. --stragglers, --burst, --window and --grace are fitted to its stalls, unless given."""
    round_seconds: Annotated[float, Field(ge=0.001, le=1e6)] | None = None
    """For fedfix. By default a round follows the median site's time."""
    site_weight: Annotated[float, Field(ge=1e-9, le=1e15)] = 1.0
    """In a federated run, how much this site's data counts beside the others'."""

    @model_validator(mode="after")
    def _check_combinations(self) -> "TrainConfig":
        OPTIMIZERS.check(self.optimizer, "zo")
        OBJECTIVES.check(self.objective, "auto")
        for first, second in _RIVALS:
            if getattr(self, first) is not None and getattr(self, second) is not None:
                raise UserError(f"Give {flag(first)} or {flag(second)}, not both.")
        for option, needed in (("lora_alpha", "lora"), ("train_embeddings", "lora"), ("advertise", "join")):
            if getattr(self, option) and not getattr(self, needed):
                raise UserError(f"{flag(option)} has no meaning without {flag(needed)}.")
        if self.optimizer == "zo" and self.dtype == "auto":  # bf16 would round much of a perturbation away.
            object.__setattr__(self, "dtype", "float32")
        if self.memory and self.compile == "always":
            raise UserError("--compile always starts compilers that --memory cannot bound. Leave one of them out.")
        if self.sync == "cellm" and not (self.lora or self.join):
            raise UserError("--sync cellm exchanges adapters. Add --lora, as in --lora 16.")
        if (self.min_islands or 1) > self.islands and not (self.listen or self.join):
            raise UserError(f"--min-islands {self.min_islands} would wait for ever. Add --listen HOST:PORT.")
        if not re.fullmatch(rf"{NO_TOKENS}|\d{{1,9}}(,\d{{1,9}})*", self.train_tokens or NO_TOKENS, re.ASCII):
            raise UserError(f"--train-tokens {self.train_tokens} must be token ids, such as 2,7, or {NO_TOKENS}.")
        self._check_urls()
        return self

    def _check_urls(self) -> None:
        for option, value in vars(self).items():
            if isinstance(value, str | tuple) and option not in ("sample", "chat_template"):
                for text in listed(value):
                    refuse_secret(flag(option), text)
        refuse_mistyped("--store", self.store or "")
        if "://" in (self.out or ""):
            raise UserError(
                f"--out is a folder on this machine. To keep checkpoints at {self.out}, give it to --store."
            )
        refuse_mistyped("--out", self.out or "")

    @property
    def train_token_ids(self) -> tuple[int, ...]:
        listed = self.train_tokens or NO_TOKENS
        return () if listed == NO_TOKENS else tuple(map(int, listed.split(",")))

    @property
    def is_federated(self) -> bool:
        return self.sync != "auto" and SYNC_PRESETS[self.sync]["kind"] in FEDERATED_KINDS

    @property
    def first_islands(self) -> int:
        """How many take the first step."""
        return max(self.islands, self.min_islands or 1)


def override(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change also removes the option that it is an alternative to, as --steps does a file's epochs."""
    rivals = {a if changes.get(b) is not None else None for pair in _RIVALS for a, b in (pair, pair[::-1])}
    return {**{key: value for key, value in values.items() if key not in rivals}, **changes}


def as_toml(config: Any) -> str:
    values = {key: value for key, value in dataclasses.asdict(config).items() if value is not None}
    return tomli_w.dumps({"format": FORMAT, **values})
