"""Resolves `--data` arguments (files, folders, globs, hub data sets and splits) into the sources to read."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from atoll.config.options import column_names, listed
from atoll.core.errors import UserError
from atoll.core.files import cache_root, sha256
from atoll.core.owned_files import written_by_atoll
from atoll.core.records import BadRecord, ReadNotes, Record
from atoll.core.values import is_blank_record, plain_name
from atoll.data.extra_columns import LEAVE_OUT
from atoll.data.readers.arrow import read_arrow, saved_shards
from atoll.data.readers.builtin import builtin_text
from atoll.data.readers.decoder import Decoder
from atoll.data.readers.excel import read_excel
from atoll.data.readers.files import COMPRESSIONS, FORMATS, compression_of, format_of
from atoll.data.readers.hub import HUB_NAME, find_on_hub, read_hub
from atoll.data.readers.json_stream import read_json_rows
from atoll.data.readers.parquet import read_parquet
from atoll.data.readers.plain import read_plain
from atoll.data.readers.table import read_table
from atoll.data.splits import (
    SPLIT_PATTERN,
    Purpose,
    files_for,
    files_of_split,
    read_slices,
    refuse_mixed_splits,
    split_names,
    split_of_row,
    unwanted_row_splits,
)

_METADATA_FILE_NAME = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)([-_.].*)?\.(md|rst|txt)"
    r"|dataset_(infos?|dict)\.json|state\.json"
)
_KNOWN_SUFFIXES = f"{', '.join(FORMATS)} (text formats also with {', '.join(COMPRESSIONS)} after that)"


class DataSource(NamedTuple):
    """One file or data set. It gives either the blocks of one document, or records."""

    content_id: str
    """Identifies the content in the key of the token cache."""
    text: Callable[[], Iterator[str]] | None = None
    records: Callable[[], Iterator[Record]] | None = None
    check_unchanged: Callable[[], None] = lambda: None
    """Call it after reading: rows of a file that changed meanwhile must not be cached under its old content."""
    name: str = ""
    split_spec: str | None = None
    """The SPLIT of `PATH::SPLIT` or `owner/name::SPLIT`, if the user wrote one."""
    source: int = 0
    """The position, in the list of sources, of the one that it belongs to."""
    columns: Mapping[str, str] = {}
    """Its source's own column mapping, or else `--columns`."""


def find_parts(
    sources: str | Sequence[str],
    is_header: Callable[[Sequence[str]], bool],
    notes: ReadNotes,
    purpose: Purpose = "all",
) -> list[DataSource]:
    """As `find_mapped_parts`, for a caller that reads all sources with the same columns."""
    for source in listed(sources):
        if split_columns(source)[1] is not None:
            raise UserError(f"{source} cannot have columns of its own here. Give them with --columns.")
    return find_mapped_parts(sources, {}, lambda _: is_header, notes, purpose)


def find_mapped_parts(
    sources: str | Sequence[str],
    columns: Mapping[str, str],
    header_test: Callable[[Mapping[str, str]], Callable[[Sequence[str]], bool]],
    notes: ReadNotes,
    purpose: Purpose,
    is_hashed: bool = True,
) -> list[DataSource]:
    """For training or evaluation, folders and globs leave out the files that are named for the other.

    `header_test` gives, for a column mapping, the function that recognizes a table's header.
    """
    check_named_paths(sources, purpose)
    decoder = Decoder()
    parts = []
    for index, (source, own_columns) in enumerate(map(split_columns, listed(sources))):
        mapping = own_columns or columns
        open_file = partial(_open_file, is_header=header_test(mapping), decoder=decoder, is_hashed=is_hashed)
        found = _source_parts(source, open_file, notes, purpose)
        parts += [part._replace(source=index, columns=mapping) for part in found]
    if len(parts) > 1:
        notes.count("Files read", len(parts))
    return parts


def split_columns(source: str) -> tuple[str, dict[str, str] | None]:
    """`SOURCE::NAME=COLUMN,...` as the source and its own column mapping."""
    rest, _, mapping = source.rpartition("::")
    if not rest or "=" not in mapping or os.path.lexists(os.path.expanduser(source)):  # noqa: PTH111 (as below)
        return source, None
    return rest, column_names(mapping)


def record_error(place: str, error: BadRecord, num_sources: int) -> UserError:
    """Advice to use `--columns` would change how the other sources are read too."""
    if num_sources > 1 and "--columns" in str(error):
        return UserError(f"{place}: {error} (For this source alone, write the mapping after it: PATH::NAME=COLUMN.)")
    return UserError(f"{place}: {error}")


def check_named_paths(sources: str | Sequence[str] | None, purpose: Purpose) -> None:
    """Refuse a test file that is listed beside training files, or for evaluation the reverse."""
    named = [path for path, split in map(local_path, listed(sources)) if not split and path.exists()]
    refuse_mixed_splits(purpose, named)


