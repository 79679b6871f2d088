"""Finds and loads a user's function, which an option names as `FILE.py:FUNCTION`, or as a Python object's reference.

Loading a file runs it. So load only what this machine's user has named, never a value from a peer or a run folder.
"""

import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from atoll.core import python_objects
from atoll.core.errors import UserError

_LIBRARY_FOLDERS = (Path(__file__).parents[1], *(Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib")))


class FunctionRefused(Exception):
    """Its message is a clause that needs no traceback, of which the function or its file is the subject."""


def names_function(spec: str) -> bool:
    """Whether an option's value is meant as a user's function, and not as a built-in name."""
    return ".py" in spec or python_objects.is_reference(spec)


def function_name(spec: str) -> str:
    """The FUNCTION of a value that names one, or else the value."""
    return spec.rpartition(":")[2].strip()


def absolute(spec: str) -> str:
    """The value as it means the same from any folder."""
    if ".py" not in spec:
        return spec
    return str(Path(os.path.expanduser(spec)).absolute())  # noqa: PTH111


def parse_functions(spec: str, flag: str) -> tuple[str, list[str]]:
    """The source and the names of FILE.py:NAME,NAME. The source is an absolute path, or `python_objects.SOURCE`."""
    if spec.endswith(".py"):
        file = spec
        listed = ""
    else:
        file, _, listed = spec.rpartition(":")
    names = [name.strip() for name in listed.split(",") if name.strip()]
    if file == python_objects.SOURCE and names:
        for name in names:
            python_objects.check(name)
        return file, names
    path = Path(os.path.expanduser(file))  # noqa: PTH111
    if not (file.endswith(".py") and path.is_file()):
        raise UserError(f"{flag} {spec}: there is no Python file {file or spec!r}. Write it as FILE.py:FUNCTION.")
    return str(path.resolve()), names


def parse_function(spec: str, flag: str) -> tuple[str, str]:
    """The source and the name of exactly one function. It runs no code, so it suits a check at start-up."""
    source, names = parse_functions(spec, flag)
    if len(names) != 1:
        raise UserError(f"{flag} {spec} must name one function, as in {spec.partition('.py')[0]}.py:score.")
    return source, names[0]


def load_function(spec: str, flag: str, *parameters: str) -> Callable[..., Any]:
    """The function, to call in this process. If `parameters` are named, it must take that many."""
    source, name = parse_function(spec, flag)
    try:
        function = get_function(source, name)
        if parameters:
            check_parameters(function, name, *parameters)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{flag} {spec} {describe_call_failure(error)}.") from error
    return function


def get_function(source: str, name: str) -> Callable[..., Any]:
    """It raises `FunctionRefused`, or whatever the file raises as it is imported."""
    if source == python_objects.SOURCE:
        return python_objects.get(name)
    function = getattr(import_file(source), name, None)
    if not callable(function):
        raise FunctionRefused(f"has no function {name!r}. It has: {', '.join(public_functions(source)) or 'none'}")
    return function


def check_parameters(function: Callable[..., Any], name: str, *parameters: str) -> None:
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise FunctionRefused(f"must define it as {name}({', '.join(parameters)})") from None
    except ValueError:  # A function that is written in C may have no signature.
        pass


def public_functions(path: str) -> list[str]:
    module = import_file(path)
    own = (
        name for name, each in vars(module).items() if inspect.isfunction(each) and each.__module__ == module.__name__
    )
    return [name for name in own if not name.startswith("_")]


def import_file(path: str) -> ModuleType:
    """A file is imported again if it has changed, as it may between two cells of a notebook."""
    status = Path(path).stat()
    return _import_version(path, status.st_mtime_ns, status.st_size)


def describe_call_failure(error: BaseException) -> str:
    """A clause such as "raised KeyError: 'answer' (score.py, line 3)"."""
    if isinstance(error, FunctionRefused):
        return str(error)
    if isinstance(error, UserError):
        return f"failed: {error}".rstrip(".")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"raised {type(error).__name__}: {str(error)[:500]}{where}"


def _is_users(filename: str) -> bool:
    return not (filename.startswith("<frozen") or any(map(Path(filename).is_relative_to, _LIBRARY_FOLDERS)))


@cache
def _import_version(path: str, mtime_ns: int, size: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"atoll_user_{Path(path).stem}", path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    # Compiled here, since Python's bytecode cache overlooks an edit of the same size within a second.
    code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    folder = str(Path(path).parent)
    sys.path.insert(0, folder)  # As Python does for a script.
    try:
        exec(code, vars(module))
    finally:
        # From now on it comes last, so that a datasets.py beside the file does not take a library's place.
        if folder in sys.path:
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
    return module
