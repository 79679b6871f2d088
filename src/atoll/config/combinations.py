"""Which features combine. Each refusal is a row with a reason and a fix; the checks and the manual both read the rows.

Checks that compare numbers, or that need the model, stay beside the code that they protect.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from atoll.config.layout import Degrees
from atoll.config.options import flag
from atoll.config.scopes import Dimension, Scope, options_marked
from atoll.config.sections import ParallelismOptions, SyncOptions
from atoll.config.sync_presets import FEDERATED_KINDS, SYNC_PRESETS
from atoll.core.errors import UserError

_ONE_PROCESS = Degrees()


@dataclass(frozen=True)
class Feature:
    """Something that options turn on."""

    label: str
    option: str
    is_on: Callable[[Any, Degrees], bool]


def given(option: str, *, unless: Any = None, label: str = "") -> Feature:
    """The option has neither its default nor the value `unless`. A verb that lacks the option never has it on."""

    def is_on(config: Any, degrees: Degrees) -> bool:
        return getattr(config, option, None) not in (getattr(type(config), option, None), unless)

    return Feature(label or flag(option), option, is_on)


def chosen(option: str, *values: str, label: str = "") -> Feature:
    """The option has one of these values."""
    label = label or f"{flag(option)} {' or '.join(values)}"
    return Feature(label, option, lambda config, _: getattr(config, option, None) in values)


def _in_layout(label: str, degree: Callable[[Degrees], int]) -> Feature:
    return Feature(label, "layout", lambda _, degrees: degree(degrees) > 1)


def _has_dimension(dimension: str) -> Feature:
    return _in_layout(f"{dimension} in --layout", attrgetter(dimension))


def _mixes_cp_or_ep(config: Any, degrees: Degrees) -> bool:
    return max(degrees.cp, degrees.ep) not in (1, degrees.size // degrees.dp)


def _overrides_sync_preset(config: Any, degrees: Degrees) -> bool:
    return any(getattr(config, option) is not None for option in _PRESET_OVERRIDES)


@dataclass(frozen=True)
class Refusal:
    """`feature` is refused together with `beside`, or if none of `needs` is on. With neither, it is always refused."""

    feature: Feature
    reason: str
    fix: str
    beside: Feature | None = None
    needs: tuple[Feature, ...] = ()

    def applies(self, config: Any, degrees: Degrees) -> bool:
        if not self.feature.is_on(config, degrees):
            return False
        if self.beside:
            return self.beside.is_on(config, degrees)
        return not any(needed.is_on(config, degrees) for needed in self.needs)

    @property
    def summary(self) -> str:
        if self.beside:
            return f"{self.feature.label} does not work with {self.beside.label}"
        if self.needs:
            return f"{self.feature.label} has no meaning without {self.needs[0].label}"
        return f"{self.feature.label} does not work with this verb"

    @property
    def message(self) -> str:
        return f"{self.summary}. {self.reason} {self.fix}"


def check(refusals: Iterable[Refusal], config: Any, degrees: Degrees = _ONE_PROCESS) -> None:
    for refusal in refusals:
        if refusal.applies(config, degrees):
            raise UserError(refusal.message)


def check_alternatives(config: Any) -> None:
    for first, second in ALTERNATIVES:
        if getattr(config, first) is not None and getattr(config, second) is not None:
            raise UserError(f"Give {flag(first)} or {flag(second)}, not both.")


ALTERNATIVES = (("steps", "epochs"), ("eval_data", "holdout"), ("listen", "join"), ("zero", "shard_degrees"))
"""Of each pair only one may be given. A flag replaces the other one in a TOML file."""

DIMENSION_OF = {option: each.value for each in Dimension for option in options_marked(ParallelismOptions, each)}
"""The options that tune one dimension of `--layout`, each with that dimension."""

_PRESET_OVERRIDES = [option for option in options_marked(SyncOptions, Scope.FLEET) if option != "sync"]
_FEDERATED_PRESETS = [name for name, preset in SYNC_PRESETS.items() if preset["kind"] in FEDERATED_KINDS]
_CODED_PRESETS = ("coded", "sr-sgc", "m-sgc")
_LOSSY_PRESETS = [name for name in SYNC_PRESETS if name not in ("exact", "byte", *_CODED_PRESETS, *_FEDERATED_PRESETS)]

LAYOUT = given("layout")
MEMORY = given("memory")
LORA = given("lora")
SWEEP = given("sweep")
POOL = given("pool")
ZEROTH_ORDER = chosen("optimizer", "zo")
FEDERATED = chosen("sync", *_FEDERATED_PRESETS, label="a federated --sync")
LOSSY_SYNC = chosen("sync", *_LOSSY_PRESETS, label="a lossy --sync")
_CODED_SYNC = chosen("sync", *_CODED_PRESETS)
_BYTE_SYNC = chosen("sync", "byte")
_JOIN = given("join")
_LORA_DROPOUT = given("lora_dropout", unless=0)
_REQUESTS = given("requests")
_CP_OR_EP = _in_layout("cp or ep", lambda degrees: degrees.cp * degrees.ep)

_LEAVE_OUT = "Leave it out."
_LEAVE_ONE_OUT = "Leave one of them out."
_ADD_LORA = "Add --lora, as in --lora 16."
_ZO_SYNC_FIX = "Use --sync exact or byte, as they are."
_SWEEP_SYNC_REASON = "--sweep needs exact gradients, because the other presets keep state for only one set of weights."
_SWEEP_SYNC_FIX = "Use --sync exact, coded, sr-sgc or m-sgc, or train the runs separately."

QUANTIZATION = (
    *(
        Refusal(
            given(option),
            "Only 4-bit weights are calibrated and mixed to a size.",
            "Add --quantize int4, or leave it out.",
            needs=(chosen("quantize", "int4"),),
        )
        for option in ("calibrate", "calibrate_tokens", "quantize_size")
    ),
    Refusal(
        given("calibrate_tokens"),
        "Plain rounding reads no text.",
        _LEAVE_ONE_OUT,
        beside=chosen("calibrate", "none"),
    ),
)
"""Checked by the process that quantizes, in every verb."""

METRICS = (
    Refusal(
        given("metric_tokens"),
        "It limits the completions that a metric scores.",
        "Add --metric, or leave it out.",
        needs=(given("metric"), _JOIN),
    ),
)
"""Checked in `eval` too."""

_TEACHER = given("teacher")
DISTILLATION = (
    *(
        Refusal(
            feature, "It belongs to distillation.", "Add --teacher MODEL, or leave it out.", needs=(_TEACHER, _JOIN)
        )
        for feature in (
            chosen("objective", "distill"),
            *map(given, ("teacher_top_k", "distill_temperature", "distill_weight")),
        )
    ),
    Refusal(
        _TEACHER,
        "Only --objective distill reads a teacher.",
        "Leave out --objective. --distill-weight mixes in the cross-entropy.",
        beside=given("objective", unless="distill", label="another --objective"),
    ),
)
"""Checked in `eval` too."""

HUB = (
    Refusal(
        given("hub_public"), "Nothing is uploaded.", "Add --push-to-hub OWNER/NAME.", needs=(given("push_to_hub"),)
    ),
)
OBJECTIVE = (
    Refusal(
        given("beta"),
        "It belongs to the preference objectives, which need pairs or labeled responses.",
        "Give such data, or leave it out.",
        beside=chosen("objective", "auto", "sft", "distill", label="--objective sft or distill"),
    ),
    Refusal(given("simpo_gamma"), "It is SimPO's margin.", _LEAVE_OUT, needs=(chosen("objective", "simpo"),)),
    *(
        Refusal(given(option), "It weighs labeled responses.", _LEAVE_OUT, needs=(chosen("objective", "kto"),))
        for option in ("desirable_weight", "undesirable_weight")
    ),
    Refusal(
        given("reference"),
        "That objective has no reference model.",
        _LEAVE_OUT,
        beside=chosen(
            "objective", "auto", "sft", "distill", "orpo", "simpo", label="--objective sft, distill, orpo or simpo"
        ),
    ),
)
"""Checked in `train` and `eval`, once the columns have chosen the objective."""

TRAINING = (
    Refusal(given("reference"), "In training, the reference is the starting model.", "Give it to atoll eval only."),
    *HUB,
    *METRICS,
    *DISTILLATION,
    Refusal(given("lora_alpha"), "It scales LoRA adapters.", _ADD_LORA, needs=(LORA,)),
    *(
        Refusal(given(option), "It describes new LoRA adapters.", _ADD_LORA, needs=(LORA, _JOIN))
        for option in ("lora_targets", "rslora", "dora")
    ),
    Refusal(
        _LORA_DROPOUT, "That turns all dropout off.", _LEAVE_ONE_OUT, beside=given("dropout", label="--no-dropout")
    ),
    Refusal(_LORA_DROPOUT, "Zeroth-order training runs without dropout.", _LEAVE_ONE_OUT, beside=ZEROTH_ORDER),
    Refusal(given("train_embeddings"), "Full fine-tuning trains the embeddings anyway.", _LEAVE_OUT, needs=(LORA,)),
    Refusal(given("advertise"), "The first island is reached at its --listen address.", _LEAVE_OUT, needs=(_JOIN,)),
    Refusal(
        chosen("compile", "always"),
        "It starts compilers that --memory cannot bound.",
        _LEAVE_ONE_OUT,
        beside=MEMORY,
    ),
    Refusal(chosen("sync", "cellm"), "It exchanges LoRA adapters.", _ADD_LORA, needs=(LORA, _JOIN)),
)
"""Checked whenever a `TrainConfig` is made."""

_POOL_OPTIONS = [
    Refusal(given(option), "It describes the stages of a pool.", "Add --pool, or leave it out.", needs=(POOL,))
    for option in ("pool_codec", "pool_stages")
]

NEW_RUN = (
    *QUANTIZATION,
    *(
        Refusal(given(option), "It is a setting of AdamW.", _LEAVE_OUT, beside=chosen("optimizer", "sgd", "zo"))
        for option in ("adam_beta1", "adam_beta2", "adam_epsilon")
    ),
    Refusal(
        given("muon_momentum"), "AdamW's momentum is --adam-beta1.", _LEAVE_OUT, needs=(chosen("optimizer", "muon"),)
    ),
    Refusal(
        given("min_lr"),
        "A constant learning rate does not decay.",
        "Give --schedule cosine or linear, or leave it out.",
        beside=chosen("schedule", "constant"),
    ),
    *(
        Refusal(feature, "It belongs to zeroth-order training.", _LEAVE_OUT, needs=(ZEROTH_ORDER,))
        for feature in (given("zo_epsilon"), given("zo_directions"), given("zo_parallel"), _BYTE_SYNC)
    ),
    *(
        Refusal(ZEROTH_ORDER, "It exchanges a few numbers a step, and no gradients.", _ZO_SYNC_FIX, beside=feature)
        for feature in (
            LOSSY_SYNC,
            _CODED_SYNC,
            Feature("options that change a --sync preset", "sync", _overrides_sync_preset),
        )
    ),
    Refusal(
        ZEROTH_ORDER,
        "It exchanges a few numbers a step, and local zeroth-order steps at a site are not implemented.",
        _ZO_SYNC_FIX,
        beside=FEDERATED,
    ),
    Refusal(ZEROTH_ORDER, "8-bit weights would round a perturbation away.", _LEAVE_ONE_OUT, beside=given("zeropp")),
    Refusal(
        ZEROTH_ORDER,
        "It has no gradient to --clip.",
        "Leave --clip out, and lower --lr if the loss jumps.",
        beside=given("clip", unless=0),
    ),
    Refusal(
        _BYTE_SYNC,
        "With --sync byte each island tries whole directions.",
        "Leave out --zo-parallel.",
        beside=given("zo_parallel"),
    ),
    *(
        Refusal(SWEEP, _SWEEP_SYNC_REASON, _SWEEP_SYNC_FIX, beside=feature)
        for feature in (LOSSY_SYNC, FEDERATED, _BYTE_SYNC)
    ),
    Refusal(
        given("patience"),
        "The runs of a sweep take their steps in turn, so none can stop before the others.",
        _LEAVE_ONE_OUT,
        beside=SWEEP,
    ),
    Refusal(
        given("delay_profile"),
        "--delay-profile needs --sync coded, sr-sgc or m-sgc, whose parameters it fits.",
        "Choose one of them, or leave it out.",
        needs=(_CODED_SYNC,),
    ),
    *_POOL_OPTIONS,
    Refusal(POOL, "Zeroth-order training needs no more memory than one block.", "Use --memory.", beside=ZEROTH_ORDER),
    Refusal(POOL, "A stage holds one set of weights.", "Train the runs one after another.", beside=SWEEP),
    Refusal(POOL, "A site's activations would reveal its data to other machines.", _LEAVE_ONE_OUT, beside=FEDERATED),
    Refusal(
        POOL,
        "Gradient codes give samples to whole replicas, and in a pool each micro-batch takes its own route.",
        "Use --sync exact.",
        beside=_CODED_SYNC,
    ),
    Refusal(
        POOL,
        "A pool copies its stages' state by itself.",
        "Leave out --snapshot-every.",
        beside=given("snapshot_every"),
    ),
)
"""Checked by the island that starts a run. A joiner may repeat any of the run's options without the others."""

