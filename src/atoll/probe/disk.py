"""The free space and the write speed of the disk that a run's folder would be on."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from atoll.core.errors import UserError, describe
from atoll.core.text import printable
from atoll.diagnose.probe_results import MAX_TEXT, DiskSpeed

_BLOCK_BYTES = 2**22
_MAX_BYTES = 2**28
_LONG_ENOUGH_S = 0.5


def find_folder(out: str) -> Path:
    """`out`, or the nearest folder above it if it is yet to be made."""
    try:
        path = Path(out).expanduser().absolute()
        folder = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot use --out {out}: {describe(error)}. Give a folder that you may write to.") from None
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UserError(f"{folder} is not a folder that you may write to. Give --out one that is.")
    return folder


def measure_disk(folder: Path) -> DiskSpeed:
    free_bytes = 0
    path = printable(str(folder))[-MAX_TEXT:]
    try:
        free_bytes = shutil.disk_usage(folder).free
        return DiskSpeed(path, free_bytes, _write_rate(folder, min(_MAX_BYTES, free_bytes // 10)), None)
    except OSError as error:
        return DiskSpeed(path, free_bytes, None, describe(error)[:MAX_TEXT])


def _write_rate(folder: Path, limit_bytes: int) -> float:
    # Random, since a file system may compress. The file has no name, so not even a kill leaves it behind.
    block = os.urandom(_BLOCK_BYTES)
    written = 0
    with tempfile.TemporaryFile(dir=folder) as file:
        start = time.perf_counter()
        while written == 0 or (2 * written <= limit_bytes and time.perf_counter() - start < _LONG_ENOUGH_S):
            # Ever more bytes go between two syncs, since a checkpoint pays for only one.
            for _ in range(max(1, written // _BLOCK_BYTES)):
                written += file.write(block)
            file.flush()
            os.fsync(file.fileno())
        return written / (time.perf_counter() - start)
