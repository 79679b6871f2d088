"""The sections of options that verbs share. A verb's config inherits from its sections, so its options stay flat.

An option's docstring is its text in `--help` and in the manual, under the section's `title`. Run `make docs` after
changing one. A subclass holds the options of a section that fewer verbs take.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from atoll.config.lora_targets import TargetNames
from atoll.config.metrics import Metrics
from atoll.config.mix import Weights
from atoll.config.options import (
    Count,
    Day,
    Listed,
    NotNegative,
    Positive,
    Seconds,
    Size,
    SmallCount,
    Sources,
    Text,
    column_names,
    size_bytes,
)
from atoll.config.repo_name import RepoName
from atoll.config.scopes import FleetWide, ForCp, ForEp, ForFsdp, ForPp, ForTp, FromServer, PerSite, Recipe
from atoll.config.sync_presets import FEDERATED_KINDS, SYNC_PRESETS

NO_TOKENS = "none"
"""The value of `--train-tokens` that names no token."""
OPTIMIZER_DEFAULTS = {"adam_beta1": 0.9, "adam_beta2": 0.95, "adam_epsilon": 1e-8, "muon_momentum": 0.95}
"""What these options stand for when they are not given."""

SeqLen = Annotated[int, Field(ge=2, le=2**24)]
BatchSize = Annotated[int, Field(gt=0, le=2**20)]
IslandCount = Annotated[int, Field(gt=0, le=256)]
LayoutText = Annotated[Text, Field(max_length=256)]
Overlong = Literal["cut", "drop"]
Recomputation = Literal["auto", "all", "none"]
Schedule = Literal["cosine", "linear", "constant"]
DecayRate = Annotated[float, Field(ge=0, lt=1)]

if TYPE_CHECKING:
    SyncName = str
else:
    SyncName = Literal[("auto", *SYNC_PRESETS)]


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    title: ClassVar[str] = "Model"

    model: FleetWide[Text | None] = None
    """Model to load: a hub NAME or NAME@REVISION, a folder, a peft adapter (which training continues), or a preset
    with random weights: tiny, small (the default) or medium."""
    base: FleetWide[Text | None] = None
    """Base model of the adapter that --model names. By default, the one in its adapter_config.json."""
    chat_template: FleetWide[Text | None] = None
    """Chat template to use in place of the model's: a Jinja file, or another model's name or folder."""
    seed: Recipe[FromServer[int]] = 0
    """Random seed for the order of the data, random weights, dropout and sampling."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""


@dataclass(frozen=True, kw_only=True)
class QuantizationOptions(ModelOptions):
    quantize: FleetWide[FromServer[Literal["int8", "int4"] | None]] = None
    """Quantize the weights, which changes the model's outputs. int4 is calibrated once, and kept in the cache. In
    training it needs --lora, and is QLoRA."""
    calibrate: FleetWide[Sources | None] = None
    """Text or conversations that int4 is calibrated on, or none to round without calibration. By default, the
    training data if there is any."""
    calibrate_tokens: FleetWide[Count | None] = None
    """Number of tokens to calibrate on. More take longer, and bring the model closer to the unquantized one."""
    quantize_size: FleetWide[Size | None] = None
    """Size that the int4 weights must fit, such as 95MB. Each matrix's precision is chosen by its error per byte."""


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    title: ClassVar[str] = "Data"

    data: PerSite[Sources | None] = None
    """One or several files, folders, globs or hub data sets. A preset model defaults to Python's documentation."""
    columns: PerSite[Text | None] = None
    """Column mapping, such as prompt=mr,completion=ref. NAME=- leaves the column NAME out. In train and eval, a source
    may have its own instead, as in --data a.csv::prompt=mr,completion=ref."""
    seq_len: Recipe[SeqLen | None] = None
    """Maximum sequence length in tokens. By default 2048, doubled until every conversation fits, within the model's
    context length and the memory; 256 without --data."""
    template_date: FleetWide[Day | None] = None
    """Date that the chat template prints, if it prints one, as YYYY-MM-DD. By default, the day the run started."""

    def column_names(self) -> dict[str, str]:
        return column_names(self.columns)


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(DataOptions):
    """For data that holds the completions too."""

    overlong: FleetWide[Overlong] = "cut"
    """Whether a conversation that is longer than --seq-len is truncated or dropped."""
    allow_dropped_text: FleetWide[bool] = False
    """Keep conversations of which the chat template drops text, such as the words beside a tool call."""


