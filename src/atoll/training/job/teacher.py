"""From `--teacher` to a model that fits the student: its folder, its tokenizer, and where its outputs are kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from atoll.config.train import EvalConfig
from atoll.core.device import pick_device, pick_dtype
from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.data.corpus import Corpus
from atoll.models.adapters.folder import find_adapter
from atoll.models.adapters.starting_folder import weights_id
from atoll.models.adapters.starting_point import read_starting_point
from atoll.models.head import logit_scale_and_cap
from atoll.models.loading import source
from atoll.models.loading.cache import hash_of
from atoll.training.job.inputs import JobInputs, open_inputs
from atoll.training.teacher.targets import TeacherSpec, TeacherTargets

_MAX_UNSHARED = 0.01
"""Of the vocabulary. Models of one family differ in a few special tokens."""


@dataclass(frozen=True)
class TeacherModel:
    config: EvalConfig
    """Loads it as `eval` would."""
    inputs: JobInputs
    spec: TeacherSpec
    unshared_tokens: dict[int, str]
    """The student's tokens that the teacher lacks, or has under another name."""

    def targets(self, *corpora: Corpus | None) -> TeacherTargets:
        """They are in the cache, so that other runs with this teacher and data need not compute them again."""
        fingerprints = tuple(corpus.fingerprint for corpus in corpora if corpus)
        return TeacherTargets(cache_dir("teacher") / self.spec.key, self.spec, fingerprints)


def open_teacher(config: EvalConfig, student: JobInputs, weights: bool = True) -> TeacherModel:
    """Without `weights`, as in a dry run, they are neither downloaded nor hashed."""
    assert config.teacher
    shared = ("dtype", "device", "kernels", "memory", "seed", "trust_remote_code")
    own_config = EvalConfig(model=config.teacher, **{option: getattr(config, option) for option in shared})
    with naming_the_teacher():
        skips_weights = not weights and not find_adapter(config.teacher, config.trust_remote_code)
        folder = source.resolve(config.teacher, False, config.trust_remote_code) if skips_weights else None
        inputs = open_inputs(own_config, folder)
        if weights:
            source.require_weights(inputs.folder)
        head_size, hidden_size = _head_shape(inputs, config)
    unshared, num_common = _compare_tokenizers(config, student.tokenizer, inputs.tokenizer)
    # Rows that only pad a vocabulary count where both models have them, and neither has a token there.
    num_tokens = min(head_size, _head_shape(student, config)[0], num_common or head_size)
    scale, softcap = logit_scale_and_cap(inputs.model_config)
    top_k = config.teacher_top_k and min(config.teacher_top_k, num_tokens)
    spec = TeacherSpec(
        model=_model_id(inputs.folder, config.seed) if weights else "",
        config=hash_of([inputs.folder / "config.json"]),
        dtype=str(pick_dtype(config.dtype, pick_device(config.device))).removeprefix("torch."),  # type: ignore[arg-type]
        hidden_size=hidden_size,
        num_tokens=num_tokens,
        scale=float(scale),
        softcap=None if softcap is None else float(softcap),
        top_k=top_k,
        temperature=float(config.distill_temperature or 1) if top_k else None,
    )
    return TeacherModel(own_config, inputs, spec, unshared)


@contextmanager
def naming_the_teacher() -> Iterator[None]:
    """The loaders' messages speak of `--model`, or of the model."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("--model ", "--teacher ")
        raise UserError(message if "--teacher " in message else f"In the model of --teacher: {message}") from None


def _model_id(folder: Path, seed: int) -> str:
    found = read_starting_point(folder).model_id or weights_id(folder)
    return found if source.weight_files(folder) else f"{found} seed {seed}"


def _head_shape(inputs: JobInputs, config: EvalConfig) -> tuple[int, int]:
    weight = source.empty_model(inputs.model_config, config.trust_remote_code).get_output_embeddings().weight
    return weight.shape[0], weight.shape[1]


def _compare_tokenizers(config: EvalConfig, student: Any, teacher: Any) -> tuple[dict[int, str], int | None]:
    """The student's tokens that the teacher does not share, and the shorter one's length if their lengths differ."""
    ours = {token_id: text for text, token_id in student.get_vocab().items()}
    theirs = {token_id: text for text, token_id in teacher.get_vocab().items()}
    unshared = {token_id: text for token_id, text in sorted(ours.items()) if theirs.get(token_id) != text}
    ordinary = [token_id for token_id in unshared if token_id not in student.added_tokens_decoder]
    if len(ordinary) > _MAX_UNSHARED * len(ours):
        first = ordinary[0]
        found = repr(theirs[first]) if first in theirs else "missing"
        raise UserError(
            f"--teacher {config.teacher} has another tokenizer than the student: token {first} is {found} there and "
            f"{ours[first]!r} here, and {len(unshared):,} tokens differ in all. Distillation compares the two models' "
            "probabilities token by token. Choose a teacher of the same family, or fine-tune on answers that it has "
            "written with atoll generate."
        )
    return unshared, None if max(ours) == max(theirs) else min(max(ours), max(theirs)) + 1
