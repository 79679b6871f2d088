"""Runs a library that decodes records in a child process, under a memory limit.

A few bytes of Parquet can stand for gigabytes, through compression, dictionaries, run lengths or shared prefixes, and
the libraries expand them before atoll sees a row. In the child, the allocation fails instead, and a crash in native
code ends only the child.
"""

import datetime
import decimal
import importlib
import os
import pickle
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import psutil

from atoll.core.errors import UserError
from atoll.core.records import MAX_RECORD_CHARS, MAX_RECORD_VALUES, Record, too_large, too_many_values
from atoll.runtime.child_program import ChildProgram, connect_to_parent

if sys.platform == "linux":
    import resource

BASE_MEMORY_BYTES = 512_000_000
WRITTEN_NULL = object()
"""In a decoded record, a null that is to stay in its object."""
_MESSAGE_RECORDS = 256
_MESSAGE_CHARS = 1 << 20
_SCALARS = (int, float, type(None), datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)
# With -P, a file or folder named `datasets` in the working folder does not hide the library.
_PROGRAM = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
# Thread stacks and the address space that Arrow's own allocator reserves would count against the limit.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "USE_TORCH": "0",
}


class DecodeRequest(NamedTuple):
    name: str
    """The name of the file or data set, for messages."""
    library: str
    """The module that decodes. It is imported before the memory limit is set."""
    decode: Callable[[], Iterator[Record]]
    memory_bytes: int


def memory_allowed(file_bytes: int, max_expansion: int) -> int:
    return BASE_MEMORY_BYTES + max_expansion * file_bytes


class Media:
    """Takes the place of a decoded image, sound or video, which atoll does not read."""


class Decoder:
    """Decodes one file at a time in a child process. It starts on first use, and ends with this object."""

    def __init__(self) -> None:
        self._child: ChildProgram | None = None

    def records(self, request: DecodeRequest) -> Iterator[Record]:
        child = self._child or ChildProgram(_PROGRAM, env=os.environ | _ENVIRONMENT)
        self._child = child
        reply = []
        count = 0
        try:
            child.send_bytes(pickle.dumps(request))
            reply = pickle.loads(child.recv_bytes())
            while isinstance(reply, list):
                count += len(reply)
                yield from reply
                reply = pickle.loads(child.recv_bytes())
        except (EOFError, OSError):
            raise UserError(
                f"{request.name} cannot be read{_after_row(count)}: {request.library} stopped without an answer. "
                "The data is damaged, or a record is too large for the memory."
            ) from None
        finally:
            if isinstance(reply, list):  # The child has died, or is in the middle of the file.
                self._child = None
                child.stop()
        if isinstance(reply, MemoryError):
            raise UserError(
                f"{request.name} expands to more than {request.memory_bytes // 10**6:,} MB at once{_after_row(count)}. "
                f"Keep each record below {MAX_RECORD_CHARS:,} characters, and write smaller pages and row groups."
            )
        if reply is not None:
            raise reply


def _after_row(count: int) -> str:
    return f" after row {count}" if count else ""


def serve() -> None:
    """The child's main loop. It answers each request with lists of records, and then with None or an exception."""
    parent = connect_to_parent()
    try:
        while True:
            for reply in _replies(pickle.loads(parent.recv_bytes())):
                parent.send_bytes(pickle.dumps(reply))
    finally:
        os._exit(0)  # The parent has gone. Arrow's threads can hang an orderly exit.


def _replies(request: DecodeRequest) -> Iterator[list[Record] | Exception | None]:
    pending: list[Record] = []
    pending_chars = 0
    outcome: Exception | None = None
    try:
        importlib.import_module(request.library)
        with _memory_limit(request.memory_bytes):
            for place, fields in request.decode():
                cleaner = _RecordCleaner(place)
                pending.append(Record(place, {name: cleaner.clean(value) for name, value in fields.items()}))
                pending_chars += cleaner.chars + cleaner.binary_bytes + cleaner.values
                if len(pending) >= _MESSAGE_RECORDS or pending_chars >= _MESSAGE_CHARS:
                    yield pending
                    pending = []
                    pending_chars = 0
    except UserError as error:
        outcome = UserError(str(error))
    except MemoryError:
        outcome = MemoryError()
    except Exception:
        outcome = RuntimeError(f"Decoding {request.name} failed:\n{traceback.format_exc()}")
    yield pending
    yield outcome


@contextmanager
def _memory_limit(more_bytes: int) -> Iterator[None]:
    """Only Linux counts mapped memory against this limit."""
    with ExitStack() as stack:
        if sys.platform == "linux":
            inherited, hard = resource.getrlimit(resource.RLIMIT_DATA)
            limit = psutil.Process().memory_info().data + more_bytes
            if inherited == resource.RLIM_INFINITY or limit < inherited:
                stack.callback(resource.setrlimit, resource.RLIMIT_DATA, (inherited, hard))
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
        yield


class _RecordCleaner:
    """Copies the values of one record, and refuses it as soon as it is too large."""

    def __init__(self, place: str) -> None:
        self.chars = 0
        self.binary_bytes = 0
        self.values = 0
        self._place = place

    def clean(self, value: Any) -> Any:
        if isinstance(value, str):
            self.chars += len(value)
            if self.chars > MAX_RECORD_CHARS:
                raise too_large(self._place)
            return value
        if value is WRITTEN_NULL:
            return None
        if isinstance(value, bytes):
            self.binary_bytes += len(value)
            return value
        if not isinstance(value, (dict, list)):
            return value if isinstance(value, _SCALARS) else Media()
        self.values += len(value)
        if self.values > MAX_RECORD_VALUES:
            raise too_many_values(self._place)
        if isinstance(value, list):
            return [self.clean(item) for item in value]
        # Arrow gives each object the keys of all its neighbors, filled with nulls. Those are taken out again.
        return {key: self.clean(item) for key, item in value.items() if item is not None}