@dataclass(frozen=True, kw_only=True)
class MixOptions(CorpusOptions):
    data_weights: PerSite[Weights | None] = None
    """Shares of the samples that the sources of --data give, such as 3,1 or 0.75,0.25. By default, each source has the
    share of its size."""


@dataclass(frozen=True, kw_only=True)
class ComputeOptions:
    title: ClassVar[str] = "Compute and memory"

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Device to compute on. auto is the GPU if torch finds one, and otherwise the CPU."""
    dtype: FromServer[Literal["auto", "float32", "bfloat16", "float16"]] = "auto"
    """Precision to compute in. auto is bfloat16 where the device supports it natively, float16 on older NVIDIA GPUs,
    and otherwise float32. Training in float16 uses dynamic loss scaling."""
    threads: SmallCount | None = None
    """CPU threads for each process. By default, the processes share out the cores."""


@dataclass(frozen=True, kw_only=True)
class MemoryOptions(ComputeOptions):
    memory: Size | None = None
    """Limit on each process's resident memory, such as 1200MB. What does not fit is offloaded to disk. By default,
    the free memory."""

    @property
    def memory_bytes(self) -> int | None:
        return size_bytes(self.memory)


@dataclass(frozen=True, kw_only=True)
class MicroBatchOptions(ComputeOptions):
    micro_tokens: Count | None = None
    """Micro-batch size: the most tokens in one forward pass. A larger batch is split, with gradient accumulation in
    training. By default, the fastest size that fits."""


@dataclass(frozen=True, kw_only=True)
class RecomputeOptions(MicroBatchOptions):
    recompute: Recomputation = "auto"
    """Activation (gradient) checkpointing. auto uses it if the longest sequence would not fit otherwise."""


@dataclass(frozen=True, kw_only=True)
class CompileOptions(ComputeOptions):
    compile: Literal["auto", "always", "never"] = "auto"
    """Compile the pointwise kernels with torch.compile, and use those that measure faster. auto compiles for runs of
    over half an hour."""


@dataclass(frozen=True, kw_only=True)
class KernelOptions(ComputeOptions):
    kernels: Literal["auto", "native", "torch"] = "auto"
    """Kernels of the inference engine, and of quantized weights, adamw8bit and a CPU's attention in training. auto uses
    atoll's own where it can: C kernels on a CPU with a C compiler, or Triton kernels and CUDA graphs on an NVIDIA GPU
    of sm_80 (A100, RTX 30) or later. The C kernels multiply quantized weights in int8, and torch dequantizes them,
    which is exact."""


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    title: ClassVar[str] = "Output"

    json: bool = False
    """Print one JSON object on standard output, and nothing else there."""


@dataclass(frozen=True, kw_only=True)
class TrackerOptions(OutputOptions):
    report_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Experiment trackers that also get the metrics."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    title: ClassVar[str] = "Run"

    out: Text | None = None
    """Output folder of the run. Run again with the same one to resume. By default, a folder under runs/ that is named
    after the run."""
    steps: FleetWide[Count | None] = None
    """Number of optimizer steps, in place of --epochs. Raise it to go on with a finished run."""
    epochs: FleetWide[Annotated[float, Field(gt=0, le=1e6)] | None] = None
    """Number of epochs, in place of --steps. By default one."""
    batch: Recipe[BatchSize] = 8
    """Global batch size: the samples in one optimizer step, over all devices. Gradient accumulation is automatic."""


@dataclass(frozen=True, kw_only=True)
class SweepOptions(RunOptions):
    sweep: FleetWide[Annotated[Text, Field(max_length=4096)] | None] = None
    """Hyperparameter sweep, such as lr=1e-4,3e-4. Its runs take steps in turn on the same islands, and the best
    becomes the run's model."""


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    title: ClassVar[str] = "Optimizer and learning rate"

    lr: Recipe[NotNegative | None] = None
    """Peak learning rate. By default 1e-3 from random weights, 2e-4 with LoRA, and otherwise 5e-5. --optimizer zo has
    lower defaults."""
    warmup: Recipe[NotNegative] = 0.05
    """Warm-up steps of the learning rate. A value below 1 is a fraction of all steps."""
    schedule: Recipe[Schedule] = "cosine"
    """Learning rate schedule after the warm-up. cosine and linear decay to --min-lr."""
    min_lr: FleetWide[NotNegative | None] = None
    """Learning rate at the end of a cosine or linear --schedule. By default a tenth of --lr."""


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    title: ClassVar[str] = "Optimizer and learning rate"

    optimizer: Recipe[Text] = "adamw"
    """Optimizer: adamw, adamw8bit, muon, sgd, zo, or a plug-in in ATOLL_PLUGINS. adamw8bit keeps a quarter of AdamW's
    state. muon orthogonalizes the updates of hidden matrices. zo (zeroth order) needs only forward passes, and islands
    then exchange a few numbers a step."""
    adam_beta1: FleetWide[DecayRate | None] = None
    """Decay rate of AdamW's first moment. By default 0.9."""
    adam_beta2: FleetWide[DecayRate | None] = None
    """Decay rate of AdamW's second moment. By default 0.95."""
    adam_epsilon: FleetWide[Annotated[float, Field(ge=1e-20, le=1)] | None] = None
    """Added to the denominator of AdamW's update. By default 1e-8."""
    muon_momentum: FleetWide[DecayRate | None] = None
    """Nesterov momentum of --optimizer muon. By default 0.95."""
    weight_decay: Recipe[NotNegative] = 0.0
    """Decoupled weight decay, applied to matrices only."""
    clip: Recipe[NotNegative] = 1.0
    """Maximum gradient norm. 0 turns gradient clipping off."""


