"""The CPU kernels for quantized weights, beside llama.cpp and ik_llama.cpp. --model is a GGUF file for all three.

`speed`: clients that stream from `atoll serve`, against each peer's llama-batched-bench, which neither samples nor
serves. Each of a peer's figures is its best over flash attention on and off, and for ik_llama.cpp with and without
-rtr. The peers keep their KV cache in fp16, so atoll keeps it in bf16.
`one_request`: decoding of one request again. Memory bandwidth bounds it, and on a shared machine changes within
a minute. So atoll runs just before each of ik_llama.cpp's two settings with -rtr, and each side keeps its better run.
`memory`: the peak of `atoll generate`, with the mapped file, while it fills an int8 KV cache of 4,096 tokens.
`start`: from the command to the first token of `atoll generate`, on a second start.
`divergence`: what rounding the activations to int8 costs, against exact arithmetic on the same weights, on --text.
`matmuls`: training's two matmuls on Q4_0 weights, against torch's on bf16 weights, at SmolLM2's shapes.
"""

import argparse
import json
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import harness
import torch
from harness import print_table, ratios, spread
from serve_harness import ask, decode_rate, noise, run_parts, servers

from atoll.config.serve import GenerateConfig
from atoll.kernels.quantized.block_types import Q4_0
from atoll.kernels.select import select_backend, select_training_backend
from atoll.models.loading import source
from atoll.quantization.rounding import quantize
from atoll.serving.kv_cache.block_pool import blocks_for
from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.loading import load_shard
from atoll.serving.runner.parallel_plan import make_serving_plan
from atoll.serving.runner.stage import SingleRank, Stage

CPU = torch.device("cpu")
THREADS = 2
PROMPT = 128
NEW = 32
CACHE_TOKENS = 4096
WINDOW = 512
FIGURES = PREFILL, DECODE_ONE, DECODE_MANY = "prefill", "decode, 1 request", "decode, 16 requests"
SETTINGS = {
    "llama.cpp": ["-fa on", "-fa off"],
    "ik_llama.cpp": ["-fa on -rtr", "-fa off -rtr", "-fa on", "-fa off"],
}
SHAPES = {
    "135M q, k, v": (576, 960),
    "135M gate, up": (576, 3072),
    "135M down": (1536, 576),
    "135M head": (576, 49152),
    "1.7B gate, up": (2048, 16384),
    "1.7B down": (8192, 2048),
    "1.7B head": (2048, 49152),
}
"""Inputs and outputs."""


def peer_rates(binary: Path, model: str, settings: str, work: Path, requests: int = 16) -> dict[str, float]:
    # The first line warms it up.
    flags = f"-c {CACHE_TOKENS} -t {THREADS} -tb {THREADS} -npp {PROMPT} -ntg {NEW} -npl 1,1,{requests} {settings}"
    command = [binary.resolve(), "-m", Path(model).resolve(), *flags.split()]
    # ik_llama.cpp writes a log where it runs.
    output = subprocess.run(command, cwd=work, capture_output=True, check=True, text=True)
    rows = [line.split("|") for line in (output.stdout + output.stderr).splitlines() if line.startswith("|")]
    one, many = ([float(cell) for cell in row[1:-1]] for row in rows[-2:])
    return {PREFILL: max(one[5], many[5]), DECODE_ONE: one[7], DECODE_MANY: many[7]}