def select_rows(
    parts: Sequence[DataSource], purpose: Purpose, columns_left_out: Collection[str], notes: ReadNotes
) -> Iterator[DataSource]:
    """The parts without the rows whose `split` column names the other purpose. Read each before taking the next.

    If that leaves no row, the user pointed at nothing else, and the parts come again with all their rows.
    """
    notes_before = notes.copy()
    has_data = False
    has_skipped = False

    def wanted_records(records: Callable[[], Iterator[Record]], unwanted: tuple[str, ...]) -> Iterator[Record]:
        nonlocal has_data, has_skipped
        for record in records():
            if unwanted and split_of_row(record.fields) in unwanted:
                has_skipped = True
                notes.count(
                    f"Rows skipped since their split column says {' or '.join(unwanted)} (--columns split=- keeps them)"
                )
            else:
                has_data = has_data or not is_blank_record(record.fields)
                yield record

    for part in parts:
        if part.records:
            own_left_out = [plain_name(name) for name, column in part.columns.items() if column == LEAVE_OUT]
            unwanted = unwanted_row_splits(purpose, part.split_spec, [*columns_left_out, *own_left_out])
            yield part._replace(records=partial(wanted_records, part.records, unwanted))
        else:
            has_data = True
            yield part
    if has_skipped and not has_data:
        notes.restore(notes_before)
        yield from parts


def first_local_part(source: str, is_header: Callable[[Sequence[str]], bool], purpose: Purpose) -> DataSource | None:
    """The first file that `find_parts` would give, without hashing any, so its `content_id` identifies nothing.

    None for what is not local, and for a slice of a split, which may begin anywhere.
    """
    path, split = local_path(source)
    if source.startswith("builtin:") or (not path.exists() and _may_be_on_hub(source)):
        return None
    open_file = partial(_open_file, is_header=is_header, decoder=Decoder(), is_hashed=False)
    parts = _source_parts(source, open_file, ReadNotes(), purpose)
    is_slice = split is not None and "[" in split
    return parts[0] if parts and not is_slice else None


def _source_parts(
    source: str, open_file: Callable[..., DataSource], notes: ReadNotes, purpose: Purpose
) -> list[DataSource]:
    if source.startswith("builtin:"):
        text = builtin_text(source)
        return [DataSource(f"text {hashlib.sha256(text.encode()).hexdigest()}", text=lambda: iter([text]))]
    if not source.strip():
        raise UserError("The data path is empty. Give a file, folder, glob or hub data set.")
    path, split = local_path(source)
    if not path.exists() and _may_be_on_hub(source):
        hub = find_on_hub(source)
        spec = hub.split if source.count(":") > 1 else None
        return [DataSource(f"hub {tuple(hub)}", records=partial(read_hub, hub, as_v1=purpose == "v1"), split_spec=spec)]
    files = _find_files(source, path, notes)
    if split:
        parts = _split_parts(source, files, split, partial(open_file, purpose="train"), notes)
        return [part._replace(split_spec=split) for part in parts]
    if purpose == "v1":
        files = list(filter(_has_v1_suffix, files))
    return [open_file(file, notes, purpose=purpose) for file in files_for(purpose, files, notes)]


def _has_v1_suffix(path: Path) -> bool:
    return format_of(path) not in ("xlsx", "arrow") and compression_of(path) in (None, "gzip")


def local_path(source: str) -> tuple[Path, str | None]:
    """The file, folder or glob that `source` would name on this machine, and the SPLIT of `PATH::SPLIT`."""
    source, _ = split_columns(source)
    expanded = os.path.expanduser(source)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    path, _, split = expanded.rpartition("::")
    if path and re.fullmatch(SPLIT_PATTERN, split) and not Path(expanded).exists():
        return Path(path), split
    return Path(expanded), None