@dataclass(frozen=True, kw_only=True)
class ZerothOrderOptions(OptimizerOptions):
    zo_epsilon: FleetWide[Annotated[float, Field(ge=1e-7)] | None] = None
    """Size of the weight perturbation of --optimizer zo. By default 1e-3, or 1e-2 with LoRA."""
    zo_directions: FleetWide[Annotated[int, Field(gt=0, le=256)]] = 1
    """Random directions that --optimizer zo tries in a step, each on its own part of the batch."""
    zo_parallel: FleetWide[Literal["auto", "data", "perturbation"]] = "auto"
    """What islands divide under --optimizer zo. data divides the batch. perturbation gives the two signs to a pair of
    islands, and divides the batch among the pairs."""


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions:
    title: ClassVar[str] = "Loss"

    objective: FleetWide[Text] = "auto"
    """Objective: sft (cross-entropy); dpo, orpo or simpo for preference pairs; kto for responses with labels; or a
    plug-in in ATOLL_PLUGINS. auto chooses sft, dpo or kto from the data's columns."""
    beta: FleetWide[Positive | None] = None
    """Beta of a preference objective. A higher one keeps dpo and kto nearer to the reference model. In simpo it scales
    the rewards, and in orpo it weighs the odds-ratio term. By default 2 for simpo, and otherwise 0.1."""
    simpo_gamma: FleetWide[NotNegative | None] = None
    """Target reward margin of --objective simpo. By default 0.5."""
    desirable_weight: FleetWide[Positive | None] = None
    """Weight of the desirable responses' loss under --objective kto. By default 1."""
    undesirable_weight: FleetWide[Positive | None] = None
    """Weight of the undesirable responses' loss under --objective kto. By default 1."""
    reference: Text | None = None
    """In eval, the reference model of dpo and kto. By default, the model that the run began with, or an adapter's
    base model."""


@dataclass(frozen=True, kw_only=True)
class TrainingLossOptions(ObjectiveOptions):
    dropout: Recipe[bool] = True
    """Apply the dropout in the model's config. A model with dropout runs one sample at a time, so --no-dropout is
    faster. The preference objectives turn it off, unless --lora-dropout is given."""
    balance: FleetWide[Literal["global", "island", "none"]] = "global"
    """Samples over which a mixture of experts takes its load-balancing loss: the global batch, each island's own, or
    none."""


@dataclass(frozen=True, kw_only=True)
class LoraOptions:
    title: ClassVar[str] = "LoRA and added tokens"

    lora: Recipe[SmallCount | None] = None
    """LoRA rank. It trains adapters on the --lora-targets, and freezes the model's weights. By default, all weights
    are trained."""
    lora_alpha: Recipe[Positive | None] = None
    """LoRA alpha. By default twice the rank, and at most 32 with --rslora."""
    lora_targets: FleetWide[TargetNames] = None
    """Layers that get LoRA adapters: the group attention or mlp, module names such as q_proj,v_proj, or a regular
    expression for whole names. By default all-linear, which is every linear layer but the output head."""
    rslora: FleetWide[bool] = False
    """Rank-stabilized LoRA: scale the adapters by alpha over the square root of the rank, in place of the rank."""
    dora: FleetWide[bool] = False
    """Weight-decomposed LoRA (DoRA): also train the magnitude of each adapted weight's rows. Steps take longer."""
    train_embeddings: Recipe[bool] = False
    """With --lora, also train the embeddings and the output head."""


