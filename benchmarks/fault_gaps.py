"""The longest gap between steps when one of three islands is killed, frozen or unplugged: atoll, torchft and torchrun.

Each island has one thread and its own network namespace. A gap runs from one step to the next step that is new, so
steps that are done again count towards it. atoll runs with its default flags, in fp32. Needs Linux, iproute2 and root.
"""

import argparse
import itertools
import math
import random
import signal
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
from fleet_harness import ENDLESS, PORT, Machines, largest_difference, lines, slow_link, wait_for, write_model
from harness import Record, Results, print_table, spread
from matplotlib.figure import Figure
from peers.elastic import ISLANDS
from peers.rows import write_rows

CONTESTANTS = ("atoll", "torchft", "torchrun")
FAULTS = ("killed", "frozen", "unplugged")
VICTIMS = {"first": 0, "other": 2}
STEPS_BEFORE = 15
STEPS_AFTER = 10
REFERENCE_STEPS = 100


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self._draw = random.Random(args.seed)
        self.model = write_model(args.preset, scratch / "model")
        self.rows = write_rows(args.data, self.model, args.seq_len, scratch / "rows.json")
        self.recipe = {"model": self.model, "data": args.data, "seq_len": args.seq_len, "batch": args.batch, "lr": 1e-3}

    def reference(self) -> Record:
        flags = self.recipe | ENDLESS | {"steps": REFERENCE_STEPS, "out": self.scratch / "alone"}
        harness.run_together([harness.python("atoll", "train", **flags)], self.scratch, harness.environment(2))
        return {"lines": lines(self.scratch / "alone")}

    def trial(self, contestant: str, fault: str, victim: int) -> Record:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        with slow_link(None, ISLANDS) as network, Machines(network, folder) as machines:
            for host in range(ISLANDS):
                machines.start(host, self._command(contestant, host, network.addresses, machines.out(host)))
            witness = machines.out(1)
            if not wait_for(lambda: sum(line["islands"] == ISLANDS for line in lines(witness)) >= STEPS_BEFORE, 180):
                raise SystemExit(f"{contestant} did not start:\n{(folder / 'output1.log').read_text()[-3000:]}")
            time.sleep(self._draw.random() / 2)
            before = lines(witness)
            struck = time.time()
            if fault == "unplugged":
                network.ip(victim, "link set eth0 down")
            else:
                machines.signal(victim, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            goal = before[-1]["step"] + STEPS_AFTER

            def recovered() -> bool:
                return lines(witness)[-1]["step"] >= goal

            wait_for(lambda: recovered() or machines.running[1].poll() is not None, self.args.patience)
            found = lines(witness)
            ended_well = recovered()
        reached = {}
        for line in found:
            reached.setdefault(line["step"], line["time"])
        pairs = list(itertools.pairwise(reached.values()))
        return {
            "step_s": statistics.median(b - a for a, b in pairs[len(before) - 10 : len(before) - 1]),
            "gap_s": max(b - a for a, b in pairs if b > struck) if ended_well else math.inf,
            "lines": found if contestant == "atoll" else None,
        }

    def _command(self, contestant: str, host: int, addresses: list[str], out: Path) -> list[str]:
        first = f"{addresses[0]}:{PORT}"
        if contestant == "atoll":
            flags = {"join": first} if host else self.recipe | ENDLESS | {"listen": first, "min_islands": ISLANDS}
            return harness.python("atoll", "train", out=out, threads=1, **flags)
        flags = {"model": self.model, "rows": self.rows, "batch": self.args.batch, "rank": host, "out": out}
        flags["addresses"] = ",".join(addresses)
        if contestant == "torchft":
            return harness.python("peers.elastic_torchft", **flags)
        tuning = f"is_host={int(host == 0)},last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=3"
        launcher = {"nnodes": f"{ISLANDS - 1}:{ISLANDS}", "nproc_per_node": 1, "max_restarts": 100, "rdzv_id": "run"}
        launcher |= {"rdzv_backend": "c10d", "rdzv_endpoint": first, "rdzv_conf": tuning, "local_addr": addresses[host]}
        return [*harness.python("torch.distributed.run", **launcher), *harness.python("peers.elastic_ddp", **flags)[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--preset", default="tiny", help="the model, from random weights")
    parser.add_argument("--batch", type=int, default=12, help="rows per step, on all islands together")
    parser.add_argument("--seq-len", type=int, default=128, help="tokens per row")
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS, help="what happens")
    parser.add_argument("--victims", nargs="+", choices=list(VICTIMS), default=list(VICTIMS), help="to which island")
    parser.add_argument("--patience", type=float, default=70, help="seconds after which a run counts as ended")
    harness.add_common_flags(parser, CONTESTANTS, CONTESTANTS)
    args = parser.parse_args()
    settings = {"data": args.data.name, "preset": args.preset, "batch": args.batch, "seq_len": args.seq_len}
    results = Results(args.out / "fault_gaps.json", settings, resume=args.resume, redo=args.redo)
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        for repeat, fault, victim, name in itertools.product(range(args.repeats), args.faults, args.victims, args.only):
            key = {"contestant": name, "fault": fault, "victim": victim}
            # A run that this fault ends is not tried again.
            if name == "atoll" or all(record["gap_s"] < math.inf for record in results.select(**key)):
                results.once(partial(contest.trial, name, fault, VICTIMS[victim]), **key, repeat=repeat)
        reference = results.once(contest.reference, contestant="one process")["lines"]

    cases = list(itertools.product(FAULTS, VICTIMS))
    table = []
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name in CONTESTANTS:
        if records := results.select(contestant=name):
            gaps = [[r["gap_s"] for r in results.select(contestant=name, fault=f, victim=v)] for f, v in cases]
            cells = [spread(found, "{:.2f}") if found else "" for found in gaps]
            table.append([name, f"{harness.median(records, 'step_s'):.2f}", *cells])
            points = [(gap, ", ".join(case)) for case, found in zip(cases, gaps, strict=True) for gap in found]
            axes.scatter(*zip(*points, strict=True), label=name)
    print(f"Preset {args.preset}. {results.caption()}. Seconds: median (range).")
    print_table(["contestant", "step", *(f"{victim} {fault}" for fault, victim in cases)], table)
    if ours := results.select(contestant="atoll"):
        worst = max(largest_difference(record["lines"], reference) for record in ours)
        print(f"In {len(ours)} runs, atoll's loss differs from one process's by at most {worst:.1e}, relative.")
    axes.set(xscale="log", xlabel="longest gap between steps, s; a run that ended has no point")
    axes.legend()
    figure.savefig(args.out / "fault_gaps.png", dpi=150)


if __name__ == "__main__":
    main()
