"""Checkpoints in a place that outlasts the machines: an object store or a shared folder, through fsspec.

Nothing is renamed there. Each island writes one part, `step-N/GROUP.I-of-COUNT/`, with its manifest last, and a
checkpoint is whole when all its manifests are there.
"""

import itertools
import math
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import msgspec

from atoll.checkpoint.base import DamagedCheckpoint, FileChunk, Snapshot
from atoll.checkpoint.best import Scores, best_of
from atoll.checkpoint.folder import step_name, step_of
from atoll.checkpoint.format import FILE_NAME, MANIFEST, read
from atoll.checkpoint.slices import assemble
from atoll.core.errors import UserError
from atoll.core.files import scratch_folder
from atoll.core.seeds import derive
from atoll.core.urls import OBJECT_STORES, redact

_PART = re.compile(r"([0-9a-z-]*)\.(\d{1,6})-of-(\d{1,6})")
_RECORD = "store.json"
_FORMAT = 1
_RECORD_OPENING = b'{"format":'
_MAX_RECORD_BYTES = 1 << 20
_BLOCK_BYTES = 8 << 20
"""The size of one request of a multipart upload. It is held in memory, and sent again whole after an error."""
_MAX_BLOCKS = 9000
"""S3 takes 10,000 blocks for one file."""


class _StoreRecord(msgspec.Struct):
    format: int
    identity: dict[str, Any] = {}
    id: str = ""
    start: dict[str, Any] = {}
    """What the run fixed when it started, for a machine that has nothing but the store."""


class _PartFolder(NamedTuple):
    name: str
    group: str
    rank: int
    size: int


class StoredRun(NamedTuple):
    identity: dict[str, Any]
    start: dict[str, Any]
    claimed: date | None


