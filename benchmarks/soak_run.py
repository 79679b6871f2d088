"""One run of four islands under random kills, freezes, joins and splits, against one undisturbed process.

The run uses exact gradients and SGD, whose rounding errors do not grow, so a lost or doubled row shows in its step's
loss. After every twenty faults, all are healed, and the four must train together again within a minute. Needs root.
"""

import argparse
import tempfile
from pathlib import Path

import harness
from fleet_harness import ENDLESS, largest_difference, lines, write_model


def main() -> None:
    from soak import soak

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="plain text")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    parser.add_argument("--pool", choices=["full", "lora"], help="the islands hold the model together, and train this")
    parser.add_argument("--keep", type=Path, help="a new folder for the islands' logs, which are otherwise deleted")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch)).absolute()
        recipe = {"model": write_model("tiny", folder / "model"), "data": args.data.absolute(), "seq_len": 32}
        recipe |= {"batch": 4, "optimizer": "sgd", "lr": 0.01, **ENDLESS}
        if args.pool == "lora":
            recipe["lora"] = 4
        checkpoint_every = 5 if args.pool == "full" else 100  # Such a pool goes back to its last checkpoint.
        flags = harness.python("atoll", sync="exact", checkpoint_every=checkpoint_every, **recipe)[3:]
        if args.pool:
            flags += ["--pool", "--pool-codec", "fp32"]
        counts, gathering_s, run = soak(folder, flags, args.faults, args.seed)
        found = lines(run)
        alone = harness.python("atoll", "train", out=folder / "alone", threads=1, **recipe | {"steps": len(found)})
        harness.run_together([alone], folder, harness.environment(1))
        worst = largest_difference(found, lines(folder / "alone"))
    print(f"Faults: {dict(counts)}. All four were together again within {max(gathering_s):.1f} s each time.")
    print(f"{len(found):,} steps, each once. The loss differs from one process's by at most {worst:.1e}, relative.")


if __name__ == "__main__":
    main()
