"""The program of a background server. `background.py` is the parent's side."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from atoll.config.options import make
from atoll.config.serve import ServeConfig
from atoll.core.containers import limit_thread_pools
from atoll.core.errors import AtollError, describe_failure
from atoll.core.imports import preload
from atoll.runtime.parent_pipe import ParentPipe


def main() -> None:
    wants_stop = threading.Event()
    pipe = ParentPipe(lambda _: wants_stop.set())

    def on_ready(facts: dict[str, Any], drain: Callable[[], None]) -> None:
        pipe.send(ready=facts)
        wants_stop.wait()
        drain()

    limit_thread_pools()
    preload("atoll.serving.api.server")
    from atoll.serving.api.server import run

    try:
        run(make(ServeConfig, pipe.start_message["options"]), on_ready)
    except AtollError as error:
        pipe.send_error(error)
        sys.exit(error.exit_code)
    except Exception as error:
        pipe.send_error(AtollError(f"The server has failed: {describe_failure(error)}."))
        raise


if __name__ == "__main__":
    main()
