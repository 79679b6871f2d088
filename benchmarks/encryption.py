"""What TLS costs a training step: two islands with exact gradients on a shaped link, with and without encryption.

atoll has no switch that turns encryption off. For the other side of the comparison, this script's islands relay their
tensors over the bare socket once the handshake is over. Needs Linux, iproute2 and root.
"""

import argparse
import itertools
import socket
import statistics
import tempfile
from pathlib import Path

import harness
from fleet_harness import ENDLESS, PORT, Forked, lines, on_host, slow_link, write_model
from harness import print_table, ratios, spread

from atoll.net.collectives import rendezvous
from atoll.net.collectives.relay import Relay

WARM_UP_STEPS = 3


class BareStream:
    """What `Relay` uses of a `TlsStream`, with no encryption and no copies."""

    def __init__(self, stream) -> None:
        self.socket = stream.socket
        self.socket.setblocking(True)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        self._read_ahead = stream._incoming.read()

    def write(self, header: bytes, piece: memoryview) -> None:
        self.socket.sendall(header, socket.MSG_MORE)
        self.socket.sendall(piece)

    def read_into(self, into: memoryview) -> None:
        early = self._read_ahead[: len(into)]
        self._read_ahead = self._read_ahead[len(early) :]
        into[: len(early)] = early
        rest = into[len(early) :]
        while rest:
            if not (size := self.socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the connection was closed")
            rest = rest[size:]

    def close(self) -> None:
        self.socket.close()


def relay_in_the_clear() -> None:
    rendezvous.Relay = lambda near, far: Relay(near, BareStream(far))


def measure(args: argparse.Namespace, scratch: Path, options: harness.Record, encrypted: bool) -> tuple[float, float]:
    """The median step's seconds, and the bytes that an island sends in a step."""
    with slow_link(args.mbit) as network:
        cues = [[on_host(network, host), *([] if encrypted else [relay_in_the_clear])] for host in range(2)]
        with Forked(scratch, options, cues, address=f"{network.addresses[0]}:{PORT}") as islands:
            islands.wait(lambda: len(lines(islands.out)) >= WARM_UP_STEPS + args.steps)
            steps = lines(islands.out)[WARM_UP_STEPS - 1 :]
    seconds = statistics.median(after["time"] - before["time"] for before, after in itertools.pairwise(steps))
    return seconds, (steps[-1]["bytes_sent"] - steps[0]["bytes_sent"]) / (len(steps) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a text file")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--batch", type=int, nargs="+", default=[32], help="batch sizes to measure")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument("--mbit", type=float, default=1000)
    parser.add_argument("--steps", type=int, default=20, help="timed steps in each run")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        recipe = ENDLESS | {"model": write_model(args.preset, scratch / "model"), "data": Path(args.data).resolve()}
        recipe |= {"seq_len": args.seq_len, "sync": "exact", "dtype": "float32", "compile": "never"}
        for batch in args.batch:
            seconds = {True: [], False: []}
            for repeat in range(args.repeats):
                for encrypted in (True, False) if repeat % 2 else (False, True):
                    step_s, step_bytes = measure(args, scratch, recipe | {"batch": batch}, encrypted)
                    seconds[encrypted].append(step_s)
            link_s = 8 * step_bytes / (args.mbit * 1e6)
            times = [spread(seconds[encrypted], "{:.3f}") for encrypted in (False, True)]
            rows.append([batch, f"{link_s:.3f}", *times, ratios(seconds[True], seconds[False])])
    print_table(["batch", "on the link, s", "step in the clear, s", "step with TLS, s", "ratio"], rows)


if __name__ == "__main__":
    main()
