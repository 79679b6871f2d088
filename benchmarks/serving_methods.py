"""What each of the engine's methods gains, on work that suits it.

`engine`: each is one call of `atoll.generate` with the method and one without.
`sparse`: one request after a long prompt, and how many tokens of four other answers the stock model would choose too.
`machines`: two hosts of one thread each behind `tc`, beside one such host. It needs root.
"""

import argparse
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from harness import print_table, ratios, spread
from serve_harness import ask, decode_rate, noise, on_host, run_parts, servers, slow_link, until, whole_seconds

import atoll
from atoll.models.loading import source
from atoll.serving.offline.kinetics import KineticsShape, completion_cost


def engine(args: argparse.Namespace, work: Path) -> None:
    text = args.text.read_text()
    questions = [json.loads(s)["question"] for s in args.questions.read_text().splitlines()]
    passages = [text[start : start + 1000] for start in range(0, 80000, 20000)]
    edit = f"Repeat this text word for word, but change 'she' to 'he':\n\n{questions[0]} {questions[4]}"
    cases = {
        "prefix cache": ([passages[0] + q[:20] for q in questions[:16]], {"max_tokens": 16}, {"prefix_cache": False}),
        "shared attention": (
            [text[:4000] + q[:20] for q in questions[:32]],
            {"max_tokens": 32},
            {"shared_attention": False},
        ),
        "groups": (
            [p + q[:20] for q in questions[:4] for p in passages],
            {"max_tokens": 8, "cache_tokens": 640},
            {"group": False},
        ),
        "lookup, editing": ([edit], {"speculate": 6, "chat": True}, {"speculate": None}),
        "lookup, a question": (questions[:1], {"speculate": 6, "chat": True}, {"speculate": None}),
        "native kernels": (questions[:8], {"max_tokens": 32}, {"kernels": "torch"}),
    }
    if args.larger:
        cases["a draft"] = (
            questions[:1],
            {"model": args.larger, "draft_model": args.model, "speculate": 2, "chat": True},
            {"draft_model": None, "speculate": None},
        )
    rows = []
    for name, (prompts, options, without) in cases.items():
        (path := work / "prompts.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))
        options = {
            "model": args.model,
            "prompts": path,
            "dtype": "float32",
            "max_tokens": 96,
            "ignore_eos": True,
        } | options
        pairs = [(atoll.generate(**options), atoll.generate(**options | without)) for _ in range(args.repeats)]
        (on, off), seconds = pairs[0], [[pair[side]["seconds"] for pair in pairs] for side in (1, 0)]
        rows.append(
            [name, ratios(*seconds), on["outputs"] == off["outputs"], f"{on['kept_guesses']}/{on['guessed_tokens']}"]
        )
    print_table(["method", "gain", "same answers", "guesses kept"], rows)


def sparse(args: argparse.Namespace, work: Path) -> None:
    folder = source.resolve(args.model)
    text = args.text.read_text()
    rates = defaultdict(list)
    rows = []
    stock = source.load_model(folder)
    tokenizer = source.load_tokenizer(folder)
    with servers() as start:
        started = {k: start(model=args.model, threads=2, top_pages=k).ready() for k in (None, 32, 8)}
        for _ in range(args.repeats):
            for k, server in started.items():
                rates[k].append(decode_rate(ask(server, [(0, tokenizer.encode(text[:30000])[:4096], 64)])))
    prompts = [text[start : start + 8000] for start in range(0, 400_000, 100_000)]
    path = work / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    config = stock.config
    shape = KineticsShape(
        stock.num_parameters(), 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim, 1, 4
    )
    read = {k: 64 * 2 * shape.parameters + completion_cost(shape, 4096, 64, k)[1] for k in rates}
    for k, own in rates.items():
        options = {"max_tokens": 64, "ignore_eos": True, "dtype": "float32", "top_pages": k}
        outputs = atoll.generate(model=args.model, prompts=path, **options)["outputs"]
        same = list[bool]()
        for prompt, answer in zip(prompts, (output["token_ids"] for output in outputs), strict=True):
            with torch.no_grad():
                logits = stock(torch.tensor([tokenizer.encode(prompt) + answer]), logits_to_keep=65).logits[0, :-1]
            same += (logits.argmax(1) == torch.tensor(answer)).tolist()
        rows.append([k, ratios(own, rates[None]), f"{read[None] / read[k]:.2f}x", f"{fmean(same):.1%}"])
    print_table(["--top-pages", "decoding over dense", "by the law's bytes", "tokens that stock would choose"], rows)


def machines(args: argparse.Namespace, work: Path) -> None:
    unchanged = {"data": "builtin:train", "steps": 1, "lr": 0, "batch": 1, "seq_len": 16, "optimizer": "sgd"}
    atoll.train(model=args.model, ladder=30, **unchanged, out=work / "ladder")
    source.load_model(work / "ladder/model").bfloat16().save_pretrained(work / "ladder/model")
    split = {"layout": "tp=2", "remote_ranks": 1}
    cases = {
        "one host": ({}, None),
        **{f"`tp=2`, {overlap}": (split | {"overlap": overlap}, {}) for overlap in ("none", "halves", "tiles")},
        "`tp=2`, a Ladder model": (split | {"model": work / "ladder"}, {}),
        "`pp=2`": (split | {"layout": "pp=2", "batch_tokens": 256}, {}),
        "two replicas": ({"joiners": True}, {}),
        "prefill apart": ({"joiners": True}, {"prefill_workers": 1}),
    }
    found = defaultdict(list)

    def measure(server) -> tuple[float, ...]:
        one = decode_rate(ask(server, [(0, noise(8), 24)]))
        many = 32 * 10 / whole_seconds(ask(server, [(0, noise(1), 10) for _ in range(32)]))
        prefill = 4 * 256 / whole_seconds(ask(server, [(0, noise(256), 1) for _ in range(4)]))
        streams = ask(server, [(0, noise(1), 16), (0, noise(1), 16), (0.2, noise(400), 1)])
        return one, many, prefill, max(b - a for stream in streams[:2] for a, b in pairwise(stream.times[1:]))

    with slow_link(args.mbit) as network, servers() as start, ThreadPoolExecutor(1, "", on_host(network, 0)) as client:
        started = {}
        for port, (name, (options, joiner)) in enumerate(cases.items(), start=8000):
            options = {"model": args.model, "listen": f"{network.addresses[0]}:{port}"} | options
            started[name] = server = start([on_host(network, 0)], **options)
            if joiner is not None:
                start([on_host(network, 1)], join=server.address, model=options["model"], **joiner)
                until(lambda server=server: "is ready, as" in server.errors)
            server.ready()
        for _ in range(args.repeats):
            for name, server in started.items():
                found[name].append(client.submit(measure, server).result())
    columns = {name: list(zip(*runs, strict=True)) for name, runs in found.items()}
    rows = (
        [name, *map(ratios, own[:3], columns["one host"]), spread(own[3], "{:.2f} s")] for name, own in columns.items()
    )
    print("One host, tokens/s:", *(spread(rates, "{:.0f}") for rates in columns["one host"][:3]))
    print_table(["over one host", "one request", "32 requests", "prompts", "longest gap beside a prompt"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--larger", help="a model for which --model is the draft")
    parser.add_argument("--questions", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--mbit", type=float, default=1000)
    run_parts(parser, engine, sparse, machines)


if __name__ == "__main__":
    main()
