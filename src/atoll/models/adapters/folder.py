"""Finding a peft adapter's settings, weights, tokenizer and base model, wherever its trainer has put them."""

import json
import pickle
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from atoll.core.errors import UserError
from atoll.core.tensor_file import open_tensors
from atoll.models.adapters.starting_point import read_starting_point
from atoll.models.gguf.cache import source_files
from atoll.models.loading import hub, source
from atoll.models.loading.cache import hash_of
from atoll.models.loading.download import fetch

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json"),
)
_TRAINER_FILES = (CONFIG, "trainer_state.json", "training_args.bin")
_MAX_JSON_BYTES = 32 << 20


@dataclass(frozen=True)
class AdapterFolder:
    path: Path
    weights: Path
    settings: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "AdapterFolder":
        weights = _weights_in(path)
        if not (weights and (path / CONFIG).is_file()):
            raise UserError(f"{path} is not an adapter: it needs {CONFIG}, and {' or '.join(WEIGHTS)}.")
        settings = _read_json(path / CONFIG)
        if settings.get("task_type") not in (None, "CAUSAL_LM"):
            raise UserError(f"{path} is an adapter for the task {settings['task_type']}. atoll needs CAUSAL_LM.")
        return cls(path, weights, settings)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The adapter's tensors, read-only, by peft's names in the file."""
        try:
            if self.weights.suffix == ".safetensors":
                return open_tensors(self.weights)
            tensors = torch.load(self.weights, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(
                f"{self.weights} is damaged, or holds more than tensors, and atoll runs no pickled code. "
                "Save the adapter again, as safetensors."
            ) from None
        except (SafetensorError, OSError, RuntimeError, EOFError, ValueError, LookupError) as error:
            raise UserError(f"Cannot read {self.weights}: {source.first_error_line(error)}") from None
        if not (isinstance(tensors, dict) and all(isinstance(tensor, Tensor) for tensor in tensors.values())):
            raise UserError(f"{self.weights} does not hold an adapter's tensors by name.")
        return {str(name): tensor for name, tensor in tensors.items()}

    @cached_property
    def tokenizer_folder(self) -> Path:
        """A trainer saves the tokenizer above a named adapter's subfolder, and not always in each `checkpoint-N`."""
        parent = self.path.absolute().parent
        has_own = any((self.path / name).is_file() for name in _TOKENIZER_FILES)
        return parent if not has_own and _is_trainers_output(parent) else self.path

    @property
    def has_vocabulary(self) -> bool:
        return any((self.tokenizer_folder / name).is_file() for name in _VOCABULARY_FILES)

    @property
    def files(self) -> list[Path]:
        """The files that decide what the adapter computes."""
        optional = [self.tokenizer_folder / name for name in _TOKENIZER_FILES]
        return [self.path / CONFIG, self.weights, *filter(Path.is_file, optional)]

    def chat_template(self) -> Any:
        """The template that was saved with the adapter, if any."""
        folder = self.tokenizer_folder
        if (folder / "chat_template.jinja").is_file():
            with source.reading_files(str(folder / "chat_template.jinja")):
                return (folder / "chat_template.jinja").read_text("utf-8")
        for name in ("chat_template.json", "tokenizer_config.json"):
            template = _read_json(folder / name).get("chat_template") if (folder / name).is_file() else None
            if template and isinstance(template, str):
                return template
        return None

    def tokenizer(self, base: Path, trust_remote_code: bool) -> Any:
        """The adapter's tokenizer, with the base model's for whatever was not saved."""
        if not self.has_vocabulary:
            tokenizer = source.load_tokenizer(base, trust_remote_code)
            tokenizer.chat_template = self.chat_template() or tokenizer.chat_template
            return tokenizer
        tokenizer = source.load_tokenizer(self.tokenizer_folder, trust_remote_code)
        tokenizer.chat_template = tokenizer.chat_template or self.chat_template()
        if not tokenizer.chat_template and (base / "tokenizer_config.json").exists():
            tokenizer.chat_template = source.load_tokenizer(base, trust_remote_code).chat_template
        return tokenizer

    def base_name(self) -> str | None:
        """The base model that the adapter names, as `--model` would spell it.

        In a run's folder, it is the quantized weights that the run has kept, if any. peft could not load those, so the
        settings name the model that they were made from.
        """
        kept = _quantized_base_of_run(self.path.absolute())
        if kept:
            return str(kept)
        name = self.settings.get("base_model_name_or_path")
        if not isinstance(name, str) or not name or "\0" in name:
            return None
        if not Path(name).expanduser().exists():
            # A relative path starts at the trainer's working folder, which is usually above the adapter.
            for folder in (self.path, *self.path.absolute().parents):
                if (folder / name / "config.json").is_file():
                    return str((folder / name).absolute())
            on_hub = hub.origin_of_snapshot(Path(name))  # In another machine's cache.
            if on_hub:
                return str(on_hub)
        revision = self.settings.get("revision")
        return hub.at_commit(name, revision if isinstance(revision, str) else None)


