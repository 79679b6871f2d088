"""A joiner's way to the job: what an island of the run offers is checked, then fetched or found on this machine."""

import dataclasses
import re
from functools import partial
from pathlib import Path

import msgspec

from atoll.config.options import flag, make
from atoll.config.train import TrainConfig
from atoll.core.errors import ProtocolError, UserError
from atoll.core.files import scratch_folder
from atoll.core.owned_files import expect_files
from atoll.data.corpus import Corpus
from atoll.models import hub, ladder_conversion, source
from atoll.models.chat_template import read_chat_template
from atoll.models.save import save_drawn
from atoll.models.starting_folder import starting_folder
from atoll.net.membership.contact import Contact
from atoll.net.messages import FileOffer
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.artifacts.run_start import RunStart
from atoll.training.elastic.bootstrap import JoinConfig
from atoll.training.job import FLEET_OPTIONS, Job, model_id, open_inputs, read_job
from atoll.training.sync_options import wanted_sync
from atoll.training.telemetry.logger import RunLogger

_ALLOWED = re.compile(rf"base/{source.SAFE_FILE.pattern}|data/(train|eval)/\w+\.(json|bin)")
_LOCAL_COPIES = ("model", "base", "data", "eval_data", "columns", "chat_template")


def read_terms(offer: FileOffer) -> JoinConfig:
    try:
        return msgspec.convert(offer.settings, JoinConfig)
    except msgspec.ValidationError as error:
        raise ProtocolError(f"The run sent settings that make no sense here: {error}") from None


def fleet_config(own: TrainConfig, terms: JoinConfig) -> TrainConfig:
    """The run's options, with this machine's own choices for the rest."""
    if unknown := sorted(set(terms.config) - set(FLEET_OPTIONS)):
        raise UserError(
            f"The run uses the option {unknown[0]}, which this atoll does not share. Install the same release."
        )
    if own.chat_template and read_chat_template(own.chat_template, own.trust_remote_code) != terms.config.get(
        "chat_template"
    ):
        raise UserError("--chat-template here is not the run's. A joiner needs only --join.")
    dtype = terms.dtype if own.dtype == "auto" else own.dtype
    config = make(TrainConfig, dataclasses.asdict(own) | terms.config | {"dtype": dtype})
    defaults = TrainConfig()
    for option in FLEET_OPTIONS:
        ours = getattr(own, option)
        theirs = getattr(config, option)
        if option not in _LOCAL_COPIES and ours not in (theirs, getattr(defaults, option)):
            raise UserError(f"{flag(option)} is {ours} here, but {theirs} in the run. A joiner needs only --join.")
    if config.is_federated and not own.data:
        raise UserError(f"In this run (--sync {config.sync}) every site trains on data of its own. Add --data.")
    wanted_sync(config)  # Options that cannot work are refused before anything is fetched.
    return config


def check_model(own: TrainConfig, terms: JoinConfig) -> Path | None:
    """The folder of the joiner's own copy of the model, if it names one."""
    if not own.model:
        return None
    # A bare hub name means the run's commit of that model.
    theirs = str(terms.config["model"])
    name = theirs if hub.continues(own.model, theirs) else own.model
    their_base = terms.config.get("base")
    base = own.base or (their_base if their_base and hub.parse(their_base) else None)
    folder = starting_folder(name, base, terms.config.get("add_tokens") or (), trust_remote_code=own.trust_remote_code)
    if (ours := model_id(own.model, folder)) != terms.identity["model"]:
        theirs = f"{theirs} ({terms.identity['model']})"
        raise UserError(f"The model here is {own.model} ({ours}), but the run's is {theirs}. Leave out --model.")
    return folder