class RemoteStore:
    """A `Store` that several islands may share. It keeps the last `keep` complete steps, and the best scored one."""

    def __init__(self, url: str, keep: int, scratch: Path, warn: Callable[[str], None], scores: Scores = dict) -> None:
        """`scratch` is a local folder for downloads."""
        self.url = url
        self._keep = keep
        self._scratch = scratch
        self._warn = warn
        self.part = "", 0, 1
        """The history, index and count of the part that `write` is given."""
        self._identity: dict[str, Any] = {}
        self._scores = scores
        self._damaged: set[int] = set()
        self._unfinished: set[str] = set()
        """Folders whose upload has failed, perhaps halfway through the manifest."""
        self._has_buckets = any(scheme in OBJECT_STORES for scheme in re.findall(r"(\w+)://", url))
        with self._as_user_error("open"):
            self._fs, root = fsspec.core.url_to_fs(url)
        self._root = root.rstrip("/")
        if self._has_buckets and not self._root:
            raise UserError(f"--store {url} names no bucket. Write it as in s3://bucket/run.")

    def is_within(self, folder: Path) -> bool:
        return "file" in self._fs.protocol and Path(self._root).resolve().is_relative_to(folder.resolve())

    def held_run(self) -> StoredRun | None:
        """The run whose checkpoints are here, if there are any."""
        with self._as_user_error("read"):
            record = self._read_record()
            if not (record and self._complete_checkpoints()):
                return None
            claimed = None
            with suppress(NotImplementedError):
                claimed = self._fs.modified(f"{self._root}/{_RECORD}").date()
            return StoredRun(record.identity, record.start, claimed)

    def claim(self, identity: dict[str, Any], start: dict[str, Any] | None = None) -> None:
        """Check that the place can be written, and holds no other run."""
        self._identity = identity
        with self._as_user_error("use"), self._missing_bucket_as_user_error():
            record = self._read_record()
            # Before its first checkpoint, a run may start anew with another config.
            same_config = start is None or (record and record.start.get("model_config") == start.get("model_config"))
            if record and record.identity == identity and (same_config or self._complete_checkpoints()):
                return
            if self._complete_checkpoints():
                holder = "a different run" if record else f"an unknown run: its {_RECORD} is missing or damaged"
                raise UserError(f"--store {self.url} holds the checkpoints of {holder}. Give another.")
            if record is None and self._holds_foreign_record():
                raise UserError(f"--store {self.url} holds a {_RECORD} that atoll did not write. Give another.")
            self._make_folder(self._root)
            record = _StoreRecord(_FORMAT, identity, secrets.token_hex(8), start or {})
            self._fs.pipe_file(f"{self._root}/{_RECORD}", msgspec.json.encode(record))

    @cached_property
    def id(self) -> int:
        """Equal names may be different places, as a path is on two machines. Ask once all islands have claimed it."""
        with suppress(UserError), self._as_user_error("read"):
            if record := self._read_record():
                return derive(self.url, record.id)
        return derive(secrets.token_hex(8))

    def write(self, step: int, chunks: Iterable[FileChunk], num_bytes: int = 0) -> str:
        """`num_bytes` is about how much the chunks hold."""
        history, index, count = self.part
        # Islands that name one place in two ways do not know of each other, and must not write to one folder.
        place = f"{step_name(step)}/{history}-{derive(self.url) % 16**4:04x}.{index}-of-{count}"
        folder = f"{self._root}/{place}"
        with self._as_user_error("write to"):
            self._check_still_ours()
            if step in self._damaged or folder in self._unfinished or not self._fs.exists(f"{folder}/{MANIFEST}"):
                self._unfinished.add(folder)
                self._upload(folder, chunks, num_bytes)
                self._unfinished.discard(folder)
                self._damaged.discard(step)
                self._prune()
        return f"{self.url.rstrip('/')}/{place}"

    def steps(self) -> list[int]:
        """The steps that have all their parts, and are not known to be damaged."""
        with self._as_user_error("read"):
            return sorted({step for step, _, _ in self._complete_checkpoints()} - self._damaged)

    def latest(self, after_step: int = -1) -> Snapshot | None:
        while True:
            steps = self.steps()
            if not steps or steps[-1] <= after_step:
                return None
            if snapshot := self.fetch(steps[-1]):
                return snapshot

    def fetch(self, step: int) -> Snapshot | None:
        """Download one step. If it is damaged or gone, the result is None, and `steps` no longer lists it."""
        with self._as_user_error("read"):
            checkpoints = sorted(self._complete_checkpoints().items(), reverse=True)
            copies = [folders for (found_step, _, _), folders in checkpoints if found_step == step]
            for folders in copies:
                with suppress(DamagedCheckpoint, FileNotFoundError):
                    snapshot = assemble([self._download(folder) for folder in folders], self._scratch)
                    if snapshot.step == step:
                        return snapshot
            self._damaged.add(step)
            # If it is gone, the run is going on elsewhere, and has pruned it.
            if any(folders in copies for folders in self._complete_checkpoints().values()):
                self._warn(f"Step {step} in {self.url} is damaged, and is skipped.")
        return None

    def write_base(self, path: Path) -> None:
        """Keeps the file of frozen weights that the checkpoints need, and that no machine could make again."""
        with self._as_user_error("write to"):
            if not (self._complete_checkpoints() and self._fs.exists(self._base_path)):
                self._fs.put_file(str(path), self._base_path)

    def fetch_base(self, path: Path) -> bool:
        """Downloads that file, if it is there. Without a checkpoint it may not be whole, and nothing needs it."""
        with self._as_user_error("read"):
            if not (self._complete_checkpoints() and self._fs.exists(self._base_path)):
                return False
            self._fs.get_file(self._base_path, str(path))
        return True

    @property
    def _base_path(self) -> str:
        return f"{self._root}/base-{derive(str(sorted(self._identity.items()))):x}.safetensors"

    def _read_record(self) -> _StoreRecord | None:
        self._fs.invalidate_cache()
        try:
            path = f"{self._root}/{_RECORD}"
            if self._fs.size(path) > _MAX_RECORD_BYTES:
                return None
            record = msgspec.json.decode(self._fs.cat_file(path), type=_StoreRecord)
        except (FileNotFoundError, UnicodeError, msgspec.DecodeError, RecursionError):
            return None  # An island beside this one may be halfway through writing it.
        if record.format > _FORMAT:
            raise UserError(f"--store {self.url} has format {record.format}, and this atoll reads {_FORMAT}. Upgrade.")
        return record

    def _holds_foreign_record(self) -> bool:
        """Whether a file has the record's name, and is no record, not even one that was cut short."""
        try:
            with self._fs.open(f"{self._root}/{_RECORD}", "rb") as file:
                opening = file.read(len(_RECORD_OPENING))
        except FileNotFoundError:
            return False
        return not _RECORD_OPENING.startswith(opening)

    def _check_still_ours(self) -> None:
        """Until a store holds a checkpoint, another run may claim it."""
        record = self._read_record()
        if record and record.identity != self._identity:
            raise UserError(f"A different run has taken --store {self.url}.")

    def _make_folder(self, folder: str) -> None:
        # Object stores have no folders, and `makedirs` would create a bucket whose name is mistyped.
        if not self._has_buckets:
            self._fs.makedirs(folder, exist_ok=True)

    def _upload(self, folder: str, chunks: Iterable[FileChunk], num_bytes: int) -> None:
        self._make_folder(folder)
        block_bytes = _BLOCK_BYTES * max(1, math.ceil(num_bytes / _MAX_BLOCKS / _BLOCK_BYTES))
        for name, file_chunks in itertools.groupby(chunks, key=itemgetter(0)):
            if name == MANIFEST:
                self._check_still_ours()
            with self._fs.open(f"{folder}/{name}", "wb", block_size=block_bytes) as file:
                for _, data in file_chunks:
                    file.write(data)

    def _download(self, folder: str) -> Snapshot:
        # The tensors are mapped, so they outlive the files' names. On Windows the files stay until a later clean-up.
        with scratch_folder(self._scratch) as local:
            for path in self._fs.ls(folder, detail=False):
                name = path.rpartition("/")[2]
                if FILE_NAME.fullmatch(name):
                    self._fs.get_file(path, f"{local}/{name}")
            return read(local)

    def _listing(self) -> Iterator[tuple[int, _PartFolder, str]]:
        """The step, the part and the name of each checkpoint file."""
        self._fs.invalidate_cache()
        for path in self._fs.find(self._root, maxdepth=3):
            step_folder, part_folder, name = ["", "", *path.split("/")][-3:]
            step = step_of(step_folder)
            match = _PART.fullmatch(part_folder)
            if step is not None and match:
                yield step, _PartFolder(part_folder, match[1], int(match[2]), int(match[3])), name

    def _complete_checkpoints(self) -> dict[tuple[int, str, int], list[str]]:
        """The folders of each checkpoint that has all its parts, by step, history and count."""
        found: dict[tuple[int, str, int], dict[int, str]] = defaultdict(dict)
        for step, part, name in self._listing():
            if name == MANIFEST and part.rank < part.size:
                found[step, part.group, part.size][part.rank] = f"{self._root}/{step_name(step)}/{part.name}"
        complete = {}
        for (step, group, size), folders in found.items():
            if len(folders) == size:
                complete[step, group, size] = [folders[rank] for rank in range(size)]
        return complete

    def _prune(self) -> None:
        complete = self.steps()
        scores = self._scores()
        latest = complete[-self._keep :]
        # The run's best step may still lack parts. The best whole step stays until it has them all.
        best = {best_of(complete, scores), best_of(scores, scores)}
        for step in {step for step, _, _ in self._listing() if latest and step < latest[0]} - best:
            with suppress(FileNotFoundError):  # Another island was faster.
                self._fs.rm(f"{self._root}/{step_name(step)}", recursive=True)

    @contextmanager
    def _missing_bucket_as_user_error(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if not self._has_buckets:
                raise
            bucket = self._root.partition("/")[0]
            raise UserError(
                f"Cannot use --store {self.url}: there is no bucket {bucket!r}. Check its spelling, or create it."
            ) from None

    @contextmanager
    def _as_user_error(self, verb: str) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each of fsspec's back ends has errors of its own.
            # They may quote a request's URL, with the credentials that the back end has added to it.
            cause = redact(str(error) or type(error).__name__).rstrip(".")
            raise UserError(f"Cannot {verb} --store {self.url}: {cause}.") from error
