"""Finds the run that a command continues, before its model is resolved and its data is tokenized.

A run's identity depends on the hub commit and on the date that the chat template prints, and its default folder
depends on its identity. So the job is prepared with each earlier run's commit and date, until one gives that run.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from atoll.checkpoint.remote import RemoteStore
from atoll.config.options import make, read_toml
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.core.seeds import derive
from atoll.data.prepare import BUILTIN, days_prepared
from atoll.models.adapters.folder import find_adapter
from atoll.models.loading import hub, source
from atoll.training.adapter_options import recorded_tokens
from atoll.training.artifacts.base_weights import find_cached_base
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.artifacts.run_start import RunStart
from atoll.training.job import DEFAULT_MODEL, USUAL_SEQ_LEN, Job, require_data
from atoll.training.job.inputs import with_objective_from_columns
from atoll.training.telemetry.logger import read_lines

_RUNS = Path("runs")
_RECORDED_DEFAULTS = ("seq_len", "holdout_split", "allow_dropped_text")
_GIVEN_AS_STORED = ("seed", "batch", "lr", "warmup", "schedule", "optimizer", "weight_decay", "lora")


class _EarlierRun(NamedTuple):
    place: str
    identity: dict[str, Any]
    start: RunStart
    first_day: date | None = None
    """The day of its first step or of its claim on the store. It replaces a template date that was not recorded."""


def prepare_run(config: TrainConfig, prepare: Callable[[TrainConfig], Job]) -> tuple[Job, RunStart]:
    """The job of the run that `config` continues, or of a new one. Its `out` is filled in."""
    jobs: dict[TrainConfig, Job] = {}
    for earlier in _earlier_runs(config):
        model = _model_of(earlier, config)
        defaults = _defaults_of(earlier)
        for day in _template_dates(earlier, config):
            tried = _with_defaults(dataclasses.replace(config, model=model, template_date=day), defaults)
            if _had_supervised_default(earlier, defaults, tried):
                tried = _as_supervised(tried, jobs, prepare)
            if tried not in jobs:
                jobs[tried] = prepare(tried)
            job = _with_recorded_adapter(jobs[tried], earlier, tried, prepare)
            job = _with_corrected_tokens(job, earlier)
            if job.identity == earlier.identity:
                start = RunStart.of(job, config.model, defaults)
                earlier.start.require_same_config(start, earlier.place)
                if start.commit and start.commit == earlier.start.commit:
                    start = RunStart.of(job, earlier.start.model, defaults)
                return _with_folder(job), start
            only_data_differs = job.identity | {"data": earlier.identity.get("data")} == earlier.identity
            if not (job.config.template_date and only_data_differs):
                break
    require_data(config)
    # A named folder that holds another run is about to be refused, and its commit and date show what really differs.
    is_refused = config.out and RunDirectory(config.out).has_begun
    reusable = (job for tried, job in jobs.items() if is_refused or _is_as_given(job, tried, config))
    job = next(reusable, None) or prepare(config)
    defaults = {"objective": "auto"} | ({} if config.seq_len else {"seq_len": job.config.seq_len})
    return _with_folder(job), RunStart.of(job, config.model, defaults)


def _had_supervised_default(earlier: _EarlierRun, defaults: dict[str, Any], config: TrainConfig) -> bool:
    """Whether the earlier run began when `--objective auto` meant sft, and the columns now ask for another."""
    if "objective" in defaults or "objective" in earlier.identity:
        return False
    try:
        return with_objective_from_columns(config, "train").objective != config.objective
    except UserError:  # The options may suit sft alone.
        return config.objective == "auto"


def _as_supervised(
    config: TrainConfig, jobs: dict[TrainConfig, Job], prepare: Callable[[TrainConfig], Job]
) -> TrainConfig:
    """With `--objective sft`, and its job added to `jobs`. Unchanged if no earlier release can have run it so."""
    with suppress(UserError):
        supervised = dataclasses.replace(config, objective="sft")
        job = jobs.get(supervised) or prepare(supervised)
        # Those releases refused a pair beside a prompt, unless --columns made `chosen` the completion.
        if "chosen" not in job.corpus.stats.format:
            jobs[supervised] = job
            return supervised
    return config


def _with_corrected_tokens(job: Job, earlier: _EarlierRun) -> Job:
    """The job under the earlier run's identity, if its tokens differ only since the rules of tokenization changed."""
    continued = dataclasses.replace(job, recorded_identity=earlier.identity)
    if continued.identity != earlier.identity or not continued.has_corrected_tokens:
        return job
    if earlier.start.tokens:
        return continued if earlier.start.tokens == job.identity["data"] else job
    recorded = str(earlier.identity["data"])
    with suppress(UserError, OSError, ValueError):  # Then version 1 cannot have read these files.
        if recorded and job.inputs.fingerprint_v1(job.config.data or BUILTIN).startswith(recorded):
            return continued
    return job


def _with_recorded_adapter(
    job: Job, earlier: _EarlierRun, config: TrainConfig, prepare: Callable[[TrainConfig], Job]
) -> Job:
    """The job with the earlier run's commit of an adapter's base model, and the token rows that it trains."""
    base = earlier.start.base
    if base and job.config.base != base and hub.continues(config.base or base, base):
        with suppress(UserError):
            job = prepare(dataclasses.replace(config, base=base))
    if config.train_tokens or job.config.train_tokens == earlier.identity.get("train_tokens"):
        return job
    tokens = recorded_tokens(job.config, earlier.identity)
    return dataclasses.replace(job, config=dataclasses.replace(job.config, train_tokens=tokens))


