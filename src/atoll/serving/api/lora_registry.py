"""The LoRA adapters that a server offers: who owns each, and from which folders clients may load them."""

import os
import threading
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from atoll.config.serve import ServeConfig
from atoll.core.errors import UserError, describe
from atoll.models.loading import source
from atoll.serving.adapters import model_info_of, open_adapter, read_lora, require_same_base
from atoll.serving.api.access import OPERATOR
from atoll.serving.api.errors import ApiError
from atoll.serving.api.requests import RequestBuilder
from atoll.serving.model_info import ModelInfo
from atoll.serving.served_folder import resolve
from atoll.serving.service import Service

_MAX_ADAPTERS = 256


@dataclass(frozen=True)
class ServedModel:
    """The model itself, or the model with an adapter, which may have a chat template of its own."""

    router_name: str | None
    model_info: ModelInfo
    request_builder: RequestBuilder


class AdapterFolders:
    """The folders below which clients may load adapters."""

    def __init__(self, named: tuple[str, ...]) -> None:
        folders = [_absolute(name) for name in named]
        for folder in folders:
            if not folder.is_dir():
                raise UserError(f"--adapter-folders {folder} is not a folder. Create it, or name another.")
        # Containers and system services start in /, which nobody chose.
        if not named and Path.cwd() != Path("/"):
            folders = [Path.cwd()]
        self._folders = folders + [_real(folder) for folder in folders]

    def resolve(self, path: str) -> Path:
        """The adapter's real folder. The refusal of a path is the same whether or not anything is there."""
        folder = _absolute(path)
        # The spelling is checked first, so that no link outside the folders is ever looked at.
        self._check(folder)
        folder = _real(folder)
        self._check(folder)
        for inner in (folder, folder / "adapter"):
            self._check(_real(inner))
            for file in inner.glob("adapter_*"):
                self._check(_real(file))
        return folder

    def check_file(self, path: Path) -> None:
        self._check(_real(path))

    def _check(self, path: Path) -> None:
        if not any(path.is_relative_to(folder) for folder in self._folders):
            raise ApiError(
                403,
                "lora_path must lie below one of the server's --adapter-folders, by default its working folder, "
                "and hold no link that leads out of them.",
                "path_refused",
                "lora_path",
            )


class LoraRegistry:
    """A client sees the operator's adapters and its own, and changes only its own. Any thread may call it."""

    def __init__(
        self, config: ServeConfig, service: Service, folders: AdapterFolders, model_name: str, num_clients: int
    ) -> None:
        self._config = config
        self._service = service
        self._model_name = model_name
        self._folders = folders
        self._client_limit = max(_MAX_ADAPTERS // num_clients, 1)
        self._lock = threading.Lock()
        self.base = ServedModel(None, service.model_info, RequestBuilder(config, service.model_info))
        self._adapters: dict[int, dict[str, ServedModel]] = {OPERATOR: {}}
        """By owner, and then by the name that requests use."""
        for adapter in config.adapters:
            name, _, path = adapter.partition("=")
            if not (name and path):
                raise UserError(f"--adapters {adapter} must be written NAME=FOLDER.")
            self._add(OPERATOR, name, path, from_client=False)

    def visible_to(self, client: int) -> dict[str, ServedModel]:
        """The adapters that this client may use, by name."""
        with self._lock:
            return self._adapters[OPERATOR] | self._adapters.get(client, {})

    def load(self, client: int, name: str, path: str) -> None:
        self._refuse_operators_name(client, name)
        try:
            folder = self._folders.resolve(path)
        except OSError as error:
            raise UserError(f"Cannot read the adapter {path}: {error.strerror}.") from None
        try:
            self._add(client, name, str(folder), from_client=True)
        except UserError as error:
            # Where the folder really lies is not the client's business.
            raise UserError(str(error).replace(str(folder), path)) from None

    def unload(self, client: int, name: str) -> None:
        self._refuse_operators_name(client, name)
        with self._lock:
            adapter = self._adapters.get(client, {}).pop(name, None)
            if adapter and adapter.router_name:
                self._service.router.set_adapter(adapter.router_name, None)

    def _refuse_operators_name(self, client: int, name: str) -> None:
        if client != OPERATOR and name in self._adapters[OPERATOR]:
            raise ApiError(
                403,
                f"{name} is one of the server's --adapters, which a client cannot replace or unload.",
                "adapter_refused",
                "lora_name",
            )

    def _add(self, owner: int, name: str, folder: str, from_client: bool) -> None:
        if not self._service.leader.replica.plan:
            raise UserError("This model cannot take adapters beside it. Give one to --model, which merges it.")
        if name == self._model_name:
            raise UserError(f"{name} is the model's own name. Give the adapter another.")
        base = self.base.model_info
        try:
            adapter = open_adapter(folder)
            if from_client:
                for path in adapter.files:
                    self._folders.check_file(path)
            lora = read_lora(adapter, self._meta_model)
            require_same_base(adapter, self._config.model or "", self._base_folder)
            # Only the operator's folders may bring a tokenizer's code.
            model_info = model_info_of(adapter, base, self._config, self._config.trust_remote_code and not from_client)
        except (OSError, RuntimeError) as error:
            raise UserError(f"Cannot read the adapter {folder}: {describe(error)}.") from None
        limit = _MAX_ADAPTERS if owner == OPERATOR else self._client_limit
        with self._lock:
            owned = self._adapters.setdefault(owner, {})
            if len(owned) >= limit and name not in owned:
                raise UserError(f"{limit} adapters are loaded, which is the limit. Unload one.")
            router_name = f"{owner}:{name}"
            request_builder = (
                self.base.request_builder if model_info is base else RequestBuilder(self._config, model_info)
            )
            owned[name] = ServedModel(router_name, model_info, request_builder)
            self._service.router.set_adapter(router_name, lora)

    @cached_property
    def _base_folder(self) -> Path:
        """The model as adapters name it. Calibration for `--quantize int4` may have changed all its tensors."""
        return resolve(self._config) if self._config.quantize == "int4" else self.base.model_info.folder

    @cached_property
    def _meta_model(self) -> Any:
        return source.empty_model(self._service.model_info.model_config, self._config.trust_remote_code)


def _absolute(spelling: str) -> Path:
    """It reads neither links nor the list of users, as `~name` would."""
    path = Path(spelling).expanduser() if spelling.startswith("~/") else Path(spelling)
    return Path(os.path.normpath(path.absolute()))


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, it does not raise on a loop of links."""
    return Path(os.path.realpath(path))