@dataclass(frozen=True, kw_only=True)
class LoraDropoutOptions(LoraOptions):
    lora_dropout: FleetWide[Annotated[float, Field(ge=0, le=0.99)] | None] = None
    """Dropout probability on the inputs of the LoRA adapters. Samples stay packed. By default 0, or that of an adapter
    that training continues."""


@dataclass(frozen=True, kw_only=True)
class TokenOptions(LoraDropoutOptions):
    train_tokens: FleetWide[Listed | None] = None
    """With LoRA, the ids of tokens whose embedding and head rows are also trained, such as 2,7, or none. By default,
    an end-of-turn token that the model has not learned. Added tokens are always trained."""
    add_tokens: FleetWide[Annotated[tuple[Annotated[Text, Field(max_length=1024)], ...], Field(max_length=2**16)]] = ()
    """Tokens to add to the tokenizer. The embeddings are resized, and the new rows are trained."""

    @property
    def train_token_ids(self) -> tuple[int, ...]:
        if self.train_tokens in (None, NO_TOKENS):
            return ()
        return tuple(map(int, str(self.train_tokens).split(",")))


@dataclass(frozen=True, kw_only=True)
class LayoutOptions:
    title: ClassVar[str] = "Parallelism"

    layout: LayoutText | None = None
    """Parallel layout of an island, such as fsdp=2,tp=2: the degrees of data (dp), fully sharded (fsdp), tensor (tp),
    pipeline (pp), context (cp) and expert (ep) parallelism, for at most 131,072 ranks. auto takes the planner's
    choice. By default, one process."""
    hardware: Text | None = None
    """Hardware that --layout auto, atoll plan and atoll data assume: a preset such as h100, a TOML file, or a probe's
    JSON. By default, this machine."""
    overlap: ForTp[Literal["auto", "none", "tiles", "halves", "ladder"]] = "auto"
    """How tensor parallelism overlaps communication with compute: by tiles (T3), by two halves of a batch
    (TokenWeave), or by a model's Ladder residuals."""
    stages: ForPp[Listed | None] = None
    """Layers in each pipeline stage, such as 10,20. By default, the stages are balanced by cost and speed."""


@dataclass(frozen=True, kw_only=True)
class ParallelismOptions(LayoutOptions):
    """The dimensions that only training tunes."""

    zero: ForFsdp[Literal[1, 2, 3] | None] = None
    """ZeRO stage: shard the optimizer state (1), the gradients too (2), or also the weights (3). By default 3 with
    fsdp, and 1 with only cp or ep."""
    shard_degrees: ForFsdp[Listed | None] = None
    """Numbers of neighboring ranks over which the weights and the gradients are sharded, such as 2,8, in place of
    --zero."""
    zeropp: ForFsdp[Listed | None] = None
    """ZeRO++ features, which send less between machines: all, or some of weights,secondary,gradients. Only secondary
    is exact."""
    sequence_parallel: ForTp[bool] = True
    """With tensor parallelism, also split the tokens between sublayers, where the model allows it."""
    ladder: FleetWide[SmallCount | None] = None
    """Change the architecture: give this many of the last layers Ladder residuals, which hide the communication of
    tensor parallelism."""
    pipeline: ForPp[Literal["1f1b", "interleaved", "zero-bubble", "v-half", "v-min", "breadth-first"]] = "zero-bubble"
    """Pipeline schedule."""
    pipeline_chunks: ForPp[Annotated[int, Field(gt=0, le=256)] | None] = None
    """Pipeline stages on each rank, for the interleaved and breadth-first schedules. By default 2."""
    micro_batches: SmallCount | None = None
    """With --layout, the fewest micro-batches in a step. By default 4 for each pipeline rank, or 1 without pp."""
    spread_vocabulary: ForPp[bool] = False
    """Give every pipeline rank a slice of the embeddings and of the output head."""
    cp_method: ForCp[Literal["auto", "ring", "token-ring", "ulysses", "ulysses-ring"]] = "auto"
    """Attention algorithm of context parallelism. auto takes the one that moves the fewest bytes."""
    cp_states: ForCp[Literal["scan", "gather"]] = "scan"
    """How context parallelism passes on the states of linear attention: by All-Scan (ZeCO), or one gather (LASP-2)."""
    split_rows: ForCp[Literal["needed", "all"]] = "needed"
    """Sequences that context parallelism splits: those that need it, over as few ranks as will do, or all of them
    over all ranks."""
    expert_chunks: ForEp[Annotated[int, Field(gt=0, le=64)] | None] = None
    """Chunks in which expert parallelism dispatches tokens. By default, chosen from measured times."""
    hot_experts: ForEp[Annotated[int, Field(ge=0, le=4096)] | None] = None
    """The most experts of a layer that expert parallelism replicates on all its ranks. By default, half of what one
    rank holds."""


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    title: ClassVar[str] = "Evaluation"

    eval_data: PerSite[Sources | None] = None
    """Validation data, evaluated before and after training."""
    holdout: PerSite[Positive | None] = None
    """Samples of --data to hold out for validation, in place of --eval-data. A value below 1 is a fraction."""
    holdout_split: FleetWide[Literal["sample", "last"] | None] = None
    """Samples that --holdout takes: a seeded random sample that keeps those with one prompt together (the default),
    or the last ones."""
    eval_every: FleetWide[Count | None] = None
    """Steps between evaluations. By default, the model is evaluated only before and after training."""
    eval_rows: FleetWide[Count | None] = None
    """Evaluate on only this many evenly spaced samples. By default, on all."""


