"""Knowledge distillation: the KL divergence from a teacher's next-token distribution, mixed with cross-entropy."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from atoll.config.teacher import TeacherOptions
from atoll.kernels.base import Backend
from atoll.kernels.reference.softmax import local_token_ids
from atoll.models.logits_loss import LogitsObjective
from atoll.models.token_loss import Extras
from atoll.training.batch import Batch
from atoll.training.objectives.base import LogprobModel, Objective
from atoll.training.teacher.head import NO_LOGIT, TeacherHead
from atoll.training.teacher.targets import HIDDEN, TOP_IDS, TOP_LOGPROBS, TeacherTargets

_TEACHER_PRODUCTS = "teacher_products"


@dataclass(frozen=True)
class Distill(Objective, LogitsObjective):
    """w T² KL(teacher ‖ student) + (1 - w) cross-entropy. Only the divergence is taken at the `temperature` T.

    With the teacher's top k, all other tokens count as one outcome, so the divergence is still 0 for equal models.
    """

    _: KW_ONLY
    distill_weight: float = 1.0
    targets_folder: str = ""
    corpora: str = ""
    """The fingerprints of the corpora whose targets it reads, with spaces between them."""

    @classmethod
    def of(cls, config: TeacherOptions, targets: TeacherTargets) -> Self:
        return cls(
            config.distill_temperature or 1.0,
            distill_weight=config.distill_weight or 1.0,
            targets_folder=str(targets.folder.absolute()),
            corpora=" ".join(targets.corpora),
        )

    def prepare(self, batch: Batch, model: LogprobModel) -> Batch:
        return batch.with_extras(**self._targets.extras(batch))

    def slice_extras(self, extras: Extras, tokens: range, backend: Backend) -> Extras:
        if HIDDEN not in extras:
            return extras
        return {_TEACHER_PRODUCTS: self._teacher_head.products(extras[HIDDEN], tokens, backend)}

    def summarize(self, logits: Tensor, first_token: int, targets: Tensor, extras: Extras) -> Tensor:
        """The target's logit, the log-sum-exps without and with the temperature, and then the teacher's terms."""
        columns, is_local = local_token_ids(targets[:, None], first_token, first_token + logits.shape[1])
        target_logit = (logits.gather(1, columns) * is_local)[:, 0]
        logsumexp = logits.logsumexp(1)
        tempered = logits
        tempered_logsumexp = logsumexp
        if self.temperature != 1:
            tempered = logits / self.temperature
            tempered_logsumexp = tempered.logsumexp(1)
        if TOP_IDS in extras:
            terms = _top_k_terms(tempered, first_token, extras[TOP_IDS].long(), extras[TOP_LOGPROBS])
        else:
            teacher_logits = self._teacher_head.logits(extras[_TEACHER_PRODUCTS]) / self.temperature
            terms = _exact_terms(tempered, teacher_logits)
        return torch.stack([target_logit, logsumexp, tempered_logsumexp, *terms], 1)

    def summary_losses(self, summaries: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        target_logits, logsumexps, tempered_logsumexps, *terms = summaries.unbind(2)
        cross_entropy = logsumexps.logsumexp(0) - target_logits.sum(0)
        join = _join_exact_terms if len(terms) == 2 else _join_top_k_terms
        divergence = join(*terms) + tempered_logsumexps.logsumexp(0)
        losses = self.distill_weight * self.temperature**2 * divergence + (1 - self.distill_weight) * cross_entropy
        return losses, {"kl": divergence, "cross_entropy": cross_entropy}

    @cached_property
    def _targets(self) -> TeacherTargets:
        return TeacherTargets.open(Path(self.targets_folder), self.corpora.split())

    @cached_property
    def _teacher_head(self) -> TeacherHead:
        return TeacherHead(self._targets)


# With the teacher's probabilities q and the student's logits z, KL = Σ q (log q - z) + logsumexp(z). The functions
# below give that sum: a slice's terms of it, and then the sum itself from the terms (slices, tokens) of all slices.


def _exact_terms(logits: Tensor, teacher_logits: Tensor) -> list[Tensor]:
    """The teacher may lack the last tokens of the slice, or all of them."""
    width = teacher_logits.shape[1]
    if not width:
        return [logits.new_full((len(logits),), NO_LOGIT), logits.new_zeros(len(logits))]
    mean_difference = (teacher_logits.softmax(1) * (teacher_logits - logits[:, :width])).sum(1)
    return [teacher_logits.logsumexp(1), mean_difference]


def _join_exact_terms(teacher_logsumexps: Tensor, mean_differences: Tensor) -> Tensor:
    return (teacher_logsumexps.softmax(0) * mean_differences).sum(0) - teacher_logsumexps.logsumexp(0)


def _top_k_terms(logits: Tensor, first_token: int, top_ids: Tensor, teacher_logprobs: Tensor) -> list[Tensor]:
    """The last of `teacher_logprobs` is that of all other tokens together."""
    columns, is_local = local_token_ids(top_ids, first_token, first_token + logits.shape[1])
    top_logprobs = teacher_logprobs[:, :-1]
    top_sum = (top_logprobs.exp() * (top_logprobs - logits.gather(1, columns)) * is_local).sum(1)
    others_logsumexp = logits.scatter_add(1, columns, is_local * NO_LOGIT).logsumexp(1)
    return [top_sum, others_logsumexp, teacher_logprobs[:, -1]]


def _join_top_k_terms(top_sums: Tensor, others_logsumexps: Tensor, others_logprobs: Tensor) -> Tensor:
    others_logprob = others_logprobs[0]
    return top_sums.sum(0) + others_logprob.exp() * (others_logprob - others_logsumexps.logsumexp(0))