def _find_files(source: str, path: Path, notes: ReadNotes) -> list[Path]:
    if path.is_dir():
        return _data_files(source, _files_below(path), notes)
    if path.exists():
        return [path]
    if not re.search(r"[*?\[]", str(path)):
        raise UserError(f"There is no file or folder {source!r}. Check the path; a hub data set is named owner/name.")
    matches = _in_order(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (absolute patterns)
    matches = _without_outputs(matches, path)
    found = [file for match in matches for file in (_files_below(match) if match.is_dir() else [match])]
    return _data_files(source, list(dict.fromkeys(found)), notes)


def _split_parts(
    source: str, files: list[Path], spec: str, open_file: Callable[[Path, ReadNotes], DataSource], notes: ReadNotes
) -> list[DataSource]:
    """A single file is its own `train` split, whatever its name, as in `datasets`."""
    files_in = {name: files_of_split(name, files) for name in split_names(spec)}
    if len(files) == 1 and "train" in files_in:
        files_in["train"] = files
    for name, found in files_in.items():
        if not found:
            raise UserError(
                f"{source} has no file of the split {name!r}. Name the files, or train, validation or test."
            )
    parts_in = {name: [open_file(file, notes) for file in found] for name, found in files_in.items()}
    parts = [part for found in parts_in.values() for part in found]
    if "[" not in spec:
        return parts
    if any(part.text for part in parts):
        raise UserError(f"{source} is plain text, which has no rows to slice. Leave out the brackets.")

    def read_split(name: str) -> Iterator[Record]:
        return (record for part in parts_in[name] if part.records for record in part.records())

    def count_rows(name: str) -> int:
        unreported = ReadNotes()
        again = [open_file(file, unreported) for file in files_in[name]]
        return sum(1 for part in again if part.records for _ in part.records())

    def check_unchanged() -> None:
        for part in parts:
            part.check_unchanged()

    content_id = f"{spec} of {[[part.content_id for part in found] for found in parts_in.values()]}"
    records = partial(read_slices, spec, read_split, count_rows)
    return [DataSource(content_id, records=records, check_unchanged=check_unchanged, name=source)]


def _may_be_on_hub(source: str) -> bool:
    """A name with a data suffix, or inside a folder that exists here, is a mistyped path: no need to ask the hub."""
    path = Path(source.partition(":")[0])
    return bool(HUB_NAME.fullmatch(source)) and not format_of(path) and not path.parent.is_dir()


def _files_below(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        outputs = _outputs_in(Path(parent))
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX")) and name not in outputs]
        files += [Path(parent, name) for name in names if name not in outputs]
    return _in_order(files)


def _in_order(paths: Iterable[Path]) -> list[Path]:
    """The same order on every system. Windows' own ignores case, and would give other samples."""
    return sorted(paths, key=lambda path: path.parts)


def _outputs_in(folder: Path) -> set[str]:
    """The names there that atoll wrote. Read as data, they would make the same command another run."""
    root = cache_root().resolve()
    outputs = written_by_atoll(folder)
    if folder.resolve() == root.parent:
        outputs.add(root.name)
    return outputs


def _without_outputs(matches: list[Path], pattern: Path) -> list[Path]:
    """Drop the matches that atoll wrote, unless the pattern spells out their name, as in `runs/*/samples.jsonl`."""
    outputs_in = cache(_outputs_in)

    def is_output(path: Path) -> bool:
        return path.name not in pattern.parts and path.name in outputs_in(path.parent)

    return [match for match in matches if not any(map(is_output, [match, *match.parents]))]


def _data_files(source: str, found: list[Path], notes: ReadNotes) -> list[Path]:
    # "~$" starts the lock file of an open spreadsheet.
    visible = [file for file in found if not file.name.startswith((".", "~$"))]
    files = [file for file in visible if format_of(file) and not _METADATA_FILE_NAME.fullmatch(file.name.lower())]
    files = _without_arrow_caches(files)
    if not files:
        raise UserError(f"{source!r} has no data files. Their names must end in one of {_KNOWN_SUFFIXES}.")
    notes.count("Files skipped as not data (READMEs, licenses, unknown suffixes)", len(visible) - len(files))
    return files


def _without_arrow_caches(files: list[Path]) -> list[Path]:
    """Where `save_to_disk` listed a data set's shards, other Arrow files are caches of it."""
    shards_in = cache(saved_shards)

    def is_cache(file: Path) -> bool:
        shards = shards_in(file.parent) if format_of(file) == "arrow" else None
        return shards is not None and len(shards) > 0 and file.name not in shards

    return [file for file in files if not is_cache(file)]


def _open_file(
    path: Path,
    notes: ReadNotes,
    purpose: Purpose,
    is_header: Callable[[Sequence[str]], bool],
    decoder: Decoder,
    is_hashed: bool = True,
) -> DataSource:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the data to one first.")
    format = format_of(path)
    if format is None:
        raise UserError(f"The format of {path} is unknown. Unpack or convert it to one of {_KNOWN_SUFFIXES}.")
    check = partial(_check_unchanged, path, path.stat())
    digest = sha256(path) if is_hashed else ""
    part = DataSource(f"{format} {digest}", check_unchanged=check, name=str(path))
    if format == "text":
        return part._replace(text=partial(read_plain, path, is_header))
    if format in ("csv", "tsv"):
        separator = "," if format == "csv" else "\t"
        return part._replace(records=partial(read_table, path, separator, is_header, notes))
    if format == "json":
        return part._replace(records=partial(read_json_rows, path, is_header))
    if format == "xlsx":
        records = partial(read_excel, path, decoder, is_header, notes, purpose)
        return part._replace(content_id=f"{part.content_id} for {purpose}", records=records)
    if format == "arrow":
        return part._replace(records=partial(read_arrow, path, decoder))
    return part._replace(records=partial(read_parquet, path, decoder, as_v1=purpose == "v1"))


def _check_unchanged(path: Path, before: os.stat_result) -> None:
    after = path.stat()
    if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise UserError(f"{path} changed while it was being read. Run again when nothing is writing to it.")
