"""Runs with planted faults, and healthy ones: does `atoll doctor` name exactly the right kind and island, and how soon?

Islands are real processes in network namespaces, which needs Linux, iproute2 and root. Each kind of fault comes four
times. The other runs draw theirs from a trace of a cluster's failures, through `LIKE`; an entry that names no cause
draws any. The island, the first step, the strength, the number of islands and the exchange are random.
"""

import argparse
import json
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import harness
from fleet_harness import PORT, Forked, lines, on_host, slow_link, write_model
from harness import Record, Results, print_table

# fleet_harness has put the tests' helpers on the path.
from planted import FAULTS, Scene  # isort: skip

from atoll.diagnose.doctor import diagnose

LIKE = {
    "ECC) > Threshold|xid|GPU device|GPU Lost": "device error",
    "Silent Data Corruption|Machine Check": "flipped weight",
    "nvidia-smi Timeout": "blocked call",
    "Link Down|NIC Lost|Gid Error|Optical|Y-cables": "unplugged",
    "NIC Link Speed|NIC PCI": "slow sender",
    "Speed Critical|Temperature|PCI link width|P2P Bandwidth": "slow clock",
    "Power Supply Failure|Motherboard Failed|Server down|Kernel Panic|Offline": "killed",
    "FS": "slow disk",
}
MBIT = {"exact": 200, "streaming": 8}
"""The mildest limit on a link. The strongest is a seventh of it."""
WARNINGS = ("finding", "takeover", "lost", "stuck", "drift")
STEPS_AFTER = 30


def from_trace(trace: Path, draw: random.Random, count: int) -> list[str]:
    events = json.loads(trace.read_text(encoding="utf-8-sig"))
    causes = [event["fault_type"]["Desc"] for event in events if event["event_type"] == "fault_start"]
    like = [(word, name) for words, name in LIKE.items() for word in words.split("|")]
    return [
        next((name for word, name in like if word in cause), None) or draw.choice(list(FAULTS))
        for cause in draw.choices(causes, k=count)
    ]


