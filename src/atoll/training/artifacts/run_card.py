"""The model card of a run, from its folder's options and logs. No text of the data or of the model's output is read."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from atoll.config.options import flag, listed, read_toml
from atoll.config.sweep import variants
from atoll.config.train import TrainConfig
from atoll.core.bounded_reads import bounded_lines
from atoll.core.user_functions import function_name
from atoll.data.readers.builtin import BUILTIN, BUILTIN_EVAL
from atoll.data.readers.files import format_of
from atoll.data.readers.hub import HUB_NAME
from atoll.data.sources import split_columns
from atoll.models.adapters.starting_point import read_starting_point
from atoll.models.loading import source
from atoll.models.loading.presets import PRESETS
from atoll.scoring.stored import MetricChange, read_summary
from atoll.shipping.card import ModelCard, Training
from atoll.shipping.origin import Origin, last_part, public_name
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.artifacts.sweep_results import best_run, lines_of_run
from atoll.training.held_out import has_baseline
from atoll.training.objectives.base import PREFERENCE_SETTINGS, make_objective
from atoll.training.telemetry.logger import LogLine, read_lines

_BESIDES_IDENTITY = ("teacher", "steps", "epochs", "data_weights", "holdout", "patience")
_PREFERENCE_OBJECTIVES = ("dpo", "kto", "orpo", "simpo")
_NOT_IN_RECIPE = ("objective", "dropout", "holdout_split")
_WORDS = ("optimizer", "schedule", "lora_targets", "quantize", "train_tokens", "loss", "data_weights")
"""The options whose text is shown as it is. Any other text may be a path, a host or a part of the data."""
_ROWS_FROM_PYTHON = re.compile(r"python-[0-9a-f]{24}\.\w+")


class _DataEvent(msgspec.Struct):
    kind: str = ""
    rows: int = 0
    tokens: int = 0
    scored_tokens: int = 0

    @property
    def is_plain_text(self) -> bool:
        return 0 < self.tokens <= self.scored_tokens + self.rows


def run_card(
    folder: RunDirectory, step: int, trust_remote_code: bool, variant: str | None = None, moved_base: str | None = None
) -> ModelCard:
    """For the checkpoint of `step`. A sweep's `variant` is by default its best run."""
    config = folder.read_config()
    runs = variants(config)
    names = list(runs)
    lines = [line for line in read_lines(folder.metrics) if line["step"] <= step]
    best = best_run(names, lines)
    variant = variant or best
    run_step = -(-step // len(names))
    # Those of `rl` are only in the file.
    options = read_toml(folder.config) | asdict(runs[variant])
    if config.objective in _PREFERENCE_OBJECTIVES:  # Their defaults are not in the config.
        options |= asdict(make_objective(runs[variant]))
    data = _read_data_event(folder)

    results = _held_out_results(folder, lines_of_run(variant, names, lines) if variant else lines, run_step)
    summary = read_summary(folder.path)
    if summary and (summary.step, best) != (step, variant):
        summary = None  # It is of other weights.
    sources = _without_columns(config.data)
    training = Training(
        objective=_objective(options, data),
        num_steps=run_step,
        recipe=_recipe(options, [*folder.identity(), *PREFERENCE_SETTINGS, *_BESIDES_IDENTITY]),
        data=[_data_name(name) for name in sources],
        validation_data=[_data_name(name) for name in _without_columns(config.eval_data)],
        hub_datasets=list(dict.fromkeys(filter(None, map(_hub_dataset, sources)))),
        num_samples=data.rows,
        is_federated=config.is_federated,
        results=results | (summary.metrics if summary else {}),
        num_prompts=summary.num_prompts if summary and summary.metrics else 0,
    )
    continues_adapter = read_starting_point(folder.base).adapter is not None
    return ModelCard.of(
        source.load_config(folder.base, trust_remote_code),
        origin=_origin(folder, config, continues_adapter, moved_base),
        training=training,
        adapter=public_name(config.model or "") if continues_adapter else None,
        is_lora=bool(config.lora),
        is_chat=options.get("chat", not data.is_plain_text),
    )


def _origin(folder: RunDirectory, config: TrainConfig, continues_adapter: bool, moved: str | None) -> Origin | None:
    name = moved or (config.base if continues_adapter else config.model)
    if not name or name in PRESETS:
        return None
    return Origin.of(name, derived=[folder.path / "model", folder.path / "adapter"])


def _objective(options: dict[str, Any], data: _DataEvent) -> str:
    if options.get("reward"):
        return "rl"
    if options["objective"] in ("auto", "sft"):
        return "text" if data.is_plain_text else "sft"
    return function_name(options["objective"])


def _recipe(options: dict[str, Any], names: Sequence[str]) -> dict[str, str]:
    """A switch that is on has an empty value."""
    shown = [name for name in names if name not in _NOT_IN_RECIPE]
    texts = {flag(name): _value_text(name, options.get(name)) for name in shown}
    if options["sync"] not in ("auto", "exact"):
        texts["--sync"] = options["sync"]
    return {name: text for name, text in texts.items() if text is not None}


def _value_text(option: str, value: Any) -> str | None:
    if isinstance(value, bool):
        return "" if value else None
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    if isinstance(value, list | tuple):
        parts = [_value_text(option, part) for part in value]
        return ",".join(filter(None, parts)) or None
    if not isinstance(value, str):
        return None
    if option == "reward":
        return function_name(last_part(value))
    if option == "teacher":
        return public_name(value)
    return value if option in _WORDS else None


def _without_columns(sources: str | Sequence[str] | None) -> list[str]:
    return [split_columns(name)[0] for name in listed(sources)]


def _data_name(name: str) -> str:
    if name in (BUILTIN, BUILTIN_EVAL):
        return "Python's documentation"
    if _ROWS_FROM_PYTHON.fullmatch(last_part(name)):
        return "rows given in Python"
    return name if _hub_dataset(name) else last_part(name)


def _hub_dataset(name: str) -> str | None:
    """A run keeps absolute paths, but a federated site that has joined keeps its own as they were given."""
    found = HUB_NAME.fullmatch(name)
    is_path = found and (Path(found["name"]).exists() or format_of(Path(found["name"])))
    return found["name"] if found and not is_path else None


def _held_out_results(folder: RunDirectory, lines: Sequence[LogLine], step: int) -> dict[str, MetricChange]:
    results = {}
    for key in ("eval_loss", "eval_reward", "eval_reward_accuracy"):
        values = {line["step"]: line[key] for line in lines if line.get(key) is not None and math.isfinite(line[key])}
        if step in values:
            before = values.get(0) if has_baseline(folder.metrics) else None
            results[key] = MetricChange(before, values[step])
    return results


def _read_data_event(folder: RunDirectory) -> _DataEvent:
    with suppress(OSError), folder.events.open("rb") as file:
        for line in bounded_lines(file):
            with suppress(ValueError, RecursionError):
                event = msgspec.json.decode(line, type=_DataEvent)
                if event.kind == "data":
                    return event
    return _DataEvent()
