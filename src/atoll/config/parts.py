"""Optimizers and objectives are found by the names of their files, so adding one changes no other file."""

import dataclasses
import importlib
import importlib.util
import inspect
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from atoll.core import python_objects
from atoll.core.errors import UserError

PLUGINS_VARIABLE = "ATOLL_PLUGINS"
"""Names a folder outside the package, whose `optim/` and `objectives/` hold further parts."""

Part = TypeVar("Part")


@dataclass(frozen=True)
class PartSpec:
    """A part as plain data, from which another process makes the same part."""

    name: str
    settings: dict[str, Any]

    @classmethod
    def of(cls, part: Any) -> "PartSpec":
        if reference := python_objects.reference_for(part):
            is_sent_whole = python_objects.get(python_objects.name_in(reference)) is part
            return cls(reference, {} if is_sent_whole else dataclasses.asdict(part))
        return cls(type(part).__module__.rpartition(".")[2], dataclasses.asdict(part))


@dataclass(frozen=True)
class PartFolder:
    """A folder below `training/`, in which each file defines one part. A Python caller may also give its own."""

    name: str
    flag: str
    support_files: tuple[str, ...]
    """The files that define none."""

    def files(self) -> dict[str, Path]:
        """By the part's name. Nothing is imported, so options can be checked before torch loads."""
        folders = [Path(os.environ[PLUGINS_VARIABLE], self.name)] if os.environ.get(PLUGINS_VARIABLE) else []
        paths = [path for folder in [*folders, self._own_folder] for path in sorted(folder.glob("[!_]*.py"))]
        return {path.stem: path for path in paths if path.stem not in self.support_files}

    def check(self, name: str, *also_allowed: str) -> None:
        names = sorted([*self.files(), *also_allowed])
        # A stored config with a reference must open, although the object is gone.
        if name not in names and not python_objects.is_reference(name):
            raise UserError(f"{self.flag} cannot be {name!r}. Give one of {', '.join(names)}.")

    def load(self, name: str, base: type[Part]) -> type[Part]:
        """The one subclass of `base` that the file defines."""
        if python_objects.is_reference(name):
            given = python_objects.get(python_objects.name_in(name))
            kind = given if inspect.isclass(given) else type(given)
            if not issubclass(kind, base):
                raise UserError(f"{self.flag} must be a name or an atoll.{base.__name__}, and is a {kind.__name__}.")
            return kind
        self.check(name)
        module = self._import(name)
        classes = inspect.getmembers(module, inspect.isclass)
        found = [kind for _, kind in classes if issubclass(kind, base) and kind.__module__ == module.__name__]
        if len(found) != 1:
            raise UserError(f"{module.__file__} must define one subclass of {base.__name__}, and defines {len(found)}.")
        return found[0]

    def make(self, spec: PartSpec, base: type[Part]) -> Part:
        return self.given_instance(spec.name, base) or self.load(spec.name, base)(**spec.settings)

    def given_instance(self, name: str, base: type[Part]) -> Part | None:
        """The part itself, if a Python caller has given one with its settings, and not a class."""
        given = python_objects.get(python_objects.name_in(name)) if python_objects.is_reference(name) else None
        return given if isinstance(given, base) else None

    @property
    def _own_folder(self) -> Path:
        return Path(__file__).parents[1] / "training" / self.name

    def _import(self, name: str) -> ModuleType:
        path = self.files()[name]
        if path.parent == self._own_folder:
            return importlib.import_module(f"atoll.training.{self.name}.{name}")
        module_name = f"atoll_plugins.{self.name}.{name}"
        if module_name not in sys.modules:
            spec = importlib.util.spec_from_file_location(module_name, path)
            assert spec and spec.loader
            module = importlib.util.module_from_spec(spec)
            sys.modules[module_name] = module
            spec.loader.exec_module(module)
        return sys.modules[module_name]


OPTIMIZERS = PartFolder("optim", "--optimizer", ("base", "flat", "lr_schedule", "matrices", "scheduled"))
OBJECTIVES = PartFolder("objectives", "--objective", ("base", "preference"))
