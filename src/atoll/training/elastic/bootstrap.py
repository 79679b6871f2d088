"""What an island starts from, however it came by it, and what it passes on to those that come after it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from atoll.core.errors import UserError
from atoll.core.files import write_text
from atoll.core.owned_files import read_record
from atoll.models import source
from atoll.net.membership.connections import PeerConnections
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.job import FLEET_OPTIONS, SITE_OPTIONS, Job

FORMAT = 1


class JoinConfig(msgspec.Struct):
    """What a joiner is told of the run."""

    config: dict[str, Any]
    dtype: str
    identity: dict[str, Any]
    random: bool
    needs: int
    tokens: str = ""
    """The start of the tokens' fingerprint. The identity of a run whose tokens were corrected has the old one."""

    @classmethod
    def of(cls, job: Job) -> "JoinConfig":
        config = job.config
        shared = {option: getattr(config, option) for option in FLEET_OPTIONS}
        if job.is_federated:
            shared = {option: value for option, value in shared.items() if option not in SITE_OPTIONS}
        random = not source.weight_files(job.inputs.folder)
        return cls(shared, config.dtype, job.identity, random, config.first_islands, job.current_identity["data"])


class FleetRecord(msgspec.Struct):
    """`fleet.json`: how a restarted island finds the others, or goes on if there are none."""

    format: int
    terms: JoinConfig
    name: str
    join: str | None
    host: str
    port: int
    addresses: list[str]

    @classmethod
    def read(cls, folder: RunDirectory) -> "FleetRecord | None":
        """It only saves time, so one that cannot be read counts as none."""
        try:
            memo = msgspec.json.decode(folder.fleet.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError, RecursionError):
            return None
        return memo if memo.format == FORMAT else None


@dataclass(frozen=True)
class Bootstrap:
    job: Job
    folder: RunDirectory
    home: RunDirectory
    """The folder of this machine's first island, which has the model's config and tokenizer."""
    terms: JoinConfig
    name: str
    mesh: PeerConnections
    needs: int
    founder: bool
    known: list[str] = field(default_factory=list)
    """Where other islands may be."""
    on_seated: Callable[[], None] = lambda: None

    @property
    def is_open(self) -> bool:
        """Whether islands of other machines may take part."""
        return bool(self.job.config.listen or self.job.config.join)

    def files(self) -> dict[str, Path]:
        """What a joiner needs."""
        job = self.job
        weights = source.weight_files(self.job.inputs.folder)
        if any(path.suffix == ".bin" for path in weights):
            raise UserError("Joiners take no pickled weights. Load the model and save it again, to get safetensors.")
        base = self.home.base
        # Not what the user has put there. A folder from before atoll kept a record has only the names to go by.
        names = read_record(base) or [path.name for path in base.iterdir()]
        found = [*(base / name for name in names if source.SAFE_FILE.fullmatch(name)), *weights]
        files = {f"base/{path.name}": path for path in found}
        for name, corpus in () if job.is_federated else (("train", job.corpus), ("eval", job.eval_corpus)):
            files |= {f"data/{name}/{path.name}": path for path in corpus.folder.iterdir()} if corpus else {}
        return files

    def remember(self, addresses: list[str]) -> None:
        assert self.mesh.bound
        memo = FleetRecord(FORMAT, self.terms, self.name, self.job.config.join, *self.mesh.bound, addresses)
        write_text(self.folder.fleet, msgspec.json.format(msgspec.json.encode(memo)).decode() + "\n")

    def describe(self) -> dict[str, Any]:
        """For the other islands that `--islands` starts, which read this one's files where they are."""
        job = self.job
        assert self.mesh.bound
        # An online job keeps its prompts in memory.
        corpora = [] if job.is_online else [job.corpus, job.eval_corpus]
        return {
            "config": dataclasses.asdict(job.config),
            "model": str(job.inputs.folder),
            "corpora": [str(corpus.folder) for corpus in corpora if corpus],
            "fingerprint": job.corpus.fingerprint,
            "terms": msgspec.to_builtins(self.terms),
            "name": self.name,
            "host": self.mesh.bound[0],
            "token": self.mesh.token,
            "needs": self.needs,
            "founder": self.founder,
        }
