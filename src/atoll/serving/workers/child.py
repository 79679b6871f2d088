"""The program of a worker that `--layout` starts."""

import json
import os
import threading
from pathlib import Path
from typing import Any

from atoll.config.options import make
from atoll.config.serve import EngineConfig
from atoll.core.errors import AtollError, UserError
from atoll.core.imports import preload
from atoll.core.output import send_output_to_stderr
from atoll.core.signals import ignore_signals


def main() -> None:
    # Signals are the parent's business: it needs its workers while it drains.
    ignore_signals()
    pipe, reports = open(0, "rb", buffering=0, closefd=False), os.dup(1)  # noqa: SIM115
    send_output_to_stderr()
    orders = json.loads(pipe.readline() or os._exit(1))
    threading.Thread(target=lambda: (pipe.read(), os._exit(1)), daemon=True).start()
    preload("atoll.serving.workers.worker")

    from atoll.serving.replica import ReplicaPosition
    from atoll.serving.workers.worker import LeaderAddress, ServingWorker

    def tell(**report: Any) -> None:
        os.write(reports, json.dumps(report).encode() + b"\n")

    config = make(EngineConfig, orders["config"])
    place = ReplicaPosition(*orders["place"])
    worker = ServingWorker(
        config, LeaderAddress(orders["address"], orders["secret"]), place, lambda _: None, Path(orders["folder"])
    )
    worker.name, worker.on_ready = f"island-{orders['number']}", lambda: tell(ready=True)
    try:
        worker.work(orders["number"])
    except AtollError as error:
        tell(error=str(error), is_mistake=isinstance(error, UserError))
    os._exit(1)


if __name__ == "__main__":
    main()
