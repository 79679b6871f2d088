"""The program that runs a user's functions. It reads pickled calls from its parent, and replies in lines of JSON."""

import asyncio
import faulthandler
import inspect
import json
import math
import os
import pickle
from contextlib import suppress
from functools import cache
from typing import Any

from atoll.core import python_objects
from atoll.core.errors import UserError
from atoll.core.output import send_output_to_stderr
from atoll.core.user_functions import (
    FunctionRefused,
    check_parameters,
    describe_call_failure,
    get_function,
    import_file,
    public_functions,
)
from atoll.reinforcement import trl_rewards
from atoll.scoring.same_math import same_math  # noqa: F401 (an operation, which `main` finds by its name)

_MAX_REWARD = 1e30
_MAX_RESULT_CHARS = 1 << 16
_GRACE_S = 5.0
_RUNNER = asyncio.Runner()
"""One loop for all calls, since a client's connections belong to the loop that opened them."""
_function = cache(get_function)
"""A file that is edited during a run is not imported again by a process that has it."""


def _awaited(result: Any) -> Any:
    return _RUNNER.run(result) if inspect.iscoroutine(result) else result


def load(sources: list[str], objects: dict[str, Any]) -> None:
    python_objects.receive(objects)
    for name in objects:
        with suppress(UserError):  # It may be a metric's, which is never called here.
            python_objects.get(name)
    for source in sources:
        if source != python_objects.SOURCE:
            import_file(source)


def check_reward(path: str, name: str) -> list[str] | None:
    """For a function in TRL's signature, the columns that it needs. It is None for one that takes a single row."""
    function = _function(path, name)
    if trl_rewards.has_trl_signature(function):
        return trl_rewards.required_columns(function)
    try:
        check_parameters(function, name, "completion", "row")
    except FunctionRefused as error:
        raise FunctionRefused(f"{error}, or as in TRL, {name}(completions, **kwargs)") from None
    return None


def reward(path: str, name: str, completion: str, row: dict[str, Any]) -> float:
    return _as_reward(_awaited(_function(path, name)(completion, row)))


def group_rewards(path: str, name: str, lists: dict[str, list[Any]], state: dict[str, Any]) -> list[float | None]:
    """For a function in TRL's signature, where None and NaN say that the reward does not apply."""
    completions = lists["completions"]
    count = len(completions)
    try:
        result = _awaited(trl_rewards.call(_function(path, name), lists, state))
    except TypeError as error:
        if "string indices" not in str(error) or not isinstance(completions[0], str):
            raise
        hint = "As in TRL, completions are messages only if the row's prompt is a list of messages, and here it is text"
        raise FunctionRefused(f"{describe_call_failure(error)}. {hint}") from None
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != count:
        raise FunctionRefused(f"returned {repr(result)[:80]}, where a list of {count} rewards is needed")
    return [None if _is_missing(value) else _as_reward(value) for value in values]


def _is_missing(value: Any) -> bool:
    return value is None or (_is_number(value) and math.isnan(value))


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str)


def _as_reward(result: Any) -> float:
    if not (_is_number(result) and abs(float(result)) <= _MAX_REWARD):
        raise FunctionRefused(f"returned {repr(result)[:80]}, where a finite number is needed")
    return float(result)


def describe_tools(path: str, names: list[str]) -> list[dict[str, Any]]:
    from pydantic import TypeAdapter

    functions: dict[str, Any] = {name: _function(path, name) for name in names or public_functions(path)}
    if not functions:
        raise FunctionRefused("has no public function")
    return [
        {"name": name, "description": inspect.getdoc(function) or "", "parameters": TypeAdapter(function).json_schema()}
        for name, function in functions.items()
    ]


def tool(path: str, name: str, arguments: dict[str, Any]) -> str:
    """What goes wrong is the model's to read, so it names no file."""
    from pydantic import ValidationError, validate_call

    try:
        result = _awaited(validate_call(_function(path, name))(**arguments))
    except ValidationError as error:
        result = "Error: " + "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    except Exception as error:
        result = f"Error: {str(error) or type(error).__name__}"
    text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
    return text[:_MAX_RESULT_CHARS]


def main() -> None:
    with os.fdopen(os.dup(0), "rb") as calls, os.fdopen(os.dup(1), "w") as replies, open(os.devnull, "r+") as devnull:  # noqa: PTH123
        os.dup2(devnull.fileno(), 0)
        send_output_to_stderr()
        while calls.peek(1):
            operation, arguments, timeout_s = pickle.load(calls)
            # If the parent has been killed, nothing else would end a call that hangs.
            faulthandler.dump_traceback_later(timeout_s + _GRACE_S, exit=True, file=devnull)
            try:
                reply = {"result": globals()[operation](*arguments)}
            except BaseException as error:
                reply = {"error": describe_call_failure(error)}
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # The parent has been killed.
        main()
