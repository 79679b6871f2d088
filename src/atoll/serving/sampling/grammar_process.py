"""The program that runs llguidance, apart from the server.

A schema is a program that a client wrote. llguidance can overflow its stack on one, or take minutes and gigabytes, and
no thread can be stopped or limited. So this process builds the tokenizer once, and forks a child for each grammar.
It imports no torch, which keeps it small. Where forking is missing or unsafe, as on Windows and macOS, the server
starts this program anew for each grammar.
"""

import faulthandler
import json
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Protocol

import msgspec
import psutil
from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from atoll.runtime.child_program import connect_to_parent

if sys.platform != "win32":
    import resource

LARK_OR_GBNF = "lark_or_gbnf_grammar"
"""Our own key among llguidance's `grammars`."""
COMPILE_S = 5.0
MASK_S = 2.0
"""Both are CPU time, so a busy machine refuses no more schemas than an idle one. On Windows they are clock time."""
MEMORY_BYTES = 512 << 20
_NICENESS = 5


class GrammarConnection(Protocol):
    def send_bytes(self, message: bytes, /) -> None: ...

    def recv_bytes(self) -> bytes: ...


class GrammarVocabulary(msgspec.Struct):
    tokenizer_json: str
    size: int
    stop_ids: list[int]

    def build(self) -> LLTokenizer:
        """It takes up to a second."""
        settings = json.loads(self.tokenizer_json) | {"padding": None, "truncation": None}
        return LLTokenizer(json.dumps(settings), n_vocab=self.size, eos_token=self.stop_ids)


class Advance(msgspec.Struct, array_like=True):
    """Feeds tokens to a matcher. A number that is new starts at the grammar's beginning."""

    matcher: int
    tokens: list[int]
    closed: list[int]
    """Matchers that are no longer needed."""


class MatcherState(msgspec.Struct, array_like=True):
    bitmask: bytes = b""
    """A bit for each token that may come next."""
    is_complete: bool = False
    error: str = ""


def main() -> None:
    if sys.platform != "win32":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.nice(_NICENESS)
    if sys.platform == "linux":
        _fork_for_each_grammar()
    else:
        parent = connect_to_parent()
        _serve(parent, _receive_tokenizer(parent))


def _receive_tokenizer(connection: GrammarConnection) -> LLTokenizer:
    """It replies with nothing, or else with what is wrong, and then exits."""
    try:
        tokenizer = msgspec.msgpack.decode(connection.recv_bytes(), type=GrammarVocabulary).build()
    except (ValueError, TypeError) as error:
        connection.send_bytes(str(error).encode())
        sys.exit()
    connection.send_bytes(b"")
    return tokenizer


def _fork_for_each_grammar() -> None:
    """Standard input is a socket on which each grammar's own socket arrives. Standard output brings the vocabulary."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the children.
    control = socket.socket(fileno=0)
    with Connection(os.dup(1)) as setup:
        tokenizer = _receive_tokenizer(setup)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with suppress(OSError):  # If no process can be had, that grammar's socket closes.
            if os.fork() == 0:
                try:
                    control.close()
                    _serve(Connection(descriptors[0]), tokenizer)
                finally:
                    os._exit(0)
        os.close(descriptors[0])


def _serve(connection: GrammarConnection, tokenizer: LLTokenizer) -> None:
    """Until the server closes the socket, however that comes about."""
    _limit_memory()
    grammar = connection.recv_bytes().decode()
    with _cpu_limit(COMPILE_S):
        try:
            grammar = _in_lark(grammar)
        except Exception as error:  # The converter raises plain exceptions.
            connection.send_bytes(msgspec.msgpack.encode(MatcherState(error=f"it is no GBNF: {error}"[:300])))
            return
        start = LLMatcher(tokenizer, grammar, log_level=0)
        state = _state_of(start)
    matchers: dict[int, LLMatcher] = {}
    while True:
        connection.send_bytes(msgspec.msgpack.encode(state))
        command = msgspec.msgpack.decode(connection.recv_bytes(), type=Advance)
        for number in command.closed:
            matchers.pop(number, None)
        with _cpu_limit(MASK_S if len(command.tokens) == 1 else COMPILE_S):
            if command.matcher not in matchers:
                matchers[command.matcher] = start.deep_copy()
            matchers[command.matcher].consume_tokens(command.tokens)
            state = _state_of(matchers[command.matcher])


def _in_lark(grammar: str) -> str:
    if f'"{LARK_OR_GBNF}"' not in grammar:
        return grammar
    whole = json.loads(grammar)
    for part in whole["grammars"]:
        if LARK_OR_GBNF in part:
            part["lark_grammar"] = any_to_lark(part.pop(LARK_OR_GBNF))
    return json.dumps(whole)


def _state_of(matcher: LLMatcher) -> MatcherState:
    # Computing a mask may stop the matcher too, and then the model still has its end token to write.
    is_complete = matcher.is_stopped()
    bitmask = b"" if is_complete else matcher.compute_bitmask()
    if matcher.is_error():
        return MatcherState(error=matcher.get_error().partition("\n")[0][:300] or "llguidance gave no reason")
    return MatcherState(bitmask, is_complete)


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """SIGPROF ends the process, in native code too. So does faulthandler's thread, which needs no GIL."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        yield
        signal.setitimer(signal.ITIMER_PROF, 0)


def _limit_memory() -> None:
    if sys.platform == "linux":  # macOS does not enforce the limit.
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = psutil.Process().memory_info().data + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))


if __name__ == "__main__":
    main()
