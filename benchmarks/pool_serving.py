"""One request on a pool of two hosts that each hold about 60% of the model, with one thread each. It needs root.

`disk`: the pool without draft tokens, beside one host under the same --memory. That host reads what does not fit from
disk in every forward pass. Its pages leave the page cache after each use, as on a machine with no more memory.
`edit`: a request to edit a text, with draft tokens in flight, beside the plain pipeline.
"""

import argparse
import os
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
from harness import print_table, ratios, spread
from serve_harness import Server, on_host, servers, slow_link

from atoll.core import mapped
from atoll.serving.runner.window import WeightWindow

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTION = "Why is the sky blue?"
EDIT = (
    "Copy this text exactly, but replace the name Anna with Maria.\n\n"
    "Anna runs a small bakery near the harbour. Every morning at five she lights the oven, mixes the dough and "
    "sets out the trays. The fishermen come first, and they always ask for rye bread. By noon the shelves are "
    "nearly empty, so Anna sits down by the window and writes the list for the next day."
)


@dataclass(frozen=True)
class Answer:
    text: str
    whole_s: float
    tokens_per_s: float
    """After the first token."""


def without_page_cache() -> None:
    """In the server's process: a unit of streamed weights leaves the page cache when it leaves the window."""
    leave = WeightWindow.leave

    def leave_and_drop(window: WeightWindow, unit: int) -> None:
        leave(window, unit)
        for _, on_disk in window._streamed.get(unit, ()):
            mapping = mapped._mapping_of(on_disk)
            assert mapping and mapping.descriptor is not None
            os.fdatasync(mapping.descriptor)
            start = on_disk.data_ptr() - mapping.address
            os.posix_fadvise(mapping.descriptor, start, on_disk.nbytes, os.POSIX_FADV_DONTNEED)

    WeightWindow.leave = leave_and_drop


def answer(server: Server, question: str, max_tokens: int) -> Answer:
    sent = time.monotonic()
    chunks = server.client("benchmark").chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": question}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
    text = ""
    times = []
    num_tokens = 0
    for chunk in chunks:
        if chunk.usage:
            num_tokens = chunk.usage.completion_tokens
        elif chunk.choices[0].delta.content:
            text += chunk.choices[0].delta.content
            times.append(time.monotonic())
    ended = time.monotonic()
    return Answer(text, ended - sent, (num_tokens - 1) / (ended - times[0]))


@dataclass(frozen=True)
class Hosts:
    start: Callable[..., Server]
    on_first: Callable[..., Any]
    """Calls a function on the first host."""


@contextmanager
def two_hosts(args: argparse.Namespace) -> Iterator[Hosts]:
    with (
        slow_link(args.mbit, 2, args.round_trip) as network,
        servers() as start_process,
        ThreadPoolExecutor(1, "", on_host(network, 0)) as client,
    ):
        ports = iter(range(8000, 8010))

        def start(*prepare: Callable[[], None], **options: Any) -> Server:
            shared = {"model": args.model, "memory": args.memory}
            sizes = {"context": 512, "batch_tokens": 128, "max_running": 4, "no_prefix_cache": True}
            address = f"{network.addresses[0]}:{next(ports)}"
            server = start_process([on_host(network, 0), *prepare], listen=address, **shared, **sizes, **options)
            if options.get("pool"):
                start_process([on_host(network, 1)], join=address, **shared)
            server.ready()
            print(*re.findall("(?:Waiting|Joiner|Splitting|The weights).*", server.errors), sep="\n", flush=True)
            return server

        yield Hosts(start, lambda function, *arguments: client.submit(function, *arguments).result())


def compare(hosts: Hosts, contestants: dict[str, Server], question: str, max_tokens: int, repeats: int) -> None:
    """The first contestant is the baseline."""
    runs: dict[str, list[Answer]] = {name: [] for name in contestants}
    for _ in range(repeats):
        for name, server in contestants.items():
            runs[name].append(hosts.on_first(answer, server, question, max_tokens))
    baseline = next(iter(runs.values()))
    rows = []
    for name, own in runs.items():
        seconds = [run.whole_s for run in own]
        rates = [run.tokens_per_s for run in own]
        rows.append(
            [
                name,
                spread(seconds, "{:.1f} s"),
                ratios([run.whole_s for run in baseline], seconds),
                spread(rates, "{:.2f}"),
                ratios(rates, [run.tokens_per_s for run in baseline]),
                all(run.text == baseline[0].text for run in own),
            ]
        )
    print_table(["", "whole request", "gain", "decode, tokens/s", "gain", "same text"], rows)
    for server in contestants.values():
        assert "above --memory" not in server.errors, server.errors


def disk(args: argparse.Namespace) -> None:
    with two_hosts(args) as hosts:
        alone = hosts.start(without_page_cache)
        contestants = {"one host, from disk": alone, "pool": hosts.start(pool=True, speculate=0)}
        process = psutil.Process(alone.process.pid)
        read_before = process.io_counters().read_bytes
        compare(hosts, contestants, QUESTION, args.tokens, args.repeats)
        read_bytes = process.io_counters().read_bytes - read_before
        num_passes = hosts.on_first(alone.metric, "passes_total")
        print(f"The one host read {read_bytes / num_passes / 1e6:,.0f} MB from disk in each forward pass.\n")


def edit(args: argparse.Namespace) -> None:
    with two_hosts(args) as hosts:
        plain = hosts.start(pool=True, speculate=0)
        drafting = hosts.start(pool=True)
        compare(hosts, {"plain pipeline": plain, "drafts in flight": drafting}, EDIT, 80, args.repeats)
        names = ("kept_guesses", "guessed_tokens", "lookahead_passes")
        kept, proposed, ahead = (hosts.on_first(drafting.metric, f"{name}_total") for name in names)
        print(f"It accepted {kept:.0f} of {proposed:.0f} draft tokens, and began {ahead:.0f} passes on drafts alone.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--memory", default="3000MB", help="each host's ceiling; the default suits the default model")
    parser.add_argument("--mbit", type=float, default=100)
    parser.add_argument("--round-trip", type=float, default=0.05, help="in seconds")
    parser.add_argument("--tokens", type=int, default=16, help="of the answer in `disk`")
    parser.add_argument("parts", nargs="+", choices=["disk", "edit"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for name in args.parts:
        {"disk": disk, "edit": edit}[name](args)


if __name__ == "__main__":
    main()
