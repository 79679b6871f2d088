"""At the end of a run with `--patience`, sends the best checkpoint to the islands that were away at its step."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated

import torch
from msgspec import Meta

from atoll.checkpoint.base import DamagedCheckpoint, FileChunk
from atoll.checkpoint.best import best_of, read_scores
from atoll.checkpoint.format import FILE_NAME, read
from atoll.core.errors import ProtocolError
from atoll.net.collectives.link import Link
from atoll.net.collectives.objects import all_gather_objects
from atoll.training.artifacts.checkpoint_manager import CheckpointManager
from atoll.training.state import TrainState

_CHUNK_BYTES = 8 << 20

_FileSizes = dict[str, Annotated[int, Meta(ge=1)]]


def share_best_checkpoint(
    state: TrainState, checkpoints: CheckpointManager, link: Link, heartbeat: Callable[[], None]
) -> None:
    """All islands call it together, after the last evaluation. A federated site's checkpoints are private."""
    if not state.job.config.patience or link.size == 1 or state.job.is_federated:
        return
    scores = read_scores(state.folder.metrics)
    step = best_of(scores, scores)
    if step is None or step == state.step:  # Each machine is about to save the last step.
        return
    is_wanted = checkpoints.lacks_best(step) and not checkpoints.covered
    targets = [rank for rank, wants in enumerate(all_gather_objects(link, is_wanted, bool)) if wants]
    if not targets:
        return
    heartbeat()
    folder = checkpoints.folder.path(step)
    offers = all_gather_objects(link, _file_sizes(folder), _FileSizes)
    source = next((rank for rank, sizes in enumerate(offers) if sizes), None)
    if source is None:
        return
    if not all(map(FILE_NAME.fullmatch, offers[source])):
        raise ProtocolError("An island has offered a file that no checkpoint has.")
    chunks = _transfer(link, source, targets, folder, offers[source], heartbeat)
    if is_wanted:
        state.logger.event("fetching", f"Fetching the best checkpoint, of step {step}, from another island.", step=step)
        checkpoints.folder.insert(step, chunks)
    else:
        deque(chunks, maxlen=0)
    link.all_gather(torch.zeros(1)).wait()  # Nobody leaves before it has arrived.


def _file_sizes(folder: Path) -> dict[str, int]:
    """Empty unless the checkpoint is there, and whole."""
    try:
        read(folder)
    except DamagedCheckpoint:
        return {}
    return {path.name: path.stat().st_size for path in folder.iterdir() if FILE_NAME.fullmatch(path.name)}


def _transfer(
    link: Link, source: int, targets: list[int], folder: Path, sizes: Mapping[str, int], heartbeat: Callable[[], None]
) -> Iterator[FileChunk]:
    """Every member must take all chunks, though only the source and the targets get their content."""
    buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8)
    for name, size in sizes.items():
        for start in range(0, size, _CHUNK_BYTES):
            heartbeat()
            chunk = buffer[: size - start]
            if link.rank == source:
                with (folder / name).open("rb") as file:
                    file.seek(start)
                    file.readinto(chunk.numpy().data)
            link.send(chunk, source, targets).wait()
            yield name, chunk.numpy().data
