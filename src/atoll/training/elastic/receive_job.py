"""Gets a joiner its job: checks what an island of the run offers, then fetches it or finds it on this machine."""

import dataclasses
import re
from functools import partial
from pathlib import Path

import msgspec

from atoll.config.metrics import metric_name, without_code
from atoll.config.options import flag, make
from atoll.config.train import TrainConfig
from atoll.core.errors import ProtocolError, UserError
from atoll.core.files import link_file, scratch_folder
from atoll.core.owned_files import add_file, expect_files
from atoll.data.corpus import Corpus
from atoll.models import ladder_conversion
from atoll.models.adapters.starting_folder import starting_folder
from atoll.models.gguf.locate import is_gguf
from atoll.models.loading import hub, source
from atoll.models.loading.cache import cached_folder, hash_of
from atoll.models.loading.chat_template import read_chat_template
from atoll.models.loading.save import save_random_model
from atoll.net.files.partial import discard_partial_files
from atoll.net.membership.contact import Contact
from atoll.net.messages import FileOffer
from atoll.quantization import weights_file
from atoll.scoring.metrics import check_prompts, open_metrics
from atoll.scoring.prompts import load_prompts
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.artifacts.run_start import RunStart
from atoll.training.elastic.bootstrap import PROMPTS_FILE, JoinConfig
from atoll.training.elastic.partial_weights import can_fetch_in_part, ranges_for_loading
from atoll.training.job import FLEET_OPTIONS, Job, model_id, open_inputs, read_job
from atoll.training.job.metric_prompts import with_metric_prompts
from atoll.training.job.teacher import open_teacher
from atoll.training.sync_options import wanted_sync
from atoll.training.telemetry.logger import RunLogger

_ALLOWED = re.compile(
    rf"base/{source.SAFE_FILE.pattern}|data/(train|eval)/\w+\.(json|bin)|data/teacher/\w+\.(json|bin|safetensors)"
)
_LOCAL_COPIES = ("model", "base", "teacher", "data", "eval_data", "columns", "chat_template", "metric")


def read_join_config(offer: FileOffer) -> JoinConfig:
    try:
        return msgspec.convert(offer.settings, JoinConfig)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"The run sent settings that make no sense here: {error}") from None


def fleet_config(own_config: TrainConfig, join_config: JoinConfig) -> TrainConfig:
    """The run's options, with this machine's own choices for the rest."""
    if unknown := sorted(set(join_config.config) - set(FLEET_OPTIONS)):
        raise UserError(
            f"The run uses the option {unknown[0]}, which this atoll does not share. Install the same release."
        )
    if own_config.chat_template:
        template = read_chat_template(own_config.chat_template, own_config.trust_remote_code)
        if template != join_config.config.get("chat_template"):
            raise UserError("--chat-template here is not the run's. A joiner needs only --join.")
    dtype = join_config.dtype if own_config.dtype == "auto" else own_config.dtype
    config = make(TrainConfig, dataclasses.asdict(own_config) | join_config.config | {"dtype": dtype})
    config = dataclasses.replace(config, metric=_own_metrics(own_config, config))
    defaults = TrainConfig()
    for option in FLEET_OPTIONS:
        ours = getattr(own_config, option)
        theirs = getattr(config, option)
        if option not in _LOCAL_COPIES and ours not in (theirs, getattr(defaults, option)):
            raise UserError(f"{flag(option)} is {ours} here, but {theirs} in the run. A joiner needs only --join.")
    if config.is_federated and not own_config.data:
        raise UserError(f"In this run (--sync {config.sync}) every site trains on data of its own. Add --data.")
    if config.is_federated and config.teacher and not own_config.teacher:
        raise UserError(
            f"In this run (--sync {config.sync}) every site runs the teacher on its own data. "
            f"Add --teacher, with this machine's copy of {config.teacher}."
        )
    wanted_sync(config)  # Options that cannot work are refused before anything is fetched.
    return config


def _own_metrics(own_config: TrainConfig, config: TrainConfig) -> tuple[str, ...] | None:
    """Of a function that a peer names, only the name is kept. A federated site may bring its own, for its own rows."""
    theirs = config.metric and without_code(config.metric)
    if own_config.metric and without_code(own_config.metric) != theirs:
        names = ",".join(map(metric_name, theirs or ())) or "not given"
        raise UserError(f"--metric is {','.join(own_config.metric)} here, but {names} in the run. Leave it out.")
    return own_config.metric if own_config.metric and config.is_federated else theirs


