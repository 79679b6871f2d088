"""What an island starts from, whether it created the run or joined it, and what it passes on to later joiners."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from atoll.config.metrics import without_code
from atoll.core.errors import UserError
from atoll.core.files import write_text
from atoll.core.owned_files import read_record
from atoll.models.loading import source
from atoll.net.files.partial import whole_path
from atoll.net.membership.connections import PeerConnections
from atoll.scoring.prompts import store_prompts
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.job import FLEET_OPTIONS, SITE_OPTIONS, Job

FORMAT = 1
PROMPTS_FILE = "data/eval/prompts.json"
"""Where a joiner keeps the prompts of `--metric`."""


class JoinConfig(msgspec.Struct):
    """What a joiner is told about the run. It is stored in `fleet.json`."""

    config: dict[str, Any]
    dtype: str
    identity: dict[str, Any]
    random: bool
    """Whether the model starts from random weights."""
    needs: int
    """How many islands must gather for the first step."""
    tokens: str = ""
    """The start of the tokens' fingerprint. The identity of a run whose tokens were corrected has the old one."""

    @classmethod
    def of(cls, job: Job) -> "JoinConfig":
        config = job.config
        shared = {option: getattr(config, option) for option in FLEET_OPTIONS}
        shared["metric"] = config.metric and without_code(config.metric)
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
            record = msgspec.json.decode(folder.fleet.read_bytes(), type=cls)
        except (OSError, msgspec.DecodeError, RecursionError):
            return None
        return record if record.format == FORMAT else None


@dataclass(frozen=True)
class Bootstrap:
    """Everything that an island has before it loads the model."""

    job: Job
    folder: RunDirectory
    first_folder: RunDirectory
    """The folder of this machine's first island, which has the model's config and tokenizer."""
    join_config: JoinConfig
    name: str
    connections: PeerConnections
    min_islands: int
    founder: bool
    known_addresses: list[str] = field(default_factory=list)
    """Where other islands may be."""
    on_loaded: Callable[[], None] = lambda: None
    """Called once the model is loaded and the checkpoint restored."""

    def __post_init__(self) -> None:
        if not self.job.config.pool:
            source.refuse_partial_weights(self.job.inputs.folder)

    @property
    def is_open(self) -> bool:
        """Whether islands of other machines may take part."""
        return bool(self.job.config.listen or self.job.config.join)

    def files(self) -> dict[str, Path]:
        """The files that a joiner needs, by their names in its run folder."""
        job = self.job
        weights = [whole_path(path) for path in source.weight_files(job.inputs.folder)]
        if any(path.suffix == ".bin" for path in weights):
            raise UserError("Joiners take no pickled weights. Load the model and save it again, to get safetensors.")
        base = self.first_folder.base
        # Not what the user has put there. A folder from before atoll kept a record has only the names to go by.
        names = read_record(base) or [path.name for path in base.iterdir()]
        found = [*(base / name for name in names if source.SAFE_FILE.fullmatch(name)), *weights]
        files = {f"base/{path.name}": path for path in found}
        if not (job.is_federated or job.is_online):
            for name, corpus in (("train", job.corpus), ("eval", job.eval_corpus)):
                if corpus:
                    files |= {f"data/{name}/{path.name}": path for path in corpus.folder.iterdir()}
            if job.config.metric:
                files[PROMPTS_FILE] = store_prompts(job.eval_prompts.without_rows())
            if job.teacher_targets:
                files |= {f"data/teacher/{path.name}": path for path in job.teacher_targets.files()}
        return files

    def write_record(self, addresses: list[str]) -> None:
        assert self.connections.bound
        host, port = self.connections.bound
        record = FleetRecord(FORMAT, self.join_config, self.name, self.job.config.join, host, port, addresses)
        write_text(self.folder.fleet, msgspec.json.format(msgspec.json.encode(record)).decode() + "\n")

    def describe(self) -> dict[str, Any]:
        """For the other islands that `--islands` starts, which read this one's files where they are."""
        job = self.job
        assert self.connections.bound
        # An online job keeps its prompts in memory.
        corpora = [] if job.is_online else [job.corpus, job.eval_corpus]
        return {
            "config": dataclasses.asdict(job.config),
            "model": str(job.inputs.folder),
            "corpora": [str(corpus.folder) for corpus in corpora if corpus],
            "prompts": str(store_prompts(job.eval_prompts)) if job.config.metric else None,
            "teacher_targets": job.teacher_targets and str(job.teacher_targets.folder),
            "fingerprint": job.corpus.fingerprint,
            "join_config": msgspec.to_builtins(self.join_config),
            "name": self.name,
            "host": self.connections.bound[0],
            "token": self.connections.token,
            "min_islands": self.min_islands,
            "founder": self.founder,
        }
