"""`train` from start to finish: lead or join, export, and sum up."""

from contextlib import ExitStack
from typing import Any

import torch

from atoll.core.device import pick_device, pick_dtype, release_memory, use_threads
from atoll.core.errors import AtollError
from atoll.data.chat import prompt_ids
from atoll.models import source
from atoll.training.config import TrainConfig
from atoll.training.export import export_final
from atoll.training.folder import RunFolder
from atoll.training.join import join
from atoll.training.journal import Journal, read_lines
from atoll.training.lead import lead
from atoll.training.progress import Display
from atoll.training.result import TrainResult
from atoll.training.tally import Totals
from atoll.training.trackers import require_trackers

_SAMPLE_TOKENS = 200


def run(config: TrainConfig) -> TrainResult:
    require_trackers(config)
    use_threads(config.threads, config.islands)
    device, journal = pick_device(), Journal(Display())
    try:
        with ExitStack() as stack:
            stack.callback(journal.close)
            job = (join if config.join else lead)(config, device, journal, stack)
            # The export's model takes the place of the training state.
            release_memory()
            folder = RunFolder(job.config.out or "")
            totals = Totals(**export_final(folder, config.trust_remote_code).facts["totals"])
            journal.event("exported", f"Wrote {folder.path / 'model'}.")
    except OSError as error:
        raise AtollError(f"The run cannot go on: {error}. Once that is mended, the same command resumes.") from error
    except torch.OutOfMemoryError as error:
        raise AtollError(
            f"{device} ran out of memory. Try a lower --micro-tokens, --recompute all or --lora."
        ) from error
    ends = (line for line in read_lines(folder.metrics) if line["step"] in (0, 1, job.steps))
    losses = {(key, line["step"]): line[key] for line in ends for key in ("loss", "eval_loss") if key in line}
    is_chat = job.corpus.stats.format != "text"
    return TrainResult(
        out=str(folder.path),
        steps=job.steps,
        tokens=totals.tokens,
        seconds=totals.seconds,
        goodput=totals.goodput,
        first_loss=losses.get(("loss", 1)),
        loss=losses.get(("loss", job.steps)),
        first_eval_loss=losses.get(("eval_loss", 0)),
        eval_loss=losses.get(("eval_loss", job.steps)),
        sample=_sample(folder, config, device, is_chat) if config.sample else None,
    )


def _sample(folder: RunFolder, config: TrainConfig, device: torch.device, is_chat: bool) -> str:
    """From the exported model, through stock transformers. Answers are greedy; plain text would only repeat itself."""
    path, trusted = folder.path / "model", config.trust_remote_code
    tokenizer = source.load_tokenizer(path, trusted)
    model = source.load_model(path, pick_dtype(config.dtype, device), trust_remote_code=trusted).to(device)
    options: dict[str, Any]
    if is_chat:
        ids, options = prompt_ids(tokenizer, [{"role": "user", "content": config.sample}]), {"do_sample": False}
    else:
        ids, options = tokenizer.encode(config.sample), {"do_sample": True, "temperature": 0.6}
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**24
    prompt = torch.tensor([ids[-limit // 2 :]], device=device)
    torch.manual_seed(config.seed % 2**63)
    room = min(_SAMPLE_TOKENS, limit // 2)
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=room, **options)
    return tokenizer.decode(output[0, prompt.shape[1] * is_chat :], skip_special_tokens=True)
