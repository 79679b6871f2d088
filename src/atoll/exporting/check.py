"""An export's check of itself: what was written is loaded again, and compared with the trained model."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from atoll.chat.messages import Chat
from atoll.chat.template import ChatTemplate
from atoll.core import mapped
from atoll.core.errors import AtollError, UserError
from atoll.core.records import BadRecord
from atoll.data.corpus import Sample
from atoll.exporting.comparison import compare
from atoll.exporting.lora import LoraMatrices, attach
from atoll.exporting.samples import BUILT_IN, ExportText
from atoll.models.gguf.vocabulary_export import differ_by_leading_spaces
from atoll.models.loading import source
from atoll.models.loading.weights import mapped_model

_DEFAULT_TOKENS = (256, 2048)
_DEFAULT_PARAMETERS_TIMES_TOKENS = 10**12
_MAX_KL = 2.0
"""Two bits a weight stay below it. Weights in the wrong order or of the wrong scale do not."""
_MAX_UNQUANTIZED_KL = 0.1
_MIN_GAIN = 1e-3
"""A share of less would be noise."""
_TEXTS = (
    "Why don't fish (mostly) sleep? \"I'M not sure,\" she'd say: 1234567 + 3.14.",
    "def f(x):\n\n    return [x, -1]  \n\tend",
    " naïve café, 東京, Привет 🙂",
)
_CHAT = Chat(
    [
        {"role": role, "content": text}
        for role, text in zip(("system", "user", "assistant", "user"), ("Be brief.", *_TEXTS), strict=True)
    ],
    [],
)


class BrokenExport(AtollError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"The export failed its check, so nothing was written. {problem}")
        self.problem = problem


def default_check_tokens(num_parameters: int) -> int:
    fewest, most = _DEFAULT_TOKENS
    return min(max(_DEFAULT_PARAMETERS_TIMES_TOKENS // num_parameters, fewest), most)


@dataclass(frozen=True)
class Exported:
    folder: Path
    """The export, as `source.resolve` gives it."""
    is_requantized: bool = False
    lora: LoraMatrices | None = None
    """The adapter that was written beside it."""


@dataclass(frozen=True)
class ExportCheck:
    text: ExportText
    scratch: Path
    seed: int
    """Of a base model with random weights."""
    trust_remote_code: bool
    say: Callable[[str], None]

    def run(self, exported: Exported, trained: Path, base: Path | None, tokenizer: Any) -> dict[str, Any] | None:
        """The figures, if there is text and the model runs. Raises `BrokenExport` if the export is broken."""
        try:
            read_tokenizer = source.load_tokenizer(exported.folder, self.trust_remote_code)
            model = self._load(exported.folder)
        except UserError as error:
            raise BrokenExport(f"It cannot be loaded again: {error}") from None
        _compare_tokenizers(tokenizer, read_tokenizer, self.say)
        if exported.lora:
            attach(exported.lora, model)
        is_same = exported.folder == trained and not exported.lora
        models = [model if is_same else self._load(trained), model]
        num_embeddings = len(model.get_input_embeddings().weight)
        samples = [sample for sample in self.text.checked if sample.ids.max() < num_embeddings]
        if not samples:
            return None
        if base and self.text.kind != BUILT_IN:
            with suppress(UserError):  # It only shows the gain.
                models.append(self._load(base))

        try:
            comparison = compare(models, samples)
        except Exception as error:  # A model may come with its own code, and that can fail in any way.
            if _runs(models[0], samples[0]) and not _runs(model, samples[0]):
                raise BrokenExport(f"It does not run: {source.first_error_line(error)}") from error
            self.say(f"The export's outputs cannot be compared for this model: {source.first_error_line(error)}")
            return None
        trained_loss, exported_loss, *base_loss = comparison.losses
        if not math.isfinite(trained_loss):
            raise BrokenExport("The trained model itself gives NaN or infinity. Try an earlier --step.")
        if not math.isfinite(exported_loss + comparison.kl):
            raise BrokenExport("It gives NaN or infinity. If it is in float16, try --dtype bfloat16.")
        if comparison.kl > (_MAX_KL if exported.is_requantized else _MAX_UNQUANTIZED_KL):
            advice = " Give it more bits, or more --calibrate-tokens." if exported.is_requantized else ""
            raise BrokenExport(f"Its mean KL divergence from the trained model is {comparison.kl:.3g}.{advice}")
        gain = base_loss[0] - trained_loss if base_loss else 0.0
        return {
            "text": self.text.kind,
            "tokens": comparison.num_tokens,
            "kl": max(comparison.kl, 0.0),
            "top1_agreement": comparison.top1_agreement,
            "base_loss": base_loss[0] if base_loss else None,
            "trained_loss": trained_loss,
            "exported_loss": exported_loss,
            "gain_kept": (base_loss[0] - exported_loss) / gain if gain > _MIN_GAIN else None,
        }

    def _load(self, folder: Path) -> Any:
        return mapped_model(folder, mapped.MmapAllocator(self.scratch), self.seed, self.trust_remote_code)


def _runs(model: Any, sample: Sample) -> bool:
    with suppress(Exception):
        compare([model, model], [sample])
        return True
    return False


def _compare_tokenizers(expected: Any, found: Any, say: Callable[[str], None]) -> None:
    cases = {repr(text): (expected.encode(text), found.encode(text)) for text in _TEXTS}
    cases["a conversation"] = (_chat_ids(expected) or [], _chat_ids(found) or [])
    differing = {what: pair for what, pair in cases.items() if pair[0] != pair[1]}
    for what, (ours, theirs) in differing.items():
        if not differ_by_leading_spaces(expected, ours, theirs):
            raise BrokenExport(f"Its tokenizer gives other prompt tokens for {what}.")
    if differing:
        say(
            "llama.cpp cannot place SentencePiece's leading space as transformers does, in any GGUF of this model. "
            f"The first token of a text, or the one after a special token, differs for {[*differing][-1]}."
        )


def _chat_ids(tokenizer: Any) -> Sequence[int] | None:
    try:
        template = ChatTemplate(tokenizer, date(2000, 1, 1))
        return template.encode(template.prompt(_CHAT))
    except (UserError, BadRecord):
        return None
