"""A folder of a teacher's outputs, for each loss token of the samples that it has scored.

For the exact distribution these are its last hidden states, which are far smaller than its logits, and the folder also
holds its output layer. A sample is found by a hash of its tokens and loss mask, so any source of batches can use them.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from atoll.core.errors import AtollError, UserError
from atoll.core.files import flush, retry_while_in_use, scratch_beside, write_text
from atoll.core.memory_model import TeacherMemory
from atoll.models.packing import MaskedSample
from atoll.training.batch import Batch

FORMAT = 1
SPEC_FILE = "teacher.json"
HEAD_FILE = "head.bin"
HIDDEN = "teacher_hidden"
"""The bytes of the hidden states, since numpy has no bfloat16."""
TOP_IDS = "teacher_top_ids"
TOP_LOGPROBS = "teacher_top_logprobs"
"""Those of the top k tokens, and then that of all others together."""


class TeacherSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of `teacher.json`: all that the stored values depend on, apart from the samples."""

    format: int = FORMAT
    model: str
    """A hash of the teacher's weights."""
    config: str
    """A hash of its config."""
    dtype: Literal["float32", "bfloat16", "float16"]
    hidden_size: int
    num_tokens: int
    """How many of the vocabulary's first tokens its distribution covers."""
    scale: float
    softcap: float | None
    top_k: int | None
    temperature: float | None
    """Of the top k log-probabilities. Hidden states serve any."""

    @property
    def key(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:24]

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def sizes(self) -> TeacherMemory:
        """They hold for the disk too."""
        return TeacherMemory.of(self.hidden_size, self.torch_dtype.itemsize, self.top_k)

    def disk_bytes(self, num_loss_tokens: int, with_head: bool = True) -> int:
        head_bytes = self.num_tokens * self.sizes.head_row_bytes if with_head else 0
        return head_bytes + num_loss_tokens * self.sizes.token_bytes


def sample_key(sample: MaskedSample) -> int:
    ids, loss_mask = sample
    content = ids.astype("<i8").tobytes() + loss_mask.astype(bool).tobytes()
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little", signed=True)


@dataclass(frozen=True)
class _Index:
    """The samples of all parts, sorted by key. A sample's values are rows `starts` to `stops` of one of the `files`."""

    files: list[Path]
    keys: np.ndarray
    parts: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


@dataclass(frozen=True)
class TeacherTargets:
    """The part of the folder that belongs to some corpora. Its files are written once, and never changed."""

    folder: Path
    spec: TeacherSpec
    corpora: tuple[str, ...]
    """Their fingerprints."""

    @classmethod
    def open(cls, folder: Path, corpora: Sequence[str]) -> Self:
        path = folder / SPEC_FILE
        if not path.exists():
            raise UserError(
                f"The teacher's outputs are not in {folder}. Where the ranks of an island are on several machines, "
                "set ATOLL_CACHE to a folder that they share, or add --teacher-top-k, which needs none."
            )
        with reading_targets(path):
            version = msgspec.json.decode(path.read_bytes(), type=dict).get("format")
            if version != FORMAT:
                raise ValueError(f"it has format {version}, and this atoll reads format {FORMAT}")
            return cls(folder, msgspec.json.decode(path.read_bytes(), type=TeacherSpec), tuple(corpora))

    def files(self) -> list[Path]:
        """All that training on the corpora reads. They tell nothing of other data that the teacher has scored."""
        head = [] if self.spec.top_k else [self.folder / HEAD_FILE]
        return [self.folder / SPEC_FILE, *head, *self._part_files()]

    def stored_keys(self) -> np.ndarray:
        """Of the samples that the folder holds by now."""
        return self._read_index().keys

    def write_spec(self) -> None:
        write_text(self.folder / SPEC_FILE, msgspec.json.format(msgspec.json.encode(self.spec)).decode() + "\n")

    def write_part(self, corpus: str, keys: np.ndarray, counts: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """`values` has a row for each loss token of the samples with these keys, end to end."""
        path = self.folder / f"{self._prefix(corpus)}_{hashlib.sha256(keys.tobytes()).hexdigest()[:16]}.safetensors"
        with scratch_beside(path) as scratch:
            scratch.write_bytes(safetensors.numpy.save({"keys": keys, "counts": counts, **values}))
            flush(scratch)
            retry_while_in_use(scratch.replace, path)

    def extras(self, batch: Batch) -> dict[str, Sequence[np.ndarray]]:
        """They are read from the disk when a micro-batch needs them."""
        index = self._index
        keys = np.array([sample_key(batch.read(number)) for number in range(len(batch))], np.int64)
        places = np.searchsorted(index.keys, keys)
        if (places == len(index.keys)).any() or (index.keys[places] != keys).any():
            raise AtollError(
                f"{self.folder} lacks the teacher's outputs for a sample. Run the same command again to restore them."
            )
        names = (TOP_IDS, TOP_LOGPROBS) if self.spec.top_k else (HIDDEN,)
        return {name: _StoredValues(index, places, name) for name in names}

    @cached_property
    def _index(self) -> _Index:
        return self._read_index()

    def _read_index(self) -> _Index:
        files = self._part_files()
        columns = [np.empty((4, 0), np.int64)]
        for number, path in enumerate(files):
            with reading_targets(path), safe_open(path, "np") as part:
                keys = part.get_tensor("keys")
                counts = part.get_tensor("counts")
                stops = counts.cumsum()
                columns.append(np.stack([keys, np.full_like(keys, number), stops - counts, stops]))
        table = np.concatenate(columns, 1)
        return _Index(files, *table[:, np.argsort(table[0], kind="stable")])

    def _part_files(self) -> list[Path]:
        patterns = {f"{self._prefix(corpus)}_*.safetensors" for corpus in self.corpora}
        return sorted(path for pattern in patterns for path in self.folder.glob(pattern))

    def _prefix(self, corpus: str) -> str:
        """It names the teacher too, since a joiner's folder may have held another's."""
        return hashlib.sha256(f"{self.spec.key} {corpus}".encode()).hexdigest()[:16]


class _StoredValues(Sequence[np.ndarray]):
    def __init__(self, index: _Index, places: np.ndarray, name: str) -> None:
        self._index = index
        self._places = places
        self._name = name

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: Any) -> Any:
        index = self._index
        place = self._places[number]
        path = index.files[index.parts[place]]
        # Opened for each read, so that its pages do not pile up in this process's memory.
        with reading_targets(path), safe_open(path, "np") as part:
            return part.get_slice(self._name)[int(index.starts[place]) : int(index.stops[place])]


@contextmanager
def reading_targets(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError, msgspec.DecodeError) as error:
        raise UserError(f"Cannot read the teacher's outputs in {path}: {error}. Delete it and run again.") from None
