"""`atoll export`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import tyro

from atoll.cli.flags import read_flags
from atoll.cli.results import print_result
from atoll.config.options import check_utf8
from atoll.config.sections import OutputOptions
from atoll.core.urls import refuse_url
from atoll.training.executors.sharded.rank_info import check_not_launched


@dataclass(frozen=True)
class _ExportOptions:
    run: tyro.conf.Positional[Path]
    """A run's folder, one checkpoint in it, or a peft adapter to merge into its base model."""
    _: KW_ONLY
    out: str
    """Output folder, which must be given. A LoRA adapter goes into its adapter/."""
    step: int | None = None
    """Step of the checkpoint to export. By default, the newest complete one."""
    variant: str | None = None
    """Run of a sweep to export, such as lr=0.001. By default, the best so far."""
    base: str | None = None
    """Base model of an adapter, as a hub name or a folder. By default, the one that it names."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""


@dataclass(frozen=True)
class ExportFlags(OutputOptions, _ExportOptions):
    pass


def main(arguments: list[str]) -> None:
    flags = read_flags(ExportFlags, "export", arguments)
    check_utf8(vars(flags))
    refuse_url("--out", flags.out)
    check_not_launched("export")

    from atoll.training.artifacts.export import export_checkpoint

    print_result(
        flags.json,
        lambda: export_checkpoint(
            flags.run, Path(flags.out), flags.step, flags.trust_remote_code, flags.variant, flags.base
        ),
        _in_words,
        is_saved=True,
    )


def _in_words(result: dict[str, Any]) -> str:
    if "step" not in result:
        return f"Wrote the merged model to {result['out']}."
    variant = f" of {result['variant']}" if "variant" in result else ""
    return f"Wrote step {result['step']}{variant} to {result['out']}."
