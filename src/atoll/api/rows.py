"""Data that the caller has in memory: lists, `datasets` objects and DataFrames.

Each is written to a file in the cache that is named by its content. From there on it is read like any other file, so
it gives the same tokens, other processes can read it, and a run's stored config still names its data. Only its owner
can read it, and it outlives the call only if something will read it later.
"""

import glob
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from datetime import date, time
from decimal import Decimal
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from atoll.core.errors import UserError, describe
from atoll.core.files import cache_dir, flush, retry_while_in_use, scratch_folder, sha256
from atoll.core.progress import ProgressDisplay
from atoll.data.readers.files import format_of
from atoll.data.readers.hub import HUB_NAME
from atoll.data.sources import local_path

_BATCH_ROWS = 1000
_MAX_NAME_CHARS = 4096
_STRINGS_EXAMINED = 100
_MAX_MISTYPED_NAMES = 16
_SPLITS = {"train": ("train",), "eval": ("validation", "valid", "dev", "val", "test", "eval")}


class RowFiles:
    """The files that one call has written, and what the caller knows them as."""

    def __init__(self, text_column: str, purpose: str, keeps_files: bool) -> None:
        """A string is a row's `text_column`. `purpose` is train or eval, for `data` that has splits."""
        self._text_column = text_column
        self._purpose = purpose
        self._keeps_files = keeps_files
        self._labels: dict[str, str] = {}
        self._stack = ExitStack()

    def close(self) -> None:
        """Removes the files, unless it `keeps_files`."""
        self._stack.close()

    def sources(self, value: Any, option: str) -> Any:
        """The value of an option that takes one source or a mix, with a file in place of each that is in memory."""
        if not _is_mix(value):
            return self._source(value, option, option)
        paths = [self._source(item, option, f"{option}[{index}]") for index, item in enumerate(value)]
        for path in paths:
            if path in self._labels:  # The run's messages name each source of a mix by its file.
                ProgressDisplay().say(f"{self._labels[path]} is stored as {path}.")
        return paths

    def prompts(self, value: Any) -> Any:
        if isinstance(value, str) and value and not _names_source(value):
            value = [value]
        return self._source(value, "prompts", "prompts")

    def in_callers_terms(self, message: str) -> str:
        """With `data[2]` in place of a file and a line that the caller has never seen."""
        for path, label in self._labels.items():
            place = rf"{re.escape(path)}(?:, (?:line|row) (\d+))?"
            message = re.sub(place, partial(_place_in_memory, label), message)
        return message

    def with_callers_places(self, result: Any) -> Any:
        """A copy of a verb's result, in which each `place` is in the caller's terms."""
        if isinstance(result, list):
            return list(map(self.with_callers_places, result))
        if not isinstance(result, dict):
            return result
        copied = {key: self.with_callers_places(value) for key, value in result.items()}
        if isinstance(copied.get("place"), str):
            copied["place"] = self.in_callers_terms(copied["place"])
        return copied

    def _source(self, value: Any, option: str, label: str) -> Any:
        if value is None or isinstance(value, str | os.PathLike):
            return value
        if _is_instance(value, "datasets", "DatasetDict"):
            split = _choose_split(list(value), "eval" if option == "eval_data" else self._purpose, label)
            return self._source(value[split], option, f"{label}[{split!r}]")
        if not isinstance(value, Collection) and not _is_table(value):
            raise UserError(
                f"{label} cannot be a {type(value).__name__}. Give a path, a list, a datasets.Dataset or a DataFrame. "
                "Make a list of what is streamed, as in list(dataset.take(10_000))."
            )
        if isinstance(value, Mapping):
            raise UserError(
                f"{label} cannot be a dict. Put one row in a list, or make a table of columns with "
                "datasets.Dataset.from_dict."
            )
        if not len(value):
            raise UserError(f"{label} has no rows.")
        path = self._write(value, label)
        self._labels[path] = label
        return path

    def _write(self, value: Any, label: str) -> str:
        rows: Iterable[Any]
        if _is_instance(value, "pandas", "DataFrame"):
            rows = _data_frame_rows(value, label)
        elif _is_instance(value, "datasets", "Dataset") and value.format["type"] == "custom":
            rows = value  # Its transform is applied only to rows that are taken out.
        elif _is_table(value):
            return self._store(partial(_write_arrow, value), ".arrow", label)
        elif _is_conversation(value):
            rows = [value]
        else:
            rows = value
            if self._text_column == "text" and len(value) <= _MAX_MISTYPED_NAMES and _has_only_strings(value):
                ProgressDisplay().say(f"The strings in {label} name no files, so each is taken as a text.")
        return self._store(partial(self._write_json, rows, label), ".jsonl", label)

    def _store(self, write: Callable[[BinaryIO], None], suffix: str, label: str) -> str:
        folder = cache_dir("rows").absolute()
        try:
            scratch = self._stack.enter_context(scratch_folder(folder))
            written = scratch / "rows"
            written.touch(mode=0o600)
            with written.open("wb") as file:
                write(file)
            digest = sha256(written)
            path = (folder if self._keeps_files else scratch) / f"python-{digest[:24]}{suffix}"
            # Another run may be reading it, and would take a new modification time for a change.
            if path.exists() and sha256(path) == digest:
                written.unlink()
            else:
                flush(written)
                retry_while_in_use(written.replace, path)
        except OSError as error:
            raise UserError(
                f"Cannot write {label} to {folder}: {describe(error)}. Make room, or set ATOLL_CACHE to another folder."
            ) from None
        return str(path)

    def _write_json(self, rows: Iterable[Any], label: str, file: BinaryIO) -> None:
        encoder = json.JSONEncoder(ensure_ascii=False, default=_as_json_value)
        for index, row in enumerate(rows):
            try:
                line = encoder.encode(self._fields(row))
            except (TypeError, ValueError, RecursionError) as error:
                raise UserError(f"{label}[{index}] cannot be read: {describe(error)}.") from None
            # Half of a character becomes its JSON escape, which the reader then refuses as in any file.
            file.write(f"{line}\n".encode(errors="backslashreplace"))

    def _fields(self, row: Any) -> Mapping[str, Any]:
        if isinstance(row, Mapping):
            return row
        if isinstance(row, str):
            return {self._text_column: row}
        if _is_conversation(row):
            return {"messages": list(row)}
        raise TypeError(f"a row is a dict, a string or a list of messages, and this is a {type(row).__name__}")


