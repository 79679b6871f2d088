"""What an export is made of: a run's checkpoint, an adapter on its base model, or a model."""

import re
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from atoll.chat.tokenizer import end_of_turn_ids
from atoll.checkpoint.base import Snapshot
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.format import MANIFEST, read
from atoll.config.export import ExportConfig
from atoll.config.sweep import variants
from atoll.core.errors import UserError
from atoll.core.progress import ProgressDisplay
from atoll.exporting.float_folder import write_float_folder
from atoll.models.adapters.folder import AdapterFolder, find_adapter, lasting_name, resolve_base
from atoll.models.adapters.peft_model import write_merged
from atoll.models.adapters.peft_settings import is_lora
from atoll.models.loading import source
from atoll.models.loading.presets import PRESETS
from atoll.serving.generation_config import read_generation_config
from atoll.shipping.card import ModelCard
from atoll.shipping.origin import Origin, public_name
from atoll.training.artifacts.base_weights import assemble_base, needs_base
from atoll.training.artifacts.export import base_for, no_towers_error, not_merged_error
from atoll.training.artifacts.run_card import run_card
from atoll.training.artifacts.run_directory import RunDirectory, generation_config_stopping_at
from atoll.training.artifacts.sweep_results import best_run, snapshot_of_run
from atoll.training.artifacts.weight_export import write_model
from atoll.training.early_stopping import checkpoint_to_export
from atoll.training.telemetry.logger import read_lines


class Source(ABC):
    """Making one reads no weights."""

    def __init__(self, folder: Path, name: str, trust_remote_code: bool) -> None:
        self.folder = folder
        """It has the model's config and generation config, and perhaps no weights."""
        self.name = re.sub(r"\.gguf$", "", name) or "model"
        self.trust_remote_code = trust_remote_code
        self.labels: dict[str, Any] = {}
        """What the result says about the source."""
        self.base: Path | None = None
        """The model before training, once `find_base` has found it."""
        self.missing_base: UserError | None = None
        """Why there is no `base`, if the export needs its weights."""

    def model_config(self) -> Any:
        return source.load_config(self.folder, self.trust_remote_code)

    def tokenizer(self) -> Any:
        return source.load_tokenizer(self.folder, self.trust_remote_code)

    def generation_settings(self) -> dict[str, Any]:
        return read_generation_config(self.folder)

    @property
    @abstractmethod
    def has_adapter(self) -> bool: ...

    @abstractmethod
    def input_paths(self) -> list[Path]:
        """The files and folders of the models that it is made of, which an export must not replace."""

    @abstractmethod
    def require_other_folder(self, out: Path) -> None: ...

    def find_base(self, scratch: Path, for_check: bool) -> None:  # noqa: B027 (only a run has to look for it)
        """With `for_check`, also if the export does not need it."""

    @abstractmethod
    def write(self, out: Path, adapter_out: Path) -> None:
        """Writes the whole model in fp32, as transformers loads it, and a run's adapter."""

    @abstractmethod
    def card(self) -> ModelCard: ...

    def adapter(self, scratch: Path) -> AdapterFolder:
        raise NotImplementedError

    def _card_without_run(self, model: str, **facts: Any) -> ModelCard:
        origin = None if model in PRESETS else Origin.of(model)
        return ModelCard.of(self.model_config(), origin=origin, is_chat=bool(self.tokenizer().chat_template), **facts)


