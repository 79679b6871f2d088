"""The planner's step times against two published tables, each group of rows with constants fitted to the others.

The tables are of other trainers. What those do differently from atoll is stated here, as changes to the machine.
"""

import argparse
import csv
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import numpy as np
from harness import print_table

from atoll.config.layout import Degrees
from atoll.planning.cost.setup import IslandHardware, Setup, StepWorkload
from atoll.planning.cost.step import step_cost
from atoll.planning.hardware.machines import CARDS, Cluster, Machine, MachineGroup
from atoll.planning.read_model import read_shape
from atoll.planning.shape import ModelShape

Constants = dict[str, float]
LLAMAS = {"8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64), "405b": (16384, 53248, 126, 128)}
AT_500_W = (500 / 700) ** (1 / 3)
"""Not fitted: power goes with the cube of the clock."""
SELECTIVE = 0.5
"""torchtitan's selective checkpointing keeps every second product."""
SCORE_BYTES = 14
"""Without a fused kernel, forward moves each score for the products, the softmax, the dropout and its mask."""


@dataclass(frozen=True)
class Row:
    name: str
    group: str
    seconds: float
    predict: Callable[[Constants], float]

    def error(self, constants: Constants) -> float:
        return self.predict(constants) / self.seconds - 1


@cache
def shape_of(**config: object) -> ModelShape:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return read_shape(folder, False)


def seconds(work: StepWorkload, machine: Machine, rows: int, setup: Setup) -> float:
    return step_cost(work, IslandHardware(Cluster((MachineGroup(machine, setup.degrees.size),)), rows), setup).seconds


def megatron(line: dict[str, str]) -> Row:
    """Everything recomputed, no sequence parallelism, no sharding, and attention as separate kernels over all pairs."""
    names = ("hidden", "layers", "heads", "seq_len", "vocab", "tp", "pp", "gpus", "batch", "micro_batch")
    width, blocks, heads, row, vocabulary, tp, pp, gpus, batch, micro = (int(line[name]) for name in names)
    shape = shape_of(
        model_type="gpt2", n_embd=width, n_layer=blocks, n_head=heads, n_positions=row, vocab_size=vocabulary
    )
    work = StepWorkload(shape, row, row, row, has_dropout=True)
    dp = gpus // tp // pp
    chunks = blocks // pp // int(line["layers_per_virtual_stage"] or blocks // pp)
    schedule = {"pipeline": "interleaved" if chunks > 1 else "1f1b", "chunks": chunks}
    even = (blocks // pp // chunks,) * (pp * chunks)
    setup = Setup(
        Degrees(dp=dp, tp=tp, pp=pp), batch // dp // micro, 1.0, sequence_parallel=False, stages=even, **schedule
    )

    def predict(constants: Constants) -> float:
        machine = replace(CARDS["a100"], efficiency=constants["a100 products"]).machine("a100", "bfloat16")
        pair_s = 2 * (1 / machine.matmul_flops + SCORE_BYTES / (4 * shape.head_dim) / machine.memory_bytes_per_s)
        changes = {"attention_flops": 1 / pair_s, "eager_passes": constants["eager passes"]}
        return seconds(work, replace(machine, **changes), batch, setup)

    flops = 96 * batch * row * blocks * width**2 * (1 + row / 6 / width + vocabulary / 16 / blocks / width)
    return Row(line["model"], line["model"], flops / gpus / float(line["tflops_per_gpu"]) / 1e12, predict)


def torchtitan(line: dict[str, str]) -> Row:
    """A pipeline has as many micro-batches as ranks, its default. The H200 rows are taken to be selective FSDP."""
    sizes = dict(
        zip(
            ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
            LLAMAS[line["model"].partition("-")[2]],
            strict=True,
        )
    )
    shape = shape_of(
        model_type="llama", num_key_value_heads=8, vocab_size=128256, max_position_embeddings=2**17, **sizes
    )
    gpus = int(line["gpus"])
    row = int(line["seq_len"])
    degrees = Degrees(fsdp=int(line["fsdp"] or gpus), **{key: int(line[key] or 1) for key in ("tp", "pp", "cp")})
    work = StepWorkload(shape, row, row, row, is_compiled=line["compile"] == "yes")
    batch = int(line["local_batch"]) * degrees.fsdp
    is_interleaved = line["pp_schedule"].startswith("Interleaved")
    setup = Setup(
        degrees,
        degrees.pp,
        1.0 if line["activation_checkpointing"] == "full" else SELECTIVE,
        degrees.sharers,
        degrees.sharers,
        "interleaved" if is_interleaved else "1f1b",
        1 + is_interleaved,
        "tiles" if line["async_tp"] == "yes" else "none",
        splits_sequences=degrees.cp > 1,
        cp_method="ring",
    )

    def predict(constants: Constants) -> float:
        shares = {"efficiency": constants["h100 products"], "attention_efficiency": constants["h100 attention"]}
        card = replace(CARDS[line["gpu"].lower()], **shares)
        if line["gpu"] == "H100":
            card = replace(card, tflops=AT_500_W * card.tflops, memory_gb_per_s=2400)
        machine = card.machine("", "bfloat16")
        casts = 0.0
        if line["float8"] != "no":
            machine = replace(machine, matmul_flops=constants["fp8 gain"] * machine.matmul_flops)
            casts = constants["fp8 rowwise passes"] * (line["float8"] == "rowwise")
        passes = {"eager_passes": constants["eager passes"], "compiled_passes": constants["compiled passes"] + casts}
        overlaps = {"hidden_share": min(constants["hidden share"], 1.0), "ring_slowdown": constants["ring slowdown"]}
        return seconds(work, replace(machine, memory_bytes=1e15, **passes, **overlaps), batch, setup)

    options = [
        f"{key}={line[key]}" for key in ("compile", "float8", "async_tp", "pp_schedule") if line[key] not in ("", "no")
    ]
    name = " ".join([line["model"], f"{gpus}x{line['gpu']}", str(degrees), str(row), *options])
    return Row(name, line["report"] + line["table"], batch * row / gpus / float(line["tokens_per_s_per_gpu"]), predict)


def shipped() -> Constants:
    a100 = CARDS["a100"]
    h100 = CARDS["h100"]
    return {
        "a100 products": a100.efficiency,
        "h100 products": h100.efficiency,
        "h100 attention": h100.attention_efficiency,
        "eager passes": Machine.eager_passes,
        "compiled passes": Machine.compiled_passes,
        "hidden share": Machine.hidden_share,
        "ring slowdown": Machine.ring_slowdown,
        # atoll has no fp8, so these two serve this comparison alone.
        "fp8 gain": 1.97,
        "fp8 rowwise passes": 8.6,
    }


def fit(rows: list[Row]) -> Constants:
    """Gauss-Newton on the logarithms. It starts from round guesses, not from what atoll ships, and keeps near them."""
    guesses = dict(zip(shipped(), (0.75, 0.75, 0.5, 3, 1, 0.5, 1.5, 1.5, 3), strict=True))
    start = np.log(list(guesses.values()))

    def named(logs: np.ndarray) -> Constants:
        return dict(zip(guesses, map(float, np.exp(logs)), strict=True))

    def misses(logs: np.ndarray) -> np.ndarray:
        return np.array([*(math.log1p(row.error(named(logs))) for row in rows), *(0.05 * (logs - start))])

    logs = start
    for _ in range(8):
        now = misses(logs)
        slopes = np.stack([(misses(logs + 0.01 * unit) - now) / 0.01 for unit in np.eye(len(logs))], axis=1)
        logs = logs - 0.7 * np.linalg.lstsq(slopes, now)[0]
    return named(logs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megatron", type=Path, help="bench_megatron_2021_a100.csv")
    parser.add_argument("torchtitan", type=Path, help="bench_torchtitan.csv")
    tables = {}
    for (name, path), read in zip(vars(parser.parse_args()).items(), (megatron, torchtitan), strict=True):
        with path.open(encoding="utf-8-sig") as file:
            tables[name] = list(map(read, csv.DictReader(file)))
    rows = [row for table in tables.values() for row in table]
    without = {group: fit([row for row in rows if row.group != group]) for group in {row.group for row in rows}}
    errors = {
        "held out": lambda row: row.error(without[row.group]),
        "as shipped": partial(Row.error, constants=shipped()),
    }
    print_table(
        ["row", "seconds", *errors],
        ([row.name, f"{row.seconds:.2f}", *(f"{e(row):+.1%}" for e in errors.values())] for row in rows),
    )
    means = (
        [
            name,
            len(table),
            *(
                f"{fmean(sizes := [abs(e(row)) for row in table]):.1%}, at most {max(sizes):.0%}"
                for e in errors.values()
            ),
        ]
        for name, table in tables.items()
    )
    print_table(["mean error", "rows", *errors], means)
    fitted = fit(rows)
    print_table(
        ["constant", "fitted to all rows", "as shipped"], ([k, f"{fitted[k]:.3f}", v] for k, v in shipped().items())
    )


if __name__ == "__main__":
    main()