PARALLELISM = (
    Refusal(
        given("micro_batches"),
        "One process sizes its micro-batches by --micro-tokens.",
        _LEAVE_OUT,
        needs=(_in_layout("--layout", lambda degrees: degrees.size),),
    ),
    Refusal(
        given("pipeline_chunks"),
        "The other schedules fix the number of stages on a rank.",
        _LEAVE_OUT,
        needs=(chosen("pipeline", "interleaved", "breadth-first"),),
    ),
    Refusal(
        chosen("overlap", "tiles"),
        "Tiles need sequence parallelism.",
        "Leave out --no-sequence-parallel, or use --overlap halves.",
        beside=given("sequence_parallel", label="--no-sequence-parallel"),
    ),
    Refusal(
        chosen("overlap", "halves"),
        "Interleaving two halves of a batch is implemented only for the collectives of tp.",
        "Use --overlap tiles, or leave it out.",
        beside=_CP_OR_EP,
    ),
)
"""Checked once the degrees are known, which `--layout auto` and `plan` search for."""

_RL_SYNC_REASON = "rl has no --sync: its trainers exchange exact gradients, and its workers none."
_RL_SYNC_FIX = "To compress the weights that workers get, use --weight-coding."
_ROLLOUT_WORKER = Feature("--join", "join", lambda config, _: config.is_worker)
RL = (
    Refusal(given("push_to_hub"), "A rollout worker has no model.", "Give it to the trainer.", beside=_ROLLOUT_WORKER),
    Refusal(_LORA_DROPOUT, "With dropout, rl would train another policy than the one that it sampled.", _LEAVE_OUT),
    Refusal(ZEROTH_ORDER, "Zeroth-order training on rollouts is not implemented.", "Use --optimizer adamw or sgd."),
    Refusal(SWEEP, "Each run of a sweep would need rollouts of its own.", "Start one run for each value."),
    Refusal(LOSSY_SYNC, _RL_SYNC_REASON, _RL_SYNC_FIX),
    Refusal(FEDERATED, _RL_SYNC_REASON, _RL_SYNC_FIX),
    Refusal(
        given("trainers"),
        "A joiner generates rollouts for one trainer only.",
        "For data parallelism with joiners, give --layout dp=N in place of --trainers N.",
        beside=Feature("--listen", "listen", lambda config, _: config.accepts_workers),
    ),
    *_POOL_OPTIONS,
    *(
        Refusal(given(option), "It is the trainer's to set.", "Leave it out with --join.", beside=_ROLLOUT_WORKER)
        for option in ("listen", "min_islands", "trainers", "data", "reward", "tools", "quantize", "calibrate")
    ),
    Refusal(given("islands"), "A joiner is one worker.", "Start a joiner for each worker.", beside=_ROLLOUT_WORKER),
    Refusal(
        given("staleness", unless=0),
        "Without streaming, generation takes turns with training, so no rollout is stale.",
        "Leave out --staleness.",
        beside=given("stream", label="--no-stream"),
    ),
)

