"""`TrainState`: what one island has trained, and how far the fleet is known to have come."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import msgspec
import torch
from torch import Tensor

from atoll.checkpoint.base import Snapshot
from atoll.core import mapped
from atoll.core.device import free_memory
from atoll.core.errors import UserError
from atoll.diagnose.log import pack
from atoll.net.membership.state_machine import generation_number, own_history
from atoll.net.messages import Member
from atoll.sync.auto import LinkSpeed, SyncMeasurements
from atoll.sync.in_flight import InFlightMessages
from atoll.training.artifacts.checkpoint_metadata import LocalProgress, read_metadata
from atoll.training.artifacts.migrations import upgrade_snapshot
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.early_stopping import is_out_of_patience
from atoll.training.held_out_metrics import MetricEvaluator
from atoll.training.job import Job
from atoll.training.learner import Learner
from atoll.training.memory.sizing import Sizing
from atoll.training.telemetry.logger import RunLogger
from atoll.training.telemetry.throughput import Totals

PRIVATE_GROUP = "site"
"""The group of a checkpoint that follows from a federated site's data alone. It stays in that site's folder."""
_EXCHANGE_COPIES = 7
"""How many copies of the weights an exchange may hold: the shared weights, and messages in flight."""


class TrainState:
    """The learner, the step and the messages in flight: all that a checkpoint or a joining island needs."""

    def __init__(
        self,
        job: Job,
        folder: RunDirectory,
        logger: RunLogger,
        device: torch.device,
        learner: Learner,
        sizing: Sizing,
    ) -> None:
        """`device` is the one that the island's link may use. An offloaded replica lies on the host all the same."""
        self.job = job
        self.folder = folder
        self.logger = logger
        self.device = device
        self.learner = learner
        self.sizing = sizing
        self.in_flight = InFlightMessages(learner.replica)
        self.step = 0
        """The last step whose samples have all been trained on, as far as this island knows. The log ends there."""
        self.totals = Totals()
        self.shares: dict[int, LocalProgress] = {}
        """This island's part of later steps. With local updates, it commits them before it hears from the others."""
        self.finished_at: int | None = None
        """The number of steps of the job that has been finished. If that ended early, `step` is lower."""
        self.history = ""
        """The last generation whose state this island shares."""
        self.diverged_in: int | None = None
        """That generation's number, once the state has become this island's alone."""
        self.rewound_from = 0
        self.measured: SyncMeasurements | None = None
        self.own_link: LinkSpeed | None = None
        """The speed of the link to the island that this one has just caught up with."""
        self.metric_evaluator: MetricEvaluator | None = None
        self.fences: list[Callable[[], None]] = []
        self.on_gradient: Callable[[Tensor], None] = lambda _: None
        self.on_progress: Callable[[], None] = lambda: None
        self.on_drift: Callable[[Member, str], None] = lambda *_: None
        """Called with the member whose state differs from the majority's, and the generation."""
        self.on_recording: Callable[[bytes], None] = lambda _: None
        """Called with the recording that came with another island's state."""

    @property
    def finished(self) -> bool:
        return self.finished_at == self.job.steps

    def reopen(self) -> None:
        """Let a run that has ended early go on, unless `--patience` would end it again."""
        if self.step < self.job.steps and not is_out_of_patience(self.job.config, self.folder):
            self.finished_at = None

    @property
    def claim(self) -> int:
        """The step by which this history is compared with others. Going back to a snapshot does not lower it."""
        return max(self.step, self.rewound_from)

    @property
    def is_replicated(self) -> bool:
        """Whether its whole state is every member's."""
        return self.in_flight.policy.shared is None and not (self.in_flight.policy.own_state() or self.job.is_federated)

    @property
    def spare_bytes(self) -> int:
        """The memory that a step will not need."""
        ceiling = self.sizing.ceiling_bytes
        free = free_memory(torch.device("cpu"))
        return free if ceiling is None else max(0, min(free, ceiling - self.sizing.memory_bytes))

    @property
    def is_tight(self) -> bool:
        wanted = _EXCHANGE_COPIES * (4 if self.job.config.snapshot_every else 1) * self.learner.replica.weights.nbytes
        on_disk = self.sizing.tiers is not None and self.sizing.tiers.weights == "disk"
        return self.sizing.ceiling_bytes is not None and (on_disk or self.spare_bytes < wanted)

    def fence(self) -> None:
        """Wait for whatever still copies the state. Everything that changes the state calls this first."""
        for fence in self.fences:
            fence()

    def commit(self, step: int, scale: float) -> float:
        """Update from the gradients, and return their norm."""
        is_plain_gradient = not self.in_flight.decode_gradient() and not self.in_flight.choice.steps_alone
        # A follower takes an optimizer step for each gradient that it gets, and even zeros would move its weights.
        if is_plain_gradient and self.learner.has_gradient:
            self.on_gradient(self.learner.replica.gradients)
        norm = self.learner.commit(step, scale)
        if self.in_flight.policy.shared is not None:
            self.learner.replica.refresh(False)
        return norm

    def reach(self, step: int) -> None:
        """The log and the totals now go up to `step`."""
        self.step = step
        self.shares = {later: share for later, share in self.shares.items() if later > step}
        self.on_progress()

    def mark_diverged(self) -> None:
        """The state has been found to differ from the fleet's. It is used only if nobody has a better one."""
        if self.diverged_in is None:
            self.diverged_in = generation_number(self.history)
        self.history = own_history()

    def snapshot(self, for_follower: bool = False) -> Snapshot:
        """Live tensors. Those that forward passes change are copied at once."""
        self.learner.replica.refresh(True)
        tensors = self.learner.state()
        shared = self.in_flight.policy.weights_for_joiner()
        trained = self.learner.replica.layout
        allocator = mapped.MmapAllocator(self.folder.path)
        tensors["weights"] |= {
            name: allocator.clone(tensor) for name, tensor in tensors["weights"].items() if name not in trained.spans
        }
        if for_follower and shared is not None:
            # The link may be slow. A follower starts from the shared weights, and its moments will be its own.
            tensors["weights"] |= trained.views(shared)
            moments = tensors["optimizer"]
            tensors["optimizer"] = {
                name: allocator.clone(tensor, torch.bfloat16) if tensor.ndim and tensor.is_floating_point() else tensor
                for name, tensor in moments.items()
            }
        sync_metadata, tensors["sync"] = self.in_flight.state(common=for_follower)
        metadata: dict[str, Any] = {
            "totals": asdict(self.totals),
            "finished_at": self.finished_at,
            "sync": sync_metadata,
            "cohort": own_history() if for_follower else self.history,
            "shares": {} if for_follower else msgspec.to_builtins(self.shares, str_keys=True),
        }
        if self.learner.executor.log2_loss_scale is not None:
            metadata["log2_loss_scale"] = self.learner.executor.log2_loss_scale
        return Snapshot(self.step, metadata, tensors)

    def for_others(self, snapshot: Snapshot) -> Snapshot:
        """With the logs, for an island that does not have this one's folder, and without what is private to a site."""
        texts = {"metrics": self.folder.metrics.read_bytes() + b"\n", "timings": pack(self.folder.path)}
        logs = {name: torch.frombuffer(bytearray(text), dtype=torch.uint8) for name, text in texts.items()}
        tensors = {group: named for group, named in snapshot.tensors.items() if group != PRIVATE_GROUP}
        return Snapshot(snapshot.step, snapshot.metadata, tensors | {"log": logs}, snapshot.slices)

    def require_within_run(self, snapshot: Snapshot) -> None:
        if snapshot.step > self.job.steps:
            raise UserError(
                f"{self.folder.path} is already at step {snapshot.step}, beyond the {self.job.steps} asked for."
            )

    def restore(self, snapshot: Snapshot) -> None:
        self.require_within_run(snapshot)
        snapshot = upgrade_snapshot(snapshot, self.job.inputs.model_config, self.job.config.trust_remote_code)
        metadata = read_metadata(snapshot)
        self.fence()
        self._restore_tensors(snapshot)
        self.step = snapshot.step
        self.totals = metadata.totals
        self.finished_at = metadata.finished_at
        self.history = metadata.cohort
        self.rewound_from = 0
        self.shares = metadata.shares
        self.learner.executor.log2_loss_scale = metadata.log2_loss_scale
        self.in_flight.restore(metadata.sync_metadata, snapshot.tensors["sync"])
        self.restore_logs(snapshot)

    def _restore_tensors(self, snapshot: Snapshot) -> None:
        for group, tensors in self.learner.state().items():
            for name, tensor in tensors.items():
                saved = snapshot.tensors.get(group, {}).get(name)
                if saved is None and self.job.is_federated and group != "weights":
                    continue  # It is another site's state, or that of another federated preset.
                if saved is None or saved.shape != tensor.shape:
                    raise UserError(
                        f"The state of step {snapshot.step} does not fit this model, at {name}. "
                        "Use the same releases of transformers and peft as the run."
                    )
                mapped.copy(tensor, saved)

    def restore_logs(self, snapshot: Snapshot) -> None:
        logs = snapshot.tensors.get("log", {})
        metrics = logs.get("metrics")
        self.logger.rewind(snapshot.step, None if metrics is None else metrics.numpy().tobytes())
        timings = logs.get("timings")
        if timings is not None:
            self.on_recording(timings.numpy().tobytes())
