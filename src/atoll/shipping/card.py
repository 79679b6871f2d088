"""The model card: a README.md with the hub's metadata, and the license files that go with it.

It is made from names and numbers alone. Whatever came from a user stands in a code span, so that it stays text.
"""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from huggingface_hub import ModelCardData

from atoll.core.owned_files import CARD
from atoll.core.text import printable
from atoll.models.loading import multimodal
from atoll.scoring.stored import MetricChange, format_metric
from atoll.shipping.origin import Origin

_MAX_TEXT_LENGTH = 200
_PLACEHOLDER = "PATH"
_OBJECTIVES = {
    "sft": "supervised fine-tuning",
    "dpo": "direct preference optimization (DPO)",
    "kto": "Kahneman-Tversky optimization (KTO)",
    "orpo": "odds ratio preference optimization (ORPO)",
    "simpo": "simple preference optimization (SimPO)",
    "distill": "knowledge distillation",
    "rl": "reinforcement learning",
    "text": "next-token prediction",
}


@dataclass(frozen=True)
class Training:
    objective: str
    num_steps: int
    recipe: Mapping[str, str]
    """The value of each flag."""
    data: Sequence[str]
    validation_data: Sequence[str] = ()
    hub_datasets: Sequence[str] = ()
    num_samples: int | None = None
    is_federated: bool = False
    results: Mapping[str, MetricChange] = field(default_factory=dict)
    """On the validation data."""
    num_prompts: int = 0


@dataclass(frozen=True)
class Weights:
    """The files that a card lies beside."""

    format: Literal["transformers", "peft", "gguf", "ollama"] = "transformers"
    precision: str | None = None
    """The type that the weights were converted to, if any."""
    is_quantized: bool = False
    gguf_files: Sequence[str] = ()
    """The model's, and then the adapter's if it is apart."""
    has_adapter_folder: bool = False