def check_model(own_config: TrainConfig, join_config: JoinConfig) -> Path | None:
    """The folder of the joiner's own copy of the model, if it names one."""
    if not own_config.model:
        return None
    # A bare hub name means the run's commit of that model.
    theirs = str(join_config.config["model"])
    name = theirs if hub.continues(own_config.model, theirs) else own_config.model
    their_base = join_config.config.get("base")
    base = own_config.base or (their_base if their_base and hub.parse(their_base) else None)
    folder = starting_folder(
        name, base, join_config.config.get("add_tokens") or (), trust_remote_code=own_config.trust_remote_code
    )
    ours = model_id(own_config.model, folder)
    if ours != join_config.identity["model"]:
        theirs = f"{theirs} ({join_config.identity['model']})"
        raise UserError(f"The model here is {own_config.model} ({ours}), but the run's is {theirs}. Leave out --model.")
    return folder


def receive_job(
    contact: Contact,
    own_config: TrainConfig,
    config: TrainConfig,
    join_config: JoinConfig,
    folder: RunDirectory,
    logger: RunLogger,
) -> Job:
    files = contact.offer.files
    if refused := [name for name in files if not _ALLOWED.fullmatch(name)]:
        raise ProtocolError(f"The run offers {refused[0]!r}, which is no part of a model or its data.")
    if not any(name.endswith((".safetensors", ".gguf")) for name in files):
        raise ProtocolError("The run offers no weights.")
    if own_config.trust_remote_code:
        _require_own_model(own_config, join_config)
        data_files = {name: info for name, info in files.items() if name.startswith("data/")}
        contact.fetch(data_files, folder.path, logger.event)
        job = job_from_folder(own_config, config, join_config, folder)
        _check_own_corpus(own_config, config, join_config, job.inputs.folder)
        folder.record_start(RunStart.of(job, config.model))
        _write_own_base(contact, job, folder, logger)
        return _with_the_runs_quantized_weights(job, folder)
    _fetch_files(contact, own_config, config, join_config, folder, logger)
    job = job_from_folder(own_config, config, join_config, folder)
    folder.record_start(RunStart.of(job, config.model))
    if job.config.ladder and job.config.lora:
        ladder_conversion.complete_base_folder(folder.base, job.inputs.folder)
    return job


def _write_own_base(contact: Contact, job: Job, folder: RunDirectory, logger: RunLogger) -> None:
    """From the joiner's own copy of the model, but for the weights of `--quantize`, which it could not reproduce."""
    name = f"base/{weights_file.NAME}"
    if not (job.config.quantize and name in contact.offer.files):
        folder.write_base(job, keep_weights=False)
        return
    with scratch_folder(folder.path) as scratch:
        contact.fetch({name: contact.offer.files[name]}, scratch, logger.event, have=[folder.path / name])
        folder.write_base(job, keep_weights=False)
        add_file(folder.base, scratch / name)


def _with_the_runs_quantized_weights(job: Job, folder: RunDirectory) -> Job:
    """For a joiner that trusts code. It loads nothing else from the run's `base/`, which a peer may have filled."""
    own = job.inputs.folder
    weights = folder.base / weights_file.NAME
    if not (job.config.quantize and weights.exists()) or source.is_quantized(own):
        return job
    own_weights = source.weight_files(own)
    files = sorted(path for path in own.iterdir() if path.is_file() and path not in own_weights)

    def write(out: Path) -> None:
        for path in [*files, weights]:
            link_file(out / path.name, path)

    linked = cached_folder("joined", hash_of([weights], *(str(path.absolute()) for path in [*files, weights])), write)
    return dataclasses.replace(job, inputs=dataclasses.replace(job.inputs, folder=linked))


