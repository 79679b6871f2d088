"""From a config to what is trained: a model folder, rows, and every default filled in."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from atoll.chat.template import prints_date
from atoll.chat.tokenizer import ensure_template
from atoll.config.layout import Degrees
from atoll.config.options import listed
from atoll.config.train import EvalConfig, TrainConfig
from atoll.core.errors import UserError
from atoll.core.seeds import derive
from atoll.data.corpus import Corpus
from atoll.data.holdout import HoldoutSplit, sample_holdout
from atoll.data.order import SampleOrder
from atoll.data.prepare import BUILTIN, BUILTIN_EVAL, ReadOptions, prepare, seq_len_for_whole_chats
from atoll.data.rules_v1 import fingerprint_v1
from atoll.data.sources import local_path
from atoll.data.splits import Purpose
from atoll.models import hub, source
from atoll.models.adapter_loading import merged_folder
from atoll.models.chat_template import read_chat_template
from atoll.models.context import context_length
from atoll.models.ladder import ladder_layers
from atoll.models.ladder_conversion import convert
from atoll.models.presets import PRESETS
from atoll.models.starting_folder import starting_folder, weights_id
from atoll.models.starting_point import read_starting_point
from atoll.training import sync_options, zo_options
from atoll.training.adapter_options import adapter_identity, adapter_notes, with_adapter_options, with_tokens_to_train
from atoll.training.objectives.base import Objective, make_objective
from atoll.training.optim.base import Optimizer, make_optimizer
from atoll.training.optim.lr_schedule import learning_rate
from atoll.training.sweep_runs import variants

DEFAULT_MODEL = "small"
USUAL_SEQ_LEN = 2048
_BUILTIN_SEQ_LEN = 256
_RECIPE = (
    *("seq_len", "seed", "batch", "lr", "warmup", "schedule", "optimizer", "weight_decay", "clip", "dropout"),
    *("lora", "lora_alpha", "train_embeddings"),
)
_ZO_RECIPE = ("zo_epsilon", "zo_directions")
_RATES = {"random": (1e-3, 1e-4), "adapters": (2e-4, 5e-5), "trained": (5e-5, 5e-5)}
"""By default, with gradients and for zo."""
_ZO_RATE_TIMES_PARAMETERS = 4000
"""A direction's noise grows with the model. This gives 3e-5 at 135M, and at 13B the range of MeZO's paper."""
FLEET_OPTIONS = (
    *_RECIPE,
    *sync_options.OPTIONS,
    *zo_options.OPTIONS,
    *("model", "data", "eval_data", "columns", "overlong", "steps", "epochs", "holdout", "eval_every", "eval_rows"),
    *("checkpoint_every", "sync", "snapshot_every", "failure_timeout", "share", "sweep", "set_aside", "ladder"),
    *("balance", "template_date", "holdout_split", "chat_template", "allow_dropped_text"),
    *("base", "add_tokens", "train_tokens", "objective"),
)
"""The options that all islands share. The others are each machine's own business."""
SITE_OPTIONS = ("data", "eval_data", "columns", "holdout")
"""In a federated run, these are too."""


@dataclass(frozen=True)
class JobInputs:
    """A model's folder, config and tokenizer, and the data as that tokenizer reads it."""

    folder: Path
    model_config: Any
    tokenizer: Any
    reading: ReadOptions
    notes: list[str] = field(default_factory=list)
    purpose: Purpose = field(default="train", kw_only=True)
    """Which of a folder's files `read` takes."""

    @property
    def num_positions(self) -> int:
        return _num_positions(self.model_config)

    def for_evaluation(self) -> "JobInputs":
        return dataclasses.replace(self, purpose="eval")

    def with_whole_chats(self, data: str | Sequence[str]) -> "JobInputs":
        """With a `seq_len` that cuts no conversation of `data`, as far as the model's context allows."""
        seq_len = seq_len_for_whole_chats(data, self.tokenizer, self.reading, self.purpose, self.num_positions)
        return dataclasses.replace(self, reading=dataclasses.replace(self.reading, seq_len=seq_len))

    def read(self, data: str | Sequence[str]) -> Corpus:
        corpus = prepare(data, self.tokenizer, self.reading, self.purpose)
        size = getattr(self.model_config.get_text_config(), "vocab_size", math.inf)
        if corpus.stats.max_token_id >= size:
            raise UserError(
                f"The tokenizer gives token {corpus.stats.max_token_id}, but the model has {size} embeddings. "
                "Use the model's own tokenizer, or resize the embeddings."
            )
        return corpus

    def fingerprint_v1(self, data: str | Sequence[str]) -> str:
        """What version 1 of the tokenization rules made of `data`."""
        uses_default_template = source.has_only_processor_template(self.folder)
        return fingerprint_v1(listed(data), self.tokenizer, self.reading, uses_default_template)


