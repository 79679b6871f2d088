"""Serving beside its peers, and what int8 and a memory ceiling do to its answers.

`batch`: GSM8K questions through `atoll generate` and through transformers, greedy and to a fixed length.
`decode`: clients that stream from `atoll serve`, against llama-batched-bench, which neither samples nor serves. Each of
llama.cpp's figures is the better of flash attention on and off. --llama is its bin folder, built for this CPU, and
--gguf a folder with f32.gguf, f16.gguf and q8_0.gguf.
`perplexity`: evenly spaced windows of a text, scored through the API.
`memory`: a random Llama of many times the ceiling, checked against stock transformers.
"""

import argparse
import json
import math
import subprocess
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean

import harness
import torch
from harness import print_table, ratios, spread
from serve_harness import Ceiling, ask, decode_rate, noise, run_parts, servers, whole_seconds, widened

from atoll.models.loading import source
from atoll.models.loading.presets import byte_tokenizer, preset_config
from atoll.models.loading.save import save_random_model

PROMPT = 128
NEW = 64
RATE = "{:,.0f}"
SHARE = "{:.0%}"


def printed(command: list[str]) -> str:
    return subprocess.run(command, env=harness.environment(2), capture_output=True, check=True, text=True).stdout


def batch(args: argparse.Namespace, work: Path) -> None:
    questions = [json.loads(line)["question"] for line in args.questions.read_text().splitlines()[:48]]
    path = work / "prompts.jsonl"
    wide = widened(args.model, work / "wide")
    path.write_text("".join(json.dumps({"messages": [{"role": "user", "content": q}]}) + "\n" for q in questions))
    ours = partial(harness.python, "atoll", "generate", "--json", "--ignore-eos", dtype="float32")
    commands = {
        "transformers": (partial(harness.python, "peers.stock_generate", model=wide), 4),
        "atoll, fp32 files": (partial(ours, model=wide), 4),
        "atoll, the hub's bf16 files": (partial(ours, model=args.model), 2),
    }
    results = defaultdict(list)
    floors = []
    config = source.load_config(wide)
    for _ in range(args.repeats):
        for name, (command, _) in commands.items():
            results[name].append(json.loads(printed(command(prompts=path, max_tokens=192))))
        counts = results["atoll, fp32 files"][-1]
        ceiling = Ceiling.measure()
        prefill_s = ceiling.pass_s(config, counts["prompt_tokens"] - counts["cached_tokens"], 48, 0, 4)
        floors.append(prefill_s + 191 * ceiling.pass_s(config, 48, 48, counts["prompt_tokens"] + 48 * 96, 4))
        print(ceiling)
    rows = []
    stock = results["transformers"]
    for name, runs in results.items():
        same = sum(
            a["token_ids"] == b["token_ids"] for a, b in zip(runs[0]["outputs"], stock[0]["outputs"], strict=True)
        )
        seconds = [run["seconds"] for run in runs]
        shares = spread((floor / own for floor, own in zip(floors, seconds, strict=True)), SHARE)
        rate = spread((48 * 192 / own for own in seconds), RATE)
        gain = ratios([r["seconds"] for r in stock], seconds)
        rows.append([name, rate, gain, shares, f"{same} of 48"])
    print_table(["", "new tokens/s", "over transformers", "of the ceiling", "equal answers"], rows)


def llama_cpp(args: argparse.Namespace, kind: str) -> dict[int, tuple[float, float]]:
    """By the number of requests: the rate of decoding, and the seconds with the prompts."""
    command = [args.llama / "llama-batched-bench", "-m", args.gguf / f"{kind}.gguf", "-c", 4096, "-t", 2]
    command += ["-npp", PROMPT, "-ntg", NEW, "-npl", "1,16", "--output-format", "jsonl", "-fa"]
    lines = [line for mode in ("on", "off") for line in printed([*map(str, command), mode]).splitlines()]
    runs = [json.loads(line) for line in lines if line.startswith("{")]
    by_count = {count: [run for run in runs if run["pl"] == count] for count in (1, 16)}
    return {count: (max(r["speed_tg"] for r in own), min(r["t"] for r in own)) for count, own in by_count.items()}


