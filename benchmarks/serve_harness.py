"""What the benchmarks of serving share: servers, a light streaming client, and the machine's ceilings."""

import argparse
import asyncio
import json
import random
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from fleet_harness import on_host, slow_link  # It puts the tests' helpers on the path.
from processes import until
from served import Server

from atoll.kernels.select import select_backend
from atoll.models.loading import source

__all__ = [
    "MODEL",
    "Ceiling",
    "Server",
    "ask",
    "decode_rate",
    "noise",
    "on_host",
    "run_parts",
    "servers",
    "slow_link",
    "until",
    "whole_seconds",
    "widened",
]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
API_KEY = "benchmark"
TOKEN = secrets.token_hex(16)
_draw = random.Random(0)


def run_parts(parser: argparse.ArgumentParser, *parts: Callable[[argparse.Namespace, Path], None]) -> None:
    """Each that the command names, with a scratch folder."""
    by_name = {part.__name__: part for part in parts}
    parser.add_argument("parts", nargs="+", choices=by_name)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as work:
            by_name[name](args, Path(work))


@contextmanager
def servers() -> Iterator[Callable[..., Server]]:
    with ExitStack() as stack:

        def start(prepare: Sequence[Any] = (), **options: Any) -> Server:
            log = Path(stack.enter_context(tempfile.TemporaryDirectory()), "log")
            server = Server(log, prepare, {"ATOLL_API_KEY": API_KEY, "ATOLL_TOKEN": TOKEN}, **options)
            server.http.headers["authorization"] = f"Bearer {API_KEY}"
            stack.callback(server.end)
            return server

        yield start


def widened(model: str, folder: Path) -> Path:
    """A copy in fp32 files, which atoll cannot keep in two bytes a weight."""
    source.quiet_libraries()
    source.load_model(original := source.resolve(model)).save_pretrained(folder)
    source.load_tokenizer(original).save_pretrained(folder)
    return folder


def noise(length: int) -> list[int]:
    """A prompt that no cache holds."""
    return [_draw.randrange(1000, 30000) for _ in range(length)]


@dataclass(frozen=True)
class Stream:
    sent: float
    times: list[float]
    """Of each chunk. Tokens that make up one character come as one, so a count of these is on the low side."""


def ask(server: Server, requests: Sequence[tuple[float, Any, int]]) -> list[Stream]:
    """Each is a delay, a prompt and a number of new tokens, and has a connection of its own."""

    async def one(delay_s: float, prompt: Any, count: int) -> Stream:
        body = json.dumps({"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True})
        await asyncio.sleep(delay_s)
        stream, (reader, writer) = (
            Stream(time.monotonic(), []),
            await asyncio.open_connection(*server.address.split(":")),
        )
        head = f"host: x\r\nauthorization: Bearer {API_KEY}\r\nconnection: close\r\ncontent-length: {len(body)}"
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        async for line in reader:
            assert b'{"error"' not in line, line
            if line.startswith(b"data: {"):
                stream.times.append(time.monotonic())
        writer.close()
        return stream

    async def every() -> list[Stream]:
        return await asyncio.gather(*(one(*request) for request in requests))

    return asyncio.run(every())


def decode_rate(streams: Sequence[Stream]) -> float:
    """From when the last has its first token."""
    start = max(stream.times[0] for stream in streams)
    times = [t for stream in streams for t in stream.times[1:]]
    return sum(t > start for t in times) / (max(times) - start)


def whole_seconds(streams: Sequence[Stream]) -> float:
    return max(stream.times[-1] for stream in streams) - min(stream.sent for stream in streams)


@dataclass(frozen=True)
class Ceiling:
    flops: float
    bytes_per_s: float

    @classmethod
    def measure(cls) -> "Ceiling":
        """torch's best: a large fp32 product, and reading half a GB."""

        def best_s(work: Callable[[], Any]) -> float:
            times = []
            for _ in range(6):
                began = time.perf_counter()
                work()
                times.append(time.perf_counter() - began)
            return min(times)

        square = torch.randn(2048, 2048)
        tall = select_backend(torch.device("cpu"), torch.float32).zeros([1 << 17, 1024], torch.float32).fill_(1)
        return cls(2 * 2048**3 / best_s(lambda: square @ square), tall.nbytes / best_s(lambda: tall @ square[0, :1024]))

    def pass_s(self, config: Any, tokens: int, sampled: int, cached: float, itemsize: float) -> float:
        """The longer of its FLOPs' and its bytes' times. int8 has four times the rate, as with VNNI."""
        size = config.hidden_size
        width = config.head_dim * config.num_key_value_heads
        body = config.num_hidden_layers * size * (2 * size + 2 * width + 3 * config.intermediate_size)
        head = config.vocab_size * size
        rate = self.flops * (4 if itemsize == 1 else 1)
        read = (body + head) * itemsize + cached * 8 * width * config.num_hidden_layers
        return max(2 * (body * tokens + head * sampled) / rate, read / self.bytes_per_s)
