"""The jobs that use the GPU. Importing this module must not start CUDA, since they fork from a process that has."""

import json
import math
import random
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import Record, Run, rate
from peers.rows import write_rows
from transformers import LlamaConfig, LlamaForCausalLM

from atoll.config.serve import EngineConfig
from atoll.config.train import TrainConfig
from atoll.core import device as devices
from atoll.kernels.cuda.checks import KernelChecks
from atoll.models.loading.presets import byte_tokenizer
from atoll.serving.messages import RequestUpdate, SamplingParams
from atoll.serving.router import RoutedRequest
from atoll.serving.service import Service
from atoll.training.run import run as train
from gpu_check.workloads import Decoding, Shape, Training

_TEMPLATE_TOKENS = 22
"""What the chat template and the prompt add to a completion."""


def describe(copied_bytes: int, matmul_side: int) -> Record:
    """The GPU, and the two ceilings that the timings are compared with."""
    device = devices.pick_device("auto")
    kind = devices.device_kind(device)
    if kind == "cpu":
        raise RuntimeError(f"torch {torch.__version__} finds no GPU")
    dtype = devices.pick_dtype("auto", device)
    free_bytes = devices.free_memory(device)
    source, target = torch.ones(2, copied_bytes // 4, device=device)
    square = torch.randn(matmul_side, matmul_side, device=device, dtype=dtype)
    return {
        "name": devices.hardware_name(device),
        "kind": kind,
        "count": devices.num_accelerators("auto"),
        "capability": devices.device_module(device).get_device_capability(device) if kind == "cuda" else None,
        "dtype": str(dtype).removeprefix("torch."),
        "itemsize": dtype.itemsize,
        "free_bytes": free_bytes,
        "bytes_per_s": 2 * copied_bytes / devices.best_seconds(lambda: target.copy_(source), device, 10),
        "flops": 2 * matmul_side**3 / devices.best_seconds(lambda: square @ square, device, 10),
    }


def draw_model(shape: Shape, folder: Path) -> Record:
    """On the GPU, since a CPU would take minutes over 8B weights."""
    sizes = {key: value for key, value in asdict(shape).items() if key != "name"}
    config = LlamaConfig(**sizes, bos_token_id=None, eos_token_id=257, max_position_embeddings=8192)
    torch.manual_seed(0)
    with devices.pick_device("auto"):
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")
    byte_tokenizer().save_pretrained(folder)
    return {}


def write_samples(work: Training, model: Path, folder: Path) -> Record:
    """As text for atoll, and as the same tokens for the peers."""
    draw = random.Random(0)
    lines = []
    for _ in range(work.steps * work.batch):
        length = round(math.exp(draw.uniform(math.log(work.shortest), math.log(work.longest))))
        completion = "".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=length - _TEMPLATE_TOKENS))
        lines.append(json.dumps({"prompt": "?", "completion": completion}) + "\n")
    (folder / "samples.jsonl").write_text("".join(lines))
    write_rows(folder / "samples.jsonl", model, 2 * work.longest, folder / "rows.json")
    return {}


def time_training(work: Training, model: Path, folder: Path) -> Record:
    """It returns after the last step, and leaves the checkpoint and the export unfinished."""
    out = folder / "run"
    options: dict[str, Any] = {"lora": work.lora, "train_tokens": "none"} if work.lora else {}
    data = str(folder / "samples.jsonl")
    config = TrainConfig(model=str(model), data=data, out=str(out), steps=work.steps, batch=work.batch, **options)
    training = ThreadPoolExecutor(1).submit(train, config)
    while len(Run.read(out).steps) < work.steps:
        if wait([training], 0.2).done:
            training.result()
    run = Run.read(out)
    if any(step["loss"] is None or step["grad_norm"] is None for step in run.steps):
        raise ArithmeticError("the loss or the gradient is not finite")
    loaded = next(event for event in run.events if event["kind"] == "loaded")
    if "packed micro-batches" not in loaded["message"]:
        raise RuntimeError(f"sequence packing failed its check: {loaded['message']}")
    return {
        "tokens_per_s": rate(run.steps[work.warmup_steps - 1 :]),
        "peak_bytes": peak_bytes(),
        "how": "offloaded" if loaded["tiers"] else "activation checkpointing" if loaded["recompute"] else "",
        "kernels": _kernels_that_passed(),
    }


def peak_bytes() -> int:
    """MPS keeps no peak. What its driver holds, with the cache, is near it."""
    device = devices.pick_device("auto")
    if devices.device_kind(device) == "mps":
        return devices.device_module(device).driver_allocated_memory()
    return torch.accelerator.max_memory_allocated(device)


def _kernels_that_passed() -> list[str]:
    return sorted({kernel for (kernel, _), fault in list(KernelChecks.verdicts.items()) if fault is None})


def time_decoding(work: Decoding, model: Path) -> Record:
    """Through the router and the engine, as `generate` and `serve` do, with greedy sampling and no shared prefix."""
    config = EngineConfig(
        model=str(model), context=work.context, cache_tokens=work.cache_tokens, max_running=max(work.requests)
    )
    service = Service(config, print)
    draw = random.Random(0)

    def client() -> list[float]:
        service.wait_until_ready()
        rates = []
        for count in work.requests:
            # The first round compiles kernels and captures graphs.
            rounds = [_decode(service, work, count, draw) for _ in range(2)]
            rates.append(rounds[-1])
        return rates

    rates = service.run(client)
    itemsize = getattr(torch, service.leader.replica.dtype_name).itemsize
    return {"tokens_per_s": rates, "itemsize": itemsize, "kernels": _kernels_that_passed()}


def _decode(service: Service, work: Decoding, count: int, draw: random.Random) -> float:
    arrivals: list[list[float]] = [[] for _ in range(count)]
    errors = []
    finished = threading.Semaphore(0)

    def on_update(times: list[float], update: RequestUpdate) -> bool:
        times += [time.perf_counter()] * len(update.tokens)
        if update.error:
            errors.append(update.error)
        if update.finish:
            finished.release()
        return True

    requests = []
    for times in arrivals:
        prompt = draw.choices(range(256), k=work.prompt_tokens)
        requests.append(RoutedRequest(prompt, SamplingParams(work.new_tokens), partial(on_update, times)))
    service.router.submit(requests)
    for _ in requests:
        finished.acquire()
    if errors:
        raise RuntimeError(errors[0])
    return steady_rate(arrivals)


def steady_rate(arrivals: Sequence[Sequence[float]]) -> float:
    """Tokens a second while all requests decode: from when the last has its first token, until the first has ended."""
    start = max(times[0] for times in arrivals)
    first_to_end = min(arrivals, key=lambda times: times[-1])
    # Its own tokens mark whole forward passes, whatever the order in which a pass's tokens are delivered.
    passes = [arrival for arrival in first_to_end if arrival >= start]
    return len(arrivals) * (len(passes) - 1) / (passes[-1] - passes[0])