@dataclass(frozen=True)
class ModelCard:
    origin: Origin | None
    """None for a model that began with random weights."""
    training: Training | None = None
    adapter: str | None = None
    """The name of an adapter that was merged, or that training continued."""
    is_lora: bool = False
    is_chat: bool = True
    auto_class: str = "AutoModelForCausalLM"
    has_own_code: bool = False

    @classmethod
    def of(cls, model_config: Any, **facts: Any) -> "ModelCard":
        auto_class = multimodal.auto_class(model_config).__name__
        return cls(auto_class=auto_class, has_own_code=bool(getattr(model_config, "auto_map", None)), **facts)

    def files(self, weights: Weights, repo: str | None = None) -> dict[str, bytes]:
        """The card and the base model's license files, by name. `repo` is the hub repository that they go to."""
        sections = [
            f"---\n{ModelCardData(**self._metadata(weights)).to_yaml()}\n---",
            f"# {_code(repo.partition('/')[2]) if repo else 'Model card'}",
            self._introduction(weights),
            *self._results(weights),
            "## Usage",
            *self._usage(weights, repo),
            *self._training(),
            *self._license(),
        ]
        license_files = self.origin.license_files if self.origin else {}
        return {CARD: ("\n\n".join(sections) + "\n").encode(), **license_files}

    def _metadata(self, weights: Weights) -> dict[str, Any]:
        training = self.training
        tags = ["atoll"]
        if training and training.objective in _OBJECTIVES.keys() - {"text"}:
            tags.append(training.objective)
        if self.is_lora:
            tags.append("lora")
        metadata: dict[str, Any] = {
            "library_name": "gguf" if weights.gguf_files else weights.format,
            "pipeline_tag": "text-generation",
            "tags": tags,
        }
        if training and training.hub_datasets:
            metadata["datasets"] = list(training.hub_datasets)
        if not self.origin:
            return metadata
        if self.origin.on_hub:
            metadata["base_model"] = self.origin.on_hub.repo
            if weights.format == "peft":
                metadata["base_model_relation"] = "adapter"
            elif training or self.adapter:
                metadata["base_model_relation"] = "finetune"
            elif weights.is_quantized:
                metadata["base_model_relation"] = "quantized"
        return metadata | self.origin.license

    def _introduction(self, weights: Weights) -> str:
        base = self._base_in_words()
        training = self.training
        if training:
            method = _OBJECTIVES.get(training.objective) or f"the objective {_code(training.objective)}"
            kind = "A fine-tune of" if self.origin else "A model that began with"
            if weights.format == "peft":
                kind = "An adapter for"
            sentences = [f"{kind} {base}, trained with atoll by {method} for {_count(training.num_steps, 'step')}."]
            if self.adapter:
                sentences.append(f"Training continued the adapter {_code(self.adapter)}.")
        elif self.adapter:
            sentences = [f"This is {base}, with the adapter {_code(self.adapter)}, exported with atoll."]
        else:
            sentences = [f"This is {base}, converted with atoll."]
        if weights.precision:
            sentences.append(f"The weights are {'quantized to' if weights.is_quantized else 'in'} {weights.precision}.")
        if weights.has_adapter_folder:
            sentences.append("The adapter is merged into the weights, and `adapter/` holds it for peft.")
        return " ".join(sentences)

    def _base_in_words(self) -> str:
        if not self.origin:
            return "random weights"
        on_hub = self.origin.on_hub
        if not on_hub:
            return f"the local model {_code(self.origin.name)}"
        revision = f" (revision {_code(on_hub.revision)})" if on_hub.revision else ""
        return f"{_code(on_hub.name)}{revision}"

    def _results(self, weights: Weights) -> list[str]:
        training = self.training
        if not (training and training.results):
            return []
        rows = []
        for name, change in training.results.items():
            interval = " to ".join(f"{end:+.4g}" for end in change.interval or ())
            rows.append([_code(name), _figure(name, change.before), _figure(name, change.after), interval])
        header = ["metric", "before", "after", "95% confidence interval of the change"]
        if not any(row[-1] for row in rows):
            header, *rows = (row[:-1] for row in [header, *rows])
        data = _names(training.validation_data) or "samples that were held out of the training data"
        sentences = [f"Measured on {data}."]
        if training.num_prompts:
            sentences.append(f"The metrics score greedy completions of {_count(training.num_prompts, 'prompt')}.")
        if weights.precision:
            sentences.append(f"The figures are from before the conversion to {weights.precision}.")
        return ["## Results", _table(header, rows), " ".join(sentences)]

    def _usage(self, weights: Weights, repo: str | None) -> list[str]:
        if weights.gguf_files:
            return [_fenced("sh", _gguf_commands(weights, repo))]
        name = repo or _PLACEHOLDER
        where = [] if repo else [f"`{_PLACEHOLDER}` is this folder."]
        serve = ["atoll", "serve", "--model", name, *(["--trust-remote-code"] if self.has_own_code else [])]
        return [*where, _fenced("python", self._python(weights, name)), _fenced("sh", [shlex.join(serve)])]

    def _python(self, weights: Weights, name: str) -> list[str]:
        arguments = json.dumps(name) + (", trust_remote_code=True" if self.has_own_code else "")
        if weights.format == "peft":
            model_class = "AutoPeftModelForCausalLM"
            lines = [f"from peft import {model_class}", "from transformers import AutoTokenizer"]
        else:
            model_class = self.auto_class
            lines = [f"from transformers import {model_class}, AutoTokenizer"]
        lines += [
            "",
            f"tokenizer = AutoTokenizer.from_pretrained({arguments})",
            f"model = {model_class}.from_pretrained({arguments})",
        ]
        if self.is_chat:
            lines += [
                'messages = [{"role": "user", "content": "Hello!"}]',
                'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
            ]
        else:
            lines.append('inputs = tokenizer("Once upon a time", return_tensors="pt")')
        return [*lines, "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=64)[0]))"]

    def _training(self) -> list[str]:
        training = self.training
        if not training:
            return []
        data = _names(training.data)
        if training.num_samples:
            data += f" ({_count(training.num_samples, 'sample')})"
        others = " Other sites trained on data of their own." if training.is_federated else ""
        rows = [[_code(flag), _code(value) if value else "on"] for flag, value in training.recipe.items()]
        return ["## Training", f"Data: {data}.{others}", _table(["option", "value"], rows)]

    def _license(self) -> list[str]:
        if not self.origin:
            return []
        stated = self.origin.license.get("license_name") or self.origin.license.get("license")
        files = _names(list(self.origin.license_files))
        sentences = []
        if stated:
            names = _names(stated if isinstance(stated, list) else [stated])
            sentences.append(f"The base model's license, {names}, is carried over.")
        if files:
            sentences.append(f"The base model's terms are in {files}.")
        if not sentences:
            sentences.append("No license was found with the base model. Check its terms before you share this one.")
        return ["## License", " ".join(sentences)]


def _gguf_commands(weights: Weights, repo: str | None) -> list[str]:
    model, *adapter = weights.gguf_files
    commands = [["hf", "download", repo, "--local-dir", "."]] if repo else []
    commands.append(["llama-cli", "-m", model, *(["--lora", *adapter] if adapter else [])])
    if weights.format == "ollama":
        commands += [["ollama", "create", "model", "-f", "Modelfile"], ["ollama", "run", "model"]]
    return [shlex.join(map(_one_line, command)) for command in commands]


def _figure(name: str, value: float | None) -> str:
    """As the end of a run prints it."""
    return f"{value:.4f}" if name.startswith("eval_") and value is not None else format_metric(value)


def _one_line(text: str) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= _MAX_TEXT_LENGTH else f"{line[:_MAX_TEXT_LENGTH]}…"


def _backticks_around(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    line = _one_line(text) or " "
    ticks = _backticks_around(line, 1)
    return f"{ticks} {line} {ticks}" if "`" in line else f"{ticks}{line}{ticks}"


def _fenced(language: str, lines: Sequence[str]) -> str:
    text = "\n".join(lines)
    ticks = _backticks_around(text, 3)
    return f"{ticks}{language}\n{text}\n{ticks}"


def _names(names: Sequence[str]) -> str:
    return ", ".join(map(_code, names))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def cell(text: str) -> str:
        # A bar ends a cell even within a code span, unless an odd number of backslashes precedes it.
        return re.sub(r"(\\*)\|", r"\1\1\\|", text)

    return "\n".join(f"| {' | '.join(map(cell, row))} |" for row in [header, ["---"] * len(header), *rows])
