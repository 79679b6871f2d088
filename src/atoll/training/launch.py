"""The other islands of `--islands`, as child processes. Each lives only as long as its parent's pipe is open."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import IO, Any, Self

from atoll.core.errors import AtollError, PeerLost, Stopped
from atoll.training.config import TrainConfig
from atoll.training.folder import RunFolder

_LAST_SAVE_S = 120.0


class LocalIslands:
    def __init__(self) -> None:
        self._children: list[tuple[subprocess.Popen[bytes], IO[bytes]]] = []
        self._assigned = self._beside_first = False

    def __enter__(self) -> Self:
        return self

    def start(self, count: int) -> None:
        """They import torch while this process prepares the job."""
        for _ in range(count):
            output = tempfile.TemporaryFile()  # noqa: SIM115 (closed in __exit__)
            # In a session of its own, so that Ctrl-C reaches this process alone, which stops all at one step.
            # -P keeps the working folder off the import path, as it is for the command itself.
            command = [sys.executable, "-P", "-m", "atoll.training.child"]
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
            self._children.append((process, output))

    def assign(
        self, config: TrainConfig, folder: RunFolder, address: str, token: str | None, beside_first: bool
    ) -> None:
        self._assigned, self._beside_first = True, beside_first
        for index, (process, _) in enumerate(self._children, 1):
            order = {"config": dataclasses.asdict(config), "folder": str(folder.path), "index": index}
            order |= {"address": address, "token": token, "beside_first": beside_first}
            assert process.stdin
            with suppress(BrokenPipeError):  # `check` reports it.
                process.stdin.write(json.dumps(order).encode() + b"\n")
                process.stdin.flush()

    def dismiss(self) -> None:
        """There is nothing for them to do, so leaving need not wait for them."""
        self._assigned = False

    def check(self) -> None:
        for index, (process, output) in enumerate(self._children, 1):
            if process.poll() is not None:
                output.seek(0)
                last_words = output.read().decode(errors="replace").strip()[-2000:]
                raise AtollError(f"Local island {index} exited with status {process.returncode}. {last_words}")

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        orderly = self._assigned and (error is None or isinstance(error, Stopped | PeerLost))
        if isinstance(error, Stopped) and not self._beside_first:
            # The run goes on elsewhere, so nobody else tells them to leave.
            for process, _ in self._children:
                process.terminate()
        for process, output in self._children:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_LAST_SAVE_S if orderly else 0)
            process.kill()
            with suppress(BrokenPipeError):
                process.communicate()
            output.close()
