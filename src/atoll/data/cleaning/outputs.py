"""The files that `atoll data --out` writes: their names, what they may replace, and a check of what they hold."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from atoll.config.data import SOURCE_NAME
from atoll.core.errors import UserError
from atoll.core.files import cache_root, flush, retry_while_in_use, scratch_beside, sha256, write_text
from atoll.data.cleaning.rows import SpooledRows
from atoll.data.cleaning.writers import check_writable, write_records
from atoll.data.readers.files import compression_of, format_of
from atoll.data.sources import DataSource, local_path

_RECORD_FORMAT = 1
_ONE_FOR_EACH = f"To write a file for each source, put {SOURCE_NAME} in --out, as in 'clean/{SOURCE_NAME}.jsonl'."


class Output(NamedTuple):
    path: Path
    sources: list[int]
    """The positions of the sources whose rows it gets."""
    columns: Mapping[str, str]
    """The column mapping with which it is read."""


def plan_outputs(out: str, sources: Sequence[str], parts: Sequence[DataSource], has_weights: bool) -> list[Output]:
    columns = {part.source: part.columns for part in parts}
    pattern = os.path.expanduser(out)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    check_writable(Path(pattern))
    if SOURCE_NAME in pattern:
        paths = [Path(pattern.replace(SOURCE_NAME, name)) for name in _source_names(sources)]
        return [Output(path, [index], columns[index]) for index, path in enumerate(paths)]
    if has_weights and len(sources) > 1:
        raise UserError(f"In one file, the sources would lose their --data-weights. {_ONE_FOR_EACH}")
    if any(mapping != columns[0] for mapping in columns.values()):
        raise UserError(f"The sources have different column mappings, and one file can have only one. {_ONE_FOR_EACH}")
    return [Output(Path(pattern), list(range(len(sources))), columns[0])]


def check_replaceable(outputs: Sequence[Output], inputs: Sequence[Path]) -> None:
    for path in (output.path for output in outputs):
        if not os.path.lexists(path):
            continue
        if path.exists() and any(path.samefile(each) for each in inputs if each.exists()):
            raise UserError(f"--out would overwrite {path}, which is part of the input. Give it another file.")
        if path.is_symlink() or not path.is_file() or not _is_ours(path):
            raise UserError(
                f"{path} exists, and atoll has no record of writing it as it is. Move it, or give --out another file."
            )


def write_outputs(rows: SpooledRows, kept: Mapping[Path, np.ndarray], outputs: Sequence[Output]) -> None:
    """Nothing is replaced until all files are whole. `kept` gives each file's rows."""
    with ExitStack() as stack:
        staged = [stack.enter_context(scratch_beside(output.path)) for output in outputs]
        for output, scratch in zip(outputs, staged, strict=True):
            write_rows(rows, kept[output.path], output._replace(path=scratch))
        check_replaceable(outputs, inputs=())  # Reading may have taken hours.
        for output, scratch in zip(outputs, staged, strict=True):
            flush(scratch)
            record = _record_text(scratch)
            retry_while_in_use(scratch.replace, output.path)
            write_text(_record_path(output.path), record)


def write_rows(rows: SpooledRows, indices: np.ndarray, output: Output) -> None:
    if len({rows.contents[index].is_document for index in indices}) > 1:
        raise UserError(f"One file cannot hold both documents and conversations. {_ONE_FOR_EACH}")
    formats = {format_of(Path(part.name)) for part in rows.parts if part.source in output.sources}
    write_records(output.path, lambda: map(rows.records.__getitem__, indices), formats <= {"csv", "tsv"})
    if format_of(output.path) != "json":
        _check_reads_alike(rows, indices, output)


def _check_reads_alike(rows: SpooledRows, indices: np.ndarray, output: Output) -> None:
    """A table gives every row the same columns and types, which can change what a row means."""
    problem = f"{output.path.name} would not give the same samples"
    advice = "Give --out a .jsonl file, which holds any row."
    with closing(SpooledRows([str(output.path)], output.columns, "all")) as written:
        try:
            written.read()
        except UserError as error:
            cause = str(error).replace(str(output.path), output.path.name)
            raise UserError(f"{problem}. {advice} Reading it failed at {cause}") from None
        for position, index in enumerate(indices):
            if position >= len(written) or written.contents[position].digest != rows.contents[index].digest:
                raise UserError(f"{problem}: it changes {rows.records[index].place}. {advice}")


def _source_names(sources: Sequence[str]) -> list[str]:
    """Each file's or folder's name without its suffix. Equal ones are numbered."""
    names = []
    for path, _ in map(local_path, sources):
        name = path.resolve().name
        if compression_of(path):
            name = Path(name).stem
        if format_of(path):
            name = Path(name).stem
        names.append(re.sub(r"[^\w.-]+", "-", name).strip("-.") or "data")
    if len({name.casefold() for name in names}) < len(names):
        return [f"{number}-{name}" for number, name in enumerate(names, start=1)]
    return names


def _is_ours(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return _record_path(path).read_text(encoding="utf-8") == _record_text(path)
    return False


def _record_path(path: Path) -> Path:
    """A data file has no room for a mark, and a record beside it would litter the user's folder."""
    return cache_root() / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()


def _record_text(path: Path) -> str:
    return f'{{"format": {_RECORD_FORMAT}, "sha256": "{sha256(path)}"}}\n'