def speed(args: argparse.Namespace, work: Path) -> None:
    peers = {name: binary for name, binary in zip(SETTINGS, (args.llama, args.ik), strict=True) if binary}
    settings = {name: SETTINGS[name] for name in peers}
    rates = defaultdict(list)
    with servers() as start:
        options = {"cache_dtype": "bfloat16", "cache_tokens": CACHE_TOKENS, "batch_tokens": 16 * PROMPT}
        server = start(model=args.model, threads=THREADS, **options).ready()
        # The peers clear their KV cache as they start. atoll's takes its memory when it is first written.
        ask(server, [(0, noise(CACHE_TOKENS // 16 - 4), 4) for _ in range(16)])
        for _ in range(args.repeats):
            (one,) = ask(server, [(0, noise(PROMPT), NEW + 1)])
            many = ask(server, [(0, noise(PROMPT), NEW + 1) for _ in range(16)])
            rates["atoll", PREFILL].append(PROMPT / (one.times[0] - one.sent))
            rates["atoll", DECODE_ONE].append(NEW / (one.times[-1] - one.times[0]))
            rates["atoll", DECODE_MANY].append(decode_rate(many))
            for name, binary in peers.items():
                found = {each: peer_rates(binary, args.model, each, work) for each in settings[name]}
                best = {figure: max(found, key=lambda each: found[each][figure]) for figure in FIGURES}
                print(name, found, flush=True)
                settings[name] = sorted(set(best.values()))  # Later runs leave out the settings that won nothing.
                for figure, winner in best.items():
                    rates[name, figure].append(found[winner][figure])
    rows = []
    for figure in FIGURES:
        rows.append([figure, *(spread(rates[name, figure], "{:.1f}") for name in ("atoll", *peers))])
        if peers:
            faster = [max(each) for each in zip(*(rates[name, figure] for name in peers), strict=True)]
            rows[-1].append(ratios(rates["atoll", figure], faster))
    print_table(["tokens/s", "atoll", *peers, *(["over the faster peer"] if peers else [])], rows)


def one_request(args: argparse.Namespace, work: Path) -> None:
    ours = []
    theirs = []
    with servers() as start:
        server = start(model=args.model, threads=THREADS, cache_dtype="bfloat16", cache_tokens=CACHE_TOKENS).ready()
        for _ in range(args.repeats):
            pairs = []
            for settings in SETTINGS["ik_llama.cpp"][:2]:
                ask(server, [(0, noise(PROMPT), 4)])  # A warm-up, as the peer has.
                (one,) = ask(server, [(0, noise(PROMPT), NEW + 1)])
                peer = peer_rates(args.ik, args.model, settings, work, requests=1)
                pairs.append((NEW / (one.times[-1] - one.times[0]), peer[DECODE_ONE]))
            own_rate, peer_rate = map(max, zip(*pairs, strict=True))
            ours.append(own_rate)
            theirs.append(peer_rate)
    row = [DECODE_ONE, spread(ours, "{:.1f}"), spread(theirs, "{:.1f}"), ratios(ours, theirs)]
    print_table(["tokens/s", "atoll", "ik_llama.cpp", "speedup"], [row])


def generate_command(args: argparse.Namespace, work: Path, prompts: list[str], **flags: object) -> list[str]:
    path = work / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    options = {"model": args.model, "prompts": path, "cache_dtype": "int8", "cache_tokens": CACHE_TOKENS}
    return harness.python("atoll", "generate", "--json", "--ignore-eos", **options, **flags)


def memory(args: argparse.Namespace, work: Path) -> None:
    tokenizer = source.load_tokenizer(source.resolve(args.model))
    ids = tokenizer.encode(args.text.read_text()[: 20 * CACHE_TOKENS], verbose=False)
    command = generate_command(args, work, [tokenizer.decode(ids[: CACHE_TOKENS - NEW - 8])], max_tokens=NEW)
    # GNU time is a small parent. A child's peak starts at its parent's.
    command = ["time", "-o", str(work / "peak"), "-f", "%M", *command]
    output = subprocess.run(command, env=harness.environment(THREADS), capture_output=True, check=True).stdout
    peak_bytes = int((work / "peak").read_text()) * 1024
    print_table(
        ["tokens in the cache", "peak"], [[json.loads(output)["prompt_tokens"] + NEW, f"{peak_bytes / 1e9:.2f} GB"]]
    )


def start(args: argparse.Namespace, work: Path) -> None:
    command = generate_command(args, work, ["The capital of France is"], max_tokens=1)
    env = harness.environment(THREADS) | {"PYTHONUNBUFFERED": "1"}
    seconds = []
    for _ in range(1 + args.repeats):
        began = time.perf_counter()
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout and process.stdout.readline()
            seconds.append(time.perf_counter() - began)
    print_table(["seconds to the first token"], [[spread(seconds[1:], "{:.2f}")]])


@torch.no_grad()
def log_probabilities(folder: Path, kernels: str, windows: list[list[int]]) -> Iterator[torch.Tensor]:
    config = GenerateConfig(model=str(folder), prompts="unused")
    plan = make_serving_plan(config, source.load_config(folder))
    backend = select_backend(CPU, torch.float32, kernels)
    shard = load_shard(config, folder, plan, 0, backend, 1)
    stage = Stage(config, shard, plan, backend)
    stage.open(blocks_for(WINDOW))
    positions = list(range(WINDOW))
    assert shard.ends
    for ids in windows:
        span = SequenceSpan(0, WINDOW, list(range(blocks_for(WINDOW))))
        hidden = stage.run([span], shard.ends.embed(ids, positions), SingleRank())
        yield shard.ends.logits(hidden, positions, positions).log_softmax(-1)


def divergence(args: argparse.Namespace, _: Path) -> None:
    folder = source.resolve(args.model)
    ids = source.load_tokenizer(folder).encode(args.text.read_text()[: 20 * WINDOW * args.windows], verbose=False)
    windows = [ids[index * WINDOW :][:WINDOW] for index in range(args.windows)]
    both = (log_probabilities(folder, kernels, windows) for kernels in ("torch", "native"))
    found = []
    for window, exact, rounded in zip(windows, *both, strict=True):
        kl = (exact.exp() * (exact - rounded)).sum(-1).mean()
        found.append([kl, (exact - rounded)[range(WINDOW - 1), window[1:]].mean()])
    kl, loss_rise = torch.tensor(found).mean(0)
    print_table(["KL divergence", "perplexity over exact arithmetic"], [[f"{kl:.5f}", f"{loss_rise.exp():.4f}x"]])


def matmuls(args: argparse.Namespace, _: Path) -> None:
    torch.set_num_threads(THREADS)
    backend = select_training_backend(CPU, torch.bfloat16, "native")
    rows = []
    for name, (inputs, outputs) in SHAPES.items():
        plain = torch.randn(64, inputs).bfloat16()
        packed = torch.cat([quantize(plain, Q4_0)] * (outputs // 64))
        plain = plain.repeat(outputs // 64, 1)
        for tokens in args.tokens:
            rows.append([name, tokens])
            for multiply, width in ((backend.linear, inputs), (backend.input_gradient, outputs)):
                x = torch.randn(width).bfloat16().repeat(tokens, 1)
                operations = 2 * tokens * inputs * outputs
                calls = [partial(multiply, x, weight) for weight in (packed, plain)]
                runs = [
                    [operations / seconds_of(call, operations) / 1e9 for call in calls] for _ in range(args.repeats)
                ]
                ours, theirs = zip(*runs, strict=True)
                rows[-1] += [spread(ours, "{:,.0f}"), ratios(ours, theirs)]
    print_table(["", "tokens", "forward, GOP/s", "over bf16", "backward, GOP/s", "over bf16"], rows)


def seconds_of(call: partial[torch.Tensor], operations: int) -> float:
    """Short calls are repeated."""
    count = max(int(2e10 / operations), 1)
    began = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - began) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama", type=Path, help="llama.cpp's llama-batched-bench, built for this CPU")
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, for `divergence`")
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 2048], help="for `matmuls`")
    run_parts(parser, speed, one_request, memory, start, divergence, matmuls)


if __name__ == "__main__":
    main()
