"""The model that a shipped one is made from: the name by which others know it, and its license."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from huggingface_hub import metadata_load

from atoll.core.owned_files import CARD, DOCUMENTS, read_record
from atoll.core.urls import redact
from atoll.models.loading import hub
from atoll.models.loading.download import fetch_documents

_MAX_DOCUMENT_BYTES = 4 << 20
_LICENSE_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,99}")
_LINK = re.compile(r"https?://[\w./%~+#?=&:-]{1,500}", re.ASCII)
_COMMON_LICENSE = re.compile(
    r"apache-2\.0|mit|bsd(-[23]-clause)?|[al]?gpl-3\.0|gpl-2\.0|mpl-2\.0|unlicense|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0"
    r"|openrail|(creativeml|bigscience|bigcode)-openrail-m|bigscience-bloom-rail-1\.0|llama(2|3|3\.[123]|4)|gemma"
    r"|other|unknown"
)
"""Identifiers that the hub accepts. It refuses a card with one that it does not know."""


@dataclass(frozen=True)
class Origin:
    name: str
    """The hub's name for it, or else the last part of its path."""
    on_hub: hub.HubModel | None = None
    license: dict[str, Any] = field(default_factory=dict)
    """The keys of its card's metadata that state the license."""
    license_files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, model: str, derived: Sequence[Path] = ()) -> "Origin":
        """`model` is as `--model` spells it. The `derived` folders have its license if it is out of reach."""
        on_hub = hub_model(model)
        own = fetch_documents(on_hub) if on_hub else _local_folder(model)
        name = public_name(model)
        # Beside atoll's copies, the derived folders may hold files of the user's.
        places = [(own, DOCUMENTS)] if own else [(folder, tuple(read_record(folder))) for folder in derived]
        for folder, documents in places:
            readable = [file for file in DOCUMENTS if file in documents and _is_readable(folder / file)]
            files = {file: (folder / file).read_bytes() for file in readable if file != CARD}
            metadata = _license_metadata(_read_metadata(folder / CARD), files, on_hub) if CARD in readable else {}
            if metadata or files:
                return cls(name, on_hub, metadata, files)
        return cls(name, on_hub)


def hub_model(model: str) -> hub.HubModel | None:
    return hub.parse(model) or hub.origin_of_snapshot(Path(model))


def public_name(model: str) -> str:
    on_hub = hub_model(model)
    return on_hub.name if on_hub else last_part(model)


def last_part(path: str) -> str:
    """Of a path on any system, since a run may come from another machine."""
    return PureWindowsPath(path).name


def _local_folder(model: str) -> Path | None:
    """A joiner's run may name any path, and only what lies in a model's folder is to be passed on."""
    path = Path(model).expanduser()
    return next((folder for folder in (path, path / "model") if _is_readable(folder / "config.json")), None)


def _is_readable(path: Path) -> bool:
    try:
        with path.open("rb"):
            return path.stat().st_size <= _MAX_DOCUMENT_BYTES
    except OSError:
        return False


def _read_metadata(card: Path) -> dict[str, Any]:
    try:
        return metadata_load(card) or {}
    except Exception:  # The YAML parser has errors of its own.
        return {}


def _license_metadata(card: dict[str, Any], files: dict[str, bytes], on_hub: hub.HubModel | None) -> dict[str, Any]:
    stated = card.get("license")
    names = [name for name in map(_license_name, stated if isinstance(stated, list) else [stated]) if name]
    if not names:
        return {}
    metadata: dict[str, Any] = {"license": names if len(names) > 1 else names[0]}
    own_name = _license_name(card.get("license_name"))
    if not on_hub and not all(map(_COMMON_LICENSE.fullmatch, names)):
        metadata["license"] = "other"
        own_name = own_name or "-and-".join(names)
    if own_name:
        metadata["license_name"] = own_name
    link = card.get("license_link")
    if isinstance(link, str) and (link in files or (_LINK.fullmatch(link) and redact(link) == link)):
        metadata["license_link"] = link
    return metadata


def _license_name(value: Any) -> str | None:
    name = "-".join(value.lower().split()) if isinstance(value, str) else ""
    return name if _LICENSE_NAME.fullmatch(name) else None
