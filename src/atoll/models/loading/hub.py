"""Names of hub models, as `NAME` or `NAME@REVISION`, and the commits that this machine has of them.

The name of a GGUF model may go on after the repository's, as `OWNER/NAME/FILE.gguf` or `OWNER/NAME:Q4_K_M`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from transformers.integrations import hub_kernels

from atoll.models.gguf.cache import source_files
from atoll.models.loading.presets import PRESETS

_GGUF_PART = r":\w[\w.-]*|(/[\w+][\w.+-]*)+\.(?i:gguf)"
_NAME = re.compile(rf"(?P<name>\w[\w.-]*(/[\w.-]+({_GGUF_PART})?)?)(@(?P<revision>[\w+][\w.+-]*(/[\w+][\w.+-]*)*))?")
_SNAPSHOT = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")
_IN_SNAPSHOT = re.compile(rf"{_SNAPSHOT.pattern}(?P<file>/.+)")


class HubModel(NamedTuple):
    name: str
    revision: str | None = None
    """A branch, a tag or a commit. None is the default branch."""

    @property
    def repo(self) -> str:
        return "/".join(self.name.partition(":")[0].split("/")[:2])

    @property
    def file(self) -> str:
        """The path of a GGUF file in the repository, or nothing."""
        return "/".join(self.name.split("/")[2:])

    @property
    def quantization(self) -> str:
        """The end of a GGUF file's name, such as Q4_K_M, or nothing."""
        return self.name.partition(":")[2]

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name


def parse(model: str) -> HubModel | None:
    """None for a preset, a path, and whatever else cannot name a hub model."""
    match = _NAME.fullmatch(model)
    if not match or model in PRESETS or Path(model).exists():
        return None
    return HubModel(match["name"], match["revision"])


def origin_of_snapshot(folder: Path) -> HubModel | None:
    """The model and the commit that a folder of the Hugging Face cache holds, or that a GGUF model's is from."""
    if files := source_files(folder):
        match = _IN_SNAPSHOT.fullmatch(files[0].as_posix())
        return parse(f"{match['name'].replace('--', '/')}{match['file']}@{match['commit']}") if match else None
    match = _SNAPSHOT.fullmatch(folder.absolute().as_posix())
    return HubModel(match["name"].replace("--", "/"), match["commit"]) if match else None


def commit_of(model: str, folder: Path) -> str | None:
    """The commit that `model` was resolved to, if it is a hub name and `folder` is what it gave."""
    named = parse(model)
    held = origin_of_snapshot(folder)
    return held.revision if named and held and named.repo == held.repo else None


def at_commit(model: str, commit: str | None) -> str:
    named = parse(model)
    return str(HubModel(named.name, commit)) if named and commit else model


def continues(model: str, earlier: str) -> bool:
    """Whether a command that names `model` means the commit that was taken when it named `earlier`."""
    now = parse(model)
    then = parse(earlier)
    return bool(now and then and now.name == then.name and now.revision in (None, then.revision))


def cached_snapshots(name: str) -> list[Path]:
    """The folders of all commits of a model that this machine has downloaded."""
    folder = huggingface_hub.file_download.repo_folder_name(repo_id=name, repo_type="model")
    configs = Path(huggingface_hub.constants.HF_HUB_CACHE, folder).glob("snapshots/*/config.json")
    return sorted(config.parent for config in configs)


@contextmanager
def without_kernel_downloads() -> Iterator[None]:
    """For building a model. Some, such as RWKV, fetch code from the hub there, and fall back to torch if that fails.

    They ignore `use_kernels` and `USE_HUB_KERNELS`. The caller's own models, built outside this, keep their kernels.
    """

    def refuse(name: str, *_: Any, **__: Any) -> None:
        raise FileNotFoundError(f"atoll runs no kernels from the hub, such as {name}")

    original = hub_kernels.get_kernel
    hub_kernels.get_kernel = refuse
    try:
        yield
    finally:
        hub_kernels.get_kernel = original