def _fetch_files(
    contact: Contact,
    own_config: TrainConfig,
    config: TrainConfig,
    join_config: JoinConfig,
    folder: RunDirectory,
    logger: RunLogger,
) -> None:
    files = contact.offer.files
    fetch = partial(contact.fetch, into=folder.path, on_event=logger.event)
    base_files = {name: info for name, info in files.items() if name.startswith("base/")}
    expect_files(folder.base, {Path(name).name: info.sha256 for name, info in base_files.items()})
    # The run's model may lie at the same path here, or in the hub's cache. Only files with the right hash are used.
    places = [
        check_model(own_config, join_config),
        source.cached_snapshot(config.model or ""),
        Path(config.model or ""),
    ]
    if config.base:
        places += [source.cached_snapshot(config.base), Path(config.base)]
    have = [place / Path(name).name for place in places if place for name in base_files]
    if is_gguf(Path(config.model or "")):
        have.append(Path(config.model or ""))
    # The config and the tokenizer come first. With them, the data and random weights may be made here.
    small = {name: info for name, info in base_files.items() if "safetensors" not in name and ".gguf" not in name}
    fetched = [fetch(small, have=have)]
    have += _check_own_corpus(own_config, config, join_config, folder.base)
    with scratch_folder(folder.path) as random_weights:
        if join_config.random:
            save_random_model(folder.base, random_weights, config.seed, config.trust_remote_code)
        rest = {name: info for name, info in files.items() if name not in small}
        in_part = [name for name in base_files if can_fetch_in_part(config, folder.base, Path(name).name)]
        fetched.append(fetch(rest, have=[*have, *random_weights.iterdir()], parts=dict.fromkeys(in_part, ())))
    discard_partial_files(folder.base, keep=[Path(name).name for name in in_part])
    if source.has_partial_weights(folder.base):
        needed = {f"base/{path.name}": ranges for path, ranges in ranges_for_loading(config, folder.base).items()}
        parts = {name: ranges for name, ranges in needed.items() if not (folder.path / name).exists()}
        fetched.append(fetch({name: files[name] for name in parts}, parts=parts))
    received = sum(result.bytes_received for result in fetched)
    reused = sum(result.bytes_reused for result in fetched)
    message = f"Received {received / 1e6:,.1f} MB; {reused / 1e6:,.1f} MB were here already."
    logger.event("fetched", message, bytes_received=received, bytes_reused=reused)


def job_from_folder(own_config: TrainConfig, config: TrainConfig, join_config: JoinConfig, folder: RunDirectory) -> Job:
    """The job whose files are already in the run folder."""
    model = folder.base
    if own_config.trust_remote_code:
        model = _require_own_model(own_config, join_config)
        config = dataclasses.replace(config, model=str(model.absolute()))
    inputs = open_inputs(config, model)
    if config.is_federated:
        job = read_job(config, inputs, join_config.identity["model"], own_config.data, own_config.eval_data)
        job = dataclasses.replace(job, federation=join_config.identity["data"])
        job = with_metric_prompts(job, own_config.data, own_config.eval_data)
        check_prompts(open_metrics(config.metric or ()), job.eval_prompts.prompts)
    else:
        eval_corpus = Corpus(folder.path / "data/eval") if config.eval_data else None
        job = Job(config, inputs, join_config.identity["model"], Corpus(folder.path / "data/train"), eval_corpus)
        if config.metric:
            job = dataclasses.replace(job, eval_prompts=load_prompts(folder.path / PROMPTS_FILE))
    job = _with_teacher(job, own_config, join_config, folder)
    return _with_the_runs_quantized_weights(job, folder) if own_config.trust_remote_code else job


def _with_teacher(job: Job, own_config: TrainConfig, join_config: JoinConfig, folder: RunDirectory) -> Job:
    """A joiner is sent the teacher's outputs. It opens only a teacher that it names, as a federated site must."""
    if own_config.teacher:
        if not job.config.teacher:
            raise UserError("The run has no teacher. Leave out --teacher.")
        teacher = open_teacher(dataclasses.replace(job.config, teacher=own_config.teacher), job.inputs)
        theirs = join_config.identity.get("teacher")
        if teacher.spec.model != theirs:
            fix = "Give a copy of that one." if job.is_federated else "Leave out --teacher."
            raise UserError(
                f"The teacher here is {own_config.teacher} ({teacher.spec.model}), "
                f"but the run's is {job.config.teacher} ({theirs}). {fix}"
            )
        if job.is_federated:
            return job.with_teacher(teacher)
    return job.with_teacher_targets(folder.path / "data/teacher") if job.config.teacher else job


def _require_own_model(own_config: TrainConfig, join_config: JoinConfig) -> Path:
    """A model's config says which code to run, so none that a peer sent may be loaded with that allowed."""
    if not (model := check_model(own_config, join_config)):
        raise UserError("With --trust-remote-code, a joiner runs only its own copy of the model. Add --model.")
    return model


def _check_own_corpus(own_config: TrainConfig, config: TrainConfig, join_config: JoinConfig, model: Path) -> list[Path]:
    """The files of the joiner's own copy of the data, if it names one."""
    if not own_config.data or config.is_federated:
        return []
    columns = own_config.columns or config.columns
    corpus = open_inputs(dataclasses.replace(config, columns=columns), model).read(own_config.data)
    ours = corpus.fingerprint[:16]
    if ours != join_config.tokens:
        theirs = f"{config.data} ({join_config.tokens})"
        raise UserError(
            f"The data here is {own_config.data} ({ours}), but the run's is {theirs}. Leave out --data. "
            "For sites with data of their own, start the run with --sync fedcompass."
        )
    return list(corpus.folder.iterdir())
