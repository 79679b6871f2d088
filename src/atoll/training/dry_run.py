"""`data`: how the data is read and what training would need, without the model's weights."""

from typing import Any

from atoll.config.layout import Degrees
from atoll.config.train import TrainConfig
from atoll.core.device import pick_device
from atoll.data.describe import describe
from atoll.models.loading import source
from atoll.training.executors.sharded.options import check_shapes
from atoll.training.job import require_data
from atoll.training.job.prepare import with_lora_if_quantized
from atoll.training.memory.planner import empty_model_of, fit_job, fit_shards, free_bytes_per_process
from atoll.training.memory.seq_len import prepare_job_in_memory
from atoll.training.teacher.for_run import stored_bytes


def dry_run(config: TrainConfig) -> dict[str, Any]:
    check_shapes(config)
    require_data(config)
    given_rank = config.lora
    config = with_lora_if_quantized(config)
    job = prepare_job_in_memory(config, weights=False)
    notes = list(job.notes)
    if not job.shares:  # Those of a weighted mix are among the job's notes.
        notes += [share.sentence for share in job.sources]
    if config.lora != given_rank:
        notes.append(f"The model is quantized, so training it needs --lora. The figures are for --lora {config.lora}.")
    device = pick_device(config.device)
    stock = source.empty_model(job.inputs.model_config, config.trust_remote_code)
    # QLoRA's merged model has half these bytes, and as many again go to a scratch file.
    model_bytes = 4 * sum(parameter.numel() for parameter in stock.parameters())
    free_bytes = free_bytes_per_process(config, device)
    is_sharded = Degrees.parse(config.layout).size > 1
    if is_sharded:
        sizing = fit_shards(job, empty_model_of(job), device, free_bytes)
    else:
        sizing = fit_job(job, device, None).sizing
    export_bytes = model_bytes
    if config.sweep:
        export_bytes += len(job.runs) * (4 * sizing.trainable if job.config.lora else model_bytes)
    scratch_bytes = sizing.scratch_bytes
    if job.objective.needs_reference_sums:
        scratch_bytes += 4 * sizing.trainable  # The starting weights.
    # An old checkpoint is deleted only once the new one is whole, and shards reach one through files.
    num_checkpoints = config.keep_checkpoints + (2 if is_sharded else 1)
    teacher_bytes = stored_bytes(job)
    if teacher_bytes:
        notes.append(f"The teacher's outputs take up to {teacher_bytes / 1e6:,.1f} MB of disk, in the cache.")
    return describe(job.corpus, job.inputs.tokenizer) | {
        "sources": [share._asdict() for share in job.sources],
        "notes": notes,
        "seq_len": job.config.seq_len,
        "steps": job.steps,
        "parameters": sizing.parameters,
        "trainable_parameters": sizing.trainable,
        "micro_tokens": sizing.micro_tokens,
        "recompute": sizing.recompute,
        "block_by_block": sizing.tiers is not None,
        "memory_bytes": sizing.memory_bytes,
        "free_memory_bytes": free_bytes,
        "disk_bytes": num_checkpoints * sizing.checkpoint_bytes + max(export_bytes, scratch_bytes) + teacher_bytes,
    }