class RunSource(Source):
    def __init__(self, path: Path, config: ExportConfig) -> None:
        is_checkpoint = (path / MANIFEST).exists()
        self.run = RunDirectory(path.resolve().parents[1] if is_checkpoint else path)
        super().__init__(self.run.base, self.run.path.resolve().name, config.trust_remote_code)
        self.run.identity()  # Raises if it is not a run's folder.
        self.config = self.run.read_config()
        snapshot = self._read_checkpoint(config.step, path if is_checkpoint else None)
        names = list(variants(self.config))
        if config.variant and config.variant not in names:
            raise UserError(f"{self.run.path} has no run {config.variant}. It has: {' '.join(names) or 'no sweep'}.")
        lines = [line for line in read_lines(self.run.metrics) if line["step"] <= snapshot.step]
        variant = config.variant or best_run(names, lines)
        self._snapshot = snapshot_of_run(names.index(variant), snapshot)
        self.labels = {"step": snapshot.step} | ({"variant": variant} if variant else {})
        self._moved_base = config.base
        self._needs_base = needs_base(self.config, self.model_config())
        if config.base and not self._needs_base:
            raise UserError(f"The checkpoints of {self.run.path} hold the whole model. Leave out --base.")

    def _read_checkpoint(self, step: int | None, path: Path | None) -> Snapshot:
        """The checkpoint at `path`, or else that of `step`, or else the one that the run itself exports."""
        store = FolderStore(self.run.checkpoints, keep=1, warn=ProgressDisplay().say)
        if step is not None and step not in store.steps():
            raise UserError(f"{self.run.path} has no checkpoint of step {step}. It has: {store.steps() or 'none'}.")
        if path:
            return read(path)
        snapshot = checkpoint_to_export(self.config, self.run, store.warn) if step is None else read(store.path(step))
        if snapshot is None:
            raise UserError(f"{self.run.path} has no whole checkpoint yet.")
        return snapshot

    @property
    def has_adapter(self) -> bool:
        return bool(self.config.lora)

    def input_paths(self) -> list[Path]:
        origin = Path(self.config.model or self.folder)
        bases = [Path(name) for name in (self.config.base, self._moved_base) if name]
        return [self.folder, origin, origin / "model", *bases, *(source.weight_files(self.base) if self.base else [])]

    def require_other_folder(self, out: Path) -> None:
        if out.resolve() in (path.resolve() for path in self.input_paths()):
            raise UserError(f"--out {out} is the model that the run started from. Give another folder.")
        if (out / "adapter").resolve() == Path(self.config.model or self.folder).resolve():
            raise UserError(f"--out {out} holds the adapter that the run started from. Give another folder.")

    def find_base(self, scratch: Path, for_check: bool) -> None:
        if self._needs_base:
            self.base, self.missing_base = base_for(
                self.run, self.config, self.trust_remote_code, scratch, moved_to=self._moved_base
            )
        elif for_check:
            self._find_local_base(scratch)

    def _find_local_base(self, scratch: Path) -> None:
        """Only the check would use it, and that is worth no download."""
        name = self.config.model or ""
        cached = source.cached_snapshot(name)
        if name in PRESETS:
            self.base = self.folder  # With the run's seed, it gives the weights that training began with.
        elif Path(name).exists() or (cached and source.weight_files(cached)):
            with suppress(UserError):
                self.base = assemble_base(self.run, scratch)

    def write(self, out: Path, adapter_out: Path) -> None:
        """Without the base model, it writes what it can."""
        self._write(None if self.missing_base and self.has_adapter else out, adapter_out)

    def adapter(self, scratch: Path) -> AdapterFolder:
        self._write(None, scratch / "adapter")
        return AdapterFolder.open(scratch / "adapter")

    def _write(self, out: Path | None, adapter_out: Path) -> None:
        base = self.base if self._needs_base else None
        write_model(self.run, self._snapshot, base, out, adapter_out, self.trust_remote_code, self._moved_base)

    def card(self) -> ModelCard:
        variant = self.labels.get("variant")
        return run_card(self.run, self._snapshot.step, self.trust_remote_code, variant, self._moved_base)

    def incomplete_error(self, out: Path) -> UserError:
        assert self.missing_base
        if self.has_adapter:
            return not_merged_error(out / "adapter", self.missing_base)
        return no_towers_error(out, self.missing_base)


