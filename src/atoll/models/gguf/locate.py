"""Which GGUF files a path or a list of names stands for. Nothing here parses a file."""

import re
from collections.abc import Iterable
from pathlib import Path

from atoll.core.errors import UserError

MAGIC = b"GGUF"
_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)
_NOT_A_MODEL = re.compile(r"mmproj|(^|[._-])imatrix\.gguf$", re.IGNORECASE)
_MAX_LISTED = 30


def has_gguf_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_gguf(path: Path) -> bool:
    """By its suffix, or else by its first bytes, since Ollama's files have no suffix."""
    try:
        if not path.is_file():
            return False
        if has_gguf_suffix(path.name):
            return True
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def split_names(name: str) -> list[str]:
    """All files of the model that this file is a part of, in order."""
    match = _SPLIT.fullmatch(name)
    if not match or not int(match["count"]):
        return [name]
    numbers = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{number:05d}-of-{match['count']}{match['suffix']}" for number in numbers]


def model_names(names: Iterable[str]) -> list[str]:
    """The first file of each model among these names. Vision projectors count only if there is nothing else."""
    found = sorted({split_names(name)[0] for name in names if has_gguf_suffix(name)})
    return [name for name in found if not _NOT_A_MODEL.search(Path(name).name)] or found


def only_model(names: list[str], place: str) -> str:
    if len(names) > 1:
        raise UserError(f"{place} has several GGUF models: {listing(names)}. Name one, as in {place}/{names[0]}.")
    return names[0]


def listing(names: list[str]) -> str:
    return ", ".join(names[:_MAX_LISTED]) + (", ..." if len(names) > _MAX_LISTED else "")


def local_files(path: Path) -> list[Path]:
    """The files of the model that `path` is, is a part of, or holds. There are none if it is no GGUF model."""
    if path.is_dir():
        names = model_names(each.name for each in path.glob("*") if not each.name.startswith(".") and each.is_file())
        if not names:
            return []
        path = path / only_model(names, str(path))
    elif not is_gguf(path):
        return []
    files = [path.absolute().with_name(name) for name in split_names(path.name)]
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is missing. The model is split into {len(files)} files, and needs them all.")
    return files
