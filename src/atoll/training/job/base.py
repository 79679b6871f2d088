"""The job that a run trains: its steps, their samples and learning rates, and its identity."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from atoll.config.layout import Degrees
from atoll.config.metrics import without_code
from atoll.config.mix import shares_of
from atoll.config.options import listed
from atoll.config.sweep import variants
from atoll.config.train import TrainConfig
from atoll.core import memory_model
from atoll.data.corpus import ROW_NAMES, Corpus
from atoll.data.holdout import HoldoutSplit, last_of_each_source, sample_holdout
from atoll.data.mix import MixedOrder, SourceShare, source_shares
from atoll.data.order import SampleOrder
from atoll.models.adapters.folder import weights_id
from atoll.models.loading import source
from atoll.scoring.metrics import default_max_tokens, open_metrics
from atoll.scoring.prompts import EvalPrompts
from atoll.training.adapter_options import adapter_notes
from atoll.training.job.identity import fleet_key, run_identity
from atoll.training.job.inputs import JobInputs
from atoll.training.job.teacher import TeacherModel
from atoll.training.objectives.base import Objective, make_objective
from atoll.training.objectives.distill import Distill
from atoll.training.optim.base import Optimizer, make_optimizer
from atoll.training.optim.lr_schedule import learning_rate
from atoll.training.optim.matrices import state_size
from atoll.training.teacher.targets import TeacherTargets


@dataclass(frozen=True)
class Job:
    """A resolved config with its model and its data. It says which samples each step trains on."""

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
    """Among the islands of this machine. At a federated site, each takes the samples in its own order."""
    federation: str | None = None
    """At a site that has joined, the name that the first site's data gave the run."""
    recorded_identity: dict[str, Any] | None = field(default=None, kw_only=True)
    """That of the run which this job continues. If its tokens have been corrected since, it still names the first."""
    teacher: TeacherModel | None = field(default=None, kw_only=True)
    """On an island that runs the teacher itself."""
    teacher_targets: TeacherTargets | None = field(default=None, kw_only=True)

    def with_teacher(self, teacher: TeacherModel) -> "Job":
        targets = teacher.targets(self.corpus, self.eval_corpus)
        return dataclasses.replace(self, teacher=teacher, teacher_targets=targets)

    def with_teacher_targets(self, folder: Path) -> "Job":
        """For an island that is given the teacher's outputs."""
        corpora = [corpus.fingerprint for corpus in (self.corpus, self.eval_corpus) if corpus]
        return dataclasses.replace(self, teacher_targets=TeacherTargets.open(folder, corpora))

    eval_prompts: EvalPrompts = field(default_factory=EvalPrompts, kw_only=True)
    """Those that `--metric` has completed."""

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
        if self.teacher_targets:
            return Distill.of(self.config, self.teacher_targets)
        return make_objective(self.config)

    @property
    def num_weight_sets(self) -> int:
        """How many copies of the trained weights the executor holds: one for each run, and any reference model."""
        return len(self.runs) + (1 if self.objective.needs_reference else 0)

    def num_state_tensors(self, model: torch.nn.Module) -> float:
        """How many fp32 tensors of the trained weights' size an executor keeps, besides weights and gradient."""
        return memory_model.num_state_tensors(
            state_size(self.optimizer, model),
            num_runs=len(self.runs),
            has_reference=self.objective.needs_reference,
            is_sharded=Degrees.parse(self.config.layout).size > 1,
        )

    def reserved_bytes(self, device: torch.device) -> int:
        """How much of a process's share of the free memory on `device` something other than training will need."""
        return 0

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
        """None if the training samples are the corpus's first."""
        if not 0 < self._holdout_count < len(self.corpus):
            return None
        if self.config.holdout_split == "sample":
            return sample_holdout(self.corpus, self._holdout_count, self.config.seed, bool(self.shares))
        return last_of_each_source(self.corpus.source_rows, self._holdout_count) if self.shares else None

    @cached_property
    def shares(self) -> tuple[Fraction, ...] | None:
        """In a weighted mix, each source's share of the samples."""
        weights = self.config.data_weights or ()
        return shares_of(weights) if len(weights) > 1 else None

    @property
    def sources(self) -> list[SourceShare]:
        """What a run takes from each source of `--data`. It is empty if there is only one."""
        names = listed(self.config.data)
        if len(names) < 2:
            return []
        split = self._sampled_split
        rows: range | np.ndarray = split.training if split else range(self.num_rows)
        num_samples = self.order.max_samples or self.steps // len(self.runs) * self.order.batch
        return source_shares(names, self.corpus, rows, self.shares, num_samples)

    @property
    def num_rows(self) -> int:
        """How many samples are trained on."""
        split = self._sampled_split
        return len(split.training) if split else len(self.corpus) - self._holdout_count

    @property
    def training_rows(self) -> Sequence[int]:
        """The indices of the samples that are not held out."""
        split = self._sampled_split
        return split.training.tolist() if split else range(self.num_rows)

    @property
    def is_qlora(self) -> bool:
        return bool(self.config.quantize) or source.is_quantized(self.inputs.folder)

    @property
    def order(self) -> SampleOrder:
        limit = None if self.config.epochs is None else max(1, round(self.config.epochs * self.num_rows))
        seed = self.config.seed + self.index if self.is_federated else self.config.seed
        split = self._sampled_split
        subset = split.training if split else None
        batch = min(self.config.batch, self.num_rows)
        if self.shares:
            source_rows = self.corpus.source_rows
            return MixedOrder(self.num_rows, batch, seed, limit, subset, source_rows=source_rows, shares=self.shares)
        return SampleOrder(self.num_rows, batch, seed, limit, subset)

    @property
    def steps(self) -> int:
        """A sweep's runs take theirs in turn, and all count."""
        steps_per_run = self.config.steps or math.ceil((self.order.max_samples or 0) / self.order.batch)
        return len(self.variants) * steps_per_run

    def place(self, step: int) -> tuple[int, int]:
        """The index of the run that a step belongs to, and that run's own number for it."""
        earlier, index = divmod(step - 1, len(self.variants))
        return index, earlier + 1

    def is_due(self, step: int, every: int | None) -> bool:
        """Whether all runs have taken a multiple of `every` steps by this one, and it is not the last."""
        return every is not None and step % (every * len(self.variants)) == 0 and step < self.steps

    def rows(self, step: int) -> list[int]:
        """The indices of the step's samples in the corpus."""
        _, run_step = self.place(step)
        return self.order.rows(run_step)

    @property
    def validation_samples(self) -> tuple[Corpus, Sequence[int]]:
        """The corpus that holds them, and their indices. There may be none."""
        if self.eval_corpus:
            return self.eval_corpus, range(len(self.eval_corpus))
        split = self._sampled_split
        return self.corpus, split.held_out.tolist() if split else range(self.num_rows, len(self.corpus))

    @property
    def held_out(self) -> tuple[Corpus, Sequence[int]]:
        """The validation samples that `--eval-rows` chooses."""
        corpus, rows = self.validation_samples
        count = self.config.eval_rows or len(rows)
        spaced = rows if count >= len(rows) else [rows[index * len(rows) // count] for index in range(count)]
        return corpus, spaced

    @property
    def max_new_tokens(self) -> int:
        """In a completion that `--metric` scores."""
        metrics = open_metrics(without_code(self.config.metric or ()))
        return self.config.metric_tokens or default_max_tokens(metrics, self.eval_prompts.prompts)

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
        rows = f"{stats.rows:,} {ROW_NAMES[self.corpus.kind]}"
        return f"Read {rows}: {stats.tokens:,} tokens, {stats.scored_tokens:,} of them loss tokens."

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
        data: dict[str, Any]
        if self.is_federated:
            # Enough to tell federations apart, and too little to tell anything about the data.
            data = {"data": self.federation or self.corpus.fingerprint[:6], "sync": "federated"}
        else:
            data = {"data": self.corpus.fingerprint[:16], "holdout": len(self.corpus) - self.num_rows}
            if self.shares:
                sources = zip(self.shares, self.corpus.source_rows, strict=True)
                data["data_weights"] = ", ".join(f"{share} from {rows} rows" for share, rows in sources)
        if self.teacher_targets:
            data["teacher"] = self.teacher_targets.spec.model
            data |= self.config.distillation_settings
        return run_identity(self.config, self.model_id, data)

    @property
    def key(self) -> str:
        """Equal for islands that can train together: they take the same branches at the same steps."""
        eval_tokens = self.eval_corpus.fingerprint if self.eval_corpus and not self.is_federated else ""
        train_tokens = "" if self.is_federated else self.corpus.fingerprint
        identity = self.identity
        if self.config.quantize and source.is_quantized(self.inputs.folder):
            # Calibration may give other weights on another machine, under the same identity.
            identity["quantized_weights"] = weights_id(self.inputs.folder)
        return fleet_key(self.config, identity, self.steps, eval_tokens, train_tokens)

    @property
    def notes(self) -> list[str]:
        """What the user should know about how the data was read, and about the model."""
        stats = self.corpus.stats
        notes = list(stats.notes) if stats.format == "text" else [*self.inputs.notes, *stats.notes]
        if self.has_corrected_tokens:
            notes.append(
                "An earlier release of atoll began this run, and made other tokens or another loss mask of the same "
                "data. It resumes with the corrected tokens, so the loss may jump."
            )
        if self.corpus.kind != "samples":
            notes.append(self._preference_note)
        if self.shares:
            notes += [source.sentence for source in self.sources]
        if self.eval_corpus:
            notes += [f"In the evaluation data: {note}" for note in self.eval_corpus.stats.notes]
        num_held_out = len(self.corpus) - self.num_rows
        if num_held_out != self._holdout_count:
            notes.append(f"{num_held_out:,} samples are held out, so that samples with one prompt stay together.")
        if self.num_rows < self.config.batch:
            notes.append(f"There are fewer samples than --batch, so each step takes all {self.num_rows}.")
        notes += self.eval_prompts.notes
        notes += adapter_notes(self.config, self.inputs.folder, self.inputs.tokenizer)
        if self.config.ladder:
            notes.append(
                f"The model has Ladder residuals in the last {self.config.ladder} of its "
                f"{self.inputs.model_config.num_hidden_layers} blocks, so transformers loads the export only with "
                "trust_remote_code=True. A model that was trained without them starts worse, and needs tuning to heal."
            )
        return notes

    @property
    def _preference_note(self) -> str:
        """The columns may have chosen the objective, so the user may not know it."""
        note = f"The objective is {self.config.objective}"
        if self.corpus.labels is None:
            return f"{note}. --objective sft would train on the chosen responses alone."
        num_desirable = int(self.corpus.labels.sum())
        return (
            f"{note}, with {num_desirable:,} desirable and {len(self.corpus) - num_desirable:,} undesirable samples. "
            "--objective sft would train on the desirable ones alone."
        )

    def learning_rate(self, step: int) -> float:
        index, run_step = self.place(step)
        return learning_rate(self.runs[index].config, run_step, self.steps // len(self.runs))