def find_adapter(model: str, trust_remote_code: bool = False) -> AdapterFolder | None:
    """The adapter that `--model` names, on this machine or on the hub. It is None for a whole model or a run's."""
    named = hub.parse(model)
    if named:
        return _download_adapter(named, trust_remote_code)
    folder = Path(model).expanduser()
    if (folder / CONFIG).is_file() and (_weights_in(folder) or not (folder / "config.json").is_file()):
        return AdapterFolder.open(folder)
    if (folder / "config.json").is_file() or (folder / "model" / "config.json").is_file():
        return None
    inner = adapter_below(folder)
    return AdapterFolder.open(inner) if inner else None


def adapter_below(folder: Path) -> Path | None:
    """A run's adapter, or the only one that a trainer has put into a subfolder."""
    if (folder / "adapter" / CONFIG).is_file():
        return folder / "adapter"
    found = sorted(path.parent for path in folder.glob(f"*/{CONFIG}"))
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:20])
        raise UserError(f"{folder} holds several adapters: {names}. Name one, as in {found[-1]}.")
    return found[0] if found else None


def resolve_base(adapter: AdapterFolder, base: str | None, weights: bool, trust_remote_code: bool) -> tuple[str, Path]:
    """The base model's folder, and a name for it that means the same weights from anywhere and at any time."""
    name = base or adapter.base_name()
    if not name:
        raise UserError(f"{adapter.path / CONFIG} does not name its base model. Give it with --base.")
    try:
        folder = source.resolve(name, weights, trust_remote_code)
        source.load_config(folder, trust_remote_code)
        if weights and not source.weight_files(folder):
            raise UserError(f"{name} has no weights.")
    except UserError as error:
        problem = str(error).replace("--model ", "")
        raise UserError(f"Cannot use the base model of {adapter.path}: {problem} --base names another.") from None
    if weights and not base and not hub.parse(name):
        _require_weights_of_run(adapter, name, folder)
    return lasting_name(name, folder), folder


def weights_id(folder: Path) -> str:
    """A hash of the weights. Without weights, the config stands for them."""
    return hash_of(source.weight_files(folder) or [folder / "config.json"])[:16]


def base_id_of_run(run: Path) -> str | None:
    """The `weights_id` of the base model that a run trained on, if the run has recorded it."""
    try:
        start = read_starting_point(run / "base")
        # The identity of a run that began with an adapter or with added tokens covers those too.
        return start.base_id if start.model_id else json.loads((run / "run.json").read_bytes())["identity"]["model"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def _require_weights_of_run(adapter: AdapterFolder, name: str, base: Path) -> None:
    """A hub model is pinned to its commit, but a local one may have been replaced since a run trained on it."""
    run = _run_of(adapter.path.absolute())
    recorded = base_id_of_run(run) if run and not source.weight_files(run / "base") else None
    if recorded and recorded != weights_id(base):
        raise UserError(
            f"{name} no longer has the weights that {adapter.path} was trained on. Give --base the original model, or "
            "this one to use it anyway."
        )


def lasting_name(name: str, folder: Path) -> str:
    """A name for `folder` that holds anywhere and at any time: a hub name with its commit, or an absolute path."""
    if hub.parse(name):
        return hub.at_commit(name, hub.commit_of(name, folder))
    path = next(iter(source_files(folder)), folder)  # A GGUF model is named by its file, and not by the cache.
    return str(hub.origin_of_snapshot(folder) or path.absolute())


def refuse_base_without_adapter(model: str, base: str | None) -> None:
    if base:
        raise UserError(f"--base names the base model of an adapter, and --model {model} is none. Leave out --base.")


def shape_folder(model: str, base: str | None, trust_remote_code: bool) -> Path:
    """A folder with the model's config, and perhaps no weights. For an adapter it is the base model's."""
    adapter = find_adapter(model, trust_remote_code)
    if adapter:
        return resolve_base(adapter, base, False, trust_remote_code)[1]
    return source.resolve(model, False, trust_remote_code)


def _download_adapter(named: hub.HubModel, trust_remote_code: bool) -> AdapterFolder | None:
    folder = source.cached_snapshot(str(named)) or source.resolve(str(named), False, trust_remote_code)
    if not (folder / CONFIG).is_file():
        return None
    try:
        for name in WEIGHTS:
            if not _weights_in(folder):
                fetch(hub.HubModel(named.name, folder.name), [name])
    except Exception as error:
        # The hub's client raises its own errors, the HTTP library's and the system's.
        raise UserError(f"The hub did not give the weights of {named}: {source.first_error_line(error)}") from error
    is_whole_model = (folder / "config.json").is_file() and not _weights_in(folder)
    return None if is_whole_model else AdapterFolder.open(folder)


def _run_of(adapter: Path) -> Path | None:
    in_sweep = adapter.parent.parent.name == "sweep"
    run = adapter.parents[2] if in_sweep else adapter.parent
    return run if adapter.name == "adapter" and (run / "run.json").is_file() else None


def _quantized_base_of_run(adapter: Path) -> Path | None:
    run = _run_of(adapter)
    return run / "base" if run and source.weight_files(run / "base") and source.is_quantized(run / "base") else None


def _weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)


def _is_trainers_output(folder: Path) -> bool:
    if any((folder / name).is_file() for name in _TRAINER_FILES):
        return True
    # peft writes its model card above the subfolders of named adapters.
    try:
        with (folder / "README.md").open("rb") as card:
            return b"library_name: peft" in card.read(4096)
    except OSError:
        return False


def _read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it has more than {_MAX_JSON_BYTES >> 20} MiB")
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
