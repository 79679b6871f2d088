"""The measurements of the slow-link benchmark. Each starts fresh processes and reads their run folders."""

import argparse
import json
import secrets
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import harness
import torch
from harness import Record, Run
from peers.loop import INTERFACE, ISLANDS
from peers.rows import write_rows
from transformers import AutoModelForCausalLM

from atoll.models.loading.presets import byte_tokenizer, preset_config

sys.path.append(str(harness.HERE.parent / "tests"))
from namespaces import slow_link

ATOLL_PORT = 29400
SETTLING_STEPS = 10


@dataclass(frozen=True)
class Peer:
    module: str
    period: int
    """Steps from one exchange of a parameter to the next. A timed run is a whole number of these."""
    dense_share: float
    """Roughly what a step sends, as a share of the fp32 weights. It only sizes the timed run."""


PEERS = {
    "ddp": Peer("peers.ddp", period=1, dense_share=1.0),
    "powersgd": Peer("peers.powersgd", period=1, dense_share=0.03),
    "torchft": Peer("peers.streaming_diloco", period=50, dense_share=0.02),
}
ATOLL_SYNC = {"atoll": None, "atoll-streaming": "streaming"}


def write_sample(source: Path, rows: int, seq_len: int, out: Path) -> Path:
    """About `rows` evenly spaced windows of a text, as one file that every contestant is given."""
    text = source.read_text(encoding="utf-8")
    if 0 < rows * seq_len < len(text):
        text = "".join(text[index * len(text) // rows :][:seq_len] for index in range(rows))
    out.write_text(text, encoding="utf-8")
    return out


class Contest:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.env = harness.environment(threads=1) | {"ATOLL_TOKEN": secrets.token_hex(16)}
        self.model = scratch / "initial"
        torch.manual_seed(args.seed)
        model = AutoModelForCausalLM.from_config(preset_config(args.preset))
        model.save_pretrained(self.model)
        byte_tokenizer().save_pretrained(self.model)
        self.parameters = model.num_parameters()
        self.curve_text = write_sample(args.eval_data, args.eval_rows, args.seq_len, scratch / "curve.txt")
        self.final_text = write_sample(args.eval_data, args.final_rows, args.seq_len, scratch / "final.txt")
        self.rows = write_rows(args.data, self.model, args.seq_len, scratch / "rows.json")
        self.curve_rows = write_rows(self.curve_text, self.model, args.seq_len, scratch / "curve_rows.json")
        self._last_alone: tuple[bool, float] | None = None

    def exact(self) -> Record:
        """The reference: atoll in one process, with the whole batch."""
        folder = self._new_folder()
        flags = {"eval_data": self.curve_text, "eval_every": self.args.eval_every, "threads": ISLANDS}
        self._run([self._atoll(folder / "0", **flags)], folder, harness.environment(ISLANDS))
        return self._losses(folder / "0")

    def peer_losses(self, name: str) -> Record:
        """A peer does the same arithmetic on any link, so one run on an open link gives its losses."""
        flags = {"steps": self.args.steps, "eval_rows": self.curve_rows, "eval_every": self.args.eval_every}
        out = self._run_peer(name, None, **flags)
        byte_tokenizer().save_pretrained(out / "model")
        return self._losses(out)

    def peer_speed(self, name: str, mbit: float) -> Record:
        peer = PEERS[name]
        wire_s = peer.dense_share * self.parameters * 32 / (mbit * 1e6)
        steps = min(self.args.alone_steps, round(self.args.timed_seconds / wire_s))
        steps = max(1, steps // peer.period) * peer.period
        before_s = self._step_s_alone(atoll=False)
        run = Run.read(self._run_peer(name, mbit, steps=steps))
        return self._speed(run, steps, [before_s, self._step_s_alone(atoll=False)])

    def atoll(self, name: str, mbit: float) -> Record:
        """A whole run, since what atoll exchanges, and so its loss, depends on the link."""
        folder = self._new_folder()
        before_s = self._step_s_alone(atoll=True)
        with slow_link(mbit) as network:
            address = f"{network.addresses[0]}:{ATOLL_PORT}"
            flags = {"eval_data": self.curve_text, "eval_every": self.args.eval_every, "sync": ATOLL_SYNC[name]}
            first = self._atoll(folder / "0", listen=address, min_islands=ISLANDS, **flags)
            second = harness.python("atoll", "train", join=address, model=self.model, threads=1, out=folder / "1")
            self._run([network.command(0, first), network.command(1, second)], folder, self.env)
        run = Run.read(folder / "0")
        speed = self._speed(run, self.args.steps, [before_s, self._step_s_alone(atoll=True)])
        choices = [event["message"] for event in run.events if event["kind"] == "sync"]
        (end,) = (event for event in run.events if event["kind"] == "finished")
        return speed | self._losses(folder / "0") | {"choices": choices, "computing": end["compute_s"] / end["seconds"]}

    def _speed(self, run: Run, steps: int, alone_step_s: list[float]) -> Record:
        last = run.steps[-1]
        step_s = run.seconds_to(last["step"]) / steps
        return {
            "timed_steps": steps,
            "step_s": step_s,
            "alone_step_s": alone_step_s,
            "goodput": statistics.mean(alone_step_s) / step_s,
            "tokens_per_s": last["tokens"] / last["step"] / step_s,
            "bytes_per_step": last["bytes_sent"] / steps,
        }

    def _losses(self, out: Path) -> Record:
        flags = {"model": out / "model", "data": self.final_text, "seq_len": self.args.seq_len, "dtype": "float32"}
        command = harness.python("atoll", "eval", "--json", **flags)
        done = subprocess.run(command, env=harness.environment(ISLANDS), stdout=subprocess.PIPE, check=True)
        return {"curve": Run.read(out).curve(), "loss": json.loads(done.stdout)["loss"]}

    def _step_s_alone(self, *, atoll: bool) -> float:
        """A step of the contestant's own code with no communication: two processes side by side, half a batch each."""
        # The measurement after one run is also the one before the next.
        if self._last_alone and self._last_alone[0] == atoll:
            return self._last_alone[1]
        folder = self._new_folder()
        steps = SETTLING_STEPS + self.args.alone_steps
        commands = [
            self._atoll(folder / str(rank), steps=steps, batch=self.args.batch // ISLANDS)
            if atoll
            else self._peer("peers.loop", folder, rank, steps=steps)
            for rank in range(ISLANDS)
        ]
        self._run(commands, folder, self.env)
        # Only steady steps count: start-up costs would slow the baseline, and so flatter the goodput.
        settled = [Run.read(folder / str(rank)).steps[SETTLING_STEPS - 1 :] for rank in range(ISLANDS)]
        step_s = statistics.harmonic_mean([(run[-1]["time"] - run[0]["time"]) / (len(run) - 1) for run in settled])
        self._last_alone = (atoll, step_s)
        return step_s

    def _run_peer(self, name: str, mbit: float | None, **flags: object) -> Path:
        folder = self._new_folder()
        with slow_link(mbit) as network:
            flags["addresses"] = ",".join(network.addresses)
            commands = [network.command(i, self._peer(PEERS[name].module, folder, i, **flags)) for i in range(ISLANDS)]
            self._run(commands, folder, self.env | {"GLOO_SOCKET_IFNAME": INTERFACE})
        return folder / "0"

    def _atoll(self, out: Path, **flags: object) -> list[str]:
        recipe = self._recipe("data", "seq_len", "steps") | {"threads": 1}
        return harness.python("atoll", "train", out=out, **recipe | flags)

    def _peer(self, module: str, folder: Path, rank: int, **flags: object) -> list[str]:
        return harness.python(module, rows=self.rows, rank=rank, out=folder / str(rank), **self._recipe() | flags)

    def _recipe(self, *more: str) -> Record:
        names = ("batch", "lr", "seed", "dtype", *more)
        return {"model": self.model} | {name: getattr(self.args, name) for name in names}

    def _run(self, commands: Sequence[Sequence[str]], folder: Path, env: dict[str, str]) -> None:
        self._last_alone = None
        harness.run_together(commands, folder, env)

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))
