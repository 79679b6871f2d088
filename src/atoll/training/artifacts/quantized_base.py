"""`--quantize` in training: the base model is quantized once, and the run keeps those weights.

Calibration may round differently on another machine, and an adapter fits only the weights that it was trained on. So
they go into the run's `base/` and its store, and from there to joiners.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from atoll.calibration.folder import quantized_folder, stays_quantized
from atoll.calibration.text import CorpusText
from atoll.checkpoint.remote import RemoteStore
from atoll.core.device import pick_device, release_memory
from atoll.core.errors import UserError
from atoll.core.files import scratch_folder
from atoll.core.owned_files import add_file
from atoll.quantization import weights_file
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.job import Job


def with_quantized_base(job: Job, folder: RunDirectory, store: RemoteStore | None, say: Callable[[str], None]) -> Job:
    """The job, on the weights that its run keeps. Call it after `write_base`."""
    if not job.config.quantize:
        return job
    kept = folder.base / weights_file.NAME
    if not kept.exists():
        if stays_quantized(job.inputs.folder, job.config):
            say("The model's weights are quantized already, and --quantize leaves them as they are.")
            return job
        with scratch_folder(folder.base) as scratch:
            staged = scratch / kept.name
            if not (store and store.fetch_base(staged)):
                if any(folder.checkpoints.glob("step-*")) or (store and store.steps()):
                    raise UserError(
                        f"{kept} is missing, and the run's checkpoints were trained on those weights. Copy it from "
                        "another machine of the run, or start again with another --out."
                    )
                _link_or_copy(staged, _quantize(job, say) / kept.name)
            add_file(folder.base, staged)
    if store:
        store.write_base(kept)
    return replace(job, inputs=replace(job.inputs, folder=folder.base))


def _quantize(job: Job, say: Callable[[str], None]) -> Path:
    config = job.config
    # Held-out samples would flatter the held-out loss.
    text = None if job.is_online else CorpusText(job.corpus, job.training_rows)
    made = quantized_folder(job.inputs.folder, config, say, text, pick_device(config.device), config.memory_bytes)
    release_memory()
    return made


def _link_or_copy(path: Path, original: Path) -> None:
    try:
        path.hardlink_to(original.resolve())
    except OSError:  # As between two file systems.
        shutil.copyfile(original, path)
