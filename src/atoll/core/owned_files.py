"""Writing into folders that may also hold the user's files. atoll replaces only what it recorded as its own."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePath, PurePosixPath

import msgspec

from atoll.core.errors import UserError
from atoll.core.files import flush, retry_while_in_use, scratch_folder, sha256, write_text

RECORD = ".atoll-files"
FORMAT = 1
RUN_ENTRIES = (
    "config.toml",
    "metrics.jsonl",
    "events.jsonl",
    "checkpoints",
    "base",
    "data",
    "islands",
    "model",
    "adapter",
    "sweep",
    "timings",
    "report.html",
    "samples.jsonl",
    "reference_logprobs.jsonl",
    "completions",
    "fleet.json",
)
"""What a run may write over in its folder."""
CARD = "README.md"
LICENSE_FILES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md")
DOCUMENTS = (CARD, *LICENSE_FILES)
"""No loader reads these, and they are there to be edited. So the user's stays, and takes the place of atoll's."""
_SHADOWING = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json")
"""Files that a loader would read in place of a newer model's, though they have other names."""
_ENTRY_POINTS = ("config.json", "adapter_config.json")
_OPENING_BYTES = 1 << 16


class _FileRecord(msgspec.Struct):
    format: int
    files: dict[str, list[str]] = {}
    """The SHA-256 of each file, by its path in the folder. During an update, of the old and of the new content."""


@dataclass(frozen=True)
class FolderUpdate:
    """What it takes to bring the files of `staged` into `target`. All names are relative to those."""

    staged: Path
    target: Path
    hashes: dict[str, str]
    """The SHA-256 of each staged file."""
    recorded: dict[str, list[str]]
    changed: list[str]
    """Staged files that the target lacks."""
    outdated: list[str]
    """atoll's own files in the target that are replaced or no longer needed."""
    conflicts: list[str]
    """Files in the way that atoll did not write, or that were edited since."""

    @classmethod
    def plan(cls, staged: Path, target: Path) -> "FolderUpdate":
        """Compare the two folders, without changing either."""
        files = [path for path in sorted(staged.rglob("*")) if path.is_file()]
        hashes = {path.relative_to(staged).as_posix(): sha256(path) for path in files}
        recorded = read_record(target)
        folders = {str(parent) for name in hashes for parent in PurePosixPath(name).parents}
        shadowing = {
            path.relative_to(target).as_posix()
            for folder in folders
            for path in (target / folder).glob("*")
            if _SHADOWING.fullmatch(path.name)
        }
        changed = []
        outdated = []
        conflicts = [
            name for name in sorted(folders) if os.path.lexists(target / name) and not (target / name).is_dir()
        ]
        for name in sorted({*hashes, *recorded, *shadowing}):
            path = target / name
            if os.path.lexists(path):
                found = sha256(path) if path.is_file() else ""
                if found == hashes.get(name):
                    continue
                if found in recorded.get(name, ()):
                    outdated.append(name)
                elif path.name in DOCUMENTS:
                    continue
                elif name in hashes or name in shadowing:
                    conflicts.append(name)
            if name in hashes:
                changed.append(name)
        return cls(staged, target, hashes, recorded, changed, outdated, conflicts)

    def apply(self, say: Callable[[str], None]) -> None:
        """Conflicting files are kept under another name. After a crash, the same update can be made again."""
        self._back_up_conflicts(say)
        old_and_new = {name: [*self.recorded.get(name, ()), digest] for name, digest in self.hashes.items()}
        _write_record(self.target, self.recorded | old_and_new)
        self._move_files()
        _write_record(self.target, {name: [digest] for name, digest in self.hashes.items()})
        self._remove_empty_folders()

    def _back_up_conflicts(self, say: Callable[[str], None]) -> None:
        target = self.target
        for name in self.conflicts:
            backups = (target / f"{name}.backup-{number}" for number in count(1))
            backup = next(path for path in backups if not os.path.lexists(path))
            (target / name).rename(backup)
            say(f"atoll has no record of writing {target / name} as it is, so it is kept as {backup.name}.")

    def _move_files(self) -> None:
        target = self.target
        for name in self.changed:
            flush(self.staged / name)
        for name in self.outdated:
            # Several files go first, so that a crash leaves an incomplete model, and never a mix of two.
            if name not in self.hashes or len(self.changed) > 1:
                retry_while_in_use((target / name).unlink)
        for name in sorted(self.changed, key=lambda name: Path(name).name in _ENTRY_POINTS):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            retry_while_in_use((self.staged / name).replace, target / name)
        for folder in {(target / name).parent for name in self.changed}:
            flush(folder)

    def _remove_empty_folders(self) -> None:
        for name in self.outdated:
            for parent in PurePosixPath(name).parents[:-1]:
                folder = self.target / parent
                if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
                    folder.rmdir()


