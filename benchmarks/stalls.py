"""One sweep under bursty stalls: waiting, taking over rows, gradient coding, SR-SGC and M-SGC.

Time is cut into slots of one undisturbed step. In each, an island begins a stall with one probability, and stays in one
with another (Gilbert-Elliott). Every contestant meets the same stalls. The codes' parameters are fitted to a record of
other stalls of the same kind.

Real islands are processes that train adapters of the `tiny` preset. So that many fit on a few cores, each is held to a
set time for a token. `--simulate` runs the same referees in simulated time instead.
"""

import argparse
import math
import random
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import harness
from fleet_harness import Forked, largest_difference, machine, write_model
from harness import Record, Results, print_table, spread

from atoll.methods.gradient_coding.replay import DelayProfile, replay
from atoll.methods.gradient_coding.tuning import best_code, seconds_under
from atoll.sync.load_balance import LoadBalancer
from atoll.sync.presets import PRESETS, SyncSettings
from atoll.sync.rounds.scheduler import RoundContext
from atoll.sync.rounds.takeover import Takeover

CONTESTANTS = {
    "waiting": {"sync": "exact", "share": "equal"},
    "takeover": {"sync": "exact"},
    **{name: {"sync": name} for name in ("coded", "sr-sgc", "m-sgc")},
}
SETTINGS = ("islands", "runs", "steps", "rows", "step_s", "begin", "stay", "simulate", "exchange")
SEQ_LEN = 16
RECORDING_SEED = -1


def draw_stalls(args: argparse.Namespace, seed: int) -> list[list[tuple[float, float]]]:
    draw = random.Random(seed)
    stalls = []
    for _ in range(args.islands):
        own = []
        slot = draw.random()
        while slot < 20 * args.runs * args.steps:
            slot += 1 + math.floor(math.log(1 - draw.random()) / math.log(1 - args.begin))
            length = 1 + math.floor(math.log(1 - draw.random()) / math.log(args.stay))
            own.append((slot * args.step_s, (slot := slot + length) * args.step_s))
        stalls.append(own)
    return stalls


class Real:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        rates = ",".join(f"{1e-3 * 2**index:g}" for index in range(args.runs))
        self.recipe = {"model": write_model("tiny", scratch / "model"), "data": args.data.resolve(), "lora": 2}
        self.recipe |= {"sweep": f"lr={rates}", "steps": args.steps, "batch": args.islands * args.rows}
        self.recipe |= {"seq_len": SEQ_LEN, "dtype": "float32", "failure_timeout": 30}
        self._recorded: Path | None = None
        self._reference: list[Record] = []

    def measure(self, name: str, seed: int) -> Record:
        if not self._recorded:
            self._recorded = self._run(CONTESTANTS["waiting"], RECORDING_SEED)
            self._reference = harness.Run.read(self._recorded).steps
        options = CONTESTANTS[name] | ({"delay_profile": self._recorded} if name in PRESETS else {})
        run = harness.Run.read(self._run(options, seed))
        (choice,) = {event["message"] for event in run.events if event["kind"] == "sync"}
        difference = largest_difference(run.steps, self._reference)
        return {"seconds": run.seconds_to(len(run.steps)), "choice": choice, "difference": difference}

    def _run(self, options: Record, seed: int) -> Path:
        token_s = self.args.step_s / (self.args.rows * SEQ_LEN)
        cues = [[machine(token_s, stalls=own)] for own in draw_stalls(self.args, seed)]
        with Forked(self.scratch, self.recipe | options, cues) as fleet:
            fleet.wait()
        return fleet.out


class Simulated:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        batch = args.islands * args.rows
        steps = args.runs * args.steps
        rows = (list(range(batch)), [1] * batch)
        self.team = RoundContext(args.islands, range(1, steps + 1), steps, lambda _: rows)
        self._fitted: dict[str, SyncSettings] = {}

    def measure(self, name: str, seed: int) -> Record:
        profile = self._profile(seed)
        if name == "takeover":
            pace = LoadBalancer(self.team.world_size)
            for _ in range(2):
                pace.observe(profile.token_s, [1] * self.team.world_size)
            verdicts = replay(Takeover(self.team, pace, calm_steps=math.inf), profile)
            return {"seconds": max(time for time, _ in verdicts), "choice": ""}
        if name == "waiting":
            return {"seconds": seconds_under(replace(PRESETS["coded"], stragglers=0), self.team, profile), "choice": ""}
        if name not in self._fitted:
            self._fitted[name] = best_code(PRESETS[name], {}, self.args.runs, self.team, self._profile(RECORDING_SEED))
        return {"seconds": seconds_under(self._fitted[name], self.team, profile), "choice": str(self._fitted[name])}

    def _profile(self, seed: int) -> DelayProfile:
        args = self.args
        token_s = [args.step_s / args.rows] * args.islands
        return DelayProfile(token_s, draw_stalls(args, seed), args.exchange * args.step_s, 1e12)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="plain text; not needed with --simulate")
    add("--simulate", action="store_true")
    add("--islands", type=int, default=6)
    add("--runs", type=int, default=4, help="in the sweep")
    add("--steps", type=int, default=15, help="of each run")
    add("--rows", type=int, default=12, help="in a step, for each island")
    add("--step-s", type=float, default=0.5, help="what an island takes for its rows")
    add("--begin", type=float, default=0.05, help="the probability that a stall begins in a slot")
    add("--stay", type=float, default=0.4, help="the probability that it lasts for another")
    add("--exchange", type=float, default=0.05, help="with --simulate: a result's time on the network, in steps")
    harness.add_common_flags(parser, list(CONTESTANTS), list(CONTESTANTS))
    args = parser.parse_args()
    if not (args.simulate or args.data):
        parser.error("Give --data, or --simulate.")
    label = f"stalls_{'simulated' if args.simulate else 'real'}_{args.islands}_{args.begin:g}_{args.stay:g}"
    settings = {name: getattr(args, name) for name in SETTINGS}
    results = Results(args.out / f"{label}.json", settings, resume=args.resume, redo=args.redo)
    with tempfile.TemporaryDirectory() as scratch:
        contest = Simulated(args) if args.simulate else Real(args, Path(scratch))
        for seed in range(args.seed, args.seed + args.repeats):
            for name in args.only:
                results.once(partial(contest.measure, name, seed), contestant=name, seed=seed)

    print(
        f"{'Simulated' if args.simulate else results.caption()}. With no stall and no exchange, the steps take", end=" "
    )
    print(f"{args.runs * args.steps * args.step_s:g} s.")
    ours = {record["seed"]: record["seconds"] for record in results.select(contestant="m-sgc")}
    print_table(
        ["contestant", "seconds", "M-SGC's time over it", "largest difference in loss", "choice"],
        [
            [
                name,
                spread((record["seconds"] for record in records), "{:.1f}"),
                spread((ours[r["seed"]] / r["seconds"] for r in records if r["seed"] in ours), "{:.2f}x")
                if ours
                else "",
                "" if args.simulate else f"{max(record['difference'] for record in records):.1e}",
                records[0]["choice"],
            ]
            for name in CONTESTANTS
            if (records := results.select(contestant=name))
        ],
    )


if __name__ == "__main__":
    main()
