"""`atoll generate`."""

from typing import Any

from atoll.api import generate
from atoll.cli.config import parse
from atoll.cli.results import print_result
from atoll.config.serve import GenerateConfig
from atoll.core.imports import preload
from atoll.preflight import check_generation


def main(arguments: list[str]) -> None:
    config = parse(GenerateConfig, "generate", arguments)
    check_generation(config)
    preload("atoll.serving.offline.generate")
    print_result(config.json, lambda: generate(config), _in_words, is_saved=bool(config.out))


def _in_words(result: dict[str, Any]) -> str:
    summary = "Generated {generated_tokens:,} tokens in {seconds:,.1f} s.".format(**result)
    if result["out"]:
        return f"{summary} The {len(result['outputs']):,} completions are in {result['out']}."
    completions = (f"[{number}] {_as_text(output)}" for number, output in enumerate(result["outputs"], start=1))
    return "\n\n".join([*completions, summary])


def _as_text(output: dict[str, Any]) -> str:
    lines = [f"[reasoning] {output['reasoning_content']}"] if "reasoning_content" in output else []
    lines.append(output["text"])
    for call in output.get("tool_calls", []):
        lines.append(f"[tool call] {call['function']['name']} {call['function']['arguments']}")
    return "\n".join(filter(None, lines))
