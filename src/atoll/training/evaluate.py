"""`eval`: a model's mean loss per scored token."""

from typing import Any

from atoll.core.device import free_memory, pick_device, pick_dtype, reuse_buffers, use_threads
from atoll.data.prepare import BUILTIN_EVAL
from atoll.models import source
from atoll.models.fused import Fuse
from atoll.models.kernels import Kernels
from atoll.models.scorer import Scorer
from atoll.training.config import EvalConfig
from atoll.training.job import open_inputs
from atoll.training.learner import summed_loss
from atoll.training.sizing import plan_sizes


def evaluate(config: EvalConfig) -> dict[str, Any]:
    use_threads(config.threads)
    device, inputs = pick_device(), open_inputs(config)
    corpus, dtype = inputs.read(config.data or BUILTIN_EVAL), pick_dtype(config.dtype, device)
    free_bytes = free_memory(device)
    model = source.load_model(inputs.folder, dtype, config.seed, config.trust_remote_code).requires_grad_(False)
    # Keeping no activations takes no more memory than recomputing them.
    sizing = plan_sizes(
        model, device, dtype, free_bytes=free_bytes, longest_row=1, micro_tokens=config.micro_tokens, recompute="all"
    )
    scorer = Scorer(model.to(device), Kernels(device, dtype))
    Fuse(scorer.kernels, scorer.packed)(model)
    reuse_buffers()
    stats = corpus.stats
    loss = summed_loss(scorer, corpus, range(len(corpus)), sizing.micro_tokens) / stats.scored_tokens
    random = ["The model has no weights, so these are random ones."] * (not source.weight_files(inputs.folder))
    return {"loss": loss, "tokens": stats.scored_tokens, "rows": stats.rows, "notes": [*stats.notes, *random]}