def _num_positions(model_config: Any) -> int:
    return context_length(model_config) or 2**24


def _find_model(config: EvalConfig, weights: bool) -> Path:
    """Training keeps an adapter apart from its base model, and evaluation merges the two."""
    name = config.model or DEFAULT_MODEL
    if isinstance(config, TrainConfig):
        return starting_folder(name, config.base, config.add_tokens, weights, config.trust_remote_code)
    return merged_folder(name, config.base, config.trust_remote_code)


def open_inputs(config: EvalConfig, folder: Path | None = None, weights: bool = True) -> JobInputs:
    """With --ladder, the folder and the config are the converted model's."""
    source.quiet_libraries()
    folder = folder or _find_model(config, weights)
    model_config = source.load_config(folder, config.trust_remote_code)
    tokenizer = source.load_tokenizer(folder, config.trust_remote_code)
    if isinstance(config, TrainConfig) and config.ladder:
        # After the tokenizer, whose class can depend on the model's type.
        folder = convert(folder, model_config, config.ladder)
        model_config = source.load_config(folder, config.trust_remote_code)
    if config.chat_template:
        tokenizer.chat_template = read_chat_template(config.chat_template, config.trust_remote_code)
    note = ensure_template(tokenizer)
    limit = _num_positions(model_config)
    if (config.seq_len or 0) > limit:
        raise UserError(f"--seq-len is {config.seq_len}, but the model has only {limit} positions.")
    seq_len = config.seq_len or min(USUAL_SEQ_LEN if config.data else _BUILTIN_SEQ_LEN, limit)
    today = date.fromisoformat(config.template_date) if config.template_date else date.today()
    reading = ReadOptions(seq_len, config.column_names(), config.overlong, today, config.allow_dropped_text)
    return JobInputs(folder, model_config, tokenizer, reading, [note] if note else [])


def open_training_inputs(config: TrainConfig, folder: Path) -> JobInputs:
    inputs = open_inputs(config, folder)
    if config.seq_len or not config.data:
        return inputs
    if config.eval_data:
        reading = inputs.for_evaluation().with_whole_chats(config.eval_data).reading
        inputs = dataclasses.replace(inputs, reading=reading)
    return inputs.with_whole_chats(config.data)


def require_data(config: EvalConfig, builtin: str = BUILTIN) -> None:
    if not config.data and (config.model or DEFAULT_MODEL) not in PRESETS:
        raise UserError(
            "Give --data: a file, folder, glob or hub data set. "
            f"Only the presets default to the built-in text; to use it with {config.model}, give --data {builtin}."
        )