def receive_job(
    contact: Contact, own: TrainConfig, config: TrainConfig, terms: JoinConfig, folder: RunDirectory, logger: RunLogger
) -> Job:
    files = contact.offer.files
    fetch = partial(contact.fetch, into=folder.path, report=logger.event)
    if refused := [name for name in files if not _ALLOWED.fullmatch(name)]:
        raise ProtocolError(f"The run offers {refused[0]!r}, which is no part of a model or its data.")
    if not any(name.endswith(".safetensors") for name in files):
        raise ProtocolError("The run offers no weights.")
    if own.trust_remote_code:
        _own_copy(own, terms)
        fetch({name: info for name, info in files.items() if name.startswith("data/")})
        job = held_job(own, config, terms, folder)
        _own_corpus(own, config, terms, job.inputs.folder)
        folder.record_start(RunStart.of(job, config.model))
        folder.write_base(job, keep_weights=False)
        return job
    of_base = {Path(name).name: info.sha256 for name, info in files.items() if name.startswith("base/")}
    expect_files(folder.base, of_base)
    # The run's model may lie at the same path here, or in the hub's cache. Only files with the right hash are used.
    places = [check_model(own, terms), source.cached_snapshot(config.model or ""), Path(config.model or "")]
    places += [source.cached_snapshot(config.base), Path(config.base)] if config.base else []
    have = [place / Path(name).name for place in places if place for name in files if name.startswith("base/")]
    small = {name: info for name, info in files.items() if name.startswith("base/") and "safetensors" not in name}
    fetched = [fetch(small, have=have)]
    have += _own_corpus(own, config, terms, folder.base)
    with scratch_folder(folder.path) as drawn:
        if terms.random:
            save_drawn(folder.base, drawn, config.seed, config.trust_remote_code)
        rest = {name: info for name, info in files.items() if name not in small}
        fetched.append(fetch(rest, have=[*have, *drawn.iterdir()]))
    received = sum(f.bytes_received for f in fetched)
    reused = sum(f.bytes_reused for f in fetched)
    message = f"Received {received / 1e6:,.1f} MB; {reused / 1e6:,.1f} MB were here already."
    logger.event("fetched", message, bytes_received=received, bytes_reused=reused)
    job = held_job(own, config, terms, folder)
    folder.record_start(RunStart.of(job, config.model))
    if job.config.ladder and job.config.lora:
        ladder_conversion.complete(folder.base, job.inputs.folder)
    return job


def held_job(own: TrainConfig, config: TrainConfig, terms: JoinConfig, folder: RunDirectory) -> Job:
    """From the files that are in the folder."""
    model = folder.base
    if own.trust_remote_code:
        model = _own_copy(own, terms)
        config = dataclasses.replace(config, model=str(model.absolute()))
    inputs = open_inputs(config, model)
    if config.is_federated:
        job = read_job(config, inputs, terms.identity["model"], own.data, own.eval_data)
        return dataclasses.replace(job, federation=terms.identity["data"])
    eval_corpus = Corpus(folder.path / "data/eval") if config.eval_data else None
    return Job(config, inputs, terms.identity["model"], Corpus(folder.path / "data/train"), eval_corpus)


def _own_copy(own: TrainConfig, terms: JoinConfig) -> Path:
    """A model's config says which code to run, so none that a peer sent may be loaded with that allowed."""
    if not (model := check_model(own, terms)):
        raise UserError("With --trust-remote-code, a joiner runs only its own copy of the model. Add --model.")
    return model


def _own_corpus(own: TrainConfig, config: TrainConfig, terms: JoinConfig, model: Path) -> list[Path]:
    """The files of the joiner's own copy of the data, if it names one."""
    if not own.data or config.is_federated:
        return []
    corpus = open_inputs(dataclasses.replace(config, columns=own.columns or config.columns), model).read(own.data)
    if (ours := corpus.fingerprint[:16]) != terms.tokens:
        theirs = f"{config.data} ({terms.tokens})"
        raise UserError(
            f"The data here is {own.data} ({ours}), but the run's is {theirs}. Leave out --data. "
            "For sites with data of their own, start the run with --sync fedcompass."
        )
    return list(corpus.folder.iterdir())
