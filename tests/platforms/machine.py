"""A process that imitates another system, and runs one `atoll` command after another."""

import gc
import importlib
import json
import multiprocessing
import os
import pkgutil
import shutil
import sys
import traceback
from functools import partial
from pathlib import Path

from platforms.imitation import SETTINGS, imitate
from processes import Process, as_flags

_HERE = Path(__file__).parent
_TIMEOUT_S = 200


class ImitatedMachine:
    def __init__(self, system, folder):
        self.system = system
        self.folder = folder
        path = [_HERE / "site", _HERE.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {SETTINGS: f"{system} {folder}", "PYTHONPATH": os.pathsep.join(map(str, path))}
        if system == "win32":
            environment |= {"HOME": str(folder), "ATOLL_CACHE": str(folder / "cache")}
        elif shutil.which("clang"):
            environment["CC"] = "clang"
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = Process([], folder / "log", [partial(_answer_calls, system, folder, theirs)], environment)
        self._seen_output = 0
        self._seen_errors = 0
        self._is_busy = False

    @property
    def output(self):
        """Of the latest call."""
        return self.process.output[self._seen_output :]

    @property
    def errors(self):
        return self.process.errors[self._seen_errors :]

    def call(self, function, *arguments):
        """`function` must be one that the other process can import."""
        self._send(function, arguments)
        return self._receive()

    def start(self, *arguments, is_offloaded=False, **options):
        command = [*map(str, arguments), "--json", *as_flags(options)]
        self._send(_run_offloaded if is_offloaded else _run, [command])

    def wait(self, code=0):
        assert self._receive() == code, self.errors
        assert "Traceback" not in self.errors, self.errors

    def run(self, *arguments, **options):
        """What the command prints with --json."""
        self.start(*arguments, **options)
        self.wait()
        return json.loads(self.output)

    def refusal(self, *arguments, **options):
        self.start(*arguments, **options)
        self.wait(2)
        return self.errors

    def end(self):
        self.process.process.kill()
        self.process.process.join()

    def _send(self, function, arguments):
        if self._is_busy:  # A test has failed before it waited.
            self._receive()
        self._is_busy = True
        if self.process.log.with_suffix(".err").exists():
            self._seen_output = len(self.process.output)
            self._seen_errors = len(self.process.errors)
        self._connection.send((function, arguments))

    def _receive(self):
        assert self._connection.poll(_TIMEOUT_S), self.errors
        result, failure = self._connection.recv()
        self._is_busy = False
        assert not failure, failure
        return result


def _answer_calls(system, folder, connection):
    # The fork server has imported atoll for Linux.
    for name in [name for name in sys.modules if name.partition(".")[0] == "atoll"]:
        del sys.modules[name]
    imitate(system, folder)
    if system == "darwin":
        sys.modules["torch"].backends.mkldnn.is_available = lambda: False
    while True:
        function, arguments = connection.recv()
        if system == "win32":
            sys.stdout.reconfigure(encoding="cp1252")
        try:
            reply = function(*arguments), None
        except BaseException:
            reply = None, traceback.format_exc()
        sys.stdout.flush()
        gc.collect()  # A real command's files are closed when its process ends.
        connection.send(reply)


def _run(arguments):
    from atoll.cli import main

    sys.argv = ["atoll", *arguments]
    try:
        main()
    except SystemExit as exit:
        return exit.code


def _run_offloaded(arguments):
    import pytest
    import tiers

    with pytest.MonkeyPatch.context() as patch:
        tiers.force(patch.setattr)
        return _run(arguments)


def import_all_modules():
    """Returns their names. Those that need Triton are left out, since atoll does without it."""
    imported = []
    for module in pkgutil.walk_packages(importlib.import_module("atoll").__path__, "atoll."):
        try:
            if not module.name.endswith("__main__"):
                imported.append(importlib.import_module(module.name).__name__)
        except ModuleNotFoundError as error:
            if error.name != "triton":
                raise
    return imported


def run_as_atoll(source):
    """Runs code as if it were in one of atoll's modules, and returns its `result`, or the name of its exception."""
    namespace = {"__package__": "atoll"}
    try:
        exec(source, namespace)
    except Exception as error:
        return type(error).__name__
    return namespace.get("result")
