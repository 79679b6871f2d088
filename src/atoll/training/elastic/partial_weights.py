"""Lets a machine of a pool fetch only the base weights that its stage needs.

A joiner starts with the headers of the weight files, which give every tensor's name, shape and type. The tensors
follow on demand, from any island that has them. Until then `open_weights` gives them as meta tensors, and whatever
loads the whole model refuses the folder.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from atoll.config.train import TrainConfig
from atoll.core.errors import PeerLost, ProtocolError
from atoll.models.loading import prequantized, source
from atoll.models.loading.partial import stored_sources
from atoll.net.files.fetcher import FileFetcher
from atoll.net.files.partial import PartialFile, current_path, whole_path
from atoll.net.files.pieces import tensor_ranges
from atoll.net.transport.channel import Channel
from atoll.net.transport.listener import OnEvent
from atoll.net.waiting import Check, result, start
from atoll.quantization import weights_file
from atoll.training.job import Job

Ranges = dict[Path, list[range]]
"""Bytes of weight files, by the names that those have when they are whole."""


def can_fetch_in_part(config: TrainConfig, folder: Path, name: str) -> bool:
    """Whether a joiner may start with only the header of this file of the model in `folder`."""
    # These read or link all the weights before a stage is known.
    if not config.pool or config.dora or config.ladder or prequantized.is_prequantized(folder):
        return False
    return name == weights_file.NAME or (name.startswith("model") and name.endswith(".safetensors"))


def ranges_for_loading(config: TrainConfig, folder: Path) -> Ranges:
    """What building the model reads on every stage: stored buffers, and sometimes the embedding and the head."""
    tensors = _StoredTensors(folder, trust_remote_code=False)
    parameters = dict(tensors.empty_model.named_parameters(remove_duplicate=False))
    names = [name for name in tensors.sources if name not in parameters]
    ends = filter(None, [tensors.empty_model.get_input_embeddings(), tensors.empty_model.get_output_embeddings()])
    matrices = {module.weight for module in ends}
    for name, parameter in parameters.items():
        # If the config ties two stored matrices, loading compares them. Trained token rows start as the stored ones.
        is_stored_twice = len(tensors.sources.get(name, ())) > 1
        if parameter in matrices and (is_stored_twice or config.train_token_ids):
            names.append(name)
    return tensors.ranges_of(names)


class BaseWeights:
    """The weights of the job's model on this machine. Where the files are whole, nothing is ever fetched.

    Open the weights after fetching: a tensor that was missing when they were opened stays a meta tensor.
    """

    def __init__(self, job: Job, dial: Callable[[str], Channel], on_event: OnEvent) -> None:
        """`dial` opens a connection to the `FileServer` of the member with that id, as `Fleet.dial_files` does."""
        self._folder = job.inputs.folder
        self._tensors = _StoredTensors(self._folder, job.config.trust_remote_code)
        self._dial = dial
        self._on_event = on_event

    @property
    def is_complete(self) -> bool:
        return not source.has_partial_weights(self._folder)

    def has(self, parameter_names: Iterable[str]) -> bool:
        """The names are those of the stock model's `state_dict`."""
        return not self.missing_bytes(parameter_names)

    def missing_bytes(self, parameter_names: Iterable[str]) -> int:
        """What `fetch` would transfer."""
        return 0 if self.is_complete else _missing_bytes(self._tensors.ranges_of(parameter_names))

    def fetch(self, parameter_names: Iterable[str], members: Sequence[str], check: Check) -> None:
        """Take from each member in turn what it has of these. `PeerLost` means that some are still missing.

        What has arrived is kept, also if `check` raises or the process dies.
        """
        if not self.is_complete:
            self._fetch(self._tensors.ranges_of(parameter_names), members, check)

    def complete(self, members: Sequence[str], check: Check) -> None:
        """Fetch all that is missing, after which the folder is an ordinary model."""
        if not self.is_complete:
            self._fetch(self._tensors.whole_files(), members, check)

    def _fetch(self, ranges: Ranges, members: Sequence[str], check: Check) -> None:
        problems = {}
        received = 0
        # Each gets a second try: only the connection may have broken, or it may have got the pieces since.
        for member in [*members, *members]:
            if not _lacks_any(ranges):
                break
            check()
            fetcher = FileFetcher(partial(self._dial, member), self._on_event)
            transfer = start(partial(fetcher.fetch_ranges, ranges))
            try:
                result(transfer, check)
            except (PeerLost, ProtocolError) as error:
                if not (transfer.done() and transfer.exception() is error):
                    raise  # It came from `check`.
                problems[member] = str(error)
            finally:
                fetcher.cancel()
            received += fetcher.result.bytes_received
        if received:
            message = f"Received {received / 1e6:,.1f} MB of the model's weights."
            self._on_event("fetched", message, bytes_received=received, bytes_reused=0)
        if _lacks_any(ranges):
            raise PeerLost(
                f"No island in reach has {_missing_bytes(ranges) / 1e6:,.1f} MB of the weights that this one needs. "
                + " ".join([*dict.fromkeys(problems.values()), "Bring back a machine that has the whole model."])
            )


class _StoredTensors:
    """Where the model's weights lie in its files. Nothing is read until it is asked for."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        self._folder = folder
        self._trust_remote_code = trust_remote_code

    @cached_property
    def empty_model(self) -> Any:
        return source.empty_model(source.load_config(self._folder, self._trust_remote_code), self._trust_remote_code)

    @cached_property
    def sources(self) -> dict[str, set[str]]:
        return stored_sources(self.empty_model, self._places)

    @cached_property
    def _files(self) -> list[Path]:
        return [whole_path(path) for path in source.weight_files(self._folder) if path.suffix == ".safetensors"]

    @cached_property
    def _places(self) -> dict[str, tuple[Path, range]]:
        places: dict[str, tuple[Path, range]] = {}
        with source.reading_files(f"the weights in {self._folder}"):
            for path in self._files:
                places |= {name: (path, span) for name, span in tensor_ranges(current_path(path)).items()}
        return places

    def whole_files(self) -> Ranges:
        return {path: [range(current_path(path).stat().st_size)] for path in self._files}

    def ranges_of(self, names: Iterable[str]) -> Ranges:
        """Everything, if it cannot be told which stored tensors one of them comes from."""
        ranges: Ranges = {}
        for name in names:
            if name not in self.sources:
                return self.whole_files()
            for stored_name in self.sources[name]:
                path, span = self._places[stored_name]
                ranges.setdefault(path, []).append(span)
        return ranges


def _missing_bytes(ranges: Mapping[Path, list[range]]) -> int:
    files = filter(None, map(PartialFile.open, ranges))
    return sum(piece.stop - piece.start for file in files for piece in file.missing(ranges[file.path]))


def _lacks_any(ranges: Mapping[Path, list[range]]) -> bool:
    """A file that has all its pieces still needs its hash checked."""
    files = filter(None, map(PartialFile.open, ranges))
    return any(file.missing(ranges[file.path]) or file.has_all_pieces for file in files)