def decode(args: argparse.Namespace, work: Path) -> None:
    wide = widened(args.model, work / "wide")
    found = defaultdict(list)
    pairs = {
        "f32": ({"model": wide}, 4),
        "q8_0": ({"model": wide, "quantize": "int8"}, 1),
        "f16": ({"model": args.model}, 2),
    }
    with servers() as start:
        ours = {kind: start(threads=2, batch_tokens=2048, **options).ready() for kind, (options, _) in pairs.items()}
        for server in ours.values():
            ask(server, [(0, noise(16), 4)] * 2)
        for _ in range(args.repeats):
            print(ceiling := Ceiling.measure())
            for kind, server in ours.items():
                for count, (rate, seconds) in llama_cpp(args, kind).items():
                    streams = ask(server, [(0, noise(PROMPT), NEW + 1) for _ in range(count)])
                    pass_s = ceiling.pass_s(
                        source.load_config(wide), count, count, count * (PROMPT + NEW / 2), pairs[kind][1]
                    )
                    found[kind, count].append(
                        (decode_rate(streams), rate, count / pass_s, whole_seconds(streams), seconds)
                    )
    rows = []
    for (kind, count), runs in found.items():
        own, peer, best, own_s, peer_s = zip(*runs, strict=True)
        shares = [spread((a / b for a, b in zip(rates, best, strict=True)), SHARE) for rates in (own, peer)]
        rows.append(
            [kind, count, spread(own, RATE), spread(peer, RATE), ratios(own, peer), *shares, ratios(peer_s, own_s)]
        )
    print_table(
        [
            "llama.cpp's type",
            "requests",
            "atoll",
            "llama.cpp",
            "ratio",
            "atoll, of the ceiling",
            "llama.cpp",
            "with the prompts",
        ],
        rows,
    )


def perplexity(args: argparse.Namespace, _: Path) -> None:
    ids = source.load_tokenizer(source.resolve(args.model)).encode(args.text.read_text(), verbose=False)
    windows = [ids[start : start + 512] for start in range(0, len(ids) - 511, 512)]
    windows = [windows[n * len(windows) // args.windows] for n in range(args.windows)]
    losses = {}
    for name, options in {
        "fp32": {},
        "int8": {"quantize": "int8"},
        "int8, torch's kernels": {"quantize": "int8", "kernels": "torch"},
    }.items():
        with servers() as start:
            server = start(model=args.model, threads=2, max_running=512, **options).ready()
            scored = (server.complete(window, max_tokens=0, echo=True, logprobs=0)["choices"][0] for window in windows)
            losses[name] = -fmean(p for choice in scored for p in choice["logprobs"]["token_logprobs"][1:])
    print(f"{args.windows} of {len(ids) // 512} windows")
    rows = ([name, f"{math.exp(loss):.3f}", f"{math.exp(loss - losses['fp32']):.4f}x"] for name, loss in losses.items())
    print_table(["", "perplexity", "over fp32"], rows)


def memory(args: argparse.Namespace, work: Path) -> None:
    source.quiet_libraries()
    prompts = [f"{number} is a number, and" for number in range(16)]
    rows = []
    (path := work / "prompts.txt").write_text("\n".join(prompts))
    for times in args.times:
        with tempfile.TemporaryDirectory(dir=work) as name:
            config = preset_config("medium")
            folder = Path(name, "model")
            config.update(
                {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
            )
            config.num_hidden_layers = math.ceil(times * args.ceiling * 1e6 / (4 * 1024 * (2560 + 3 * 4096)))
            config.save_pretrained(Path(name, "shape"))
            byte_tokenizer().save_pretrained(folder)
            save_random_model(Path(name, "shape"), folder, seed=0)
            flags = {
                "model": folder,
                "prompts": path,
                "memory": f"{args.ceiling}MB",
                "max_tokens": 8,
                "dtype": "float32",
            }
            command = harness.python("atoll", "generate", "--json", "--ignore-eos", **flags, batch_tokens=128)
            # GNU time is a small parent. A child's peak starts at its parent's.
            result = json.loads(printed(["time", "-o", f"{name}/peak", "-f", "%M", *command]))
            stock = source.load_model(folder)
            same = 0
            for prompt, output in zip(prompts, result["outputs"], strict=True):
                with torch.no_grad():
                    logits = stock(torch.tensor([byte_tokenizer().encode(prompt) + output["token_ids"]])).logits
                same += logits[0, -9:-1].argmax(1).tolist() == output["token_ids"]
            size = (folder / "model.safetensors").stat().st_size
            peak = int(Path(name, "peak").read_text()) * 1024
            rows.append(
                [
                    f"{size / 1e9:.1f} GB",
                    f"{peak / 1e6:.0f} MB",
                    f"{same} of 16",
                    f"{result['seconds'] / result['passes']:.1f}",
                ]
            )
    print_table(["weights", "peak", "answers equal to stock", "seconds a pass"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--questions", "--text", "--llama", "--gguf"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--windows", type=int, default=48)
    parser.add_argument("--ceiling", type=int, default=800, help="in MB")
    parser.add_argument("--times", type=float, nargs="+", default=[4, 10], help="the model's size over the ceiling")
    run_parts(parser, batch, decode, perplexity, memory)


if __name__ == "__main__":
    main()
