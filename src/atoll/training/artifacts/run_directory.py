"""A run's folder: where its files are, which run it belongs to, and the lock on it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import msgspec
from transformers import GenerationConfig

from atoll.chat.tokenizer import end_of_turn_ids
from atoll.config.options import flag, make, read_toml
from atoll.config.train import TrainConfig, as_toml
from atoll.core.errors import UserError
from atoll.core.files import remove_abandoned, scratch_folder, write_text
from atoll.core.locks import is_locked, locked_folder
from atoll.core.owned_files import RUN_ENTRIES, publish, staging_parent
from atoll.core.progress import ProgressDisplay
from atoll.models import ladder_conversion
from atoll.models.adapters.starting_point import copy_starting_point
from atoll.models.loading import source
from atoll.models.loading.portable import copy_companion_files
from atoll.models.loading.save import save_random_model
from atoll.training.artifacts.run_start import RunStart, read_model_config
from atoll.training.job import Job

FORMAT = 1
_RECORD_REMEDY = 'Copy it from another island of the run, or write {"format": 1} to it to resume unchecked.'


class _RunRecord(msgspec.Struct):
    """The contents of `run.json`."""

    format: int
    identity: dict[str, Any] = {}
    start: RunStart = RunStart()


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.toml"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "events.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.reference_logprobs = self.path / "reference_logprobs.jsonl"
        self.fleet = self.path / "fleet.json"
        self.checkpoints = self.path / "checkpoints"
        self.stage_checkpoints = self.path / "stages"
        self.base = self.path / "base"

    def of_local_island(self, index: int) -> "RunDirectory":
        """The folder of one of the further islands that `--islands` starts."""
        return RunDirectory(self.path / "islands" / str(index))

    @property
    def has_checkpoints(self) -> bool:
        return self.checkpoints.exists() or self.stage_checkpoints.exists()

    @property
    def has_begun(self) -> bool:
        """A run that never took a step has nothing to lose."""
        return self.has_checkpoints or (self.metrics.exists() and self.metrics.stat().st_size > 0)

    def identity(self) -> dict[str, Any]:
        return self._read_record().identity

    def start(self) -> RunStart:
        start = self._read_record().start
        if start.model_config is None:
            return msgspec.structs.replace(start, model_config=read_model_config(self.base))
        return start

    def record_start(self, start: RunStart) -> None:
        """For a joiner, which learns it only after it has claimed the folder."""
        self._write_record(self.identity(), start)

    def _write_record(self, identity: dict[str, Any], start: RunStart | None) -> None:
        if self.record.exists() and self.has_begun:
            if start:
                self.start().require_same_config(start, str(self.path))
            start = start or self.start()
        record = msgspec.to_builtins(_RunRecord(FORMAT, identity, start or RunStart()))
        write_text(self.record, json.dumps(record, indent=1) + "\n")

    def _read_record(self) -> _RunRecord:
        try:
            record = msgspec.json.decode(self.record.read_bytes(), type=_RunRecord)
        except OSError as error:
            raise UserError(f"{self.path} is not a run's folder: {error}") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise UserError(f"{self.record} is damaged: {error}. {_RECORD_REMEDY}") from None
        if record.format > FORMAT:
            raise UserError(f"{self.path} has format {record.format}, and this atoll reads up to {FORMAT}. Upgrade.")
        return record

    @contextmanager
    def claim(self, identity: dict[str, Any], start: RunStart | None = None) -> Iterator[None]:
        """Hold the folder for this run. One that is in use, or holds anything else, is refused and left untouched."""
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked_folder(self.path))
                self._require_same_run(identity)
                self._write_record(identity, start)
            except BlockingIOError:
                raise UserError(f"Another atoll is running in {self.path}. Give this one another --out.") from None
            except OSError as error:
                raise self._unwritable(error) from None
            remove_abandoned(self.path, unlocked_after_s=0)
            for name in ("base", "model", "adapter", "sweep", "data/train", "data/eval", "data/teacher"):
                remove_abandoned(self.path / name)
            yield

    def is_free(self) -> bool:
        """Whether no atoll is running in it."""
        return not is_locked(self.path)

    def write_config(self, job: Job) -> None:
        write_text(self.config, as_toml(job.options))

    def read_config(self) -> TrainConfig:
        """For a run of `atoll rl`, this gives the options that training has too."""
        values = read_toml(self.config)
        for key in ("out", "store"):  # Nothing reads them here, and older runs may hold URLs that are now refused.
            values.pop(key, None)
        if "reward" in values:
            known = {field.name for field in fields(TrainConfig)}
            values = {key: value for key, value in values.items() if key in known}
        return make(TrainConfig, values)

    def write_base(self, job: Job, keep_weights: bool = True) -> None:
        """Writes what export and joiners need besides a checkpoint: the model's config, and the tokenizer as used."""
        inputs = job.inputs
        config = job.config
        # Other islands may be training on quantized weights before there is a checkpoint.
        is_in_use = self.checkpoints.exists() or (config.quantize and self.has_begun)
        if keep_weights and is_in_use and source.weight_files(self.base):
            return
        with scratch_folder(staging_parent(self.base)) as scratch:
            base = scratch / "base"
            base.mkdir()
            if not source.weight_files(inputs.folder) and (config.lora or job.options.listen):
                # Another release of torch, or another machine, may draw other weights from the same seed.
                save_random_model(inputs.folder, base, config.seed, config.trust_remote_code)
            model_code = list(inputs.folder.glob("*.py")) if config.trust_remote_code else []
            for path in [inputs.folder / "config.json", *model_code]:
                shutil.copyfile(path, base / path.name)
            inputs.tokenizer.save_pretrained(base)
            copy_starting_point(inputs.folder, base)
            copy_companion_files(inputs.folder, base)
            (base / "generation_config.json").write_text(_generation_config(job).to_json_string(), encoding="utf-8")
            if config.ladder and config.lora:
                ladder_conversion.complete_base_folder(base, inputs.folder)
            publish(base, self.base, ProgressDisplay().say)

    def with_drawn_weights(self, job: Job) -> Job:
        """The job, on the random weights that `write_base` kept if it kept any."""
        if source.weight_files(job.inputs.folder) or not source.weight_files(self.base):
            return job
        return replace(job, inputs=replace(job.inputs, folder=self.base))

    def _require_same_run(self, identity: dict[str, Any]) -> None:
        if not self.record.exists():
            if any(self.checkpoints.glob("step-*/checkpoint.json")):
                raise UserError(f"{self.record} is missing. {_RECORD_REMEDY}")
            if found := [name for name in RUN_ENTRIES if (self.path / name).exists()]:
                raise UserError(
                    f"{self.path} is not a run's folder, and a run would overwrite its {found[0]}. Change --out."
                )
            return
        recorded = self.identity()
        if not (recorded and self.has_begun):
            return
        if recorded.get("sync") != identity.get("sync"):
            raise UserError(
                f"The run in {self.path} cannot change to or from a federated --sync. "
                "Export it, and start a new run with that --model and another --out."
            )
        differences = [
            f"{flag(key)} is {identity.get(key)}, not {recorded.get(key)}"
            for key in identity | recorded
            if recorded.get(key) != identity.get(key)
        ]
        if differences:
            raise UserError(
                f"{self.path} holds a different run: now {'; '.join(differences)}. "
                "Give another --out, or the old options to resume."
            )

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(f"Cannot write to --out {self.path}: {error.strerror}.")


def _generation_config(job: Job) -> Any:
    """The model's generation config, which must also stop at the token that training ends each response with."""
    inputs = job.inputs
    is_chat = job.corpus.stats.format != "text"
    stop_ids = end_of_turn_ids(inputs.tokenizer) if is_chat else []
    return generation_config_stopping_at(stop_ids, inputs.folder, inputs.model_config)


def generation_config_stopping_at(stop_ids: list[int], folder: Path, model_config: Any) -> Any:
    """The generation config of the model in `folder`, with these stop tokens after its own."""
    try:
        generation = GenerationConfig.from_pretrained(folder)
    except OSError:
        generation = GenerationConfig.from_model_config(model_config)
    generation._from_model_config = False
    if stop_ids:
        known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        stops = [stop for stop in dict.fromkeys([*known, *stop_ids]) if stop is not None]
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops
    return generation
