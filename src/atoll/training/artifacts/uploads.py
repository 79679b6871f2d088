"""Holds a run's `--store` from before the model is loaded until after it is exported."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from atoll.checkpoint.best import read_scores
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.remote import RemoteStore
from atoll.checkpoint.uploader import Uploader
from atoll.core.errors import AtollError, Stopped, UserError
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.job import Job
from atoll.training.stop import StopSignal
from atoll.training.telemetry.logger import RunLogger

_QUIET_S = 2.0


@contextmanager
def uploading(job: Job, folder: RunDirectory, logger: RunLogger, stop: StopSignal) -> Iterator[Uploader | None]:
    """Claim the store, if there is one. On the way out, wait for the uploads, and fail if the last did not arrive."""
    config = job.config
    if not config.store:
        yield None
        return
    warn = partial(logger.event, "warning")
    scores = partial(read_scores, folder.metrics)
    store = RemoteStore(config.store, config.keep_checkpoints, folder.path, warn, scores)
    if store.is_within(folder.checkpoints):
        raise UserError(f"--store {config.store} is where the run keeps its own checkpoints. Give another.")
    store.claim(job.identity)
    local = FolderStore(folder.checkpoints, config.keep_checkpoints, warn, scores)
    uploader = Uploader(store, local, scores, logger.event)
    try:
        yield uploader
    except Stopped:
        _wait_for_uploads(uploader, logger, stop)
        _raise_if_failed(uploader, folder)
        raise
    except BaseException:
        _wait_for_uploads(uploader, logger, stop)  # The checkpoint that is on its way may be the last.
        raise
    _wait_for_uploads(uploader, logger, stop)
    _raise_if_failed(uploader, folder)


def _wait_for_uploads(uploader: Uploader, logger: RunLogger, stop: StopSignal) -> None:
    """A stop signal may mean that this machine's disk is about to go, so only a second one cuts the upload short."""
    with stop.listening():
        if not uploader.wait(_QUIET_S):
            logger.display.say(f"Waiting for the last transfers with {uploader.store.url}.")
            uploader.wait()


def _raise_if_failed(uploader: Uploader, folder: RunDirectory) -> None:
    if uploader.failure:
        message = (
            f"{uploader.failure}. The run is saved in {folder.path}, but the store lacks its last or best checkpoint. "
            "Run the same command to upload it."
        )
        raise AtollError(message)
