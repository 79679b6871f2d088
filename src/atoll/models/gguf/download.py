"""Fetching a GGUF model from the hub: `OWNER/NAME/FILE.gguf`, `OWNER/NAME:Q4_K_M`, or a repository's only one."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from atoll.core.errors import UserError
from atoll.models.gguf.locate import listing, model_names, only_model, split_names
from atoll.models.loading.hub import HubModel


def fetch_gguf(model: HubModel) -> list[Path]:
    """The model's files in the hub's cache. There are none if a repository that is named alone has no GGUF file.

    It raises the errors of the hub's client.
    """
    snapshot = _cached_snapshot(model)
    cached = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")] if snapshot else []
    # The cache has only some of the repository's files, so it cannot tell whether one is the only one.
    matches = _matching(model, model_names(cached)) if model.file or model.quantization else []
    if snapshot and len(matches) == 1 and set(split_names(matches[0])) <= set(cached):
        return [snapshot.absolute() / name for name in split_names(matches[0])]
    name = model.file or _choose(model, cached)
    files: list[Path] = []
    revision = model.revision
    for part in split_names(name) if name else []:
        files.append(Path(huggingface_hub.hf_hub_download(model.repo, part, revision=revision)).absolute())
        revision = files[0].parents[len(PurePosixPath(part).parts) - 1].name  # All parts come from one commit.
    return files


def _cached_snapshot(model: HubModel) -> Path | None:
    folder = huggingface_hub.file_download.repo_folder_name(repo_id=model.repo, repo_type="model")
    repository = Path(huggingface_hub.constants.HF_HUB_CACHE, folder)
    commit = model.revision or "main"
    with suppress(OSError):
        commit = (repository / "refs" / commit).read_text().strip()
    snapshot = repository / "snapshots" / commit
    return snapshot if snapshot.is_dir() else None


def _choose(model: HubModel, cached: list[str]) -> str | None:
    try:
        names = model_names(huggingface_hub.list_repo_files(model.repo, revision=model.revision))
    except (GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError):
        raise
    except Exception as error:
        # The hub is out of reach, or a mirror serves only files.
        names = model_names(cached)
        if model.quantization and not _matching(model, names):
            raise UserError(
                f"The hub did not list the files of {model.repo}, so {model.quantization} cannot be looked up. "
                f"Check the connection, or name the file, as in {model.repo}/FILE.gguf."
            ) from error
    matches = _matching(model, names)
    if model.quantization and not matches:
        raise UserError(f"{model.repo} has no GGUF file for {model.quantization}. It has: {listing(names) or 'none'}.")
    return only_model(matches, model.repo) if matches else None


def _matching(model: HubModel, names: list[str]) -> list[str]:
    if model.file:
        return [name for name in names if name == split_names(model.file)[0]]
    if not model.quantization:
        return names
    ending = re.compile(rf"(^|[./_-]){re.escape(model.quantization)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    return [name for name in names if ending.search(name)]
