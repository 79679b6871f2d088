"""What a run gains by acting on a finding: three islands in network namespaces, with a fault from the tenth step.

The rate is taken once the run has regrouped, and beside that in a run that may not act. Needs Linux, iproute2 and root.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
from fleet_harness import ENDLESS, PORT, Forked, lines, on_host, slow_link, wait_for, write_model
from harness import Record, Results, print_table, spread

# fleet_harness has put the tests' helpers on the path.
from planted import slow_pair  # isort: skip

MBIT = 50
FIRST_STEP = 10
CASES = {
    "ring": ("exact", lambda network: slow_pair(network, 2, 1, MBIT), {"share": "equal"}),
    "detour": ("delta", lambda network: slow_pair(network, 2, 1, MBIT), {"share": "equal"}),
    "aside": ("exact", lambda network: network.set_rate(MBIT, [1]), {"no_set_aside": True}),
}
"""The exchange, the fault, and the flags that keep the run from acting."""


def measure(args: argparse.Namespace, model: Path, name: str, acts: bool) -> Record:
    sync, fault, passive = CASES[name]
    options = {"model": model, "data": args.data.resolve(), "seq_len": 128, "batch": 12, "dtype": "float32"}
    options |= {"sync": sync, **ENDLESS, **({} if acts else passive)}
    with slow_link(None, 3) as network:
        cues = [[on_host(network, host)] for host in range(3)]
        own = [{"compile": "never"}] * 3
        with Forked(model.parent, options, cues, own, f"10.77.0.1:{PORT}") as fleet:
            fleet.wait(lambda: len(lines(fleet.out)) >= FIRST_STEP)
            fault(network)
            began = time.time()
            if acts and not wait_for(lambda: len(lines(fleet.out, "epoch", "events.jsonl")) > 1, 120):
                raise SystemExit("The run did not act.")
            acted = time.time()
            time.sleep(args.seconds)
            log = [line for line in lines(fleet.out) if line["time"] > acted][1:]
    rate = (log[-1]["tokens"] - log[0]["tokens"]) / (log[-1]["time"] - log[0]["time"])
    return {"tokens_per_s": rate, "after_s": acted - began}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--seconds", type=float, default=5, help="of the timed part")
    harness.add_common_flags(parser, list(CASES), list(CASES))
    args = parser.parse_args()
    results = Results(args.out / "acting.json", {"seconds": args.seconds}, resume=args.resume, redo=args.redo)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model("tiny", Path(scratch) / "model")
        for name in args.only:
            pairs = [
                [
                    results.once(partial(measure, args, model, name, acts), contestant=name, acts=acts, repeat=repeat)
                    for acts in (True, False)
                ]
                for repeat in range(args.repeats)
            ]
            gains = (acting["tokens_per_s"] / passive["tokens_per_s"] for acting, passive in pairs)
            rows.append([name, spread((acting["after_s"] for acting, _ in pairs), "{:.1f}"), spread(gains, "{:.1f}x")])
    print(results.caption())
    print_table(["case", "seconds until it acts", "tokens a second, over not acting"], rows)


if __name__ == "__main__":
    main()