SERVING = (
    *(
        Refusal(
            POOL,
            "A pool chooses its own stages and replicas, with one process on each machine.",
            f"Leave out {flag(option)}. For several GPUs in a machine, start a joiner for each.",
            beside=given(option),
        )
        for option in ("layout", "remote_ranks", "prefill_workers")
    ),
    Refusal(
        given("pool_codec"),
        "It compresses the activations between a pool's stages.",
        "Add --pool, or leave it out.",
        needs=(POOL, _JOIN),
    ),
    *(
        Refusal(
            given("top_pages"),
            "Sparse attention is implemented for one new token at a time, and speculative decoding verifies several.",
            _LEAVE_ONE_OUT,
            beside=feature,
        )
        for feature in (given("speculate", unless=0), given("draft_model"))
    ),
    Refusal(
        given("draft_model"),
        "Prefill workers do not hand over the draft model's KV cache.",
        _LEAVE_ONE_OUT,
        beside=given("prefill_workers"),
    ),
)

GENERATION = (
    Refusal(
        POOL,
        "The other machines need an address to join.",
        "Add --listen HOST:PORT, such as --listen 0.0.0.0:8000.",
        needs=(given("listen"),),
    ),
    *(
        Refusal(given(option), "Only a pool's machines join generate.", _LEAVE_OUT, needs=(POOL,))
        for option in ("relay", "listen")
    ),
)
"""Checked in `generate`, beside `SERVING`."""

