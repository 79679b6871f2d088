"""The follower's side of catching up: take a donor's snapshot, then repeat its changes until level with it."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import msgspec
import torch

from atoll.checkpoint.base import DamagedCheckpoint, Piece
from atoll.checkpoint.capture import CHUNK_BYTES
from atoll.checkpoint.format import FILE_NAME, MANIFEST, read
from atoll.core import mapped
from atoll.core.errors import PeerLost, ProtocolError, describe
from atoll.net.files.stream import StreamReceiver, size_within
from atoll.net.membership.fleet import Fleet
from atoll.net.messages import Member, StreamItem
from atoll.net.waiting import Check
from atoll.sync.auto import ALONE, LinkSpeed
from atoll.sync.presets import EXACT
from atoll.training.artifacts.checkpoint_manager import CheckpointManager
from atoll.training.elastic.state_sender import MergeUpdate, ProgressUpdate, Record, StateFile, changes_go_to_disk
from atoll.training.state import TrainState

_MAX_LOG_BYTES = 4 << 30
_MAX_PAYLOADS = 1024
_POLICY_COPIES = 3
_PROGRESS_S = 5.0


class StateReceiver:
    """Any call may raise `PeerLost`. The island then holds either its old state or a whole one of the donor's."""

    def __init__(
        self, island: TrainState, keeper: CheckpointManager, fleet: Fleet, donor: Member, check: Check
    ) -> None:
        """It returns once the island holds the snapshot."""
        self._island = island
        self.donor = donor
        self._stream: StreamReceiver | None = None
        island.logger.event("following", f"Fetching the run's state from island {donor.name}.", island=donor.name)
        with self._explaining():
            self._stream = stream = fleet.follow(donor, check)
            speed = LinkSpeed(*stream.begin(), ALONE.probe_s)
            keeper.wait()
            pieces = self._pieces(stream)
            step, first = next(pieces)
            # Through the disk, so that a broken transfer spoils nothing, and the island has a checkpoint at once.
            place = keeper.folder.write(step, chain([first], (piece for _, piece in pieces)))
            if keeper.replay.restore(read(Path(place))):
                keeper.save(math.inf)  # In the place of one that has no weights.
        island.measured = None
        island.own_link = speed
        island.logger.event("received", f"Received step {step} from island {donor.name}.", step=step)

    def apply(self, timeout_s: float) -> bool:
        """Repeat the donor's next change, and say whether one came in time."""
        assert self._stream
        island = self._island
        replica = self._island.learner.replica
        with self._explaining():
            if not (item := self._stream.next(timeout_s)):
                return False
            record = _decode(item)
            size = replica.gradients.nbytes
            limit = min(record.count, _MAX_PAYLOADS) * (2 * size + 4096) if isinstance(record, MergeUpdate) else size
            data = self._receive(self._stream, size_within(item, limit))
            island.fence()
            match record:
                case MergeUpdate(choice, step, count) if count > 0 and choice != EXACT and len(data) % count == 0:
                    island.in_flight.replay(
                        choice, step, [part.to(island.device, copy=True) for part in data.chunk(count)]
                    )
                case ProgressUpdate() if not len(data) or (len(data), record.step) == (size, island.step + 1):
                    self._progress(record, data)
                case _:
                    raise ProtocolError("it sent a change that does not fit")
        return True

    def close(self) -> None:
        self._island.in_flight.coded = None
        if self._stream:
            self._stream.connection.close()

    def _receive(self, stream: StreamReceiver, num_bytes: int) -> torch.Tensor:
        if changes_go_to_disk(self._island):
            data = mapped.scratch(num_bytes, torch.uint8, self._island.folder.path)
        else:
            data = torch.empty(num_bytes, dtype=torch.uint8, device="cpu")
        for (chunk,) in mapped.chunks(data):
            mapped.reserve(chunk)
            stream.read(chunk.numpy().data)
        return data

    def _progress(self, record: ProgressUpdate, gradient: torch.Tensor) -> None:
        island = self._island
        if len(gradient):
            mapped.copy(island.learner.replica.gradients, gradient.view(torch.float32))
        if len(gradient) or island.in_flight.coded:
            island.commit(record.step, 1.0)
        island.in_flight.switch(record.choice)
        island.logger.extend(record.lines)
        island.history = record.history
        island.totals = record.totals
        island.finished_at = record.finished_at
        island.strayed_in = None
        island.reach(record.step)

    def _pieces(self, stream: StreamReceiver) -> Iterator[tuple[int, Piece]]:
        room = sum(t.nbytes for group in self._island.learner.state().values() for t in group.values())
        room += _POLICY_COPIES * self._island.learner.replica.weights.nbytes
        received = 0
        buffer = bytearray(CHUNK_BYTES)
        reported = time.monotonic()
        name = ""
        with self._explaining():
            while name != MANIFEST:
                if not (
                    isinstance(record := _decode(item := stream.wait()), StateFile) and FILE_NAME.fullmatch(record.name)
                ):
                    raise ProtocolError("it sent something that is no part of a checkpoint")
                if (received := received + item.size) > room + _MAX_LOG_BYTES:
                    raise ProtocolError("it sent more than a checkpoint of this model can hold")
                yield record.step, (name := record.name, stream.fill(item, CHUNK_BYTES, lambda _: buffer))
                if time.monotonic() - reported > _PROGRESS_S:
                    reported = time.monotonic()
                    self._island.logger.display.say(f"Receiving step {record.step}: {received / 1e6:,.1f} MB so far.")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ProtocolError, DamagedCheckpoint) as error:
            self.close()
            raise PeerLost(f"Could not catch up with island {self.donor.name}: {describe(error)}.") from None
        except BaseException:
            self.close()
            raise


def _decode(item: StreamItem) -> Record:
    try:
        return msgspec.msgpack.decode(item.header, type=Record)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ProtocolError(f"it sent a damaged record: {error}") from None
