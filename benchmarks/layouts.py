"""One island of several processes, one thread each. Name the tables to measure.

losses: five families under every dimension, pair and degree 3, against one process.
memory: the state and the peak resident memory of the largest process.
fsdp2: tokens/s against torch's FSDP2, over loopback.
zeropp: two machines of two processes; bytes as their network interfaces count them, and the held-out loss.
overlap: tp=2 on a link that is slowed until transfers are 40% of a step without overlap.
schedules: each pipeline's idle share and peak activations, against its formulas.

zeropp and overlap need Linux, iproute2 and root, for the network namespaces.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import harness
import psutil
from fleet_harness import Network, largest_difference, on_host, slow_link, write_model
from harness import Record, Run, print_table, rate, ratios, spread
from peers.rows import write_rows

from atoll.models.loading.source import resolve
from atoll.parallel.pipeline import formulas
from atoll.parallel.pipeline.presets import KINDS

# isort: split
from families import save_model
from processes import Process, as_flags, free_address

FAMILIES = ("llama", "mistral", "granite", "qwen3", "gemma2")
KEYS = ("dp", "fsdp", "tp", "pp")
TRANSFER_SHARE = 0.4


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.medium = write_model("medium", scratch / "medium")
        self.usual = {"data": args.data, "dtype": args.dtype, "threads": 1, "compile": "never", "keep_checkpoints": 1}
        self.peak_bytes = 0

    def train(self, network: Network | None = None, per_machine: int = 1, **options: object) -> Run:
        """With a `network`, each of its hosts has so many processes."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            command = ["train", *as_flags({"model": self.medium, **self.usual, "out": Path(folder, "run"), **options})]
            size = len(network.names) * per_machine if network else 1
            started = []
            for rank in range(size):
                environment = {"CUDA_VISIBLE_DEVICES": ""}
                prepare = []
                if network:
                    place = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank % per_machine}
                    environment |= {"MASTER_ADDR": network.addresses[0], "GLOO_SOCKET_IFNAME": "eth0"}
                    environment |= {name: str(value) for name, value in place.items()}
                    prepare = [on_host(network, rank // per_machine)]
                started.append(Process(command, Path(folder, f"log{rank}"), prepare, environment))
            try:
                self.peak_bytes = 0
                while started[0].process.is_alive():
                    self.peak_bytes = max(self.peak_bytes, peak_of(started[0].process.pid))
                    started[0].process.join(0.5)
                for process in started:
                    process.wait()
            finally:
                for process in started:
                    process.process.kill()
            return Run.read(Path(folder, "run"))

    def losses(self) -> None:
        pairs = [f"{first}=2,{second}=2" for first, second in itertools.combinations(KEYS, 2)]
        layouts = [*(f"{key}={degree}" for degree in (2, 3) for key in KEYS), *pairs, "fsdp=2,tp=2,pp=2"]
        rows = []
        for family in FAMILIES:
            model = save_model(self.scratch / family, family, num_hidden_layers=4)
            options = {"model": model, "data": self.args.chats, "steps": 8, "batch": 7, "lr": 0.01, "dtype": "float32"}
            alone = self.train(**options).steps
            gaps = {layout: largest_difference(self.train(layout=layout, **options).steps, alone) for layout in layouts}
            rows.append([family, len(gaps), f"{max(gaps.values()):.1e}", max(gaps, key=gaps.__getitem__)])
        print_table(["family", "layouts", "largest relative difference of a loss", "under"], rows)

    def memory(self) -> None:
        options = {"steps": 2, "batch": 8, "seq_len": 32, "dtype": "float32"}
        rows = []
        self.train(model="tiny", layout="fsdp=2", **options)
        idle_bytes = self.peak_bytes
        found = {}
        for size in (1, 2, 4, 8):
            run = self.train(model=self.args.model, layout=f"fsdp={size}", **options)
            state = next(event["state_bytes"] for event in run.events if event["kind"] == "loaded")
            found[size] = state, self.peak_bytes - idle_bytes
            cells = [
                f"{ours / 1e6:,.0f} MB, {size * ours / one:.2f}/N"
                for ours, one in zip(found[size], found[1], strict=True)
            ]
            rows.append([f"fsdp={size}", *cells])
        print_table(["layout", "model state", f"peak memory over a tiny model's {idle_bytes / 1e6:.0f} MB"], rows)

    def fsdp2(self) -> None:
        rows = []
        for model, batch, steps in (
            (self.medium, 8, 8),
            (resolve(self.args.model), 8, 4),
            (resolve(self.args.model), 2, 5),
        ):
            recipe = {"model": model, "steps": steps, "batch": batch, "seed": 0, "lr": 1e-4, "dtype": self.args.dtype}
            written = write_rows(self.args.data, model, 256, self.scratch / "rows.json")
            rates: dict[str, list[float]] = {"atoll": [], "FSDP2": []}
            for _ in range(self.args.repeats):
                ours = self._fresh(
                    ["atoll", "train", *as_flags(self.usual | recipe | {"seq_len": 256, "layout": "fsdp=2"})]
                )
                torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
                port = f"--master-port={free_address().split(':')[1]}"
                theirs = self._fresh([*torchrun, port, "-m", "peers.fsdp2", *as_flags(recipe | {"rows": written})])
                if largest_difference(ours[:1], theirs) > 0.01:
                    raise SystemExit(f"The contestants disagree: {ours[0]} and {theirs[0]}")
                rates["atoll"].append(rate(ours))
                rates["FSDP2"].append(rate(theirs))
            name = "medium" if model == self.medium else self.args.model
            rows.append(
                [name, batch * 256, *(spread(each, "{:,.0f}") for each in rates.values()), ratios(*rates.values())]
            )
        print_table(["model", "tokens a step", "atoll, tokens/s", "FSDP2", "atoll over FSDP2"], rows)

    def _fresh(self, words: Sequence[str]) -> list[Record]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            environment = harness.environment(threads=1) | {"GLOO_SOCKET_IFNAME": "lo"}
            harness.run_together([harness.python(*words, out=Path(folder, "run"))], Path(folder), environment)
            return Run.read(Path(folder, "run")).steps

    def zeropp(self) -> None:
        options = {"model": "small", "layout": "fsdp=4", "steps": 200, "seq_len": 128, "holdout": 64, "lr": 2e-3}
        found = {}
        for parts in (None, "secondary", "weights,secondary", "all"):
            with slow_link(None) as network:
                run = self.train(network, 2, zeropp=parts, **options)
                found[parts] = (
                    sent_bytes(network),
                    run.steps[-1]["bytes_between_machines"],
                    run.evaluations[-1]["eval_loss"],
                )
        rows = [
            [
                parts or "off",
                f"{wire / 1e6:,.0f} MB",
                f"{wire / found[None][0]:.1%}",
                f"{step / found[None][1]:.1%}",
                f"{loss:.4f}",
                f"{loss / found[None][2] - 1:+.2%}",
            ]
            for parts, (wire, step, loss) in found.items()
        ]
        print_table(["--zeropp", "on the wire", "of plain", "in a step's tensors", "held-out loss", "over plain"], rows)

    def overlap(self) -> None:
        options = {"layout": "tp=2", "steps": 6, "batch": 8, "seq_len": 256}
        contestants = {"none": {}, "tiles": {}, "halves": {}, "ladder": {"ladder": 8}}
        with slow_link(None) as network:

            def step_s(name: str, mbit: float | None) -> tuple[float, int]:
                network.set_rate(mbit)
                steps = self.train(network, overlap=name, **options, **contestants[name]).steps
                return 8 * 256 / rate(steps), steps[-1]["bytes_between_machines"] // 2

            open_s, num_bytes = step_s("none", None)
            wanted_s = open_s * TRANSFER_SHARE / (1 - TRANSFER_SHARE)
            mbit = num_bytes * 8e-6 / wanted_s
            mbit *= (step_s("none", mbit)[0] - open_s) / wanted_s
            times: dict[tuple[str, float | None], list[float]] = {}
            for _, name, link in itertools.product(range(self.args.repeats), contestants, (None, mbit)):
                times.setdefault((name, link), []).append(step_s(name, link)[0])
        shares = [1 - fast / slow for fast, slow in zip(times["none", None], times["none", mbit], strict=True)]
        print(f"\nAt {mbit:,.0f} Mbit/s, transfers are {spread(shares, '{:.0%}')} of a step without overlap.")
        rows = [
            [
                name,
                spread(times[name, mbit], "{:.2f}"),
                *(ratios(times["none", link], times[name, link]) for link in (mbit, None)),
            ]
            for name in contestants
        ]
        print_table(["--overlap", "seconds a step", "speed over none", "on an open link"], rows)

    def schedules(self) -> None:
        rows = []
        for kind in KINDS:
            options = {"pipeline": kind, "seq_len": 256}
            cells = []
            for count in (2, 8):
                runs = [
                    self.train(layout="pp=2", steps=5, batch=count, micro_batches=count, **options)
                    for _ in range(self.args.repeats)
                ]
                idle = (statistics.median(line["idle_share"] for line in run.steps[1:]) for run in runs)
                cells.append(f"{spread(idle, '{:.0%}')}; {formulas.bubble_fraction(kind, 2, count):.0%}")
            deep = self.train(layout="pp=4", steps=1, batch=12, micro_batches=12, **options | {"seq_len": 32})
            for run, size, count in ((runs[0], 2, 8), (deep, 4, 12)):
                cells.append(f"{run.steps[-1]['peak_activations']}; {formulas.peak_activations(kind, size, count)}")
            rows.append([kind, *cells])
        print("\nEach cell has what was measured, then the formula.")
        print_table(["--pipeline", "idle, p=2 m=2", "idle, p=2 m=8", "peak, p=2 m=8", "peak, p=4 m=12"], rows)


def peak_of(pid: int) -> int:
    """The largest peak so far of a process and its children, with the pages of files that they have touched."""
    try:
        family = [first := psutil.Process(pid), *first.children()]
        lines = [line for each in family for line in Path(f"/proc/{each.pid}/status").read_text().splitlines()]
    except (psutil.NoSuchProcess, OSError):
        return 0
    return max((int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM")), default=0)


def sent_bytes(network: Network) -> int:
    shown = (subprocess.check_output(["ip", "-n", name, "-s", "-j", "link", "show", "eth0"]) for name in network.names)
    return sum(json.loads(text)[0]["stats64"]["tx"]["bytes"] for text in shown)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=["losses", "memory", "fsdp2", "zeropp", "overlap", "schedules"])
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), required=True, help="plain text")
    parser.add_argument("--chats", type=lambda path: Path(path).absolute(), help="for losses: rows of varying length")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for memory and fsdp2")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each timing")
    args = parser.parse_args()
    args.chats = args.chats or args.data
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        for table in args.tables:
            getattr(bench, table)()


if __name__ == "__main__":
    main()
