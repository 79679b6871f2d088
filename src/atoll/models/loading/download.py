"""Fetching a hub model's files, with or without a listing of them."""

import json
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError
from transformers.dynamic_module_utils import get_relative_imports

from atoll.core.owned_files import CARD, DOCUMENTS
from atoll.models.loading.hub import HubModel
from atoll.models.loading.portable import COMPANION_FILES

_CONFIGS = ("config.json", "adapter_config.json")
_USUAL_FILES = (
    *_CONFIGS,
    *("generation_config.json", "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model"),
    *("tiktoken.model", "tekken.json", "chat_template.jinja", "chat_template.json"),
    *COMPANION_FILES,
    *("model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"),
)
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
"""The one file in a subfolder that is fetched: it replaces `chat_template.jinja` in conversations with tools."""
_SHARD_INDEXES = {
    "model.safetensors": "model.safetensors.index.json",
    "pytorch_model.bin": "pytorch_model.bin.index.json",
}


def fetch(model: HubModel, patterns: list[str]) -> Path:
    """The cache's folder, with the top-level files that match. It raises the errors of the hub's client."""
    if _refuses_listing(model):
        return _fetch_by_name(model, patterns)
    folder = Path(
        huggingface_hub.snapshot_download(
            model.name, revision=model.revision, allow_patterns=patterns, ignore_patterns=["*/*"]
        )
    )
    if "*.jinja" in patterns and (folder / "chat_template.jinja").exists():
        huggingface_hub.snapshot_download(model.name, revision=folder.name, allow_patterns=[_TOOL_TEMPLATE])
    return folder


def fetch_documents(model: HubModel) -> Path | None:
    """The cached folder with the card and the license files. None if there is no card, or it cannot be had."""
    repo = HubModel(model.repo, model.revision)
    look_up = partial(huggingface_hub.try_to_load_from_cache, repo.name, revision=repo.revision)
    # Another program may have fetched the card alone. The cache also knows the files that the hub said it lacks.
    unknown = [name for name in DOCUMENTS if look_up(name) is None]
    if unknown:
        with suppress(Exception):  # The hub's client raises its own errors, the HTTP library's and the system's.
            # This asks once, where a download would try again and again on a machine without a network.
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repo.name, CARD, revision=repo.revision))
            for name in unknown:
                _fetch_if_present(repo, name)
    card = look_up(CARD)
    return Path(card).parent if isinstance(card, str) else None


def _refuses_listing(model: HubModel) -> bool:
    """Mirrors often serve only files. `snapshot_download` then fails, or returns whatever part is in the cache."""
    try:
        # The two requests of `snapshot_download`. A mirror may answer the first alone.
        commit = huggingface_hub.model_info(model.name, revision=model.revision).sha
        next(iter(huggingface_hub.list_repo_tree(model.name, revision=commit)), None)
    except Exception as error:
        # If the hub is down or out of reach, `snapshot_download` falls back to the cache.
        return _is_refusal(error)
    return False


def _is_refusal(error: BaseException | None) -> bool:
    if not isinstance(error, HfHubHTTPError):
        return False
    status = error.response.status_code
    return status == HTTPStatus.NOT_IMPLEMENTED or (400 <= status < 500 and status != HTTPStatus.TOO_MANY_REQUESTS)


def _fetch_by_name(model: HubModel, patterns: list[str]) -> Path:
    """Asks for the names that transformers asks for, and for the files that those refer to, all at one commit."""
    config = _fetch_if_present(model, "adapter_config.json")
    folder = Path(config or huggingface_hub.hf_hub_download(model.name, "config.json", revision=model.revision)).parent
    pinned = HubModel(model.name, folder.name)

    def is_wanted(name: str) -> bool:
        return "/" not in name and any(fnmatch(name, pattern) for pattern in patterns)

    pending = [name for name in _USUAL_FILES if is_wanted(name)]
    asked = set(pending)
    while pending:
        name = pending.pop()
        path = _fetch_if_present(pinned, name)
        if path is None and name in _SHARD_INDEXES:
            path = _fetch_if_present(pinned, _SHARD_INDEXES[name])
        referred = {other for other in _referred_files(path) if is_wanted(other)} if path else set()
        pending += sorted(referred - asked)
        asked |= referred
    if "*.jinja" in patterns and (folder / "chat_template.jinja").exists():
        _fetch_if_present(pinned, _TOOL_TEMPLATE)
    return folder


def _fetch_if_present(model: HubModel, name: str) -> Path | None:
    try:
        return Path(huggingface_hub.hf_hub_download(model.name, name, revision=model.revision))
    except GatedRepoError:
        raise
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        # A mirror's 404 lacks the hub's error code, so the client reports it as a file that is not in the cache.
        if _is_refusal(error) or _is_refusal(error.__cause__):
            return None
        raise


def _referred_files(path: Path) -> set[str]:
    """The shards of an index, and the modules of a model's own code."""
    if path.suffix == ".py":
        return {f"{module}.py" for module in get_relative_imports(path)}
    if path.name in _SHARD_INDEXES.values():
        return set(json.loads(path.read_bytes())["weight_map"].values())
    if path.name in ("config.json", "tokenizer_config.json"):
        auto_map = json.loads(path.read_bytes()).get("auto_map") or {}
        entries = auto_map.values() if isinstance(auto_map, dict) else auto_map
        classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
        return {f"{name.rpartition('.')[0]}.py" for name in classes}
    return set()
