"""Structured output: token masks for JSON schemas, computed by llguidance in the processes of `grammar_process.py`.

Nothing here waits for those processes on the caller's thread. Results are futures, and failures are in the results.
"""

import itertools
import json
import socket
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Pipe
from typing import Any

import msgspec
import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from atoll.core.errors import UserError
from atoll.core.values import check_json
from atoll.runtime.child_program import ChildProgram
from atoll.serving.sampling.grammar_process import (
    COMPILE_S,
    LARK_OR_GBNF,
    MASK_S,
    MEMORY_BYTES,
    Advance,
    GrammarConnection,
    GrammarVocabulary,
    MatcherState,
)

MAX_SCHEMA_CHARS = 2_000_000
MAX_REFERENCE_DEPTH = 256
MAX_GRAMMARS = 64
"""How many different grammars may be in use at once. Each has a process."""
_MAX_IDLE = 8
_MAX_COMPILING = 4
_PROGRAM = [sys.executable, "-P", "-m", "atoll.serving.sampling.grammar_process"]
_TOO_COMPLEX = (
    f"it is nested too deeply, or needs more than {COMPILE_S:g} s to compile, {MASK_S:g} s for a token "
    f"or {MEMORY_BYTES >> 20} MiB. Simplify it"
)


def schema_error_message(reason: str) -> str:
    return f"The schema cannot be followed: {reason.rstrip('. ')}."


def token_mask(state: MatcherState) -> Tensor:
    bits = np.unpackbits(np.frombuffer(state.bitmask, np.uint8), bitorder="little")
    return torch.from_numpy(bits.view(bool))


class Grammars:
    """Builds and compiles grammars. Requests with the same schema share one. Any thread may call it."""

    def __init__(self, tokenizer: Any, vocabulary: int, stop_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = max(vocabulary, len(tokenizer))
        self._stop_ids = stop_ids
        self._lock = threading.Lock()
        self._compiled: OrderedDict[str, _CompiledGrammar] = OrderedDict()
        """The least recently used comes first."""
        self._compiling = threading.Semaphore(_MAX_COMPILING)
        self._fork_lock = threading.Lock()
        self._fork_server: _ForkServer | None = None

    def grammar_of(self, schema: dict[str, Any]) -> str:
        """Only the cheap checks happen here. A `GrammarMatcher` shows whether the grammar compiles."""
        check_json(schema, "The schema")
        written = json.dumps(schema, ensure_ascii=False)
        if len(written) > MAX_SCHEMA_CHARS:
            raise UserError(schema_error_message(f"it is longer than {MAX_SCHEMA_CHARS:,} characters"))
        self._refuse_special_tokens(written, "The schema")
        if _reference_depth(schema) > MAX_REFERENCE_DEPTH:
            raise UserError(
                schema_error_message(f"it has a chain of more than {MAX_REFERENCE_DEPTH} references. Shorten that")
            )
        # With free white space, a small model may write nothing else.
        spacing: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        try:
            return LLMatcher.grammar_from_json_schema(written, overrides=spacing)
        except ValueError as error:
            raise UserError(schema_error_message(str(error).partition("\n")[0][:300])) from None

    def grammar_of_choices(self, choices: list[str]) -> str:
        if sum(map(len, choices)) > MAX_SCHEMA_CHARS:
            raise UserError(f"The choices have more than {MAX_SCHEMA_CHARS:,} characters. Give fewer.")
        self._refuse_special_tokens("\0".join(choices), "A choice")
        literals = (json.dumps(choice, ensure_ascii=False) for choice in choices)
        # As a list of grammars, like the other kinds, so that it can become a part of a reply's grammar.
        return json.dumps({"grammars": [{"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(literals)}"}]})

    def grammar_of_regex(self, regex: str) -> str:
        return LLMatcher.grammar_from_regex(regex)

    def grammar_of_source(self, source: str) -> str:
        """Lark or GBNF. The grammar's process converts it, within its time limit."""
        return json.dumps({"grammars": [{LARK_OR_GBNF: source}]})

    def _refuse_special_tokens(self, text: str, what: str) -> None:
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special and token.content in text:
                raise UserError(f"{what} holds {token.content}, which is a special token of this model. Remove it.")

    def matcher(self, grammar: str, output: list[int]) -> "GrammarMatcher | None":
        """A matcher that has read `output`, for the caller to close. None while `MAX_GRAMMARS` others are in use."""
        with self._lock:
            compiled = self._compiled.get(grammar)
            if compiled is None or compiled.is_lost:
                self._evict(keep=_MAX_IDLE if len(self._compiled) < MAX_GRAMMARS else 0)
                if len(self._compiled) >= MAX_GRAMMARS:
                    return None
                compiled = _CompiledGrammar(grammar, self)
                self._compiled[grammar] = compiled
            self._compiled.move_to_end(grammar)
            return GrammarMatcher(compiled, output)

    def start_process(self, grammar: str) -> tuple[GrammarConnection, MatcherState]:
        """It blocks until the grammar is compiled. It raises OSError or EOFError if the process dies over that."""
        with self._compiling:
            connection = self._new_process()
            connection.send_bytes(grammar.encode())
            return connection, msgspec.msgpack.decode(connection.recv_bytes(), type=MatcherState)

    def _new_process(self) -> GrammarConnection:
        if sys.platform != "linux":
            child = ChildProgram(_PROGRAM, stderr=subprocess.DEVNULL)
            _send_vocabulary(child, self._describe_vocabulary())
            return child
        with self._fork_lock:
            if not (self._fork_server and self._fork_server.is_alive):
                self._fork_server = _ForkServer(self._describe_vocabulary())
            return self._fork_server.fork()

    def _evict(self, keep: int) -> None:
        """A process ends once nothing refers to its grammar, since that closes its socket."""
        idle = [grammar for grammar, compiled in self._compiled.items() if not compiled.matchers]
        lost = [grammar for grammar, compiled in self._compiled.items() if compiled.is_lost]
        for grammar in idle[: max(len(idle) - keep, 0)] + lost:
            self._compiled.pop(grammar, None)

    def _describe_vocabulary(self) -> GrammarVocabulary:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise UserError("This model's tokenizer cannot follow a schema, since it has no tokenizer.json.")
        return GrammarVocabulary(self._tokenizer.backend_tokenizer.to_str(), self._vocabulary, self._stop_ids)


class GrammarMatcher:
    """One sequence's position in a grammar."""

    def __init__(self, compiled: "_CompiledGrammar", output: list[int]) -> None:
        self._compiled = compiled
        self._number = compiled.open()
        self.close = weakref.finalize(self, compiled.close, self._number)
        self.state = compiled.advance(self._number, output) if output else compiled.first_state

    def advance(self, tokens: list[int]) -> None:
        self.state = self._compiled.advance(self._number, tokens)


class _CompiledGrammar:
    """A grammar's process, and the thread that talks to it."""

    def __init__(self, grammar: str, grammars: Grammars) -> None:
        self.is_lost = False
        self.matchers: set[int] = set()
        self._numbers = itertools.count()
        self._closed: deque[int] = deque()
        self._connection: GrammarConnection | None = None
        self._thread = ThreadPoolExecutor(1, "atoll-grammar")
        self.first_state = self._thread.submit(self._compile, grammar, grammars)

    def open(self) -> int:
        number = next(self._numbers)
        self.matchers.add(number)
        return number

    def close(self, number: int) -> None:
        self.matchers.discard(number)
        self._closed.append(number)

    def advance(self, number: int, tokens: list[int]) -> Future[MatcherState]:
        return self._thread.submit(self._advance, number, tokens)

    def _compile(self, grammar: str, grammars: Grammars) -> MatcherState:
        try:
            self._connection, state = grammars.start_process(grammar)
        except UserError as error:
            return self._lose(str(error))
        except (OSError, EOFError):
            return self._lose(_TOO_COMPLEX)
        return state

    def _advance(self, number: int, tokens: list[int]) -> MatcherState:
        if not self._connection:
            return self.first_state.result()
        if number not in self.matchers:
            return MatcherState(error="the request was cancelled")
        closed = [self._closed.popleft() for _ in range(len(self._closed))]
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(Advance(number, tokens, closed)))
            return msgspec.msgpack.decode(self._connection.recv_bytes(), type=MatcherState)
        except (OSError, EOFError):
            return self._lose(_TOO_COMPLEX)

    def _lose(self, reason: str) -> MatcherState:
        self.is_lost = True
        return MatcherState(error=reason)


