"""`atoll data`."""

import shlex
from typing import Any

from atoll.cli.config import parse
from atoll.cli.results import print_result
from atoll.config.data import DataConfig
from atoll.config.options import flag
from atoll.data.corpus import ROW_NAMES
from atoll.preflight import check_data

_REMOVED = {
    "filter": "Rows that the filter removed",
    "overlap": "Rows removed for being in the evaluation data too",
    "exact": "Exact duplicates removed",
    "near": "Near duplicates removed",
}


def main(arguments: list[str]) -> None:
    config = parse(DataConfig, "data", arguments)
    check_data(config)

    from atoll.planning.inspect_data import inspect_data

    print_result(config.json, lambda: inspect_data(config), _in_words, is_saved=bool(config.output_file))


def _in_words(result: dict[str, Any]) -> str:
    paragraphs = []
    if "cleaning" in result:
        paragraphs.append(_cleaning_in_words(result["cleaning"]))
    if "example" in result:
        paragraphs.append(_dry_run_in_words(result))
    if result.get("comparison"):
        from atoll.planning.text import format_comparison

        paragraphs.append(format_comparison(result["comparison"]))
    if "overlap" in result and "overlap" not in result.get("cleaning", {}).get("removed", {}):
        paragraphs.append("\n".join(_rows_in_words("Training rows in the evaluation data too", result["overlap"])))
    paragraphs += [f"Warning: {warning}" for warning in result["warnings"]]
    return "\n\n".join(paragraphs)


def _cleaning_in_words(cleaning: dict[str, Any]) -> str:
    lines = ["Kept {rows_kept:,} of {rows_read:,} rows.".format(**cleaning), *cleaning["notes"]]
    for step, removed in cleaning["removed"].items():
        lines += _rows_in_words(_REMOVED[step], removed)
    if not cleaning["files"]:
        return "\n".join([*lines, "Nothing was written. To save the kept rows, add --out FILE.jsonl."])
    lines += [f"Rows written to {file['path']}: {file['rows']:,}." for file in cleaning["files"]]
    words = []
    for option, value in cleaning["train_options"].items():
        if value is not None:
            words += [flag(option), *map(str, value if isinstance(value, list) else [value])]
    return "\n".join([*lines, f"To train on them, give {shlex.join(words)}"])


def _rows_in_words(title: str, found: dict[str, Any]) -> list[str]:
    lines = [f"{title}: {found['rows']:,}."]
    for example in found["examples"]:
        lines.append("  {place}: {text}".format(**example))
        if "matches" in example:
            lines.append("    matches {place}: {text}".format(**example["matches"]))
    return lines


def _dry_run_in_words(result: dict[str, Any]) -> str:
    rows = f"{result['rows']:,} {ROW_NAMES[result['kind']]}"
    lengths = "min {min:,}, median {median:,}, mean {mean:,}, p95 {p95:,}, max {max:,}".format(**result["lengths"])
    memory = f"about {result['memory_bytes'] / 1e9:,.2f} GB for each process"
    memory += f", of {result['free_memory_bytes'] / 1e9:,.1f} GB free"
    if result["recompute"]:
        memory += ", with activation checkpointing"
    if result["block_by_block"]:
        memory += ", with layer-wise offloading"
    lines = [
        f"Read {rows} as " + "{format}: {tokens:,} tokens, {scored_tokens:,} of them loss tokens.".format(**result),
        f"Sequence lengths: {lengths}.",
        *result["notes"],
        *_example_lines(result),
        "Training {trainable_parameters:,} of {parameters:,} parameters for {steps:,} steps will need:".format(
            **result
        ),
        f"  memory  {memory}",
        f"  disk    up to {result['disk_bytes'] / 1e9:,.2f} GB for checkpoints and the model, "
        f"of {result['free_disk_bytes'] / 1e9:,.1f} GB free",
    ]
    return "\n".join(lines)


def _example_lines(result: dict[str, Any]) -> list[str]:
    first = "The first sample"
    if result["kind"] == "pairs":
        first = "The first pair's chosen sample"
    if result["kind"] == "labeled":
        first = f"The first sample, which is {'desirable' if result['example_label'] else 'undesirable'}"
    lines = [f"\n{first}, with its loss tokens in [[double brackets]]:\n", _marked(result["example"]), ""]
    if result["kind"] == "pairs":
        lines += ["Its rejected sample:\n", _marked(result["rejected_example"]), ""]
    return lines


def _marked(spans: list[dict[str, Any]]) -> str:
    return "".join(f"[[{span['text']}]]" if span["scored"] else span["text"] for span in spans)
