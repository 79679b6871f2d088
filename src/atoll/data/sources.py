"""From what the user typed after `--data` to the things to read."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from atoll.core.errors import UserError
from atoll.core.files import cache_root, sha256
from atoll.core.owned import written_by_atoll
from atoll.core.records import Notes, Record
from atoll.data.readers.builtin import builtin_text
from atoll.data.readers.decoder import Decoder
from atoll.data.readers.files import FORMATS, format_of
from atoll.data.readers.hub import HUB_NAME, find_on_hub, read_hub
from atoll.data.readers.json_stream import read_json
from atoll.data.readers.parquet import read_parquet
from atoll.data.readers.plain import read_plain
from atoll.data.readers.table import read_table

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)([-_.].*)?\.(md|rst|txt)"
    r"|dataset_(infos?|dict)\.json|state\.json"
)
_SUFFIXES = ", ".join(FORMATS)


class Part(NamedTuple):
    """One file or data set. It gives either the blocks of one document, or records."""

    content_id: str
    text: Callable[[], Iterator[str]] | None = None
    records: Callable[[], Iterator[Record]] | None = None
    check_unchanged: Callable[[], None] = lambda: None
    """Call it after reading: rows of a file that changed meanwhile must not be cached under its old content."""
    name: str = ""


def find_parts(source: str, is_header: Callable[[Sequence[str]], bool], notes: Notes) -> list[Part]:
    if source.startswith("builtin:"):
        text = builtin_text(source)
        return [Part(f"text {hashlib.sha256(text.encode()).hexdigest()}", text=lambda: iter([text]))]
    if not source.strip():
        raise UserError("The data path is empty. Give a file, folder, glob or hub data set.")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if path.is_dir():
        files = _data_files(source, _walk(path), notes)
    elif path.exists():
        files = [path]
    elif re.search(r"[*?\[]", source):
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (absolute patterns)
        matches = _without_outputs(matches, path)
        found = [file for match in matches for file in (_walk(match) if match.is_dir() else [match])]
        files = _data_files(source, list(dict.fromkeys(found)), notes)
    elif _may_be_on_hub(source):
        hub = find_on_hub(source)
        return [Part(f"hub {tuple(hub)}", records=partial(read_hub, hub))]
    else:
        raise UserError(f"There is no file or folder {source!r}. Check the path; a hub data set is named owner/name.")
    if len(files) > 1:
        notes.count("Files read", len(files))
    decoder = Decoder()
    return [_file_part(file, is_header, notes, decoder) for file in files]


def _may_be_on_hub(source: str) -> bool:
    """A name with a data suffix, or inside a folder that exists here, is a mistyped path: no need to ask the hub."""
    path = Path(source)
    return bool(HUB_NAME.fullmatch(source)) and not format_of(path) and not path.parent.is_dir()


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        outputs = _outputs_in(Path(parent))
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX")) and name not in outputs]
        files += [Path(parent, name) for name in names if name not in outputs]
    return sorted(files)


def _outputs_in(folder: Path) -> set[str]:
    """The names there that atoll wrote. Read as data, they would make the same command another run."""
    root = cache_root().resolve()
    return written_by_atoll(folder) | ({root.name} if folder.resolve() == root.parent else set())


def _without_outputs(matches: list[Path], pattern: Path) -> list[Path]:
    """What the pattern spells out stays, as in `runs/*/samples.jsonl`."""
    outputs_in = cache(_outputs_in)

    def is_output(path: Path) -> bool:
        return path.name not in pattern.parts and path.name in outputs_in(path.parent)

    return [match for match in matches if not any(map(is_output, [match, *match.parents]))]


def _data_files(source: str, found: list[Path], notes: Notes) -> list[Path]:
    # "~$" starts the lock file of an open spreadsheet.
    visible = [file for file in found if not file.name.startswith((".", "~$"))]
    files = [file for file in visible if format_of(file) and not _ABOUT_THE_DATA.fullmatch(file.name.lower())]
    if not files:
        raise UserError(f"{source!r} has no data files. Their names must end in one of {_SUFFIXES}.")
    notes.count("Files skipped as not data (READMEs, licences, unknown suffixes)", len(visible) - len(files))
    return files


def _file_part(path: Path, is_header: Callable[[Sequence[str]], bool], notes: Notes, decoder: Decoder) -> Part:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the data to one first.")
    format = format_of(path)
    if format is None:
        raise UserError(f"The format of {path} is unknown. Save or rename it so that it ends in one of {_SUFFIXES}.")
    check = partial(_check_unchanged, path, path.stat())
    part = Part(f"{format} {sha256(path)}", check_unchanged=check, name=str(path))
    if format == "text":
        return part._replace(text=partial(read_plain, path, is_header))
    if format in ("csv", "tsv"):
        return part._replace(records=partial(read_table, path, "," if format == "csv" else "\t", is_header, notes))
    if format == "json":
        return part._replace(records=partial(read_json, path))
    return part._replace(records=partial(read_parquet, path, decoder))


def _check_unchanged(path: Path, before: os.stat_result) -> None:
    after = path.stat()
    if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise UserError(f"{path} changed while it was being read. Run again when nothing is writing to it.")