class _ForkServer:
    """It exits when its socket closes, however this process ends."""

    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._control, control = socket.socketpair()
        setup, its_setup = Pipe()
        with control, its_setup:
            # In a session of its own it hears no Ctrl-C, so it lasts while the server drains.
            self._process = subprocess.Popen(
                _PROGRAM,
                stdin=control.fileno(),
                stdout=its_setup.fileno(),
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        weakref.finalize(self, _stop, self._control, self._process)
        with setup:
            _send_vocabulary(setup, vocabulary)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> GrammarConnection:
        ours, theirs = Pipe()
        with theirs:
            socket.send_fds(self._control, [b"g"], [theirs.fileno()])
        return ours


def _send_vocabulary(connection: GrammarConnection, vocabulary: GrammarVocabulary) -> None:
    connection.send_bytes(msgspec.msgpack.encode(vocabulary))
    if problem := connection.recv_bytes().decode():
        raise UserError(f"llguidance cannot read this model's tokenizer: {problem}")


def _stop(control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    control.close()
    process.kill()
    process.wait()


def _reference_depth(schema: dict[str, Any]) -> int:
    """How many local `$ref`s lie on the shortest way to the furthest definition. Recursion adds nothing."""
    seen: set[int] = set()
    level: list[tuple[Any, Any]] = [(schema, schema)]
    depth = -1
    while level:
        depth += 1
        targets = []
        while level:
            node, root = level.pop()
            if not isinstance(node, dict | list) or id(node) in seen:
                continue
            seen.add(id(node))
            if isinstance(node, list):
                level += [(item, root) for item in node]
                continue
            if isinstance(node.get("$id"), str):
                root = node
            level += [(value, root) for key, value in node.items() if key not in ("$defs", "definitions")]
            if isinstance(node.get("$ref"), str):
                targets.append((_resolve(node["$ref"], root), root))
        level = targets
    return depth


def _resolve(reference: str, root: Any) -> Any:
    node = root
    for key in reference.partition("#")[2].split("/")[1:]:
        node = node.get(key) if isinstance(node, dict) else None
    return node
