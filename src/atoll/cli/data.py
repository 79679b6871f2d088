from typing import Any

from atoll.cli.common import parse, report
from atoll.config.train import TrainConfig
from atoll.planning.auto import settle_training


def main(arguments: list[str]) -> None:
    config = settle_training(parse(TrainConfig, "data", arguments))

    from atoll.training.dry_run import dry_run

    report(config.json, lambda: dry_run(config), _in_words)


def _in_words(found: dict[str, Any]) -> str:
    example = "".join(f"[[{span['text']}]]" if span["scored"] else span["text"] for span in found["example"])
    memory, free, disk = (found[key] / 1e9 for key in ("memory_bytes", "free_memory_bytes", "disk_bytes"))
    lines = [
        "Read {rows:,} rows as {format}: {tokens:,} tokens, {scored_tokens:,} of them scored.".format(**found),
        "Row lengths: min {min:,}, median {median:,}, mean {mean:,}, p95 {p95:,}, max {max:,}.".format(
            **found["lengths"]
        ),
        *found["notes"],
        f"\nThe first row, with its scored tokens in [[double brackets]]:\n\n{example}\n",
        "Training {trainable_parameters:,} of {parameters:,} parameters for {steps:,} steps will need:".format(**found),
        f"  memory  about {memory:,.2f} GB for each process, of {free:,.1f} GB free"
        + ", with recomputation" * found["recompute"]
        + ", block by block" * found["block_by_block"],
        f"  disk    up to {disk:,.2f} GB, for checkpoints and the model",
    ]
    return "\n".join(lines)
