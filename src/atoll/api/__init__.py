"""The Python functions. They import nothing heavy until they are called. `public.py` spells out their options."""

# The annotations are copied, as they are written, into the signatures that users see.
from __future__ import annotations

from dataclasses import asdict
from typing import Any

from atoll import preflight
from atoll.api.arguments import StrPath, configured, plain_options, row_files
from atoll.api.background import Server
from atoll.config.data import DataConfig
from atoll.config.export import ExportConfig
from atoll.config.options import make
from atoll.config.plan import PlanConfig
from atoll.config.platforms import check_platform
from atoll.config.relay import RelayConfig
from atoll.config.rl import RlConfig
from atoll.config.serve import GenerateConfig, ServeConfig
from atoll.config.train import EvalConfig, TrainConfig
from atoll.core.errors import UserError
from atoll.core.output import best_effort_stderr
from atoll.core.urls import refuse_url
from atoll.planning.auto import resolve_serving_layout, resolve_training_layout
from atoll.training.callbacks import Callback, Callbacks
from atoll.training.executors.sharded.rank_info import check_not_launched
from atoll.training.launch.launcher import Launcher
from atoll.training.result import TrainResult

_ANY_LOCAL_PORT = "127.0.0.1:0"


@best_effort_stderr()
def train(
    config: TrainConfig | StrPath | None = None,
    /,
    *,
    on_step: Callback | None = None,
    on_eval: Callback | None = None,
    **options: Any,
) -> TrainResult:
    """Train or fine-tune a model, as `atoll train` does. Call it again with the same `out` to resume.

    `config` is a `TrainConfig` or a TOML file, and the other options override it. Data may also be a list, a
    `datasets.Dataset` or a DataFrame, a metric a function, and the objective an `Objective`.

    `on_step` gets a dict of each step's metrics, and `on_eval` one of each evaluation's. Either may raise
    `StopTraining` to end the run early.

    A single island runs in the calling process, and sets its torch threads. Failures raise `AtollError`.
    """
    callbacks = Callbacks(on_step, on_eval)
    with callbacks.raising_their_error(), configured(TrainConfig, config, options) as checked:
        preflight.check_training(checked)
        checked = resolve_training_layout(checked)
        check_platform("train", checked)

        if checked.islands > 1:
            from atoll.training.launch.islands import launch

            return launch(checked, callbacks)

        from atoll.training.run import run

        return run(checked, Launcher(callbacks))


@best_effort_stderr()
def rl(
    config: RlConfig | StrPath | None = None,
    /,
    *,
    on_step: Callback | None = None,
    on_eval: Callback | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Train a model against a reward, as `atoll rl` does, and return what its `--json` prints.

    The arguments are as for `train`. A reward or a tool may be a function.
    """
    callbacks = Callbacks(on_step, on_eval)
    with callbacks.raising_their_error(), configured(RlConfig, config, options) as checked:
        check_platform("rl", checked)
        preflight.check_rl(checked)

        from atoll.reinforcement.launch import launch

        return launch(checked, callbacks)


@best_effort_stderr()
def evaluate(config: EvalConfig | StrPath | None = None, /, **options: Any) -> dict[str, Any]:
    """Compute a model's loss and metrics, as `atoll eval` does, and return what its `--json` prints.

    The arguments are as for `train`.
    """
    with configured(EvalConfig, config, options) as checked:
        preflight.check_evaluation(checked)

        from atoll.evaluation.run import evaluate

        return evaluate(checked)


@best_effort_stderr()
def prepare_data(config: DataConfig | TrainConfig | StrPath | None = None, /, **options: Any) -> dict[str, Any]:
    """Inspect or clean training data, as `atoll data` does, and return what its `--json` prints.

    The arguments are as for `train`. A filter may be a function.
    """
    if isinstance(config, TrainConfig):
        config = make(DataConfig, asdict(config))
    files = row_files(DataConfig)
    with configured(DataConfig, config, options, files) as checked:
        preflight.check_data(checked)

        from atoll.planning.inspect_data import inspect_data

        return files.with_callers_places(inspect_data(checked))


@best_effort_stderr()
def generate(config: GenerateConfig | StrPath | None = None, /, **options: Any) -> dict[str, Any]:
    """Generate completions, as `atoll generate` does, and return what its `--json` prints.

    The arguments are as for `train`. `prompts` may also be one prompt, or a list of strings, conversations or rows.
    A string is continued as text, unless `chat=True` makes it a user's turn.
    """
    check_not_launched("generate")
    with configured(GenerateConfig, config, options) as checked:
        refuse_url("--out", checked.out)
        preflight.check_generation(checked)
        checked = resolve_serving_layout(checked)
        check_platform("generate", checked)

        from atoll.serving.offline.generate import run

        return run(checked)


@best_effort_stderr()
def serve(config: ServeConfig | StrPath | None = None, /, **options: Any) -> None:
    """Serve a model with OpenAI's API, as `atoll serve` does, until SIGTERM or Ctrl-C.

    The arguments are as for `train`. `start_server` serves in the background.
    """
    with configured(ServeConfig, config, options) as checked:
        checked = _ready_to_serve(checked)

        from atoll.serving.api.server import run

        run(checked)


@best_effort_stderr()
def start_server(config: ServeConfig | StrPath | None = None, /, **options: Any) -> Server:
    """Start `serve` in a process of its own, and return once it answers requests. By default it takes a free port.

    It runs until `Server.stop`, the end of a `with` block, or the end of this process.
    """
    with configured(ServeConfig, config, options) as checked:
        if checked.join:
            raise UserError("With join, this machine is a worker, and has no URL. Call atoll.serve for that.")
        checked = make(ServeConfig, asdict(checked) | {"listen": checked.listen or _ANY_LOCAL_PORT})
        return Server(_ready_to_serve(checked))


@best_effort_stderr()
def relay(config: RelayConfig | StrPath | None = None, /, **options: Any) -> None:
    """Forward encrypted connections between machines behind routers, as `atoll relay` does, until SIGTERM or Ctrl-C.

    The arguments are as for `train`.
    """
    with configured(RelayConfig, config, options) as checked:
        from atoll.net.relay.run import run

        run(checked)


@best_effort_stderr()
def export(run: ExportConfig | StrPath | None = None, /, **options: Any) -> dict[str, Any]:
    """Write a run or a model for other tools, as `atoll export` does, and return what its `--json` prints.

    `run` is the command's first argument, or an `ExportConfig`.
    """
    check_not_launched("export")
    given = asdict(run) if isinstance(run, ExportConfig) else {"run": run}
    if "out" not in given | options:
        raise UserError("Give out: the folder to write, or for the format gguf the file.")
    with plain_options(options, row_files(ExportConfig)) as plain:
        checked = make(ExportConfig, given | plain)

        from atoll.exporting.run import export

        return export(checked)


def plan(config: PlanConfig | StrPath | None = None, /, **options: Any) -> dict[str, Any]:
    """Rank parallel layouts, as `atoll plan` does, and return what its `--json` prints.

    The arguments are as for `train`.
    """
    with configured(PlanConfig, config, options) as checked:
        from atoll.planning.run import run

        return run(checked)


def _ready_to_serve(config: ServeConfig) -> ServeConfig:
    config = resolve_serving_layout(config)
    check_platform("serve", config)
    if not config.join:
        check_not_launched("serve")
    return config
