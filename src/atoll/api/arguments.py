"""From the arguments of a Python call to a config, which holds only what a TOML file could."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any, Protocol, TypeAlias

from atoll.api.rows import RowFiles
from atoll.config.options import C, make, read_toml
from atoll.config.rl import RlConfig
from atoll.config.serve import GenerateConfig, ServeConfig
from atoll.config.train import EvalConfig, TrainConfig, override
from atoll.core import python_objects
from atoll.core.errors import AtollError, UserError
from atoll.core.seeds import derive


class Table(Protocol):
    """Such as a `datasets.Dataset` or a DataFrame."""

    def __len__(self) -> int: ...


StrPath: TypeAlias = str | os.PathLike[str]
Data: TypeAlias = StrPath | Collection[Any] | Table
Function: TypeAlias = str | Callable[..., Any]
Functions: TypeAlias = Function | Collection[Function] | Mapping[str, Callable[..., Any]]

SOURCE_OPTIONS = ("data", "eval_data", "calibrate")
FUNCTION_OPTIONS = ("reward", "metric", "tools", "filter")
_TRAINER_ARGUMENTS = {
    "train_dataset": "data",
    "eval_dataset": "eval_data",
    "compute_metrics": "metric, a function of a completion and its row",
    "compute_loss_func": "objective, an atoll.Objective",
    "peft_config": "lora, the rank",
    "callbacks": "on_step or on_eval",
}
"""What to give in place of the arguments of TRL's trainers that are objects, and so have no flag."""


@contextmanager
def configured(
    config_class: type[C], config: Any, options: dict[str, Any], files: RowFiles | None = None
) -> Iterator[C]:
    """`config` is one of that class, a TOML file or None. The objects among `options` are held within the block."""
    given = {}
    if isinstance(config, config_class):
        given = asdict(config)  # type: ignore[call-overload]
    elif isinstance(config, str | os.PathLike):
        given = read_toml(config) if config else {}
    elif config is not None:
        raise UserError(
            f"The first argument must be a TOML file or a {config_class.__name__}, and is a {type(config).__name__}. "
            "Give options by name, as in data=rows."
        )
    with plain_options(options, files or row_files(config_class)) as plain:
        yield make(config_class, override(given, plain))


def row_files(config_class: Any) -> RowFiles:
    takes_prompts = config_class in (RlConfig, GenerateConfig)
    evaluates = issubclass(config_class, EvalConfig | GenerateConfig) and not issubclass(config_class, TrainConfig)
    # A run's config.toml names its files, and a background server outlives the call.
    keeps_files = config_class in (TrainConfig, RlConfig, ServeConfig)
    return RowFiles("prompt" if takes_prompts else "text", "eval" if evaluates else "train", keeps_files)


@contextmanager
def plain_options(options: dict[str, Any], files: RowFiles) -> Iterator[dict[str, Any]]:
    """With files in place of data in memory, and references in place of functions and objectives."""
    with ExitStack() as stack:
        stack.callback(files.close)
        plain = dict(options)
        for option, value in options.items():
            if option in _TRAINER_ARGUMENTS:
                raise UserError(f"There is no option {option}. Give {_TRAINER_ARGUMENTS[option]}.")
            if hasattr(value, "save_pretrained"):
                kind = type(value).__name__
                raise UserError(f"{option} cannot be a {kind}. Call its save_pretrained(folder), and give the folder.")
            if option in SOURCE_OPTIONS:
                plain[option] = files.sources(value, option)
            elif option == "prompts":
                plain[option] = files.prompts(value)
            elif option in FUNCTION_OPTIONS:
                plain[option] = _function_references(value, option, stack)
            elif option == "objective" and not isinstance(value, str):
                plain[option] = stack.enter_context(python_objects.holding(value, _objective_name(value)))
                if options.get("beta") is not None and not (isinstance(value, type) and hasattr(value, "beta")):
                    raise UserError("beta sets only the field of that name in an objective's class. Leave it out.")
        try:
            yield plain
        except AtollError as error:
            error.args = (files.in_callers_terms(str(error)),)
            raise


def _objective_name(objective: Any) -> str:
    """It is part of the run's identity, so a run does not resume with other settings."""
    from atoll.training.objectives.base import Objective

    if isinstance(objective, type) and issubclass(objective, Objective):
        return objective.__name__
    if not isinstance(objective, Objective):
        raise UserError(
            f"objective must be a name, or a subclass of atoll.Objective or an instance of one, and is {objective!r}."
        )
    # Other values, such as tensors, have no text that is sure to be the same in the next process.
    settings = {name: value for name, value in vars(objective).items() if isinstance(value, int | float | str | None)}
    return f"{type(objective).__name__}_{derive(str(sorted(settings.items()))) % 16**8:08x}"


def _function_references(value: Any, option: str, stack: ExitStack) -> Any:
    def reference(item: Any, name: str | None = None) -> Any:
        return stack.enter_context(python_objects.holding(item, name)) if callable(item) else item

    if isinstance(value, Mapping):
        if not all(isinstance(name, str) and callable(item) for name, item in value.items()):
            raise UserError(f"A dict for {option} must map names to functions, as in {option}={{'short': is_short}}.")
        references = [reference(item, name) for name, item in value.items()]
    elif isinstance(value, list | tuple):
        references = [reference(item) for item in value]
    else:
        return reference(value)
    if option != "tools":
        return references[0] if len(references) == 1 else references
    if not all(isinstance(text, str) and python_objects.is_reference(text) for text in references):
        raise UserError("Give tools either functions, or one text such as tools.py:first,second.")
    names = ",".join(map(python_objects.name_in, references))
    return f"{python_objects.SOURCE}:{names}" if names else None
