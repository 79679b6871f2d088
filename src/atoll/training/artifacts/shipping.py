"""After a run's final export: the model cards in its folder, and the upload of `--push-to-hub`."""

from collections.abc import Callable
from pathlib import Path

from atoll.core.errors import AtollError, describe
from atoll.core.owned_files import add_documents
from atoll.shipping.card import Weights
from atoll.shipping.upload import HubRepo, recorded_files
from atoll.training.artifacts.run_card import run_card
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.result import trained_folder


def ship(
    folder: RunDirectory, step: int, trust_remote_code: bool, repo: HubRepo | None, say: Callable[[str], None]
) -> str | None:
    """`step` is the one that was exported. Returns the URL of `repo`, which gets the layout of `atoll export`."""
    card = run_card(folder, step, trust_remote_code)
    trained = trained_folder(folder.path)
    adapter = folder.path / "adapter"
    is_merged = trained != adapter
    if card.is_lora:
        _write_card(adapter, card.files(Weights("peft")))
    if is_merged:
        _write_card(trained, card.files(Weights()))
    if not repo:
        return None
    has_both = card.is_lora and is_merged
    files = recorded_files(trained) | (recorded_files(adapter, "adapter/") if has_both else {})
    weights = Weights("transformers" if is_merged else "peft", has_adapter_folder=has_both)
    return repo.upload({**files, **card.files(weights, repo.name)}, trained, say)


def _write_card(folder: Path, files: dict[str, bytes]) -> None:
    try:
        add_documents(folder, files)
    except OSError as error:
        raise AtollError(f"The model is saved, but {folder} cannot take its card: {describe(error)}.") from None
