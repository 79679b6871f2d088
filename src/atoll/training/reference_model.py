"""Finds the reference model with which `atoll eval` compares a model."""

from dataclasses import replace
from pathlib import Path

from atoll.config.train import EvalConfig
from atoll.core.errors import UserError
from atoll.models.adapters.folder import find_adapter, resolve_base
from atoll.models.loading import source
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.job import DEFAULT_MODEL, JobInputs, model_id, open_inputs


def find_reference(config: EvalConfig, inputs: JobInputs) -> tuple[str, JobInputs] | None:
    """Its name and its files: `--reference`, the model that a run began with, or an adapter's base model."""
    name = config.model or DEFAULT_MODEL
    run = _run_of(Path(name).expanduser())
    if config.reference:
        found = config.reference, open_inputs(replace(config, model=config.reference, base=None))
    elif run:
        found = _start_of(run, config)
    elif adapter := find_adapter(name, config.trust_remote_code):
        base, _ = resolve_base(adapter, config.base, True, config.trust_remote_code)
        found = base, open_inputs(replace(config, model=base, base=None))
    else:
        return None
    reference_name, reference = found
    source.require_weights(reference.folder)
    if reference.tokenizer.get_vocab() != inputs.tokenizer.get_vocab():
        raise UserError(
            f"The reference model {reference_name} has other tokens than {name}. Give --reference one with the same."
        )
    return found


def _run_of(model: Path) -> RunDirectory | None:
    folders = [model, model.absolute().parent] if model.name in ("model", "adapter") else [model]
    return next((run for run in map(RunDirectory, folders) if run.record.is_file() and run.config.is_file()), None)


def _start_of(run: RunDirectory, config: EvalConfig) -> tuple[str, JobInputs]:
    advice = "Name the reference model with --reference."
    if config.trust_remote_code:
        raise UserError(f"With --trust-remote-code, {run.path} may not choose a model whose code would run. {advice}")
    trained = run.read_config()
    name = trained.model or DEFAULT_MODEL
    if source.weight_files(run.base):  # Quantized, random or received weights.
        return name, open_inputs(config, run.base)
    try:
        start = open_inputs(replace(trained, objective="sft", seq_len=None, trust_remote_code=False))
    except UserError as error:
        raise UserError(f"Cannot open the model that {run.path} began with: {error} {advice}") from None
    if not trained.ladder and model_id(name, start.folder) != run.identity().get("model"):
        raise UserError(f"{name} no longer has the weights that {run.path} began with. {advice}")
    if not source.weight_files(start.folder) and trained.seed != config.seed:
        raise UserError(f"{run.path} began with random weights. Give --seed {trained.seed}, which drew them.")
    return name, start
