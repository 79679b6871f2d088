"""Training on a GPU with transformers and peft, with or without Liger's kernels, in mixed precision as atoll's is.

It tries a padded batch and a padding-free one, and reports the faster. If neither fits, it tries them with activation
checkpointing. There is no Trainer around the loop, so nothing is spent on logging.
"""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from gpu_check.measure import peak_bytes
from gpu_check.workloads import Training
from harness import Record
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening

from atoll.core.device import device_kind, pick_device, pick_dtype, release_memory, synchronize
from atoll.data.order import SampleOrder
from peers.recipe import BETAS, CLIP, Row, collate, read_rows

Collator = Callable[[Sequence[Row]], dict[str, torch.Tensor]]


def time_training(work: Training, model_folder: Path, folder: Path, with_liger: bool) -> Record:
    os.environ["USE_HUB_KERNELS"] = "NO"
    # cuDNN's attention builds a plan for each new length, which would take most of the time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    device = pick_device("auto")
    dtype = pick_dtype("auto", device)
    if with_liger:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    config = AutoConfig.from_pretrained(model_folder)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype if work.lora else torch.float32)
        if work.lora:
            lora = LoraConfig(r=work.lora, lora_alpha=2 * work.lora, target_modules="all-linear", task_type="CAUSAL_LM")
            model = get_peft_model(model, lora)
    model.train()
    rows = read_rows(folder / "rows.json")
    collators: dict[str, Collator] = {"padded": collate, "padding-free": DataCollatorWithFlattening()}
    for checkpointing in ("", ", activation checkpointing"):
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        results = []
        for name, collator in collators.items():
            model.zero_grad()
            release_memory()
            with suppress(torch.OutOfMemoryError):
                results.append(_time_steps(work, model, rows, collator, device, dtype) | {"how": name + checkpointing})
        if results:
            return max(results, key=lambda result: result["tokens_per_s"])
    raise MemoryError("it does not fit on the GPU")


def _time_steps(
    work: Training, model: Any, rows: list[Row], collator: Collator, device: torch.device, dtype: torch.dtype
) -> Record:
    if device_kind(device) != "mps":
        torch.accelerator.reset_peak_memory_stats(device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, betas=BETAS, weight_decay=0.0, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    order = SampleOrder(len(rows), work.batch, 0)
    samples = [[rows[index] for index in order.rows(step)] for step in range(1, work.steps + 1)]
    batches = [{name: tensor.to(device) for name, tensor in collator(batch).items()} for batch in samples]
    for index, batch in enumerate(batches):
        if index == work.warmup_steps:
            synchronize(device)
            start = time.perf_counter()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(**batch, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(trained, CLIP)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    synchronize(device)
    seconds = time.perf_counter() - start
    num_tokens = sum(len(row["input_ids"]) for batch in samples[work.warmup_steps :] for row in batch)
    return {"tokens_per_s": num_tokens / seconds, "peak_bytes": peak_bytes()}
