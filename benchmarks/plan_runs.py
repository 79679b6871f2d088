"""The planner against real runs, and its own speed. Name the tables to measure.

runs: four layouts on three links, each with the options that the planner gives it, after a probe of this machine.
speed: the whole command, for Llama 3.1 405B on 16,384 devices.
scale: what the planner says of 1,000 to 100,000 devices. It is simulated.

runs needs Linux, iproute2 and root, for the network namespaces.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from fleet_harness import slow_link, write_model
from harness import print_table, spread
from layouts import Bench
from plan_published import LLAMAS

import atoll

# isort: split
from processes import Process

LAYOUTS = ("dp=2", "fsdp=2", "tp=2", "pp=2")


class Plans(Bench):
    def runs(self) -> None:
        args = self.args
        rows = []
        errors = {"time": [], "memory": []}
        job = {"model": write_model(args.model, self.scratch / "model"), "batch": args.batch, "seq_len": args.seq_len}
        job |= {"steps": 5, "dtype": "float32", "compile": "never"}
        for mbit in args.links:
            times: dict[str, list[tuple[float, float]]] = {layout: [] for layout in LAYOUTS}
            sizes = {}
            with slow_link(mbit) if mbit else nullcontext() as network:
                for layout in LAYOUTS * args.repeats:
                    (plan,) = atoll.plan(hardware=self._probed(mbit), layout=layout, **job)["plans"]
                    steps = self.train(network, **job, **plan["islands"][0]["options"]).steps
                    step_s = median(later["time"] - earlier["time"] for earlier, later in pairwise(steps))
                    times[layout].append((plan["step_seconds"], step_s))
                    sizes[layout] = plan["memory_bytes"], self.peak_bytes
            measured = {layout: median(step_s for _, step_s in pairs) for layout, pairs in times.items()}
            for layout, pairs in times.items():
                planned_s, (planned, peak) = median(seconds for seconds, _ in pairs), sizes[layout]
                errors["time"].append(planned_s / measured[layout] - 1)
                errors["memory"].append(planned / peak - 1)
                step = (
                    f"{planned_s:.2f}",
                    spread((step_s for _, step_s in pairs), "{:.2f}"),
                    f"{errors['time'][-1]:+.0%}",
                )
                rows.append(
                    [
                        mbit or "open",
                        layout,
                        *step,
                        f"{planned / 1e6:.0f}",
                        f"{peak / 1e6:.0f}",
                        f"{errors['memory'][-1]:+.0%}",
                    ]
                )
            ranked = atoll.plan(hardware=self.scratch / "hardware.toml", **job)["plans"]
            chosen = next(plan["layout"] for plan in ranked if not plan["sync"])
            over_best = measured[chosen] / min(measured.values())
            print(f"At {mbit or 'open'}: {chosen} is chosen, and takes {over_best:.2f}x the best's time.")
        print_table(["Mbit/s", "layout", "planned s", "measured", "error", "planned MB", "measured", "error"], rows)
        for name, values in errors.items():
            print(f"Mean error of {name}: {fmean(map(abs, values)):.1%}, at most {max(map(abs, values)):.0%}.")

    def _probed(self, mbit: int) -> Path:
        """Before each run, since a shared core's speed drifts."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            probe = Process(["probe", "--islands", 2, "--threads", 1, "--no-all-pairs", "--json"], Path(folder, "log"))
            (self.scratch / "probe.json").write_text(probe.wait().output)
        apart = f'count = 2\ndevices = 1\nnetwork = "{mbit} Mbit/s"\n' * bool(mbit)
        (path := self.scratch / "hardware.toml").write_text(f'probe = "probe.json"\n{apart}')
        return path

    def _llama(self, name: str) -> Path:
        sizes = zip(
            ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"), LLAMAS[name], strict=True
        )
        config = {
            "model_type": "llama",
            "num_key_value_heads": 8,
            "vocab_size": 128256,
            "max_position_embeddings": 2**17,
        }
        (path := self.scratch / f"{name}.json").write_text(json.dumps(config | dict(sizes)))
        return path

    def speed(self) -> None:
        command = [
            sys.executable,
            "-m",
            "atoll",
            "plan",
            "--model",
            str(self._llama("405b")),
            "--hardware",
            "h100",
            "--devices",
            "16384",
        ]
        rows = []
        for flags in ([], ["--batch", "2048", "--seq-len", "8192"]):
            times = []
            for _ in range(self.args.repeats):
                start = time.perf_counter()
                subprocess.run([*command, *flags], check=True, capture_output=True)
                times.append(time.perf_counter() - start)
            rows.append([" ".join(flags) or "the defaults", spread(times, "{:.1f}")])
        print_table(["405B on 16,384", "seconds"], rows)

    def scale(self) -> None:
        (store := self.scratch / "store.toml").write_text('card = "h100"\ndisk = "100 GB/s"\nhost_memory = "8TB"\n')
        rows = []
        job = {"model": self._llama("405b"), "seq_len": 8192, "tokens": 15e12, "hardware": "h100"}
        for devices, batch in ((1024, 2048), (4096, 2048), (16384, 2048), (98304, 8192)):
            job |= {"devices": devices, "batch": batch}
            ways: list[dict[str, Any]] = [{}, {"hardware": store}, {"islands": 4, "sync": "streaming"}]
            one, *others = (atoll.plan(**job | way)["plans"][0] for way in ways)
            computing = f"{one['seconds']['compute'] / one['step_seconds']:.0%}"
            cells = [
                f"{plan['step_seconds']:.1f} s, {plan['goodput']:.0%}, {plan['days']:,.0f}" for plan in (one, *others)
            ]
            rows.append(
                [f"{devices:,}", f"{batch:,}", one["layout"], computing, f"{one['faults_per_day']:.1f}", *cells]
            )
        ways_named = ["one island: step, goodput, days", "with a fast store", "four islands, streaming"]
        print_table(["devices", "rows", "layout", "computing", "losses a day", *ways_named], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=("runs", "speed", "scale"))
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), help="for runs: plain text")
    parser.add_argument("--model", default="medium", help="for runs: a preset")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--links", type=int, nargs="+", default=[0, 1000, 300], help="in Mbit/s; 0 is loopback")
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each timing")
    parser.set_defaults(dtype="float32")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Plans(args, Path(scratch))
        for table in args.tables:
            getattr(bench, table)()


if __name__ == "__main__":
    main()