@dataclass(frozen=True)
class Job:
    measure: ClassVar[str] = "loss"
    """What evaluation gives."""
    is_online: ClassVar[bool] = False
    """Whether a step's samples are generated while it runs."""

    config: TrainConfig
    inputs: JobInputs
    model_id: str
    corpus: Corpus
    eval_corpus: Corpus | None
    index: int = 0
    """Among the islands of this machine. At a federated site, each takes the rows in its own order."""
    federation: str | None = None
    """At a site that has joined, the name that the first site's data gave the run."""
    recorded_identity: dict[str, Any] | None = field(default=None, kw_only=True)
    """That of the run which this job continues. If its tokens have been corrected since, it still names the first."""

    @cached_property
    def variants(self) -> dict[str, "Job"]:
        """The runs of a sweep, by name, or this job alone."""
        return {name: dataclasses.replace(self, config=config) for name, config in variants(self.config).items()}

    @property
    def runs(self) -> list["Job"]:
        return list(self.variants.values())

    @cached_property
    def optimizer(self) -> Optimizer:
        return make_optimizer(self.config)

    @cached_property
    def objective(self) -> Objective:
        return make_objective(self.config)

    @property
    def num_weight_sets(self) -> int:
        """How many copies of the trained weights the executor holds: one for each run, and any reference model."""
        return len(self.runs) + self.objective.needs_reference

    @property
    def num_state_tensors(self) -> int:
        """How many tensors of the trained weights' size an executor keeps, besides the weights and the gradient."""
        copies = self.num_weight_sets - 1
        if copies and Degrees.parse(self.config.layout).size > 1:
            copies += 1  # A rank swaps them through the memory of those in use.
        return len(self.runs) * len(self.optimizer.state_names) + copies

    @property
    def samples_per_step(self) -> int:
        return self.order.batch

    @property
    def is_federated(self) -> bool:
        return self.config.is_federated

    @property
    def _holdout_count(self) -> int:
        holdout = self.config.holdout or 0
        return math.ceil(holdout * len(self.corpus) if holdout < 1 else holdout)

    @property
    def _sampled_split(self) -> HoldoutSplit | None:
        """None if the training rows are the corpus's first."""
        if self.config.holdout_split != "sample" or not 0 < self._holdout_count < len(self.corpus):
            return None
        return sample_holdout(self.corpus, self._holdout_count, self.config.seed)

    @property
    def num_rows(self) -> int:
        """How many are trained on."""
        split = self._sampled_split
        return len(split.training) if split else len(self.corpus) - self._holdout_count

    @property
    def order(self) -> SampleOrder:
        limit = None if self.config.epochs is None else max(1, round(self.config.epochs * self.num_rows))
        seed = self.config.seed + self.index * self.is_federated
        split = self._sampled_split
        subset = split.training if split else None
        return SampleOrder(self.num_rows, min(self.config.batch, self.num_rows), seed, limit, subset)

    @property
    def steps(self) -> int:
        """A sweep's runs take theirs in turn, and all count."""
        return len(self.variants) * (self.config.steps or math.ceil((self.order.limit_rows or 0) / self.order.batch))

    def place(self, step: int) -> tuple[int, int]:
        """The index of the run that a step belongs to, and that run's own number for it."""
        earlier, index = divmod(step - 1, len(self.variants))
        return index, earlier + 1

    def is_due(self, step: int, every: int | None) -> bool:
        """Whether all runs have taken a multiple of `every` steps by this one, and it is not the last."""
        return every is not None and step % (every * len(self.variants)) == 0 and step < self.steps

    def rows(self, step: int) -> list[int]:
        return self.order.rows(self.place(step)[1])

    @property
    def held_out(self) -> tuple[Corpus, Sequence[int]]:
        """Where the evaluation rows are, and which. There may be none."""
        split = self._sampled_split
        rows: Sequence[int] = split.held_out.tolist() if split else range(self.num_rows, len(self.corpus))
        if self.eval_corpus:
            rows = range(len(self.eval_corpus))
        count = self.config.eval_rows or len(rows)
        spaced = rows if count >= len(rows) else [rows[index * len(rows) // count] for index in range(count)]
        return self.eval_corpus or self.corpus, spaced

    @property
    def eval_batch(self) -> int:
        return self.config.batch

    @property
    def options(self) -> Any:
        """The config that the run's folder keeps."""
        return self.config

    @property
    def summary(self) -> str:
        stats = self.corpus.stats
        return f"Read {stats.rows:,} rows: {stats.tokens:,} tokens, {stats.scored_tokens:,} of them scored."

    @property
    def identity(self) -> dict[str, Any]:
        """What makes two runs the same run. The length, the islands and the exchange may change on resuming."""
        recorded = self.recorded_identity or {}
        return self.current_identity | {key: recorded[key] for key in ("data", "holdout") if key in recorded}

    @property
    def has_corrected_tokens(self) -> bool:
        return self.identity["data"] != self.current_identity["data"]

    @property
    def current_identity(self) -> dict[str, Any]:
        """That of a run which starts now."""
        recipe = {name: getattr(self.config, name) for name in _RECIPE}
        data = {"data": self.corpus.fingerprint[:16], "holdout": len(self.corpus) - self.num_rows}
        if self.is_federated:
            # Enough to tell federations apart, and too little to tell anything about the data.
            data = {"data": self.federation or self.corpus.fingerprint[:6], "sync": "federated"}
        if self.config.holdout_split == "sample":
            data["holdout_split"] = "sample"
        sweep = {"sweep": " ".join(self.variants)} if self.config.sweep else {}
        ladder = {"ladder": self.config.ladder} if self.config.ladder else {}
        zo = {name: getattr(self.config, name) for name in _ZO_RECIPE if self.config.optimizer == "zo"}
        template = {"chat_template": f"{derive(self.config.chat_template):x}"} if self.config.chat_template else {}
        objective = {} if self.config.objective in ("auto", "sft") else {"objective": self.config.objective}
        rows = adapter_identity(self.config)
        return {"model": self.model_id, **recipe, **template, **data, **sweep, **ladder, **zo, **objective, **rows}

    @property
    def key(self) -> str:
        """Equal for islands that can train together: they take the same branches at the same steps."""
        options = (
            *sync_options.OPTIONS,
            "sync",
            "share",
            "eval_every",
            "eval_rows",
            "checkpoint_every",
            "snapshot_every",
            *["balance"] * (self.config.balance != "global"),
            *["zo_parallel"] * (self.config.optimizer == "zo"),
        )
        held_out = self.eval_corpus.fingerprint if self.eval_corpus and not self.is_federated else ""
        tokens = "" if self.is_federated else self.corpus.fingerprint
        shared = [sorted(self.identity.items()), self.steps, self.config.epochs, held_out, tokens]
        return f"{derive(str([*shared, *(getattr(self.config, name) for name in options)])):x}"

    @property
    def notes(self) -> list[str]:
        """What the user should know about how the data was read, and about the model."""
        stats = self.corpus.stats
        notes = [*self.inputs.notes * (stats.format != "text"), *stats.notes]
        if self.has_corrected_tokens:
            notes.append(
                "An earlier release of atoll began this run, and made other tokens or another loss mask of the same "
                "data. It resumes with the corrected tokens, so the loss may jump."
            )
        if self.eval_corpus:
            notes += [f"In the evaluation data: {note}" for note in self.eval_corpus.stats.notes]
        num_held_out = len(self.corpus) - self.num_rows
        if num_held_out != self._holdout_count:
            notes.append(f"{num_held_out:,} rows are held out, so that rows with one prompt stay together.")
        if self.num_rows < self.config.batch:
            notes.append(f"There are fewer rows than --batch, so each step takes all {self.num_rows}.")
        notes += adapter_notes(self.config, self.inputs.folder, self.inputs.tokenizer)
        if self.config.ladder:
            notes.append(
                f"The model has Ladder residuals in the last {self.config.ladder} of its "
                f"{self.inputs.model_config.num_hidden_layers} blocks, so transformers loads the export only with "
                "trust_remote_code=True. A model that was trained without them starts worse, and needs tuning to heal."
            )
        return notes

    def learning_rate(self, step: int) -> float:
        index, run_step = self.place(step)
        return learning_rate(self.runs[index].config, run_step, self.steps // len(self.runs))


def _default_rate(config: TrainConfig, inputs: JobInputs) -> float:
    start = "random" if not source.weight_files(inputs.folder) else "adapters" if config.lora else "trained"
    rate = _RATES[start][config.optimizer == "zo"]
    if start == "trained" and config.optimizer == "zo":
        size = source.empty_model(inputs.model_config, config.trust_remote_code).num_parameters()
        return min(rate, float(f"{_ZO_RATE_TIMES_PARAMETERS / size:.0e}"))
    return rate


def prepare_job(
    config: TrainConfig, weights: bool = True, opener: Callable[[TrainConfig, Path], JobInputs] = open_training_inputs
) -> Job:
    """Without `weights`, as in a dry run, they are neither downloaded nor hashed."""
    runs = variants(config)
    for run in runs.values():
        zo_options.check_zo(run)
    sync_options.check_fleet(config, len(runs))
    folder = _find_model(config, weights)
    name = config.model or DEFAULT_MODEL
    config = with_adapter_options(config, folder)
    start = read_starting_point(folder)
    inputs = opener(config, folder)
    eval_data = config.eval_data or (None if config.data or config.holdout else BUILTIN_EVAL)
    may_evaluate = eval_data or config.holdout or config.is_federated
    if not may_evaluate and (config.eval_every or config.eval_rows):
        raise UserError("There is nothing to evaluate on. Add --eval-data or --holdout.")
    is_zo = config.optimizer == "zo"
    pinned = hub.at_commit(name, start.commit or hub.commit_of(name, folder))
    resolved = dataclasses.replace(
        config,
        model=_absolute(pinned) if name not in PRESETS else name,
        # The text itself, so that joiners need no file, and the run does not depend on one.
        chat_template=config.chat_template and inputs.tokenizer.chat_template,
        base=start.base if start.adapter else None,
        template_date=inputs.reading.today.isoformat() if prints_date(inputs.tokenizer) else None,
        data=_absolute_sources(config.data or BUILTIN),
        eval_data=eval_data and _absolute_sources(eval_data),
        holdout_split=(config.holdout_split or "sample") if config.holdout or config.is_federated else None,
        seq_len=inputs.reading.seq_len,
        epochs=config.epochs or (None if config.steps else 1.0),
        lr=_default_rate(config, inputs) if config.lr is None else config.lr,
        sync="exact" if (config.sweep or is_zo) and config.sync == "auto" else config.sync,
        zo_epsilon=config.zo_epsilon or ((1e-2 if config.lora else 1e-3) if is_zo else None),
        delay_profile=config.delay_profile and _absolute(config.delay_profile),
        lora_alpha=config.lora and (config.lora_alpha or 2.0 * config.lora),
        ladder=ladder_layers(inputs.model_config) or None,
    )
    job = read_job(resolved, inputs, model_id(name, folder) if weights else "", config.data, eval_data)
    is_chat = job.corpus.stats.format != "text"
    resolved = with_tokens_to_train(job.config, inputs.folder, inputs.model_config, inputs.tokenizer, is_chat)
    job = dataclasses.replace(job, config=resolved)
    if job.is_federated and not config.steps and (choice := sync_options.wanted_sync(config)):
        # The sites' data differ in length, so they are told the number of rounds.
        rounds = math.ceil(job.steps / choice.every)
        return dataclasses.replace(job, config=dataclasses.replace(resolved, steps=rounds, epochs=None))
    return job


def read_job(
    config: TrainConfig,
    inputs: JobInputs,
    model: str,
    data: str | Sequence[str] | None,
    eval_data: str | Sequence[str] | None,
) -> Job:
    corpus = inputs.read(data or BUILTIN)
    job = Job(config, inputs, model, corpus, inputs.for_evaluation().read(eval_data) if eval_data else None)
    if job.num_rows < 1:
        raise UserError(f"--holdout {config.holdout:g} leaves none of the {len(job.corpus)} rows to train on.")
    return job


def model_id(name: str, folder: Path) -> str:
    """A hash of the weights, or of what the folder was derived from."""
    derived_from = read_starting_point(folder).model_id
    if derived_from:
        return derived_from
    if name in PRESETS and not Path(name, "config.json").exists():
        return f"preset {name}"
    return weights_id(folder)


def _absolute_sources(sources: str | Sequence[str]) -> tuple[str, ...]:
    names = []
    for name in listed(sources):
        path, split = local_path(name)
        names.append(f"{_absolute(str(path))}::{split}" if split else _absolute(name))
    return tuple(names)


def _absolute(name: str) -> str:
    """So that a run's config means the same from any folder."""
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() or "*" in name else name