@dataclass(frozen=True, kw_only=True)
class MetricOptions:
    title: ClassVar[str] = "Evaluation"

    metric: FleetWide[Metrics | None] = None
    """One or several metrics that score greedy completions of the validation prompts: exact, numeric, chrf or
    FILE.py:FUNCTION. Higher is better, and the first decides the best checkpoint."""
    metric_tokens: FleetWide[Annotated[int, Field(gt=0, le=2**24)] | None] = None
    """Maximum number of new tokens in a completion that --metric scores. By default twice the longest reference
    response, and at least 64, or 512 with numeric."""


@dataclass(frozen=True, kw_only=True)
class SampleOptions(EvaluationOptions):
    patience: FleetWide[Count | None] = None
    """Early stopping: stop after this many evaluations with no gain in the first --metric, or else in the validation
    loss, and export the best checkpoint. --eval-every is then at most a tenth of the steps by default."""
    sample: str | None = None
    """Prompt whose completions by the starting and the trained model are printed at the end."""


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    title: ClassVar[str] = "Checkpoints"

    checkpoint_every: FleetWide[Count | None] = None
    """Steps between checkpoints. By default, chosen from a checkpoint's cost and the rate of failures."""
    keep_checkpoints: Count = 2
    """Number of latest checkpoints to keep. The one with the best validation result is kept too."""
    store: Text | None = None
    """Folder or fsspec URL, such as s3://bucket/run, that also gets the checkpoints. A run resumes from it."""


@dataclass(frozen=True, kw_only=True)
class HubOptions:
    title: ClassVar[str] = "Hugging Face hub"

    push_to_hub: RepoName | None = None
    """Repository on the hub, as OWNER/NAME, to upload the model and its model card to. A new one is private. The token
    comes from `hf auth login` or HF_TOKEN, and is checked before the work begins."""
    hub_public: bool = False
    """Let --push-to-hub create a public repository, or upload to one."""


@dataclass(frozen=True, kw_only=True)
class FleetOptions:
    title: ClassVar[str] = "Several machines"

    islands: IslandCount = 1
    """Islands to start on this machine. An island is a data-parallel replica, of one process unless --layout gives
    more. One that crashes is restarted."""
    listen: Text | None = None
    """HOST:PORT on which to accept other islands. Without ATOLL_TOKEN, a token is generated and printed."""
    min_islands: Count | None = None
    """Islands to wait for before the first step."""
    join: Text | None = None
    """HOST:PORT of any island of a run to join, which sends the config, the model and the data. Give several with
    commas. Addresses of the same island share the traffic. lan finds the run on the local network, by ATOLL_TOKEN."""
    relay: Text | None = None
    """HOST:PORT of an `atoll relay`, through which islands connect that cannot reach each other. Without --listen,
    --model, --data or --min-islands, this machine joins the run that has its ATOLL_TOKEN, as with --join relay."""
    name: Text | None = None
    """This island's name in logs. By default, made from the host name."""
    advertise: Text | None = None
    """With --join, the HOST or HOST:PORT at which other islands can reach this one. Give several with commas."""
    failure_timeout: FleetWide[Seconds] = 2.5
    """Seconds of silence after which an island counts as lost. One that answers but makes no progress gets ten times
    as long."""

    @property
    def first_islands(self) -> int:
        """How many islands take the first step."""
        return max(self.islands, self.min_islands or 1)


