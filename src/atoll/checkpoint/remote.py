"""Checkpoints in a place that outlasts the machines: an object store or a shared folder, through fsspec.

Nothing is renamed there. Each island writes one part, `step-N/HISTORY.I-of-COUNT/`, with its manifest last, and a
checkpoint is whole when all its manifests are there.
"""

import itertools
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import fsspec

from atoll.checkpoint.base import Damaged, Piece, Snapshot
from atoll.checkpoint.folder import step_name, step_of
from atoll.checkpoint.format import FILE_NAME, MANIFEST, read
from atoll.checkpoint.slices import assemble
from atoll.core.errors import UserError
from atoll.core.files import PARTIAL

_PART = re.compile(r"([0-9a-z-]*)\.(\d{1,6})-of-(\d{1,6})")
_RECORD = "store.json"


class RemoteStore:
    """A `Store` that several islands may share. It keeps the last `keep` whole steps."""

    def __init__(self, url: str, keep: int, scratch: Path, warn: Callable[[str], None]) -> None:
        """`scratch` is a local folder for downloads."""
        self.url, self._keep, self._scratch, self._warn = url, keep, scratch, warn
        self.part = "", 0, 1
        """The history, index and count of the part that `write` is given."""
        with self._explaining("open"):
            self._fs, root = fsspec.core.url_to_fs(url)
        self._root = root.rstrip("/")

    def claim(self, identity: dict[str, Any]) -> None:
        """Check that the place can be written, and holds no other run."""
        path = f"{self._root}/{_RECORD}"
        with self._explaining("use"):
            # An island beside this one may be halfway through writing it.
            with suppress(FileNotFoundError, json.JSONDecodeError):
                if json.loads(self._fs.cat_file(path))["identity"] == identity:
                    return
                if self._whole():
                    raise UserError(f"--store {self.url} holds the checkpoints of a different run. Give another.")
            self._fs.makedirs(self._root, exist_ok=True)
            self._fs.pipe_file(path, json.dumps({"format": 1, "identity": identity}).encode())

    def write(self, step: int, pieces: Iterable[Piece]) -> str:
        history, index, count = self.part
        place = f"{step_name(step)}/{history}.{index}-of-{count}"
        folder = f"{self._root}/{place}"
        with self._explaining("write to"):
            self._fs.makedirs(folder, exist_ok=True)
            for name, own in itertools.groupby(pieces, key=itemgetter(0)):
                with self._fs.open(f"{folder}/{name}", "wb") as file:
                    for _, data in own:
                        file.write(data)
            self._prune()
        return f"{self.url.rstrip('/')}/{place}"

    def latest(self, after_step: int = -1) -> Snapshot | None:
        with self._explaining("read"):
            for (step, _, _), folders in sorted(self._whole().items(), reverse=True):
                if step <= after_step:
                    break
                try:
                    return assemble([self._download(folder) for folder in folders])
                except Damaged:
                    self._warn(f"Step {step} in {self.url} is damaged. Going back to the one before it.")
        return None

    def _download(self, folder: str) -> Snapshot:
        # The tensors are mapped, so they outlive the files' names.
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=self._scratch) as local:
            for path in self._fs.ls(folder, detail=False):
                if FILE_NAME.fullmatch(name := path.rpartition("/")[2]):
                    self._fs.get_file(path, f"{local}/{name}")
            return read(Path(local))

    def _listing(self) -> Iterator[tuple[int, re.Match[str], str]]:
        self._fs.invalidate_cache()
        for path in self._fs.find(self._root, maxdepth=3):
            step, part, name = ["", "", *path.split("/")][-3:]
            if (number := step_of(step)) is not None and (match := _PART.fullmatch(part)):
                yield number, match, name

    def _whole(self) -> dict[tuple[int, str, int], list[str]]:
        """The folders of each checkpoint that has all its parts, by step, history and count."""
        found: dict[tuple[int, str, int], dict[int, str]] = defaultdict(dict)
        for step, part, name in self._listing():
            if name == MANIFEST and int(part[2]) < int(part[3]):
                found[step, part[1], int(part[3])][int(part[2])] = f"{self._root}/{step_name(step)}/{part[0]}"
        return {key: [parts[i] for i in range(key[2])] for key, parts in found.items() if len(parts) == key[2]}

    def _prune(self) -> None:
        kept = sorted({step for step, _, _ in self._whole()})[-self._keep :]
        for step in {step for step, _, _ in self._listing() if kept and step < kept[0]}:
            with suppress(FileNotFoundError):  # Another island was faster.
                self._fs.rm(f"{self._root}/{step_name(step)}", recursive=True)

    @contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each of fsspec's back ends has errors of its own.
            raise UserError(f"Cannot {verb} --store {self.url}: {error}") from error