def _place_in_memory(label: str, match: re.Match[str]) -> str:
    return f"{label}[{int(match[1]) - 1}]" if match[1] else label


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """Without importing the module: if it has not been imported, nothing is of its class."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name))


def _is_table(value: Any) -> bool:
    """pyarrow's and polars' tables have Arrow's stream interface. So have their single columns, which are lists."""
    is_arrow = hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")
    return is_arrow or _is_instance(value, "datasets", "Dataset") or _is_instance(value, "pandas", "DataFrame")


def _is_conversation(value: Any) -> bool:
    if isinstance(value, str | Mapping) or not isinstance(value, Collection) or _is_table(value) or not len(value):
        return False
    return all(isinstance(turn, Mapping) and _is_turn(turn) for turn in value)


def _is_turn(fields: Mapping[str, Any]) -> bool:
    return ("role" in fields and ("content" in fields or "tool_calls" in fields)) or fields.keys() >= {"from", "value"}


def _has_only_strings(items: Iterable[Any]) -> bool:
    return all(isinstance(item, str) for item in items)


def _is_mix(value: Any) -> bool:
    """Whether a list holds sources, and not rows. If it may be either, it holds sources, so a mistyped path fails."""
    if not isinstance(value, list | tuple):
        return False
    items = list(islice(value, _STRINGS_EXAMINED))
    if any(map(_is_source_object, items)):
        return True
    strings = [item for item in items if isinstance(item, str)]
    if 2 * sum(map(_names_source, strings)) >= len(strings) > 0:
        return True
    are_words = all(re.fullmatch(r"[!-~]*", string) for string in strings)
    return are_words and len(strings) == len(value) <= _MAX_MISTYPED_NAMES


def _is_source_object(item: Any) -> bool:
    if isinstance(item, os.PathLike) or _is_table(item) or _is_instance(item, "datasets", "DatasetDict"):
        return True
    if isinstance(item, str | Mapping) or not isinstance(item, Collection):
        return False
    return bool(len(item)) and not _is_conversation(item)


def _names_source(text: str) -> bool:
    """Whether it names data that exists, or is written as such a name is."""
    if not text or len(text) > _MAX_NAME_CHARS or "\n" in text or "\0" in text:
        return False
    name = text.partition("::")[0]
    if text.startswith(("builtin:", "/", "./", "../", "~/")) or HUB_NAME.fullmatch(name) or format_of(Path(name)):
        return True
    path = str(local_path(text)[0]) if len(name) < len(text) else name
    return os.path.exists(path) or any(glob.iglob(path))  # noqa: PTH110, PTH207 (they take any text)


def _choose_split(names: list[str], purpose: str, label: str) -> str:
    split = names[0] if len(names) == 1 else next((name for name in _SPLITS[purpose] if name in names), None)
    if split is None:
        listed = ", ".join(map(str, names)) or "none"
        raise UserError(f"{label} has no {_SPLITS[purpose][0]} split. Give one of its splits: {listed}.")
    return split


def _data_frame_rows(frame: Any, label: str) -> Iterator[dict[Any, Any]]:
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise UserError(f"{label} has two columns named {repeated!r}. Rename or drop one.")
    for start in range(0, len(frame), _BATCH_ROWS):
        yield from frame.iloc[start : start + _BATCH_ROWS].to_dict("records")


def _as_json_value(value: Any) -> Any:
    pandas = sys.modules.get("pandas")
    if pandas and (value is pandas.NA or value is pandas.NaT):
        return None
    if hasattr(value, "tolist"):  # Arrays and scalars of numpy and torch.
        return value.tolist()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}, which is neither text nor a number. Remove that column")


def _write_arrow(table: Any, file: BinaryIO) -> None:
    """As Arrow, and not as JSON, since only its schema tells a missing argument of a tool call from a null one."""
    import pyarrow as pa

    if _is_instance(table, "datasets", "Dataset"):
        columns = None if table.format["output_all_columns"] else table.format["columns"]
        # Unlike its `data`, this follows the indices that `select`, `shuffle` and `filter` leave.
        pieces = iter(table.with_format("arrow", columns).iter(_BATCH_ROWS))
    else:
        pieces = iter([pa.table(table)])
    first = next(pieces)
    # The metadata holds a fingerprint, which differs between two data sets with the same rows.
    with pa.ipc.new_stream(file, first.schema.remove_metadata()) as writer:
        writer.write_table(first.combine_chunks(), _BATCH_ROWS)
        for piece in pieces:
            writer.write_table(piece.combine_chunks())