@dataclass(frozen=True, kw_only=True)
class FaultToleranceOptions(FleetOptions):
    snapshot_every: FleetWide[Count | None] = None
    """Steps between parity snapshots, which keep each island's own weights in the others' memory. --sync exact needs
    none."""
    share: FleetWide[Literal["takeover", "speed", "equal"]] = "takeover"
    """How a batch is shared among islands: equally, by measured speed, or by speed with takeover of a stalled
    island's samples."""
    set_aside: FleetWide[bool] = True
    """Let an island that slows the run down step aside until it has recovered."""


@dataclass(frozen=True, kw_only=True)
class SyncOptions:
    """All but `sync`, `delay_profile` and `site_weight` override a value of the preset that `sync` names."""

    title: ClassVar[str] = "Synchronization between islands"

    sync: FleetWide[SyncName] = "auto"
    """Preset by which islands synchronize. exact averages the gradients in every step. auto measures the link and
    chooses."""
    sync_every: FleetWide[Count | None] = None
    """Local steps between synchronizations. By default, the --sync preset's."""
    sync_delay: FleetWide[Annotated[int, Field(ge=0, le=10**6)] | None] = None
    """Steps that training goes on while a synchronization is in flight. By default, the --sync preset's."""
    sync_codec: FleetWide[Literal["fp32", "bf16", "int8", "e3m0", "sign", "topk", "mask", "lowrank"] | None] = None
    """Compression of what islands exchange. By default, the --sync preset's."""
    sync_feedback: FleetWide[Literal["none", "plain", "ef21", "econtrol"] | None] = None
    """Error feedback, which makes up later for what compression lost. By default, the --sync preset's."""
    sync_rank: FleetWide[SmallCount | None] = None
    """Rank of the low-rank compression of lowrank and powersgd. By default, the codec's."""
    sync_bits: FleetWide[Literal[1, 2, 4, 8, 16] | None] = None
    """Bits for each value under lowrank or topk compression. Only topk takes 16. By default, the codec's."""
    sync_density: FleetWide[Annotated[float, Field(gt=0, le=1)] | None] = None
    """Fraction of the values that topk and mask compression keep. By default, the codec's."""
    sync_fragments: FleetWide[SmallCount | None] = None
    """Fragments of the model that --sync streaming synchronizes in turn. By default, one for every three layers and
    one for the rest."""
    outer_lr: FleetWide[Positive | None] = None
    """Learning rate of the outer optimizer, which applies the islands' mean change. By default, the --sync preset's."""
    outer_momentum: FleetWide[Annotated[float, Field(ge=0, lt=1)] | None] = None
    """Momentum of the outer optimizer. Under --sync ef, ef21 and econtrol, it is that of the running mean of
    gradients that they compress. By default, the --sync preset's."""
    stragglers: FleetWide[SmallCount | None] = None
    """Late islands that gradient coding tolerates: in each round under --sync coded, and in each --window under
    sr-sgc and m-sgc. By default, the --sync preset's."""
    burst: FleetWide[Annotated[int, Field(gt=0, le=64)] | None] = None
    """Rounds for which an island may stay late under --sync sr-sgc and m-sgc. By default, the preset's."""
    window: FleetWide[Annotated[int, Field(ge=2, le=64)] | None] = None
    """Rounds over which --sync sr-sgc and m-sgc count stragglers. By default, one more than --burst."""
    grace: FleetWide[Annotated[float, Field(ge=0, le=1000)] | None] = None
    """Under --sync sr-sgc and m-sgc, an island is late once a round has lasted 1 + grace times the fastest island's
    time. By default, the preset's."""
    delay_profile: Text | None = None
    """Folder of an earlier run, to whose stalls --stragglers, --burst, --window and --grace are fitted unless they
    are given."""
    round_seconds: FleetWide[Annotated[float, Field(ge=0.001, le=1e6)] | None] = None
    """Length of a round of --sync fedfix, in seconds. By default, it follows the median site's time."""
    site_weight: Annotated[float, Field(ge=1e-9, le=1e15)] = 1.0
    """Weight of this site's data in a federated run, relative to the other sites'."""

    @property
    def is_federated(self) -> bool:
        return self.sync != "auto" and SYNC_PRESETS[self.sync]["kind"] in FEDERATED_KINDS