class AdapterSource(Source):
    has_adapter = True

    def __init__(self, adapter: AdapterFolder, config: ExportConfig) -> None:
        self._base_name, base = resolve_base(adapter, config.base, True, config.trust_remote_code)
        super().__init__(base, Path(config.run).resolve().name, config.trust_remote_code)
        self.base = base
        self._adapter = adapter
        self._given_name = config.run

    def tokenizer(self) -> Any:
        return self._adapter.tokenizer(self.folder, self.trust_remote_code)

    def generation_settings(self) -> dict[str, Any]:
        own = self._adapter.tokenizer_folder
        return read_generation_config(own if (own / "generation_config.json").is_file() else self.folder)

    def input_paths(self) -> list[Path]:
        return [*self._adapter.files, *source.weight_files(self.folder)]

    def require_other_folder(self, out: Path) -> None:
        # An earlier export in `out` would be replaced together with its adapter/.
        if {out.resolve(), (out / "adapter").resolve()} & {self._adapter.path.resolve(), self.folder.resolve()}:
            raise UserError(f"--out {out} holds the adapter or its base model. Give another folder.")

    def write(self, out: Path, adapter_out: Path) -> None:
        write_merged(self._adapter, self.folder, out, self.trust_remote_code)
        # An adapter has no generation config, and that of a base model lacks the token that ends the adapter's turns.
        stop_ids = turn_end_ids(self.tokenizer())
        if stop_ids:
            generation = generation_config_stopping_at(stop_ids, out, source.load_config(out, self.trust_remote_code))
            (out / "generation_config.json").write_text(generation.to_json_string(), encoding="utf-8")

    def adapter(self, scratch: Path) -> AdapterFolder:
        return self._adapter

    def card(self) -> ModelCard:
        name = public_name(lasting_name(self._given_name, self._adapter.path))
        return self._card_without_run(self._base_name, adapter=name, is_lora=is_lora(self._adapter.settings))


class ModelSource(Source):
    has_adapter = False

    def __init__(self, config: ExportConfig) -> None:
        if config.base:
            raise UserError(f"--base names the base model of an adapter, and {config.run} is none. Leave out --base.")
        folder = source.require_weights(source.resolve(config.run, trust_remote_code=config.trust_remote_code))
        super().__init__(folder, Path(config.run).resolve().name, config.trust_remote_code)
        self._model = config.run if config.run in PRESETS else lasting_name(config.run, folder)

    def input_paths(self) -> list[Path]:
        return source.weight_files(self.folder)

    def require_other_folder(self, out: Path) -> None:
        if out.resolve() == self.folder.resolve():
            raise UserError(f"--out {out} is the model that is exported. Give another folder.")

    def write(self, out: Path, adapter_out: Path) -> None:
        write_float_folder(self.folder, out, "float32", self.trust_remote_code)

    def card(self) -> ModelCard:
        return self._card_without_run(self._model)


def open_source(config: ExportConfig) -> Source:
    path = Path(config.run).expanduser()
    run = RunDirectory(path)
    if (path / MANIFEST).exists() or run.record.exists() or (run.config.exists() and run.checkpoints.exists()):
        return RunSource(path, config)
    # A mistyped run, such as runs/one, lies in a folder that exists.
    if not path.exists() and path.parent.exists() and not (config.run in PRESETS or source.cached_snapshot(config.run)):
        raise UserError(f"{path} is not a run's folder, an adapter or a model: it does not exist.")
    try:
        adapter = find_adapter(config.run, config.trust_remote_code)
        if config.step is not None or config.variant:
            kind = "an adapter" if adapter else "not a run"
            raise UserError(f"{path} is {kind}, which has no steps or variants. Leave out --step and --variant.")
        return AdapterSource(adapter, config) if adapter else ModelSource(config)
    except UserError as error:
        raise UserError(str(error).removeprefix("--model ")) from None


def turn_end_ids(tokenizer: Any) -> list[int]:
    """An export does not need a chat template that atoll can use."""
    try:
        return end_of_turn_ids(tokenizer) if tokenizer.chat_template else []
    except UserError:
        return []
