"""`atoll export`."""

from dataclasses import dataclass
from typing import Any

import tyro

from atoll.api import export
from atoll.cli.flags import read_flags
from atoll.cli.results import print_result, upload_in_words
from atoll.config.export import ExportConfig
from atoll.config.options import make
from atoll.core.units import scaled


@dataclass(frozen=True)
class ExportFlags(ExportConfig):
    """For tyro to fill. Its values are checked afterwards, with atoll's messages."""

    run: tyro.conf.Positional[str]


def main(arguments: list[str]) -> None:
    config = make(ExportConfig, vars(read_flags(ExportFlags, "export", arguments)))
    print_result(config.json, lambda: export(config), _in_words, is_saved=True)


def _in_words(result: dict[str, Any]) -> str:
    lines = [_what_was_written(result), *upload_in_words(result), *_check_in_words(result["check"]), *result["notes"]]
    return "\n".join([*lines, f"Run it with: {result['command']}"])


def _what_was_written(result: dict[str, Any]) -> str:
    what = "the model"
    if "step" in result:
        what = f"step {result['step']}" + (f" of {result['variant']}" if "variant" in result else "")
    elif result["adapter"] == "merged":
        what = "the merged model"
    sentence = f"Wrote {what} to {result['out']} ({scaled(result['bytes'], 'B')})."
    if result["adapter"] == "separate":
        return f"{sentence} The base model is in {result['files'][0]}, and the adapter in {result['files'][1]}."
    if result["adapter"] == "merged" and "step" in result:
        return f"{sentence} The adapter is merged into its weights."
    return sentence


def _check_in_words(check: dict[str, Any] | None) -> list[str]:
    if not check:
        return []
    divergence = (
        "Divergence from the trained model, on {tokens:,} tokens of {text}: mean KL {kl:.2g}, and the same top token "
        "for {top1_agreement:.1%}.".format(**check)
    )
    base = "" if check["base_loss"] is None else f"{check['base_loss']:.4f} base, "
    kept = "" if check["gain_kept"] is None else f" The export keeps {check['gain_kept']:.1%} of the fine-tune's gain."
    losses = f"Loss: {base}{check['trained_loss']:.4f} trained, {check['exported_loss']:.4f} exported."
    return [divergence, losses + kept]
