"""The follower's side of catching up: take a donor's snapshot, then apply its updates up to its step."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import msgspec
import torch

from atoll.checkpoint.base import DamagedCheckpoint, FileChunk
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
from atoll.training.elastic.state_sender import MergeUpdate, ProgressUpdate, StateFile, StateRecord, updates_go_to_disk
from atoll.training.state import TrainState

_MAX_LOG_BYTES = 4 << 30
_MAX_PAYLOADS = 1024
_POLICY_COPIES = 3
_PROGRESS_S = 5.0


class StateReceiver:
    """Any call may raise `PeerLost`. The island then holds either its old state or a whole one of the donor's."""

    def __init__(
        self, state: TrainState, checkpoints: CheckpointManager, fleet: Fleet, donor: Member, check: Check
    ) -> None:
        """It returns once the island holds the snapshot."""
        self._state = state
        self.donor = donor
        self._stream: StreamReceiver | None = None
        state.logger.event("following", f"Fetching the run's state from island {donor.name}.", island=donor.name)
        with self._as_peer_lost():
            stream = fleet.request_state(donor, check)
            self._stream = stream
            speed = LinkSpeed(*stream.begin(), ALONE.probe_s)
            checkpoints.wait()
            chunks = self._receive_snapshot(stream)
            step, first = next(chunks)
            # Through the disk, so that a broken transfer spoils nothing, and the island has a checkpoint at once.
            path = checkpoints.folder.write(step, chain([first], (chunk for _, chunk in chunks)))
            if checkpoints.replay.restore(read(Path(path))):
                checkpoints.save(math.inf)  # In the place of one that has no weights.
        state.measured = None
        state.own_link = speed
        state.logger.event("received", f"Received step {step} from island {donor.name}.", step=step)

    def apply(self, timeout_s: float) -> bool:
        """Apply the donor's next update, and say whether one came in time."""
        assert self._stream
        state = self._state
        replica = state.learner.replica
        with self._as_peer_lost():
            item = self._stream.next(timeout_s)
            if not item:
                return False
            record = _decode(item)
            size = replica.gradients.nbytes
            limit = min(record.count, _MAX_PAYLOADS) * (2 * size + 4096) if isinstance(record, MergeUpdate) else size
            data = self._receive(self._stream, size_within(item, limit))
            state.fence()
            match record:
                case MergeUpdate(choice, step, count) if count > 0 and choice != EXACT and len(data) % count == 0:
                    payloads = [part.to(replica.weights.device, copy=True) for part in data.chunk(count)]
                    state.in_flight.replay(choice, step, payloads)
                case ProgressUpdate() if not len(data) or (len(data), record.step) == (size, state.step + 1):
                    self._apply_progress(record, data)
                case _:
                    raise ProtocolError("it sent a change that does not fit")
        return True

    def close(self) -> None:
        self._state.in_flight.coded = None
        if self._stream:
            self._stream.connection.close()

    def _receive(self, stream: StreamReceiver, num_bytes: int) -> torch.Tensor:
        if updates_go_to_disk(self._state):
            data = mapped.scratch(num_bytes, torch.uint8, self._state.folder.path)
        else:
            data = torch.empty(num_bytes, dtype=torch.uint8, device="cpu")
        for (chunk,) in mapped.chunks(data):
            mapped.reserve(chunk)
            stream.read(chunk.numpy().data)
        return data

    def _apply_progress(self, record: ProgressUpdate, gradient: torch.Tensor) -> None:
        state = self._state
        if len(gradient):
            mapped.copy(state.learner.replica.gradients, gradient.view(torch.float32))
        if len(gradient) or state.in_flight.coded:
            state.commit(record.step, 1.0)
        state.in_flight.switch(record.choice)
        state.logger.extend(record.lines)
        state.history = record.history
        state.totals = record.totals
        state.finished_at = record.finished_at
        state.diverged_in = None
        state.reach(record.step)

    def _receive_snapshot(self, stream: StreamReceiver) -> Iterator[tuple[int, FileChunk]]:
        max_state_bytes = sum(
            tensor.nbytes for group in self._state.learner.state().values() for tensor in group.values()
        )
        max_state_bytes = max(max_state_bytes, self._state.sizing.checkpoint_bytes)  # In a pool, it holds only a stage.
        max_state_bytes += _POLICY_COPIES * self._state.learner.replica.weights.nbytes
        received = 0
        buffer = bytearray(CHUNK_BYTES)
        reported = time.monotonic()
        name = ""
        with self._as_peer_lost():
            while name != MANIFEST:
                item = stream.wait()
                record = _decode(item)
                if not (isinstance(record, StateFile) and FILE_NAME.fullmatch(record.name)):
                    raise ProtocolError("it sent something that is no part of a checkpoint")
                received += item.size
                if received > max_state_bytes + _MAX_LOG_BYTES:
                    raise ProtocolError("it sent more than a checkpoint of this model can hold")
                name = record.name
                yield record.step, (name, stream.fill(item, CHUNK_BYTES, lambda _: buffer))
                if time.monotonic() - reported > _PROGRESS_S:
                    reported = time.monotonic()
                    self._state.logger.display.say(f"Receiving step {record.step}: {received / 1e6:,.1f} MB so far.")

    @contextmanager
    def _as_peer_lost(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ProtocolError, DamagedCheckpoint) as error:
            self.close()
            raise PeerLost(f"Could not catch up with island {self.donor.name}: {describe(error)}.") from None
        except BaseException:
            self.close()
            raise


def _decode(item: StreamItem) -> StateRecord:
    try:
        return msgspec.msgpack.decode(item.header, type=StateRecord)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ProtocolError(f"it sent a damaged record: {error}") from None
