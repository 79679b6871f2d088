"""What each `--cache-dtype` takes, costs in quality and gains in speed, beside float32.

Perplexity and KL divergence are over all tokens of `--windows` consecutive windows of `--text`. Speeds are of the
engine's forward passes with their logits, without sampling. The decoded contexts are copies of the last window's pages.
"""

import argparse
import math
import time
from collections import defaultdict
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import torch
from harness import print_table, spread
from torch import Tensor

from atoll.config.serve import EngineConfig
from atoll.models.loading import source
from atoll.serving.kv_cache.block_pool import BLOCK_SIZE, blocks_for
from atoll.serving.replica import ReplicaPosition, load_stage, set_up_backend
from atoll.serving.runner.batch import SequenceSpan
from atoll.serving.runner.parallel_plan import make_serving_plan
from atoll.serving.runner.stage import SingleRank, Stage
from atoll.serving.served_folder import resolve

CACHE_DTYPES = ("float32", "bfloat16", "int8", "int4")
CHUNK_TOKENS = 512
DECODE_STEPS = 8


def forward(stage: Stage, spans: list[SequenceSpan], ids: list[int], num_logits: int) -> Tensor:
    positions = [position for span in spans for position in range(span.start, span.start + span.count)]
    ends = stage.loaded.ends
    hidden = stage.run(spans, ends.embed(ids, positions), SingleRank())
    return ends.logits(hidden, positions, list(range(len(ids)))[-num_logits:])


def quality(stages: dict[str, Stage], windows: list[list[int]]) -> dict[str, list[str]]:
    """By type: the perplexity, the mean KL divergence from float32, and how often the likeliest token is the same."""
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    for window in windows:
        for start in range(0, len(window) - 1, CHUNK_TOKENS):
            targets = window[start + 1 : start + 1 + CHUNK_TOKENS]
            count = len(targets)
            span = SequenceSpan(start, count, list(range(blocks_for(start + count))))
            for name, stage in stages.items():
                logprobs = forward(stage, [span], window[start : start + count], count).cpu().log_softmax(-1)
                if name == "float32":
                    exact = logprobs
                loss = -logprobs[range(count), targets].sum()
                divergence = (exact.exp() * (exact - logprobs)).sum()
                totals[name] += torch.stack([loss, divergence, (logprobs.argmax(1) == exact.argmax(1)).sum()])
    num_tokens = sum(len(window) - 1 for window in windows)
    means = {name: (total / num_tokens).tolist() for name, total in totals.items()}
    return {name: [f"{math.exp(loss):.3f}", f"{kl:.5f}", f"{same:.1%}"] for name, (loss, kl, same) in means.items()}


def tokens_per_s(stage: Stage, spans: list[SequenceSpan], num_passes: int) -> float:
    ids = list(range(sum(span.count for span in spans)))
    started = time.perf_counter()
    for _ in range(num_passes):
        forward(stage, spans, ids, len(spans)).cpu()
    return num_passes * len(ids) / (time.perf_counter() - started)


def spans_of(num_requests: int, start: int, count: int) -> list[SequenceSpan]:
    size = blocks_for(start + count)
    return [SequenceSpan(start, count, list(range(index * size, (index + 1) * size))) for index in range(num_requests)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=2048)
    parser.add_argument("--long", type=int, default=4096, help="the context of the single request")
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--short", type=int, default=512, help="the context of each of the many requests")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each timing, or 0 for none")
    args = parser.parse_args()

    config = EngineConfig(model=args.model, threads=args.threads)
    folder = resolve(config)
    backend = set_up_backend(config, ReplicaPosition(), print)
    plan = make_serving_plan(config, source.load_config(folder))
    loaded = load_stage(config, folder, plan, 0, backend, ReplicaPosition()).loaded
    stages = {name: Stage(replace(config, cache_dtype=name), loaded, plan, backend) for name in CACHE_DTYPES}
    num_pages = max(blocks_for(args.long), args.requests * blocks_for(args.short), blocks_for(args.window_tokens))
    for stage in stages.values():
        stage.open(num_pages)

    size = args.window_tokens
    ids = source.load_tokenizer(folder).encode(args.text.read_text()[: 8 * size * args.windows])
    if len(ids) <= size * args.windows:
        raise SystemExit(f"{args.text} is too short for {args.windows} windows of {size} tokens.")
    columns = quality(stages, [ids[index * size : (index + 1) * size + 1] for index in range(args.windows)])
    print_table(
        ["--cache-dtype", "bytes per token", "perplexity", "KL divergence", "same top token"],
        ([name, f"{stage.cache.page_bytes // BLOCK_SIZE:,}", *columns[name]] for name, stage in stages.items()),
    )
    if not args.repeats:
        return

    for stage in stages.values():
        for page, filled in zip(range(num_pages), cycle(range(size // BLOCK_SIZE))):
            stage.cache.write([page], stage.cache.read([filled]))
    cases = {
        f"decode, 1 request at {args.long:,} tokens": (spans_of(1, args.long - 1, 1), DECODE_STEPS),
        f"decode, {args.requests} at {args.short:,}": (spans_of(args.requests, args.short - 1, 1), DECODE_STEPS),
        f"prefill of {CHUNK_TOKENS}": (spans_of(1, 0, CHUNK_TOKENS), 1),
    }
    rates = defaultdict(list)
    for _ in range(args.repeats):
        for case, (spans, num_passes) in cases.items():
            for name, stage in stages.items():
                rates[name, case].append(tokens_per_s(stage, spans, num_passes))
    rows = ([name, *(spread(rates[name, case], "{:.1f}") for case in cases)] for name in stages)
    print_table(["tokens per second", *cases], rows)


if __name__ == "__main__":
    main()
