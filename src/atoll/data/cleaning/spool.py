"""A list that is kept in a temporary file, so that cleaning holds no row's text in memory."""

import io
import operator
import pickle
import tempfile
from array import array
from collections.abc import Iterator
from typing import Any, Generic, SupportsIndex, TypeVar

from atoll.core.files import cache_dir
from atoll.core.values import parse_json_float

T = TypeVar("T")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A JSON number such as 2.50 keeps its spelling, which is what a model is trained on."""
        if isinstance(value, float):
            return parse_json_float, (str(value),)
        return NotImplemented


class Spool(Generic[T]):
    """Append all items before reading any. Only this process can open the file, which is gone once it is closed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(dir=cache_dir("cleaning"))  # noqa: SIM115
        self._offsets = array("q", [0])

    def append(self, item: T) -> None:
        pickled = io.BytesIO()
        _Pickler(pickled).dump(item)
        self._offsets.append(self._offsets[-1] + self._file.write(pickled.getvalue()))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: SupportsIndex) -> T:
        start = self._offsets[index]
        self._file.seek(start)
        item: T = pickle.loads(self._file.read(self._offsets[operator.index(index) + 1] - start))
        return item

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(len(self)))

    def close(self) -> None:
        self._file.close()