def claim_store(job: Job, start: RunStart, folder: RunDirectory) -> RemoteStore | None:
    """Claims `--store` before any island does, so that a machine with only the store learns how the run started."""
    if not job.config.store:
        return None
    store = _open_store(job.config.store)
    if store.is_within(folder.checkpoints):
        return None  # That is refused later.
    store.claim(job.identity, msgspec.to_builtins(start))
    return store


def _open_store(url: str) -> RemoteStore:
    """Opens the store only for its record and the base: no checkpoint is written, pruned or downloaded through it."""
    return RemoteStore(url, keep=1, scratch=Path(), warn=lambda _: None)


def _is_as_given(job: Job, tried: TrainConfig, config: TrainConfig) -> bool:
    names = ("model", "objective", *_RECORDED_DEFAULTS)
    same_options = all(getattr(tried, name) == getattr(config, name) for name in names)
    return same_options and job.config.template_date in (None, config.template_date)


def _defaults_of(earlier: _EarlierRun) -> dict[str, Any]:
    if earlier.start.defaults is not None:
        return earlier.start.defaults
    # Runs that record none cut conversations at 2,048 tokens, held out their last samples, and let templates drop text.
    defaults = {"holdout_split": earlier.identity.get("holdout_split", "last"), "allow_dropped_text": True}
    if earlier.identity.get("seq_len") == USUAL_SEQ_LEN:
        defaults["seq_len"] = USUAL_SEQ_LEN
    return defaults


def _with_defaults(config: TrainConfig, defaults: dict[str, Any]) -> TrainConfig:
    filled = {name: getattr(config, name) or defaults[name] for name in _RECORDED_DEFAULTS if name in defaults}
    return make(TrainConfig, dataclasses.asdict(config) | filled)


def _with_folder(job: Job) -> Job:
    """By default the folder follows from the run, so that the same command resumes."""
    default = _RUNS / f"{_folder_prefix(job.config.model)}{derive(str(job.identity)) % 16**6:06x}"
    return dataclasses.replace(job, config=dataclasses.replace(job.config, out=job.config.out or str(default)))


def _folder_prefix(model: str | None) -> str:
    name = model or DEFAULT_MODEL
    named = hub.parse(name)
    return f"{Path(named.repo if named else name).expanduser().absolute().name}-"


def _earlier_runs(config: TrainConfig) -> Iterator[_EarlierRun]:
    folders = [RunDirectory(config.out)] if config.out else _default_folders(config)
    for folder in folders:
        # What is wrong with a folder is said when it is claimed.
        with suppress(UserError, OSError):
            if folder.has_begun:
                yield _EarlierRun(str(folder.path), folder.identity(), folder.start(), _first_day(folder))
    if config.store:
        with suppress(UserError, msgspec.ValidationError):
            held = _open_store(config.store).held_run()
            if held:
                start = msgspec.convert(held.start, RunStart)
                yield _EarlierRun(f"--store {config.store}", held.identity, start, held.claimed)


def _default_folders(config: TrainConfig) -> list[RunDirectory]:
    """The folders that the same command may have written, newest first. Ruling one out costs a read of the data."""
    found = []
    prefix = _folder_prefix(config.model)
    for path in _RUNS.glob("*/"):
        folder = RunDirectory(path)
        with suppress(UserError, OSError):
            if not path.name.startswith(prefix) or folder.start().model not in ("", config.model):
                continue
            identity = folder.identity()
            same_recipe = all(getattr(config, name) in (None, identity.get(name)) for name in _GIVEN_AS_STORED)
            if same_recipe and _file_names(read_toml(folder.config).get("data")) == _file_names(config.data or BUILTIN):
                found.append((folder.record.stat().st_mtime, path))
    return [RunDirectory(path) for _, path in sorted(found, reverse=True)]


def _file_names(sources: Any) -> list[str]:
    names = sources if isinstance(sources, list | tuple) else [sources]
    return [Path(str(name)).absolute().name for name in names]


def _first_day(folder: RunDirectory) -> date | None:
    for line in read_lines(folder.metrics):
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            return date.fromtimestamp(line["time"])
    return None


def _model_of(earlier: _EarlierRun, config: TrainConfig) -> str | None:
    """`--model`, at the earlier run's commit if it names that run's hub model."""
    model = config.model or DEFAULT_MODEL
    if earlier.start.commit and hub.continues(model, earlier.start.model):
        pinned = hub.at_commit(model, earlier.start.commit)
        # If the hub has dropped that commit, a later one may still have the same weights.
        with suppress(UserError):
            source.quiet_libraries()
            if not find_adapter(pinned, config.trust_remote_code):
                source.resolve(pinned, trust_remote_code=config.trust_remote_code)
            return pinned
    elif not earlier.start.commit:
        snapshot = find_cached_base(model, earlier.identity.get("model", ""))
        if snapshot:
            return hub.at_commit(model, snapshot.name)
    return config.model


def _template_dates(earlier: _EarlierRun, config: TrainConfig) -> list[str | None]:
    known = config.template_date or earlier.start.template_date
    if known:
        return [known]
    # The tokens may have been cached before the run began, and its machine may have been in another time zone.
    days = days_prepared(str(earlier.identity.get("data")))
    if earlier.first_day:
        days += [earlier.first_day + timedelta(days=shift) for shift in (0, -1, 1)]
    return [day.isoformat() for day in dict.fromkeys(days)] or [None]
