"""The functions that a Python caller has called after each step and each evaluation. They run in its own process."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

from atoll.core.errors import Stopped, StopTraining, UserError
from atoll.core.user_functions import FunctionRefused, check_parameters

Callback: TypeAlias = Callable[[dict[str, Any]], object]
CallbackReply: TypeAlias = Literal["continue", "finish", "abort"]
"""To finish is to evaluate and export, as after the last step. To abort is to save and stop, as after Ctrl-C."""


class Callbacks:
    def __init__(self, on_step: Callback | None = None, on_eval: Callback | None = None) -> None:
        for name, function in {"on_step": on_step, "on_eval": on_eval}.items():
            if inspect.iscoroutinefunction(function):
                raise UserError(f"{name} cannot be async, since training waits for it. Define it with a plain def.")
            try:
                if function is not None:
                    check_parameters(function, name, "metrics")
            except FunctionRefused:
                raise UserError(f"{name} must be a function that takes one argument, a dict of metrics.") from None
        self._on_step = on_step
        self._on_eval = on_eval
        self._reply: CallbackReply = "continue"
        """It is repeated, since the island that heard it may have crashed."""
        self._error: BaseException | None = None

    @property
    def are_given(self) -> bool:
        return self._on_step is not None or self._on_eval is not None

    def call(self, line: dict[str, Any]) -> CallbackReply:
        """`line` is one of `metrics.jsonl`."""
        function = self._on_step if "loss" in line else self._on_eval
        if function is None or self._error:
            return self._reply
        try:
            function(copy.deepcopy(line))
        except StopTraining:
            self._reply = "finish"
        except (Exception, SystemExit) as error:
            self._reply = "abort"
            self._error = error
        return self._reply

    @contextmanager
    def raising_their_error(self) -> Iterator[None]:
        """Around the run. What a callback has raised is raised again once the run is saved."""
        try:
            yield
        except Stopped as stopped:
            if not self._error:
                raise
            self._error.add_note(str(stopped))
        if self._error:
            raise self._error
