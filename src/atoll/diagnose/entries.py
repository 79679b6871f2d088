"""The entries of a run's recording, which is stored in `timings/`.

Field names and tags are stored, so they keep their spelling: `epoch` is a generation of the fleet's membership.
Every duration is from one island's own clock.
"""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

FORMAT = 1

FindingKind = Literal["slow_link", "slow_compute", "slow_data", "hang", "crash", "out_of_memory", "bad_numbers"]
FailureClass = Literal["infrastructure", "framework", "script", "unknown"]
Name = Annotated[str, Meta(max_length=300)]
Text = Annotated[str, Meta(max_length=8000)]
Count = Annotated[int, Meta(ge=0, le=2**53)]
Seconds = Annotated[float, Meta(ge=0, le=1e11)]


class _Entry(Struct, tag_field="entry", tag=str.lower, omit_defaults=True, gc=False):
    """Tags are stored in `timings/`, so a class that is renamed keeps its tag."""


class Header(_Entry):
    format: int


class IslandJoined(_Entry, tag="seat"):
    """An island's process has entered a generation."""

    island: Name
    process: Name
    epoch: Name
    step: Count
    joined: Count
    """The number of its first generation, and 0 for the island that started the run."""
    machine: Name
    """Equal for the islands of one command."""
    host: Name
    """Equal for islands that share a kernel, and so its cores."""
    hardware: Name
    """Equal for islands that should be equally fast."""
    threads: Annotated[int, Meta(ge=1, le=1 << 20)]
    cores: list[Count]


class Flow(Struct, array_like=True, gc=False):
    """The bytes that an island received from another over one path in one step."""

    sender: Name
    num_bytes: Count
    seconds: Seconds
    """0 between the islands of one command, whose transfers gloo does not time."""
    path: Name = ""


class StepEntry(_Entry, tag="step"):
    """One island's timings of one step. The part of `seconds` that no other field covers is `other_s`."""

    island: Name
    epoch: Name
    step: Count
    islands: Count
    time: Seconds
    """The Unix time at the step's end. It is shown, and never compared with another island's."""
    seconds: Seconds
    tokens: Count = 0
    data_s: Seconds = 0.0
    compute_s: Seconds = 0.0
    wait_s: Seconds = 0.0
    transfer_s: Seconds = 0.0
    pass_s: Seconds = 0.0
    """The forward and backward passes' part of `compute_s`."""
    cpu_s: Seconds = 0.0
    """The training thread's time on a core during those passes."""
    queued_s: Seconds = 0.0
    """The training thread's time waiting for a core during those passes."""
    flows: list[Flow] = []
    round_trips_s: dict[Name, Seconds] = {}
    update_s: Seconds = 0.0
    """The optimizer step's part of `compute_s`."""
    warming_up: bool = False
    skipped: bool = False
    """The gradient to commit was not finite."""
    spoiled: bool = False
    """This island's own gradient was not finite."""
    unusual: bool = False
    """The step differs from the island's recent ones, so every island should analyze it at once."""

    @property
    def blocked_s(self) -> float:
        return self.wait_s + self.transfer_s

    @property
    def other_s(self) -> float:
        """The time that went to evaluating, saving and changes of membership."""
        return max(self.seconds - self.data_s - self.compute_s - self.blocked_s, 0.0)


class BandwidthSample(_Entry, tag="sounding"):
    """The result of a bandwidth test of one link, as its receiver timed it."""

    sender: Name
    receiver: Name
    epoch: Name
    step: Count
    num_bytes: Annotated[int, Meta(ge=1, le=2**53)]
    seconds: Seconds


IncidentKind = Literal[
    "failed", "killed_for_memory", "stuck", "frozen", "silent", "closed", "vanished", "drift", "low_memory"
]


class Incident(_Entry):
    """What one island saw happen to itself or to another."""

    what: IncidentKind
    island: Name
    process: Name
    epoch: Name
    """The last generation that the island had entered."""
    step: Count
    observer: Name
    text: Text = ""


class Finding(_Entry, omit_defaults=False):
    """One cause that slowed or broke the run, with its evidence and its cost."""

    kind: FindingKind
    island: Name | None
    """None where no island stands out."""
    first_step: Count
    last_step: Count
    evidence: Text
    cost_s: Seconds
    """The wall-clock time that the run has lost to it."""
    advice: Text
    ongoing: bool = False
    peer: Name | None = None
    """The other end, where one link is at fault."""
    failure_class: FailureClass | None = None


class Notice(_Entry):
    """An island has stepped aside, or is coming back."""

    island: Name
    epoch: Name
    step: Count
    aside: bool
    text: Text


class RolloutStall(_Entry, tag="holdup"):
    """In `atoll rl`: the trainer waited for rollouts for much of a step, and this is why."""

    kind: FindingKind
    island: Name
    epoch: Name
    step: Count
    seconds: Seconds
    text: Text


class End(_Entry):
    """How the process that wrote this folder ended."""

    how: Literal["finished", "stopped", "dead"]


Entry = Header | IslandJoined | StepEntry | BandwidthSample | Incident | Finding | Notice | RolloutStall | End
_DECODER = msgspec.json.Decoder(Entry)
_ENCODER = msgspec.json.Encoder()


def encode(entry: Entry) -> bytes:
    return _ENCODER.encode(entry)


def decode(line: bytes) -> Entry | None:
    """None for a damaged line."""
    try:
        entry: Entry = _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return entry


def is_urgent(line: bytes) -> bool:
    """Whether it is anything but a usual step, without the cost of decoding."""
    return not line.startswith(b'{"entry":"step"') or line.endswith(b'"unusual":true}')
