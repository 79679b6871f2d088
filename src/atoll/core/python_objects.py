"""Objects of the calling program that stand in a config, such as a notebook's reward function.

A config is text, since it is stored, compared and sent to other machines. So an object is held here while a verb runs,
and the config has its reference, `python:NAME`. A parent hands its objects to the children that it starts, over their
standard input. Nothing else is ever unpickled: a reference from a peer or a run folder finds only what the caller gave.
"""

import base64
import os
import pickle
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from atoll.core.errors import UserError, describe_failure

SOURCE = "python"
"""What a reference has in place of a file's name."""


@dataclass
class _Held:
    value: Any
    num_holders: int = 0


_held: dict[str, _Held] = {}
_received: dict[str, dict[str, Any]] = {}
"""What the parent has handed over, by name. Each is unpickled when it is first used."""
_lock = threading.RLock()


def is_reference(text: str) -> bool:
    return text.startswith(f"{SOURCE}:")


def name_in(reference: str) -> str:
    return reference.removeprefix(f"{SOURCE}:")


@contextmanager
def holding(value: Any, name: str | None = None) -> Iterator[str]:
    """Give a reference to `value`. The same program gives the same references, so that its run resumes."""
    stem = re.sub(r"\W+", "_", name or _own_name(value).strip("<>"))
    with _lock:
        free_name = stem
        number = 1
        while free_name in _held and _held[free_name].value is not value:
            number += 1
            free_name = f"{stem}_{number}"
        held = _held.setdefault(free_name, _Held(value))
        held.num_holders += 1
    try:
        yield f"{SOURCE}:{free_name}"
    finally:
        with _lock:
            held.num_holders -= 1
            if not held.num_holders:
                del _held[free_name]


def check(name: str) -> None:
    if name not in _held and name not in _received:
        raise UserError(
            f"{SOURCE}:{name} stands for an object that a Python program gave to atoll, and this process does not have "
            "it. Pass the object again from Python, or name one that is in a file."
        )


def get(name: str) -> Any:
    with _lock:
        check(name)
        if name not in _held:
            _held[name] = _Held(_unpickle(name, _received[name]), num_holders=1)
        return _held[name].value


def reference_for(instance: Any) -> str | None:
    """The reference under which this object, or else its class, is held."""
    with _lock:
        for value in (instance, type(instance)):
            for name, held in _held.items():
                if held.value is value:
                    return f"{SOURCE}:{name}"
    return None


def for_child(*references: str) -> dict[str, Any]:
    """These objects, or else all, as JSON for `receive`. One that cannot be pickled fails only where it is used."""
    with _lock:
        names = [name_in(text) for text in references if is_reference(text)] if references else [*_received, *_held]
        return {name: _received.get(name) or _pickle(get(name)) for name in names}


def receive(objects: dict[str, Any]) -> None:
    """`objects` must come from this process's own parent."""
    _received.update(objects)


def _own_name(value: Any) -> str:
    inner = getattr(value, "func", value)  # Of a `functools.partial`.
    return str(getattr(inner, "__name__", type(inner).__name__))


def _pickle(value: Any) -> dict[str, Any]:
    import cloudpickle

    try:
        pickled = cloudpickle.dumps(value)
    except Exception as error:
        return {"error": describe_failure(error)}
    # What a module defines is pickled by its name, and a child does not search the folder of the caller's script.
    import_path = [os.path.abspath(folder) for folder in sys.path]  # noqa: PTH100
    return {"pickle": base64.b64encode(pickled).decode(), "import_path": import_path}


def _unpickle(name: str, handed: dict[str, Any]) -> Any:
    cause = handed.get("error")
    if cause is None:
        sys.path += [folder for folder in handed["import_path"] if folder not in sys.path]
        try:
            return pickle.loads(base64.b64decode(handed["pickle"]))
        except Exception as error:
            cause = describe_failure(error)
    raise UserError(
        f"{name} must run in another process, and cannot be sent there: {cause}. "
        "Let it create such things itself when it is first called, or move it to a module that it is imported from."
    )
