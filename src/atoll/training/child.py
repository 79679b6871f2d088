"""The program of an island that `--islands` starts. Its orders come as one line on standard input."""

import dataclasses
import json
import os
import queue
import sys
import threading
from contextlib import ExitStack
from typing import Any

from atoll.core.errors import AtollError


def _watch_parent(orders: "queue.Queue[bytes]") -> None:
    # Unbuffered, since a daemon thread must hold no lock of sys.stdin when the interpreter exits.
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        while line := pipe.readline():
            orders.put(line)
    os._exit(1)


def _obey(get_order: Any) -> None:
    from atoll.core.device import pick_device, use_threads
    from atoll.net.guest import Guest
    from atoll.training.config import TrainConfig, make
    from atoll.training.folder import RunFolder
    from atoll.training.job import prepare_job
    from atoll.training.join import join, join_beside_first
    from atoll.training.journal import Journal
    from atoll.training.progress import Display

    order = json.loads(get_order())
    config, index, parent = make(TrainConfig, order["config"]), order["index"], RunFolder(order["folder"])
    threads, device = use_threads(config.threads, config.islands), pick_device(index)
    folder, journal = RunFolder(parent.path / "islands" / str(index)), Journal(Display(quiet=True))
    name = f"{config.name}-{index}" if config.name else None
    if order["beside_first"]:
        with Guest(
            order["address"], name or f"island-{index}", order["token"], device, None, journal.event, True
        ) as guest:
            join_beside_first(prepare_job(config), guest, folder, parent, journal, device)
    else:
        own: dict[str, Any] = {
            "out": str(folder.path),
            "name": name,
            "islands": 1,
            "threads": threads,
            "advertise": None,
        }
        with ExitStack() as stack:
            join(dataclasses.replace(config, **own, report_to=()), device, journal, stack)


def main() -> None:
    orders: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_watch_parent, args=(orders,), daemon=True).start()
    try:
        _obey(orders.get)
    except AtollError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
