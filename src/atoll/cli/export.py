from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from atoll.cli.common import report
from atoll.cli.flags import read_flags
from atoll.config.options import check_utf8
from atoll.core.urls import refuse_url
from atoll.training.executors.sharded.rank_info import check_not_launched


@dataclass(frozen=True)
class ExportFlags:
    run: tyro.conf.Positional[Path]
    """A run's folder, one checkpoint in it, or a peft adapter to merge into its base model."""
    out: str
    """The folder to write. An adapter goes into its adapter/."""
    step: int | None = None
    """By default, the newest whole checkpoint."""
    variant: str | None = None
    """Which run of a sweep, such as lr=0.001. By default, the best so far."""
    base: str | None = None
    """Where an adapter's base model is now, as a hub name or a folder. By default, the one that it names."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""
    json: bool = False
    """Print one JSON object on standard output, and nothing else there."""


def main(arguments: list[str]) -> None:
    flags = read_flags(ExportFlags, "export", arguments)
    check_utf8(vars(flags))
    refuse_url("--out", flags.out)
    check_not_launched("export")

    from atoll.training.artifacts.export import export_checkpoint

    report(
        flags.json,
        lambda: export_checkpoint(
            flags.run, Path(flags.out), flags.step, flags.trust_remote_code, flags.variant, flags.base
        ),
        _summary,
        is_saved=True,
    )


def _summary(result: dict[str, Any]) -> str:
    if "step" not in result:
        return f"Wrote the merged model to {result['out']}."
    variant = f" of {result['variant']}" if "variant" in result else ""
    return f"Wrote step {result['step']}{variant} to {result['out']}."
