"""Checkpoints as folders of safetensors files, with a JSON manifest that holds their checksums."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from atoll.checkpoint.base import Snapshot
from atoll.core.errors import AtollError, UserError
from atoll.core.files import PARTIAL, replace_folder, sha256

FORMAT = 1
_MANIFEST = "checkpoint.json"


class Damaged(UserError):
    """A checkpoint is not whole."""


class _Versioned(msgspec.Struct):
    format: int


class _Manifest(_Versioned):
    step: int
    facts: dict[str, Any]
    sha256: dict[Annotated[str, msgspec.Meta(pattern=r"^[a-z_]+\Z")], str]
    """For each group of tensors."""


def read(folder: Path) -> Snapshot:
    """One checkpoint, verified. Its tensors are mapped, not yet in memory."""
    try:
        text = (folder / _MANIFEST).read_bytes()
        if (found := msgspec.json.decode(text, type=_Versioned).format) > FORMAT:
            raise UserError(f"{folder} has format {found}, and this atoll reads up to {FORMAT}. Upgrade atoll.")
        manifest = msgspec.json.decode(text, type=_Manifest)
        paths = {group: folder / f"{group}.safetensors" for group in manifest.sha256}
        for group, path in paths.items():
            if sha256(path) != manifest.sha256[group]:
                raise Damaged(f"The checkpoint {folder} is damaged: {path.name} does not match its checksum.")
        return Snapshot(manifest.step, manifest.facts, {group: load_file(path) for group, path in paths.items()})
    except (FileNotFoundError, ValueError, RecursionError, msgspec.DecodeError, SafetensorError) as error:
        raise Damaged(f"The checkpoint {folder} is damaged: {error}") from error
    except OSError as error:
        # It may be whole, so the run must not go back behind it.
        raise UserError(f"Cannot read the checkpoint {folder}: {error}") from error


class FolderStore:
    """A `Store` that keeps the last `keep` steps."""

    def __init__(self, root: Path, keep: int, warn: Callable[[str], None]) -> None:
        self.root, self.keep, self.warn = root, keep, warn

    def path(self, step: int) -> Path:
        return self.root / f"step-{step:08d}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.root.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def save(self, snapshot: Snapshot) -> None:
        target = self.path(snapshot.step)
        for stale in self.root.glob(f"{PARTIAL}*"):
            shutil.rmtree(stale, ignore_errors=True)
        try:
            with replace_folder(target) as scratch:
                checksums = {}
                for group, tensors in snapshot.tensors.items():
                    save_file(dict(tensors), path := scratch / f"{group}.safetensors")
                    checksums[group] = sha256(path)
                manifest = _Manifest(FORMAT, snapshot.step, snapshot.facts, checksums)
                (scratch / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
        except (OSError, SafetensorError) as error:
            raise AtollError(
                f"Cannot write the checkpoint {target}: {error}. Earlier checkpoints are intact: "
                "free some space, then run the same command to resume."
            ) from error
        self.prune(snapshot.step)

    def prune(self, step: int) -> None:
        """Keep `step` and those just before it. Any later one is damaged, or from a history that was given up."""
        steps = self.steps()
        for other in set(steps) - set([earlier for earlier in steps if earlier <= step][-self.keep :]):
            shutil.rmtree(self.path(other))

    def latest(self) -> Snapshot | None:
        for step in reversed(self.steps()):
            try:
                return read(self.path(step))
            except Damaged as error:
                self.warn(f"{error} Going back to the one before it.")
        return None
