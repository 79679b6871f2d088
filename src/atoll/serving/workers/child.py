"""The program of a serving worker that `--layout` starts. `children.py` is the parent's side."""

import os
from pathlib import Path

from atoll.config.options import make
from atoll.config.serve import EngineConfig
from atoll.core.errors import AtollError
from atoll.core.imports import preload
from atoll.core.signals import ignore_signals
from atoll.runtime.parent_pipe import ParentPipe


def main() -> None:
    ignore_signals()  # The parent handles them, and needs its workers while it drains.
    pipe = ParentPipe()
    preload("atoll.serving.workers.worker")

    from atoll.serving.replica import ReplicaPosition
    from atoll.serving.workers.worker import LeaderAddress, ServingWorker

    start_message = pipe.start_message
    config = make(EngineConfig, start_message["config"])
    leader = LeaderAddress(start_message["address"], start_message["secret"])
    index, count, gpu_bytes = start_message["place"]
    position = ReplicaPosition(index, count, tuple(gpu_bytes))
    number = start_message["number"]
    worker = ServingWorker(config, leader, position, lambda _: None, Path(start_message["folder"]))
    worker.name = f"island-{number}"
    worker.on_ready = lambda: pipe.send(ready=True)
    try:
        worker.work(number)
    except AtollError as error:
        pipe.send_error(error)
    os._exit(1)


if __name__ == "__main__":
    main()