def cases(args: argparse.Namespace) -> dict[str, list[Record]]:
    draw = random.Random(args.seed)
    kinds = dict.fromkeys(fault.kind for fault in FAULTS.values())
    of_kind = [[name for name, fault in FAULTS.items() if fault.kind == kind] for kind in kinds]
    names = [group[turn % len(group)] for turn in range(4) for group in of_kind]
    names = [*names, *from_trace(args.trace, draw, max(args.faulty - len(names), 0))][: args.faulty]

    def case(names: Sequence[str], sizes: Sequence[int], turn: int) -> Record:
        islands = draw.choice([size for size in sizes if all(size >= FAULTS[name].min_islands for name in names)])
        faults = [
            {"name": name, "island": island, "step": draw.randint(8, 45), "strength": round(draw.random(), 2)}
            for name, island in zip(names, draw.sample(range(islands), len(names)), strict=True)
        ]
        return {"islands": islands, "sync": list(MBIT)[turn % 2], "faults": faults}

    return {
        "one fault": [case([name], (2, 3, 4), turn + turn // 14) for turn, name in enumerate(names)],
        "healthy": [case([], [(1, 2, 3, 4, 6)[turn % 5]], turn) for turn in range(args.healthy)],
        "two faults": [
            case([draw.choice(g) for g in draw.sample(of_kind, 2)], [4], turn) for turn in range(args.double)
        ],
    }


def run_case(args: argparse.Namespace, model: Path, scratch: Path, case: Record, label: str) -> Record:
    count = case["islands"]
    faults = [dict(fault) for fault in case["faults"]]
    steps = max(2 * STEPS_AFTER, *(fault["step"] + STEPS_AFTER for fault in faults), 0)
    options = {
        "model": model,
        "data": args.data.resolve(),
        "seq_len": 128,
        "batch": 4 * count,
        "steps": steps,
        "dtype": "float32",
    }
    with slow_link(None, max(count, 2)) as network, ExitStack() as stack:
        cues = [[on_host(network, host)] for host in range(count)]
        for fault in faults:
            if cue := FAULTS[fault["name"]].cue:
                cues[fault["island"]].append(cue(fault["step"], fault["strength"]))
        fleet = stack.enter_context(
            Forked(scratch, options | {"sync": case["sync"]}, cues, address=f"10.77.0.1:{PORT}")
        )
        witness = fleet.folder / str(min({*range(count)} - {fault["island"] for fault in faults}))
        waiting = [fault for fault in faults if FAULTS[fault["name"]].act]
        process = fleet.processes[int(witness.name)].process
        with ExitStack() as undo:
            while (done := len(lines(witness))) < steps and process.is_alive():
                for fault in [fault for fault in waiting if done + 1 >= fault["step"]]:
                    waiting.remove(fault)
                    pid = fleet.processes[fault["island"]].process.pid
                    scene = Scene(pid, fault["island"], network, undo, MBIT[case["sync"]])
                    FAULTS[fault["name"]].act(scene, fault["strength"])
                    fault["time"] = time.time()
                time.sleep(0.03 if waiting else 0.25)
            process.join(120)
        if process.exitcode != 0:
            raise SystemExit(f"A healthy island did not finish:\n{fleet.processes[int(witness.name)].errors[-3000:]}")
    if args.keep:
        ignored = shutil.ignore_patterns("checkpoints", "model", "base", "data")
        shutil.copytree(fleet.folder, args.keep / label.replace(" ", "-"), ignore=ignored, dirs_exist_ok=True)
    printed = subprocess.run(harness.python("atoll", "doctor", str(witness), "--json"), capture_output=True, check=True)
    found = sorted([f["kind"], str(f["island"])] for f in json.loads(printed.stdout)["findings"])
    wanted = sorted([FAULTS[fault["name"]].kind, f"i{fault['island']}"] for fault in faults)
    delays = {key: [steps_to_warning(witness, f, key == "in_use") for f in faults] for key in ("delays", "in_use")}
    warned = {(e["finding"]["kind"], str(e["island"])) for e in lines(witness, "finding", "events.jsonl")}
    shutil.rmtree(fleet.folder)
    return case | delays | {"found": found, "wanted": wanted, "warned": [*map(list, warned)], "witness": witness.name}


def steps_to_warning(run: Path, fault: Record, in_use: bool = False) -> int | None:
    """Those committed from the fault until the witness's first warning that names the island.

    With `in_use`, a slow link counts from the first message that it carries.
    """
    name = f"i{fault['island']}"
    since = fault.get("time", 0)
    if in_use and FAULTS[fault["name"]].kind == "slow_link":
        flows = ((step, flow) for steps in diagnose(run).rounds for step in steps for flow in step.flows)
        used = (
            s.time - s.seconds
            for s, f in flows
            if name in (s.island, f.sender) and f.num_bytes > 4096 and s.time > since
        )
        since = max(since, min(used, default=0))
    events = lines(run, "kind", "events.jsonl")
    if not (warned := [event["time"] for event in events if event["kind"] in WARNINGS and event.get("island") == name]):
        return None
    return sum(line["step"] >= fault["step"] and since < line["time"] < warned[0] for line in lines(run))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--trace", type=Path, required=True, help="fault_trace.json of InfiniteHBD")
    parser.add_argument("--faulty", type=int, default=60, help="runs with one fault")
    parser.add_argument("--healthy", type=int, default=20)
    parser.add_argument("--double", type=int, default=10, help="runs with two faults")
    parser.add_argument("--keep", type=Path, help="a folder for the runs' logs")
    groups = ["one fault", "healthy", "two faults"]
    harness.add_common_flags(parser, groups, groups)
    args = parser.parse_args()
    results = Results(args.out / "doctor.json", {"seed": args.seed}, resume=args.resume, redo=args.redo)
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model("tiny", Path(scratch) / "model")
        for group in args.only:
            for index, case in enumerate(cases(args)[group]):
                measure = partial(run_case, args, model, Path(scratch), case, f"{group} {index}")
                results.once(measure, contestant=group, index=index)
    print(results.caption())
    single = results.select(contestant="one fault")
    rows = {
        kind: [r for r in single if r["wanted"][0][0] == kind] for kind in sorted({r["wanted"][0][0] for r in single})
    }
    rows |= {group: results.select(contestant=group) for group in groups}
    head = ["runs", "exactly right", "wrong findings", "wrong warnings", "steps to the warning: median", "most"]
    print_table([*head, "most, from a slow link's first message"], map(row, rows.items()))


def row(named: tuple[str, list[Record]]) -> list[object]:
    name, records = named
    delays = [delay for record in records for delay in record["delays"]]
    warned = [delay for delay in delays if delay is not None]
    never = f"; {len(delays) - len(warned)} never" * (len(warned) < len(delays))
    return [
        name,
        f"{sum(record['found'] == record['wanted'] for record in records)} of {len(records)}",
        *(
            sum(each not in record["wanted"] for record in records for each in record[key])
            for key in ("found", "warned")
        ),
        *([f"{median(warned):g}", f"{max(warned)}{never}"] if warned else ["", ""]),
        max((delay for record in records for delay in record["in_use"] if delay is not None), default=""),
    ]


if __name__ == "__main__":
    main()
