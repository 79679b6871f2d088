"""A model's weights in parts, so that a joiner downloads only those of its stage.

The parts are each block, the embedding with the head, and the few other tensors that every stage needs.
"""

import hashlib
import math
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock
from torch import Tensor

from atoll.core.errors import PeerLost, ProtocolError, UserError, describe
from atoll.core.files import PARTIAL, cache_dir
from atoll.models.loading import source
from atoll.models.transforms import blocks
from atoll.net.files.fetcher import PROGRESS_S
from atoll.net.files.server import CHUNK_BYTES
from atoll.net.messages import FileData, FileRequest, IslandMessage, Rejection
from atoll.net.transport.channel import Channel, unexpected
from atoll.quantization.weights_file import open_quantized, write_quantized
from atoll.serving.pool.messages import StagePlace

_SHARED = "shared"
_ENDS = "ends"
_CHUNK_TIMEOUT_S = 120.0


class BlockWeightSource(Protocol):
    def fetch(self, place: StagePlace, is_wanted: Callable[[], bool]) -> None:
        """Returns once the stage's weights are on this machine, or are no longer wanted."""

    def open(self, place: StagePlace) -> Mapping[str, Tensor]:
        """By transformers' names. Those of other stages may be on the meta device."""
        ...


class LocalWeights:
    """For a machine that has the whole model on its disk."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights

    def fetch(self, place: StagePlace, is_wanted: Callable[[], bool]) -> None:
        pass

    def open(self, place: StagePlace) -> Mapping[str, Tensor]:
        return self._weights


class PartServer:
    """Sends parts as safetensors files."""

    def __init__(self, weights_key: str, weights: Mapping[str, Tensor], meta_model: Any) -> None:
        embedding, head = _end_names(meta_model)
        module_names = {module: name for name, module in meta_model.named_modules()}
        part_of = {module_names[block]: _block_part(index) for index, block in enumerate(blocks(meta_model))}
        part_of |= {embedding: _ENDS, head: _ENDS}
        is_tied = weights[f"{head}.weight"] is weights[f"{embedding}.weight"]

        self._parts: dict[str, dict[str, Tensor]] = {_part_key(weights_key, _SHARED): {}}
        for name, tensor in weights.items():
            if is_tied and name == f"{head}.weight":
                continue
            part = next((part for module, part in part_of.items() if name.startswith(f"{module}.")), _SHARED)
            self._parts.setdefault(_part_key(weights_key, part), {})[name] = tensor

    def offers(self, request: IslandMessage) -> bool:
        return isinstance(request, FileRequest) and request.sha256 in self._parts

    def serve(self, connection: Channel, request: Any) -> None:
        """Answers requests until the joiner hangs up."""
        with suppress(OSError, ProtocolError):
            while self.offers(request):
                try:
                    self._send(connection, request)
                except OSError as error:
                    connection.send(Rejection(describe(error)))
                request = connection.receive(math.inf)
        connection.close()

    def _send(self, connection: Channel, request: FileRequest) -> None:
        with tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as folder:
            path = Path(folder, "part")
            write_quantized(path, self._parts[request.sha256])
            with path.open("rb") as file:
                file.seek(min(request.offset, path.stat().st_size))
                while data := file.read(CHUNK_BYTES):
                    connection.send(FileData(data, compressed=False))
        connection.send(FileData(b"", compressed=False))


class DownloadedWeights:
    """Parts stay in the cache, so a later split downloads only the blocks that are new to this machine."""

    def __init__(
        self, weights_key: str, meta_model: Any, dial: Callable[[], Channel], say: Callable[[str], None]
    ) -> None:
        self._key = weights_key
        self._meta_model = meta_model
        self._dial = dial
        self._say = say
        self._folder = cache_dir("stages") / weights_key[:16]

    def fetch(self, place: StagePlace, is_wanted: Callable[[], bool]) -> None:
        missing = [part for part in _parts_of(place) if not self._path(part).exists()]
        if not missing:
            return
        self._say(f"Downloading the weights of {describe_blocks(place.blocks)} to {self._folder}.")
        try:
            connection = self._dial()
        except OSError as error:
            raise PeerLost(f"Lost the server, which was to send weights: {describe(error)}.") from None
        try:
            self._folder.mkdir(exist_ok=True)
            last_report = time.monotonic()
            for num_done, part in enumerate(missing):
                if time.monotonic() - last_report >= PROGRESS_S and is_wanted():
                    last_report = time.monotonic()
                    self._say(f"Downloaded {num_done} of {len(missing)} parts.")
                # Two joiners on one machine share the download.
                with FileLock(self._path(part).with_suffix(".lock")):
                    if not self._path(part).exists() and is_wanted():
                        self._download(connection, part, is_wanted)
        except OSError as error:
            raise UserError(
                f"Cannot keep the weights in {self._folder}: {describe(error)}. Set ATOLL_CACHE to a larger disk."
            ) from None
        finally:
            connection.close()

    def open(self, place: StagePlace) -> Mapping[str, Tensor]:
        stored: dict[str, Tensor] = {}
        for part in _parts_of(place):
            try:
                with source.reading_files(str(self._path(part))):
                    stored |= open_quantized(self._path(part))
            except UserError as error:
                raise UserError(f"{error} Delete that file, and join again.") from None
        embedding, head = _end_names(self._meta_model)
        if place.rank == 0:
            stored.setdefault(f"{head}.weight", stored[f"{embedding}.weight"])
        absent = self._meta_model.named_parameters(remove_duplicate=False)
        return {name: parameter.detach() for name, parameter in absent} | stored

    def _path(self, part: str) -> Path:
        return self._folder / f"{part}.safetensors"

    def _download(self, connection: Channel, part: str, is_wanted: Callable[[], bool]) -> None:
        """It goes on from what an earlier download has left."""
        path = self._path(part)
        partial = path.with_name(PARTIAL + path.name)
        with partial.open("ab") as file:
            request: FileRequest | None = FileRequest(_part_key(self._key, part), file.tell())
            while data := _next_chunk(connection, request):
                request = None
                file.write(data)
                if not is_wanted():
                    return
        partial.replace(path)


def describe_blocks(indices: range) -> str:
    return f"block {indices[0]}" if len(indices) == 1 else f"blocks {indices[0]}-{indices[-1]}"


def _next_chunk(connection: Channel, request: FileRequest | None) -> bytes:
    """Sends the request first, if there is one. A part ends with an empty chunk."""
    try:
        if request:
            connection.send(request)
        message = connection.receive(_CHUNK_TIMEOUT_S)
    except OSError as error:
        raise PeerLost(f"Lost the server, which was sending weights: {describe(error)}.") from None
    if isinstance(message, Rejection):
        raise UserError(f"The server cannot send weights: {message.reason}. Give --model a copy on this machine.")
    if not isinstance(message, FileData):
        raise unexpected(message)
    return message.data


def _parts_of(place: StagePlace) -> list[str]:
    parts = [_SHARED, *map(_block_part, place.blocks)]
    if place.rank == 0:
        parts.append(_ENDS)
    return parts


def _block_part(index: int) -> str:
    return f"block-{index}"


def _part_key(weights_key: str, part: str) -> str:
    return hashlib.sha256(f"{weights_key} {part}".encode()).hexdigest()


def _end_names(model: Any) -> tuple[str, str]:
    """The names of the embedding and of the head."""
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()], names[model.get_output_embeddings()]
