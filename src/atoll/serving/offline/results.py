"""The file of `generate --out`: a line for each completion as it ends, and all in the prompts' order at the end."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from atoll.core.errors import UserError, describe
from atoll.core.files import write_text
from atoll.core.locks import locked_file

FORMAT = 1
MAX_LINE_BYTES = 64 << 20
"""Enough for a completion of about five million tokens."""
_OPENING = b'{"format":%d,"index":' % FORMAT


class GeneratedOutput(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    index: int
    """The prompt's position in its file, from 0."""
    text: str
    token_ids: list[int]
    finish_reason: str
    key: str
    """A digest of the model, the prompt and the settings."""
    model: str | None = None
    """`--model` as it was given, if it is a hub name."""
    commit: str | None = None
    template_date: date | None = None
    """The date that the chat template printed, if it prints one."""
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class ResultFile:
    def __init__(self, file: BinaryIO | None = None) -> None:
        self.outputs: dict[int, GeneratedOutput] = {}
        self.lines: dict[int, str] = {}
        """As the file has them, with any fields that the user has added."""
        self._file = file

    def add(self, output: GeneratedOutput) -> None:
        self.outputs[output.index] = output
        if self._file:
            with _writing(self._file.name):
                line = msgspec.json.encode(output) + b"\n"
                self.lines[output.index] = line.decode()
                while line:  # Unbuffered, so that closing the file on a full disk does not fail again.
                    line = line[os.write(self._file.fileno(), line) :]

    def in_order(self) -> list[GeneratedOutput]:
        return [self.outputs[index] for index in sorted(self.outputs)]


@contextmanager
def open_results(name: str | None, keys: Sequence[str]) -> Iterator[ResultFile]:
    """With the completions that the file already has. It is refused if it has anything else."""
    if not name:
        yield ResultFile()
        return
    with ExitStack() as stack:
        with _writing(name):
            path = Path(name).expanduser().resolve()
            if path.exists() and not path.is_file():
                raise UserError(f"--out {name} is not a file. Give one, such as completions.jsonl.")
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b"))
            stack.enter_context(locked_file(file))
            results = ResultFile(file)
            _recover(name, file, keys, results)
            file.flush()
        yield results
        with _writing(name):
            file.close()  # Windows replaces no file that is open.
            write_text(path, "".join(results.lines[index] for index in sorted(results.lines)))


def earlier_outputs(name: str | None) -> Iterator[GeneratedOutput]:
    """Those that the file begins with. `open_results` says what is wrong with one that cannot be read."""
    if not name:
        return
    with suppress(OSError, RuntimeError, msgspec.DecodeError, UserError):
        path = Path(name).expanduser()
        if path.is_file():
            with path.open("rb") as file:
                texts = (line.decode("utf-8-sig", "replace").strip() for line in _lines(name, file))
                yield from (msgspec.json.decode(text, type=GeneratedOutput) for text in texts if text)


def _lines(name: str, file: BinaryIO) -> Iterator[bytes]:
    for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), start=1):
        if len(line) > MAX_LINE_BYTES:
            raise UserError(f"{name}, line {number}, is longer than {MAX_LINE_BYTES >> 20} MiB. Give another --out.")
        yield line


@contextmanager
def _writing(name: str) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise UserError(f"Another atoll is writing {name}. Wait for it, or give another --out.") from None
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"Cannot write --out {name}: {describe(error)}. Mend that, and the same command resumes."
        ) from None


def _recover(name: str, file: BinaryIO, keys: Sequence[str], results: ResultFile) -> None:
    line = b"\n"
    file.seek(0)
    for number, line in enumerate(_lines(name, file), start=1):
        text = line.decode("utf-8-sig", "replace").strip()
        if not text:
            continue
        try:
            output = msgspec.json.decode(text, type=GeneratedOutput)
        except (msgspec.DecodeError, RecursionError):
            if line.endswith(b"\n") or not _OPENING.startswith(line[: len(_OPENING)]):
                raise UserError(
                    f"{name}, line {number}, is not a completion that atoll wrote. Give another --out."
                ) from None
            file.truncate(file.tell() - len(line))  # A kill cut it short.
            return
        if output.format != FORMAT:
            raise UserError(f"{name} has format {output.format}, and this atoll reads format {FORMAT}. Upgrade atoll.")
        if not 0 <= output.index < len(keys) or output.key != keys[output.index]:
            raise UserError(f"{name}, line {number}, is for another prompt, model or settings. Give another --out.")
        results.outputs[output.index] = output
        results.lines[output.index] = f"{text}\n"
    if not line.endswith(b"\n"):
        file.write(b"\n")
