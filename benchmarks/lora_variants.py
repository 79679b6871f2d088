"""What LoRA's targets, dropout, rsLoRA and DoRA cost, beside peft under TRL's SFTTrainer, and what they gain, in fp32.

Both contestants take the same batches, and speed leaves out the first step. Each repeat is one process for each
contestant, which trains all variants in turn. The gain is atoll's held-out loss after the same short run.
"""

import argparse
import json
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import harness
from harness import Record, Results, Run, print_table, spread

CONTESTANTS = ("atoll", "peft")
PLAIN = "all-linear"
VARIANTS: dict[str, tuple[Record, Record | None]] = {
    PLAIN: ({}, {}),
    "attention": ({"lora_targets": "attention"}, {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}),
    "dropout": ({"lora_dropout": 0.05}, {"lora_dropout": 0.05}),
    "dora": ({"dora": True}, {"use_dora": True}),
    "rslora": ({"rslora": True}, None),
}
"""atoll's options and peft's. rsLoRA only changes a factor, so it is not timed."""
TIMED = [name for name, (_, in_peft) in VARIANTS.items() if in_peft is not None]


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", required=True, help="one with Llama's layer names")
    add("--data", required=True)
    add("--columns", help="as for atoll train")
    add("--rank", type=int, default=16, help="of the adapters")
    add("--batch", type=int, default=4, help="samples per step")
    add("--seq-len", type=int, default=512, help="longest sample")
    add("--lr", type=float, default=2e-4, help="peak learning rate of every variant")
    add("--threads", type=int, default=2, help="for each contestant")
    add("--steps", type=int, default=2, help="timed steps, after one to warm up")
    add("--gain-steps", type=int, default=6, help="steps before the held-out loss is compared; 0 leaves that out")
    add("--held-out", type=int, default=8, help="samples that the held-out loss is measured on")
    add("--job", type=json.loads, help=argparse.SUPPRESS)
    harness.add_common_flags(parser, CONTESTANTS, CONTESTANTS)
    return parser.parse_args()


class Measured(Exception):
    """Ends a run of atoll before its export, which would take longer than these few steps."""


def shared_options(args: argparse.Namespace) -> Record:
    names = ("model", "batch", "seq_len", "lr", "seed", "threads")
    return {name: getattr(args, name) for name in names} | {"lora": args.rank}


def train_with_atoll(args: argparse.Namespace, part: str, folder: str) -> None:
    import atoll

    last_step = args.gain_steps if part == "gain" else args.steps + 1

    def stop_at_last_step(line: Record) -> None:
        if line["step"] == last_step:
            raise Measured

    options = shared_options(args) | {"data": args.data, "columns": args.columns, "dtype": "float32"}
    options |= {"steps": last_step + 1, "schedule": "constant"}
    if part == "gain":
        options |= {"holdout": 0.1, "eval_rows": args.held_out, "eval_every": last_step, "on_eval": stop_at_last_step}
    else:
        options["on_step"] = stop_at_last_step
    for name in VARIANTS if part == "gain" else TIMED:
        with suppress(Measured):
            atoll.train(out=Path(folder, name), **options, **VARIANTS[name][0])


def train_with_peft(args: argparse.Namespace, folder: str) -> None:
    from peers import trl_sft
    from peers.rows import write_rows

    rows = write_rows(Path(args.data), args.model, args.seq_len, Path(folder, "rows.json"), args.columns)
    flags = shared_options(args) | {"rows": rows, "steps": args.steps + 1, "configuration": f"rows-{args.batch}"}
    for name in TIMED:
        flags |= {"out": Path(folder, name), "lora_settings": json.dumps(VARIANTS[name][1])}
        trl_sft.main([f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()])


def measure(args: argparse.Namespace, contestant: str, part: str) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        job = json.dumps({"contestant": contestant, "part": part, "folder": folder})
        command = harness.python("lora_variants", *sys.argv[1:], job=job)
        harness.run_together([command], Path(folder), harness.environment(args.threads))
        runs = {name: Run.read(Path(folder, name)) for name in VARIANTS}
    if part == "speed":
        return {name: harness.rate(runs[name].steps[: args.steps + 1]) for name in TIMED}
    return {name: [line["eval_loss"] for line in run.evaluations[:2]] for name, run in runs.items()}


def report_speeds(speeds: dict[str, list[Record]]) -> None:
    def rates(contestant: str, name: str) -> list[float]:
        return [record[name] for record in speeds[contestant]]

    head = ["variant"]
    table = {name: [name] for name in TIMED}
    for contestant in speeds:
        head += [f"{contestant}: tokens/s", f"relative to {PLAIN}"]
        for name, row in table.items():
            own = rates(contestant, name)
            row += [spread(own, "{:.0f}"), harness.ratios(own, rates(contestant, PLAIN))]
    if len(speeds) == len(CONTESTANTS):
        head.append("speedup over peft")
        for name, row in table.items():
            row.append(harness.ratios(rates("atoll", name), rates("peft", name)))
    print_table(head, table.values())


def main() -> None:
    args = parse_flags()
    if args.job:
        if args.job["contestant"] == "atoll":
            train_with_atoll(args, args.job["part"], args.job["folder"])
        else:
            train_with_peft(args, args.job["folder"])
        return
    names = ("model", "rank", "batch", "seq_len", "lr", "threads", "steps", "held_out", "seed")
    settings = {name: getattr(args, name) for name in names} | {"data": Path(args.data).name}
    results = Results(args.out / "lora_variants.json", settings, resume=args.resume, redo=args.redo)
    speeds: dict[str, list[Record]] = {contestant: [] for contestant in args.only}
    for repeat in range(args.repeats):
        for contestant, records in speeds.items():
            key = {"contestant": contestant, "part": "speed"}
            records.append(results.once(partial(measure, args, **key), **key, repeat=repeat))
    losses = None
    if args.gain_steps and "atoll" in args.only:
        key = {"contestant": "atoll", "part": "gain"}
        losses = results.once(partial(measure, args, **key), **key, steps=args.gain_steps)
    print(f"{args.model} on {settings['data']}, fp32, {args.threads} threads. {results.caption()}. Median (range).")
    if args.repeats:
        report_speeds(speeds)
    if losses:
        rows = [[name, *(f"{loss:.4f}" for loss in losses[name])] for name in VARIANTS]
        print_table(["variant", "held-out loss before", "after"], rows)


if __name__ == "__main__":
    main()