def staging_parent(target: Path) -> Path:
    """Where files for `target` are written first. It is on the same file system, even if `target` is a link."""
    return target if target.is_dir() else target.parent


def publish(staged: Path, target: Path, say: Callable[[str], None]) -> None:
    """Move the files of `staged` into `target`, in place of those that atoll wrote there before."""
    if os.path.lexists(target) and not target.is_dir():
        raise UserError(f"{target} is not a folder, and atoll did not write it. Move it, and run the same command.")
    FolderUpdate.plan(staged, target).apply(say)


def add_file(folder: Path, staged: Path) -> None:
    """Move one more file into a folder that `publish` has written, and record it."""
    flush(staged)
    _write_record(folder, read_record(folder) | {staged.name: [sha256(staged)]})
    retry_while_in_use(staged.replace, folder / staged.name)
    flush(folder)


def add_documents(folder: Path, documents: Mapping[str, bytes]) -> None:
    """Right after `publish`, which has removed atoll's earlier ones. Any that is still there is the user's."""
    with scratch_folder(folder) as scratch:
        for name, content in documents.items():
            if not os.path.lexists(folder / name):
                (scratch / name).write_bytes(content)
                add_file(folder, scratch / name)


def expect_files(folder: Path, hashes: Mapping[str, str]) -> None:
    """Record files that are about to be written one by one, and remove atoll's earlier ones that are not among them."""
    for name, digests in read_record(folder).items():
        if name not in hashes and (folder / name).is_file() and sha256(folder / name) in digests:
            (folder / name).unlink()
    _write_record(folder, {name: [digest] for name, digest in hashes.items()})


def read_record(folder: Path) -> dict[str, list[str]]:
    """A missing or damaged record names no file, so that none is replaced."""
    try:
        record = msgspec.json.decode((folder / RECORD).read_bytes(), type=_FileRecord)
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return {}
    if record.format != FORMAT:
        return {}
    return {name: digests for name, digests in record.files.items() if _stays_inside(name)}


def require_replaceable(path: Path, opening: re.Pattern[bytes], flag: str) -> None:
    """For an output that is one file. atoll knows its own by how it begins, so it needs no record beside it."""
    try:
        if not path.is_file():
            return
        with path.open("rb") as file:
            start = file.read(_OPENING_BYTES)
    except OSError as error:
        raise UserError(f"Cannot check what {path} holds: {error.strerror}. Give {flag} another file.") from None
    if start and not opening.match(start):
        raise UserError(f"{path} holds something else, and would be overwritten. Move it, or give {flag} another file.")


def written_by_atoll(folder: Path) -> set[str]:
    """The names in `folder` that belong to a run, an export or a checkpoint store, and so are nobody's input."""
    names = {name for name in read_record(folder) if "/" not in name}
    if _holds_identity(folder / "run.json"):
        names |= {"run.json", "tensorboard", "wandb", *RUN_ENTRIES}
        if not (folder / "data/train/corpus.json").exists():
            names.remove("data")  # Only a joiner writes that.
    if _holds_identity(folder / "store.json"):
        names |= {path.name for path in folder.glob("step-*")} | {"store.json"}
    if (folder / "adapter/adapter_config.json").exists() and (folder / RECORD).exists():
        names.add("adapter")
    return names


def run_that_needs(folder: Path) -> Path | None:
    """The run whose base model, adapter or checkpoints `folder` is, or lies in. An export would displace them."""
    resolved = folder.resolve()
    for path in (resolved, *resolved.parents):
        if path.name in ("base", "adapter", "checkpoints") and _holds_identity(path.parent / "run.json"):
            return path.parent
    return None


class _Identified(msgspec.Struct):
    format: int
    identity: dict[str, msgspec.Raw]


def _holds_identity(path: Path) -> bool:
    try:
        return path.stat().st_size < 1 << 20 and bool(msgspec.json.decode(path.read_bytes(), type=_Identified))
    except (OSError, ValueError, msgspec.DecodeError, RecursionError):
        return False


def _stays_inside(name: str) -> bool:
    path = PurePath(name)  # As this system reads it: Windows also has drives and backslashes.
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def _write_record(folder: Path, files: dict[str, list[str]]) -> None:
    write_text(folder / RECORD, msgspec.json.format(msgspec.json.encode(_FileRecord(FORMAT, files))).decode() + "\n")
