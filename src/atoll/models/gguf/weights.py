"""A GGUF model's tensors under transformers' names. Most are mapped from the file, and the rest from the cache."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from filelock import FileLock
from torch import Tensor

from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.files import flush, retry_while_in_use, scratch_beside
from atoll.models.gguf.cache import derived_folder
from atoll.models.gguf.tensors import FLOAT_TYPES, GgufWeight, write_pieces

_INDEX = "index.json"
_REARRANGED = "rearranged.bin"
_ALIGNMENT = 64


def index_folder(files: Sequence[Path], sources: Mapping[str, GgufWeight] | None = None) -> Path:
    """Where the index of the files' tensors is kept. `sources` saves reading the headers, if they have been read."""

    def write(folder: Path) -> None:
        from atoll.models.gguf.read import read_model

        (folder / _INDEX).write_bytes(msgspec.json.encode(sources or read_model(resolved).weights))

    resolved = [file.resolve() if file.resolve().exists() else file for file in files]
    return derived_folder("gguf-tensors", resolved, write)


def has_quantized_tensors(files: Sequence[Path]) -> bool:
    sources = _read_index(index_folder(files))
    return any(source.parts[0].type_name not in FLOAT_TYPES for source in sources.values())


def open_gguf(files: Sequence[Path]) -> dict[str, Tensor]:
    """Mapped tensors, with the names and the layout of the loaded model."""
    folder = index_folder(files)
    sources = _read_index(folder)
    contents = [mapped.file_bytes(file, 0) for file in files]
    changed = [source for source in sources.values() if not source.is_as_stored]
    rearranged = _rearranged_bytes(folder / _REARRANGED, changed, contents) if changed else None
    tensors = {}
    offset = 0
    for name, source in sources.items():
        if rearranged is None or source.is_as_stored:
            tensors[name] = source.parts[0].view(contents[source.parts[0].file_number])
        else:
            info = source.rearranged_info(offset)
            tensors[name] = info.view(rearranged)
            offset += info.num_bytes + -info.num_bytes % _ALIGNMENT
    return tensors


def _read_index(folder: Path) -> dict[str, GgufWeight]:
    return msgspec.json.decode((folder / _INDEX).read_bytes(), type=dict[str, GgufWeight])


def _rearranged_bytes(path: Path, sources: Sequence[GgufWeight], contents: Sequence[Tensor]) -> Tensor:
    """They are written once, so that later starts only map them, and processes share their pages."""
    with FileLock(path.parent.with_suffix(".lock")):
        if not path.exists():
            try:
                with scratch_beside(path) as scratch:
                    with scratch.open("wb") as file:
                        for source in sources:
                            write_pieces(file, source.rearranged_pieces(contents), _ALIGNMENT)
                    flush(scratch)
                    retry_while_in_use(scratch.replace, path)
            except OSError as error:
                raise UserError(f"Cannot write to the cache {path.parent}: {error}. Set ATOLL_CACHE.") from None
    return mapped.file_bytes(path, 0)
