"""`atoll data`."""

from typing import Any

from atoll.cli.config import parse
from atoll.cli.results import print_result
from atoll.config.train import TrainConfig
from atoll.data.corpus import ROW_NAMES
from atoll.planning.auto import resolve_training_layout
from atoll.preflight import check_training


def main(arguments: list[str]) -> None:
    config = parse(TrainConfig, "data", arguments)
    check_training(config)
    config = resolve_training_layout(config)

    from atoll.training.dry_run import dry_run

    print_result(config.json, lambda: dry_run(config), _in_words)


def _in_words(result: dict[str, Any]) -> str:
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
        f"  disk    up to {result['disk_bytes'] / 1e9:,.2f} GB, for checkpoints and the model",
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
