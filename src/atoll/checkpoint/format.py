"""The files of a checkpoint: safetensors for each group of tensors, and a JSON manifest with their checksums."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from atoll.checkpoint.base import DamagedCheckpoint, FileChunk, Snapshot, TensorSlice
from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.tensor_file import WRITABLE_DTYPES, file_content, open_tensors

FORMAT = 2
MANIFEST = "checkpoint.json"
FILE_NAME = re.compile(r"[a-z_]{1,64}\.safetensors|checkpoint\.json")
_MAX_MANIFEST_BYTES = 256 << 20
_Group = Annotated[str, msgspec.Meta(pattern=r"^[a-z_]{1,64}\Z")]

new_checksum: Callable[..., Any] = xxhash.xxh3_128
"""It guards against accidents, at a tenth of the time that SHA-256 would take from the training."""


class _Versioned(msgspec.Struct):
    format: int


class _Format1(_Versioned):
    step: Annotated[int, msgspec.Meta(ge=0)]
    metadata: dict[str, Any] = msgspec.field(name="facts")
    sha256: dict[_Group, str]


class _Manifest(_Versioned):
    step: Annotated[int, msgspec.Meta(ge=0)]
    metadata: dict[str, Any] = msgspec.field(name="facts")
    xxh3: dict[_Group, str]
    slices: dict[_Group, dict[str, TensorSlice]]
    checksum: str = ""
    """The checksum of this manifest, with this field empty."""

    def sealed(self) -> "_Manifest":
        blank = msgspec.json.encode(msgspec.structs.replace(self, checksum=""))
        return msgspec.structs.replace(self, checksum=new_checksum(blank).hexdigest())


def manifest(snapshot: Snapshot, checksums: dict[str, str]) -> bytes:
    slices = {group: dict(found) for group, found in snapshot.slices.items()}
    return msgspec.json.encode(_Manifest(FORMAT, snapshot.step, snapshot.metadata, checksums, slices).sealed())


def file_chunks(snapshot: Snapshot) -> Iterator[FileChunk]:
    """The files of a snapshot whose tensors are on the CPU and do not change. The manifest comes last."""
    checksums = {}
    for group, tensors in snapshot.tensors.items():
        checksum = new_checksum()
        for block in file_content(tensors):
            for (chunk,) in mapped.chunks(block):
                data = chunk.numpy().data
                checksum.update(data)
                yield f"{group}.safetensors", data
        checksums[group] = checksum.hexdigest()
    yield MANIFEST, memoryview(manifest(snapshot, checksums))


def read(folder: Path, verify: bool = True) -> Snapshot:
    """Reads one checkpoint or part. Its tensors are mapped, so they take no memory yet and outlive the folder.

    Without `verify`, the tensors' checksums are skipped, which suits a checkpoint that has just been written.
    """
    try:
        with (folder / MANIFEST).open("rb") as file:
            text = file.read(min((folder / MANIFEST).stat().st_size, _MAX_MANIFEST_BYTES))
        version = msgspec.json.decode(text, type=_Versioned).format
        if version > FORMAT:
            raise UserError(f"{folder} has format {version}, and this atoll reads up to {FORMAT}. Upgrade atoll.")
        if version == 1:
            old = msgspec.json.decode(text, type=_Format1)
            return Snapshot(old.step, old.metadata, _load(folder, old.sha256, hashlib.sha256, verify))
        found = msgspec.json.decode(text, type=_Manifest)
        if found.sealed() != found:
            raise ValueError(f"{MANIFEST} does not match its checksum.")
        return Snapshot(found.step, found.metadata, _load(folder, found.xxh3, new_checksum, verify), found.slices)
    except (FileNotFoundError, ValueError, RecursionError, msgspec.DecodeError, SafetensorError) as error:
        raise DamagedCheckpoint(f"The checkpoint {folder} is damaged: {error}") from error
    except OSError as error:
        # It may be whole, so the run must not go back behind it.
        raise UserError(f"Cannot read the checkpoint {folder}: {error}") from error


def _load(
    folder: Path, checksums: Mapping[str, str], new_hash: Callable[[], Any], verify: bool
) -> dict[str, dict[str, Tensor]]:
    paths = {group: folder / f"{group}.safetensors" for group in checksums}
    for group, path in paths.items():
        with path.open("rb") as file:
            if verify and hashlib.file_digest(file, new_hash).hexdigest() != checksums[group]:
                raise ValueError(f"{path.name} does not match its checksum.")
    tensors = {group: open_tensors(path) for group, path in paths.items()}
    for group, named in tensors.items():
        if any(tensor.dtype not in WRITABLE_DTYPES for tensor in named.values()):
            raise ValueError(f"{paths[group].name} holds a dtype that no checkpoint has.")
    return tensors