SERVING_LAYOUT = (
    Refusal(
        _has_dimension("fsdp"),
        "Serving has no fsdp, which would gather the weights for every token.",
        "Divide the weights with tp or pp, or offload them under --memory.",
    ),
    Refusal(
        Feature("cp or ep beside another dimension", "layout", _mixes_cp_or_ep),
        "In serving, cp and ep each go with dp alone; other mixes are not implemented.",
        "Leave the other keys out of --layout.",
    ),
    *(
        Refusal(
            given(option), "It tunes that dimension.", f"Add it, as in --layout {key}=2.", needs=(_has_dimension(key),)
        )
        for option, key in (("overlap", "tp"), ("stages", "pp"), ("affinity", "ep"))
    ),
    Refusal(
        given("prefill_workers"),
        "Handing over the KV cache is implemented only for replicas of one process.",
        "Leave all but dp out of --layout.",
        beside=_in_layout("a divided replica", lambda degrees: degrees.size // degrees.dp),
    ),
)
"""Checked once the degrees are known."""

PLANNING = (
    *(
        Refusal(given(option), "It describes serving.", _LEAVE_OUT, needs=(_REQUESTS,))
        for option in ("ttft", "tpot", "cache_dtype")
    ),
    *(
        Refusal(given(option), "It has no meaning with --requests, which plans serving.", _LEAVE_OUT, beside=_REQUESTS)
        for option in ("faults", "tokens", "steps", "epochs", "data", "lora", "batch", "seq_len", "spares")
    ),
    *(
        Refusal(
            given("tokens"),
            "Both give the run's length.",
            "Give one of --tokens, --steps and --epochs.",
            beside=given(option),
        )
        for option in ("steps", "epochs")
    ),
    Refusal(given("trace_machines"), "It describes a trace of faults.", _LEAVE_OUT, needs=(given("faults"),)),
    Refusal(given("epochs"), "An epoch's length is the data's.", "Give --tokens or --steps.", needs=(given("data"),)),
    Refusal(_JOIN, "--join has no meaning in a plan.", "Describe all machines in --hardware."),
)

MAIN_FEATURES = (LAYOUT, MEMORY, POOL, LORA, ZEROTH_ORDER, SWEEP, FEDERATED, LOSSY_SYNC)
"""The rows and columns of the manual's matrix."""

LIMITS = {
    (LAYOUT, MEMORY): "Under a layout, only the optimizer state is offloaded to disk.",
    (LAYOUT, LOSSY_SYNC): "The island's first rank does the exchange, which does not overlap with backward.",
    (LAYOUT, POOL): "A stage takes only tp. For other dimensions, start several islands on the machine.",
    (POOL, LOSSY_SYNC): "The preset acts among the holders of one stage. Activations have --pool-codec.",
    (MEMORY, LOSSY_SYNC): "The preset's copies of the weights must fit in memory.",
    (MEMORY, FEDERATED): "The preset's copies of the weights must fit in memory.",
    (FEDERATED, LOSSY_SYNC): "A run has one --sync preset. A federated one compresses with --sync-codec.",
}
"""Pairs of main features that work with a limit."""


def refusal_of_pair(first: Feature, second: Feature) -> Refusal | None:
    """Why `train` refuses these two main features together, if it does."""
    return next((row for row in (*TRAINING, *NEW_RUN) if {row.feature, row.beside} == {first, second}), None)


def refusal_in_rl(feature: Feature) -> Refusal | None:
    """Why the trainer of `rl` refuses this main feature, if it does."""
    return next((row for row in RL if row.feature == feature), None)
