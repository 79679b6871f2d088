"""One island's state, and its way into and out of checkpoints."""

import secrets
from dataclasses import asdict

import torch

from atoll.checkpoint.base import Snapshot, Store
from atoll.checkpoint.folder import FolderStore
from atoll.core.errors import UserError
from atoll.sync.exchange import Exchange
from atoll.training.build import build_learner
from atoll.training.folder import RunFolder
from atoll.training.job import Job
from atoll.training.journal import Journal
from atoll.training.learner import Learner
from atoll.training.tally import Totals


class Island:
    def __init__(
        self, job: Job, folder: RunFolder, journal: Journal, device: torch.device, spare: bool = False
    ) -> None:
        """A `spare` island shares a disk with the first, and saves only state that the first does not have."""
        self.job, self.folder, self.journal, self._spare = job, folder, journal, spare
        self.checkpoints = FolderStore(folder.checkpoints, job.config.keep_checkpoints, self._warn)
        self.store: Store = self.checkpoints
        learner, sizing, summary = build_learner(job, device)
        self.learner: Learner = learner
        journal.event("loaded", summary, **asdict(sizing))
        self.step, self.totals = 0, Totals()
        self.finished_at: int | None = None
        self.has_history = False
        self.cohort = ""
        """Names one epoch's history. Islands' checkpoints of one step and cohort fit together, even if they differ."""
        self._restored: Snapshot | None = None

    @property
    def finished(self) -> bool:
        return self.finished_at == self.job.steps

    def restore(self, snapshot: Snapshot | None) -> None:
        """Take the state of a checkpoint. With none, the island must not have trained yet."""
        if snapshot is None:
            self.journal.rewind(None)
            return
        if snapshot.step > self.job.steps:
            raise UserError(
                f"{self.folder.path} is already at step {snapshot.step}, beyond the {self.job.steps} asked for."
            )
        for group, tensors in self.learner.state().items():
            for name, tensor in tensors.items():
                saved = snapshot.tensors[group].get(name)
                if saved is None or saved.shape != tensor.shape:
                    raise UserError(f"The checkpoint of step {snapshot.step} does not fit this model, at {name}.")
                tensor.copy_(saved)
        facts = snapshot.facts
        self.step, self.totals, self.has_history = snapshot.step, Totals(**facts["totals"]), True
        self.finished_at, self.cohort = facts["finished_at"], facts["cohort"]
        self._restored = Snapshot(snapshot.step, facts["sync"], {"sync": snapshot.tensors["sync"]})
        self.journal.rewind(snapshot.step)

    def hand_over(self, exchange: Exchange) -> None:
        """Give a new epoch's exchange its part of the restored state."""
        if self._restored:
            exchange.restore(self._restored.facts, self._restored.tensors["sync"])
            self._restored = None

    def save(self, exchange: Exchange, together: bool = True) -> None:
        """`together` says that every island saves this step, with the same messages received."""
        if self._spare and exchange.policy.shared is None:
            return
        sync_facts, sync_tensors = exchange.state()
        cohort = self.cohort if together else secrets.token_hex(8)
        facts = {"totals": asdict(self.totals), "finished_at": self.finished_at, "cohort": cohort, "sync": sync_facts}
        self.store.save(Snapshot(self.step, facts, {**self.learner.state(), "sync": sync_tensors}))
        self.journal.event("checkpoint", f"Saved {self.checkpoints.path(self.step)}.", step=self.step)

    def _warn(self, message: str) -> None:
        self.journal.event("warning", message)
