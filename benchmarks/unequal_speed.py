"""Two islands on a core each, of which one drops to a third of its speed in mid-run: atoll against DDP.

The slow island's whole process is stopped for 20 ms in every 30. The ideal rate is what the contestant's own code does
under the same throttle as two separate runs, which share the rows three to one. It is timed before and after. The
contestant's rate counts from the moment of the drop, and also from two steps later, when rows have been moved. Needs
Linux, iproute2 and root, for the network namespaces.

A shared machine's speed drifts between those timings. So atoll's rate is also set against the sum of the speeds that
its islands had in the same steps. That does not drift, but misses what the exchange's threads take from computing.
"""

import argparse
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from operator import truediv
from pathlib import Path

import harness
from fleet_harness import PORT, Machines, lines, slow_link, wait_for, write_model
from harness import Record, Results, print_table, spread
from peers.rows import write_rows

CONTESTANTS = {"atoll": {}, "atoll-equal": {"share": "equal"}, "ddp": None}
SETTINGS = ("preset", "batch", "seq_len", "steps_before", "seconds")
RUNS_S = 0.01
STOPPED_S = 0.02
ENDLESS_STEPS = 10**6


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.model = write_model(args.preset, scratch / "model")
        self.rows = write_rows(args.data, self.model, args.seq_len, scratch / "rows.json")
        self._last_ideal: tuple[bool, float] | None = None

    def measure(self, name: str) -> Record:
        options = CONTESTANTS[name]
        batch = self.args.batch
        is_atoll = options is not None
        before = self._last_ideal[1] if self._last_ideal and self._last_ideal[0] == is_atoll else self._ideal(is_atoll)
        if is_atoll:
            address = f"10.77.0.1:{PORT}"
            first = self._atoll(batch, sync="exact", listen=address, min_islands=2, **options)
            commands = [first, harness.python("atoll", "train", join=address, threads=1, compile="never")]
        else:
            commands = [self._peer("peers.ddp", batch, rank, addresses="10.77.0.1,10.77.0.2") for rank in range(2)]
        log = self._logs(commands, self.args.steps_before, self.args.seconds)[0]
        self._last_ideal = is_atoll, (after := self._ideal(is_atoll))
        ideal = (before + after) / 2
        record = {"tokens_per_s": rate(log), "ideal": [before, after], "share": rate(log) / ideal}
        record["settled"] = rate(log[2:]) / ideal
        return record | ({"share_of_speeds": share_of_speeds(log)} if is_atoll else {})

    def _ideal(self, is_atoll: bool) -> float:
        rows = [3 * self.args.batch // 4, self.args.batch // 4]
        # The peers' loop takes every second row of its batch.
        commands = [self._atoll(count) if is_atoll else self._peer("peers.loop", 2 * count, 0) for count in rows]
        return sum(map(rate, self._logs(commands, 4, self.args.seconds / 2))) / (1 if is_atoll else 2)

    def _logs(self, commands: Sequence[list[str]], steps_before: int, seconds: float) -> list[list[Record]]:
        """Each island's lines, from the last before the drop."""
        with slow_link(None) as network, Machines(network, Path(tempfile.mkdtemp(dir=self.scratch))) as machines:
            for host, (core, command) in enumerate(zip(sorted(os.sched_getaffinity(0)), commands, strict=False)):
                machines.start(host, ["taskset", "-c", str(core), *command, "--out", str(machines.out(host))])
            if not wait_for(lambda: all(len(lines(machines.out(host))) >= steps_before for host in range(2)), 300):
                raise SystemExit(f"The islands did not start:\n{(machines.folder / 'output0.log').read_text()}")
            began = time.time()
            throttle(machines.running[1].pid, seconds)
            logs = [lines(machines.out(host)) for host in range(2)]
        return [log[sum(line["time"] < began for line in log) - 1 :] for log in logs]

    def _atoll(self, batch: int, **flags: object) -> list[str]:
        recipe = {"model": self.model, "data": self.args.data, "seq_len": self.args.seq_len, "dtype": "float32"}
        return harness.python(
            "atoll", "train", batch=batch, steps=ENDLESS_STEPS, threads=1, compile="never", **recipe | flags
        )

    def _peer(self, module: str, batch: int, rank: int, **flags: object) -> list[str]:
        recipe = {"model": self.model, "rows": self.rows, "lr": 1e-3, "seed": 0, "dtype": "float32"}
        return harness.python(module, batch=batch, rank=rank, steps=ENDLESS_STEPS, **recipe | flags)


def rate(log: list[Record]) -> float:
    return (log[-1]["tokens"] - log[0]["tokens"]) / (log[-1]["time"] - log[0]["time"])


def share_of_speeds(log: list[Record]) -> float:
    possible = 0.0
    speed = 0.0
    for before, line in pairwise(log):
        if "island_s" in line:
            speed = sum(map(truediv, line["island_tokens"], line["island_s"]))
        possible += speed * (line["time"] - before["time"])
    return (log[-1]["tokens"] - log[0]["tokens"]) / possible


def throttle(pid: int, seconds: float) -> None:
    start = due = time.monotonic()
    while due < start + seconds:
        for number, span_s in ((signal.SIGSTOP, STOPPED_S), (signal.SIGCONT, RUNS_S)):
            os.kill(pid, number)
            time.sleep(max((due := due + span_s) - time.monotonic(), 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--preset", default="small", help="the model, from random weights")
    parser.add_argument("--batch", type=int, default=32, help="rows per step, on both islands together")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--steps-before", type=int, default=8, help="at full speed")
    parser.add_argument("--seconds", type=float, default=40, help="of the timed part, after the drop")
    harness.add_common_flags(parser, list(CONTESTANTS), ["atoll", "ddp"])
    args = parser.parse_args()
    settings = {name: getattr(args, name) for name in SETTINGS}
    results = Results(args.out / f"unequal_speed_{args.batch}.json", settings, resume=args.resume, redo=args.redo)
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(args, Path(scratch))
        for name in args.only:
            for repeat in range(args.repeats):
                results.once(partial(contest.measure, name), contestant=name, repeat=repeat)
    print(results.caption())
    print_table(
        [
            "contestant",
            "tokens/s",
            "share of its ideal rate",
            "without the first two steps",
            "share of the summed speeds",
        ],
        [
            [
                name,
                spread((r["tokens_per_s"] for r in records), "{:,.0f}"),
                *(spread((r[field] for r in records), "{:.1%}") for field in ("share", "settled")),
                spread((r["share_of_speeds"] for r in records), "{:.1%}") if name != "ddp" else "",
            ]
            for name in CONTESTANTS
            if (records := results.select(contestant=name))
        ],
    )


if __name__ == "__main__":
    main()
