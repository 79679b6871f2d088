"""Which split a file, a sheet or a row belongs to, and slices of splits such as `train[:1%]`."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from atoll.core.errors import UserError
from atoll.core.records import ReadNotes, Record
from atoll.core.values import plain_name
from atoll.data.readers.files import format_of

Purpose = Literal["train", "eval", "all", "v1"]
"""With `v1`, sources are read as version 1 of the rules read them, to identify the data of a run that it began."""

# The words by which `datasets` names splits.
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_UNWANTED = {"train": ("validation", "test"), "eval": ("train",)}
_ALSO_WORKSPACES = ("dev", "testing", "training")
"""People also give these names to the folders that they work in."""
SPLIT_COLUMN = "split"
_LONGEST_SPLIT_NAME = 32
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SLICE = r"[\w.-]+(?:\[[-\d_%: ]*\])?(?:\(\w+\))?"
SPLIT_PATTERN = rf"{_SLICE}(?: *\+ *{_SLICE})*"
"""Such as `test`, `train[:1%]` or `train[100:]+validation`."""


def files_for(purpose: Purpose, files: list[Path], notes: ReadNotes) -> list[Path]:
    """The files that are not named for the other purpose, or all of them if that leaves none."""
    if purpose not in _UNWANTED:
        return files
    unwanted = _UNWANTED[purpose]
    kept = [file for file, split in zip(files, _splits_of(files), strict=True) if split not in unwanted] or files
    notes.count(f"Files skipped since their names say {' or '.join(unwanted)}", len(files) - len(kept))
    return kept


def refuse_mixed_splits(purpose: Purpose, paths: list[Path]) -> None:
    """Refuse a list of files and folders in which only some are named for the other purpose.

    A shell turns data/*.jsonl into such a list, and a user may also mean it. Nothing tells the two apart.
    """
    if purpose not in _UNWANTED or len(paths) < 2:
        return
    unwanted = {
        path: split
        for path, split in zip(paths, _splits_of(paths), strict=True)
        if split in _UNWANTED[purpose] and _is_meant_as_split(path, split)
    }
    if not unwanted or unwanted.keys() == set(paths):
        return
    path, split = next(iter(unwanted.items()))
    verb = "train" if purpose == "train" else "evaluate"
    # A single file is its own `train` split, but a folder's files go by their own names.
    own_split = "train" if path.is_file() else "SPLIT"
    raise UserError(
        f"{path} is named as {split} data, but it is among the data to {verb} on. "
        "Leave it out, or give the folder or the pattern in quotes, which skips such files. "
        f"To {verb} on it anyway, write {shlex.quote(f'{path}::{own_split}')}."
    )


def _is_meant_as_split(path: Path, split: str) -> bool:
    """Listed paths may lie anywhere, and a folder above one, such as ~/dev or ~/test/project, need be no split.

    It is one if it holds the data itself under a name such as test, or if a folder beside it is named as another.
    """
    if path.is_file() and _split_in(path.stem, whole_name=False):
        return True
    own_folder = path.absolute().parent if path.is_file() else path.absolute()
    words = {word.lower() for word in _WORD.findall(own_folder.name)}
    if _split_in(own_folder.name, whole_name=False) == split and words.isdisjoint(_ALSO_WORKSPACES):
        return True
    named = (folder for folder in (own_folder, *own_folder.parents) if _split_in(folder.name, False) == split)
    nearest = next(named, None)
    return nearest is not None and _has_other_split_beside(nearest, split)


def _has_other_split_beside(folder: Path, split: str) -> bool:
    """A training split beside a held-out one, or the reverse."""
    splits = {_split_in(other.name, whole_name=False) for other in folder.parent.glob("*") if other.is_dir()}
    return not splits.isdisjoint(_UNWANTED["train" if split == "train" else "eval"])


def unwanted_row_splits(purpose: Purpose, spec: str | None, columns_left_out: Collection[str]) -> tuple[str, ...]:
    """The values of the `split` column whose rows are skipped. A split that `PATH::SPEC` asks for is never one."""
    if SPLIT_COLUMN in columns_left_out:
        return ()
    unwanted = _UNWANTED.get(purpose, ())
    asked = {_SPLITS.get(name.lower()) for name in split_names(spec or "")}
    return () if asked.intersection(unwanted) else unwanted


def split_of_row(fields: Mapping[str, Any]) -> str | None:
    """`train`, `validation` or `test`, if the row has a `split` column that names one."""
    for name, value in fields.items():
        if isinstance(value, str) and len(value) <= _LONGEST_SPLIT_NAME and plain_name(name) == SPLIT_COLUMN:
            return _split_in(value, whole_name=False)
    return None


def unwanted_sheets(purpose: Purpose, titles: list[str]) -> list[str]:
    """The sheets to skip. A workbook must name some for each purpose, since "Test questions" may be its only table."""
    splits = [_split_in(title, whole_name=False) for title in titles]
    if "train" not in splits or not set(splits) & set(_UNWANTED["train"]):
        return []
    return [title for title, split in zip(titles, splits, strict=True) if split in _UNWANTED.get(purpose, ())]


def files_of_split(name: str, files: list[Path]) -> list[Path]:
    """Files that are named as no split belong to `train`."""
    splits = _splits_of(files)
    return [file for file, split in zip(files, splits, strict=True) if (split or "train") == _SPLITS.get(name.lower())]


def _splits_of(files: list[Path]) -> list[str | None]:
    # The folders that all files share, as in ~/dev/data, say nothing about any of them.
    # Windows' drives have no common path, so they are left out.
    paths = [Path(*file.absolute().parts[1:]) for file in files]
    root = os.path.commonpath([path.parent for path in paths])
    paths = [path.relative_to(root) for path in paths]
    splits = [_named_split(path, whole_names=False) for path in paths]
    if "train" in splits:
        return splits
    # With no training file beside it, a document such as unit-testing.md is about tests.
    return [_named_split(path, whole_names=format_of(path) == "text" and path.suffix != ".txt") for path in paths]


def _named_split(path: Path, whole_names: bool) -> str | None:
    """By the file's name, or else by the nearest folder that names one."""
    splits = (_split_in(name, whole_names) for name in reversed([*path.parent.parts, path.stem]))
    return next(filter(None, splits), None)


def _split_in(name: str, whole_name: bool) -> str | None:
    words = [word.lower() for word in _WORD.findall(name)]
    if whole_name and len(words) > 1:
        return None
    named = {_SPLITS.get(word.removesuffix("set")) for word in words}
    return next((split for split in ("train", "validation", "test") if split in named), None)


def split_names(spec: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"(?:^|\+) *([\w.-]+)", spec)))


def read_slices(
    spec: str, read_split: Callable[[str], Iterator[Record]], count_rows: Callable[[str], int]
) -> Iterator[Record]:
    """The rows that `datasets.load_dataset(split=spec)` gives. Only a share or a negative bound needs `count_rows`."""
    if split_names(spec) == [spec]:
        yield from read_split(spec)
        return
    from datasets import ReadInstruction

    needs_counts = re.search(r"%|[\[:] *-", spec)
    counts = {name: count_rows(name) if needs_counts else sys.maxsize for name in split_names(spec)}
    try:
        slices = ReadInstruction.from_spec(spec).to_absolute(counts)
    except ValueError as error:
        raise UserError(
            f"The split {spec!r} cannot be read ({error}). Write it as in train[:100] or train[:1%]."
        ) from None
    for piece in slices:
        yield from islice(read_split(piece.splitname), piece.from_, piece.to)
