from typing import Any

from atoll.api import generate
from atoll.cli.common import parse, report
from atoll.core.imports import preload
from atoll.serving.config import GenerateConfig


def main(arguments: list[str]) -> None:
    config = parse(GenerateConfig, "generate", arguments)
    preload("atoll.serving.generate")
    report(config.json, lambda: generate(config), _in_words, is_saved=bool(config.out))


def _in_words(result: dict[str, Any]) -> str:
    summary = "Generated {generated_tokens:,} tokens in {seconds:,.1f} s.".format(**result)
    if result["out"]:
        return f"{summary} The {len(result['outputs']):,} answers are in {result['out']}."
    answers = (f"[{number}] {output['text']}" for number, output in enumerate(result["outputs"], start=1))
    return "\n\n".join([*answers, summary])
