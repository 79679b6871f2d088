"""`--patience`: when a run stops, and which checkpoint it exports. Both follow from the islands' common log."""

from collections.abc import Callable

from atoll.checkpoint.base import DamagedCheckpoint, Snapshot
from atoll.checkpoint.best import best_of, read_scores
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.format import read
from atoll.config.train import TrainConfig
from atoll.training.artifacts.run_directory import RunDirectory


def is_out_of_patience(config: TrainConfig, folder: RunDirectory) -> bool:
    """Whether `--patience` evaluations have followed the best one. That before the first step does not count."""
    if not config.patience:
        return False
    scores = read_scores(folder.metrics)
    best_step = best_of(scores, scores)
    return best_step is not None and sum(step > best_step for step in scores) >= config.patience


def checkpoint_to_export(config: TrainConfig, folder: RunDirectory, warn: Callable[[str], None]) -> Snapshot | None:
    """The latest that is whole, or under `--patience` the best."""
    if config.patience:
        # While this island was being restarted, another one of this machine kept the checkpoints.
        folders = [*map(folder.of_local_island, range(1, config.islands)), folder]
        stores = [FolderStore(each.checkpoints, 1, warn) for each in folders]
        paths = {step: store.path(step) for store in stores for step in store.steps()}
        scores = read_scores(folder.metrics)
        best_step = best_of(scores, scores)
        if best_step is not None and best_step not in paths:
            warn(f"Step {best_step:,} evaluated best, but its checkpoint is not here. Taking the next best.")
        while (step := best_of(paths, scores)) is not None:
            try:
                return read(paths.pop(step))
            except DamagedCheckpoint as error:
                warn(f"{error} Taking the next best.")
    return FolderStore(folder.checkpoints, 1, warn).latest()
