"""The sentences that tell the user how a pool is laid out, and what the loss of a machine would cost."""

from collections.abc import Collection, Sequence

from atoll.core.units import duration
from atoll.parallel.pool.placement import Stage
from atoll.training.executors.pooled.base import StageTiers


def describe_stages(stages: Sequence[Stage], names: Sequence[str], offloading: Collection[int]) -> str:
    parts = []
    for position, stage in enumerate(stages):
        holders = " and ".join(
            f"{names[rank]} (from disk)" if rank in offloading else names[rank] for rank in stage.holders
        )
        blocks = stage.blocks
        held = [] if position else ["the embedding", "the head"]
        if blocks:
            held.append(f"layers {blocks.start + 1} to {blocks.stop}" if len(blocks) > 1 else f"layer {blocks.stop}")
        parts.append(f"{', '.join(held)} on {holders}")
    idle = [name for rank, name in enumerate(names) if not any(rank in stage.holders for stage in stages)]
    spare = f" Too little memory for a stage: {', '.join(idle)}." if idle else ""
    return f"Stages: {'; '.join(parts)}.{spare}"


def describe_own_stage(tiers: StageTiers, memory_bytes: int, disk_bytes: int) -> str:
    measures = []
    if tiers.weights == "disk":
        measures.append("its weights on disk")
    elif tiers.optimizer != "device":
        measures.append(f"its optimizer state {'on disk' if tiers.optimizer == 'disk' else 'on the host'}")
    if tiers.recompute:
        measures.append("activation checkpointing")
    how = f", with {' and '.join(measures)}" if measures else ""
    disk = f", and {disk_bytes / 1e6:,.0f} MB of disk" if disk_bytes else ""
    return f"This island's stage takes up to {memory_bytes / 1e6:,.0f} MB{disk}{how}."


def describe_risk(sole_holders: Sequence[str], sole_sources: Sequence[str], copying_s: float, is_lora: bool) -> str:
    """`sole_holders` hold a stage alone, and `sole_sources` have base weights that no other island has."""
    sentences = []
    takes = f"which takes about {duration(copying_s)}" if copying_s >= 1 else "which takes under a second"
    if not sole_holders:
        sentences.append("Every stage has several holders, so the loss of one island costs no finished step.")
    elif is_lora:
        sentences.append(
            f"Each stage's adapters and optimizer state are copied to other islands, {takes}. "
            "If an island is lost, the steps since its last copy are repeated."
        )
    else:
        sentences.append(
            f"If {_either(sole_holders)} is lost and does not return, the run goes back to the last checkpoint that "
            f"has reached the other islands, {takes}. --checkpoint-every sets how often one is made."
        )
    if sole_sources:
        sentences.append(
            f"Without {_either(sole_sources)} the run would wait, since no other island has all of the base model. "
            "Give the other machines a copy of it with --model."
        )
    return " ".join(sentences)


def _either(names: Sequence[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
