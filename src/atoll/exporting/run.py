"""The steps of an export: refuse what cannot work, write into a scratch folder, check that, and move it into place."""

import re
import shlex
from collections.abc import Callable
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from atoll.config.export import ExportConfig
from atoll.core.device import pick_device, use_threads
from atoll.core.errors import UserError
from atoll.core.memory_limit import enforce_memory_limit, memory_too_low_error, runtime_bytes
from atoll.core.owned_files import read_record
from atoll.core.progress import ProgressDisplay
from atoll.exporting import destination
from atoll.exporting.check import BrokenExport, ExportCheck, Exported, default_check_tokens
from atoll.exporting.float_folder import write_float_folder
from atoll.exporting.gguf_export import GgufExport
from atoll.exporting.ollama import modelfile
from atoll.exporting.samples import ExportText, built_in_text, run_text
from atoll.exporting.sources import ModelSource, RunSource, Source, open_source
from atoll.models.loading import source
from atoll.models.loading.context_length import context_length
from atoll.shipping.card import ModelCard, Weights
from atoll.shipping.upload import HubRepo, recorded_files

_MIN_GAIN_KEPT = 0.9
_MAX_NAME_LENGTH = 60
_BRIEF_CHECK_TOKENS = 64


def export(config: ExportConfig) -> dict[str, Any]:
    """In `--out`, only an earlier export is replaced."""
    source.quiet_libraries()
    use_threads(config.threads)
    if config.quantize:  # Nothing else needs a GPU, which a run may be filling.
        pick_device(config.device)
    if config.memory_bytes and config.memory_bytes < runtime_bytes():
        raise memory_too_low_error(config.memory, runtime_bytes(), "for an export")
    steps = _Export(open_source(config), config, ProgressDisplay().say)
    with enforce_memory_limit(config.memory_bytes):
        if config.format == "transformers":
            return steps.to_transformers()
        return steps.to_gguf() if config.format == "gguf" else steps.to_ollama()


class _Export:
    def __init__(self, origin: Source, config: ExportConfig, say: Callable[[str], None]) -> None:
        self._origin = origin
        self._config = config
        self._say = say
        self._out = Path(config.out).expanduser()
        is_float32_folder = config.format == "transformers" and config.dtype in (None, "float32")
        self._is_trained_model = is_float32_folder and not isinstance(origin, ModelSource)
        """Whether the export is the very model that the check compares with."""
        self._checks_briefly = self._is_trained_model and config.check_tokens is None
        self._notes: list[str] = []
        self._figures: dict[str, Any] | None = None
        self._gguf_paths = _gguf_paths(config, self._out)
        self._repo = HubRepo(config, [path.name for path in self._gguf_paths]) if config.push_to_hub else None
        if self._repo:
            self._repo.check()

    def to_transformers(self) -> dict[str, Any]:
        origin = self._origin
        config = self._config
        out = self._out
        origin.require_other_folder(out)
        with destination.staged_folder(out) as staged:
            scratch = staged.parent
            self._find_base(scratch, [out / name for name in read_record(out)])
            if origin.missing_base and (out / "config.json").exists():
                # The merged model that is there could not be made again, and would not match the new adapter.
                part = "adapter" if origin.has_adapter else "language model"
                raise UserError(f"{origin.missing_base} Give an empty --out to get the {part} alone.")
            self._create_repo()
            if origin.missing_base:
                origin.write(staged, staged / "adapter")
            elif self._is_trained_model:
                self._write_trained_model(staged)
            else:
                self._write_converted(staged)
            weights = Weights(precision=config.dtype, has_adapter_folder=(staged / "adapter").is_dir())
            if weights.has_adapter_folder:
                self._write_card(staged / "adapter", Weights("peft"))
            if (staged / "config.json").exists():
                self._write_card(staged, weights)
        if isinstance(origin, RunSource) and origin.missing_base:
            raise origin.incomplete_error(out)
        files = [out / name for name in read_record(out)]
        url = self._upload(recorded_files(out), weights)
        return self._result(files, shlex.join(["atoll", "serve", "--model", config.out]), url)

    def _write_card(self, folder: Path, weights: Weights) -> None:
        for name, content in self._card.files(weights).items():
            (folder / name).write_bytes(content)

    def _write_converted(self, staged: Path) -> None:
        dtype = self._config.dtype or "float32"
        # The weights are cast in a scratch file, and then written.
        self._require_disk(staged, 2 * _bytes_per_weight(dtype))
        trained = self._trained_folder(staged.parent, staged / "adapter")
        write_float_folder(trained, staged, dtype, self._config.trust_remote_code)
        self._check(Exported(staged), trained, staged.parent)

    def _write_trained_model(self, staged: Path) -> None:
        """No other export could be more exact, so this one is kept whatever its check finds."""
        self._require_disk(staged, 0)
        self._origin.write(staged, staged / "adapter")
        try:
            self._check(Exported(staged), staged, staged.parent)
        except Exception as error:  # A model may come with its own code, and that can fail in any way.
            problem = error.problem if isinstance(error, BrokenExport) else source.first_error_line(error)
            self._notes.append(f"The export is written, but it failed its check. {problem}")
        else:
            self._notes.append("These are the trained model's own float32 weights, so they cannot diverge from it.")

    def to_gguf(self) -> dict[str, Any]:
        out = self._out
        export = GgufExport(self._origin, self._config, self._say)
        files = self._gguf_paths
        adapter = files[-1]
        destination.require_not_inputs(files, self._origin.input_paths())
        with destination.staged_files(files, export.copied_file) as staged:
            self._find_base(staged.parent, files)
            self._write_gguf(export, staged / out.name, staged / adapter.name)
        lora = ["--lora", str(adapter)] if self._config.adapter else []
        return self._result(files, shlex.join(["llama-cli", "-m", str(out), *lora]), self._upload_gguf())

    def to_ollama(self) -> dict[str, Any]:
        out = self._out
        origin = self._origin
        export = GgufExport(origin, self._config, self._say)
        trained_on = origin.config.template_date if isinstance(origin, RunSource) else None
        today = date.fromisoformat(trained_on) if trained_on else date.today()
        made = modelfile.make_modelfile(
            export.tokenizer, export.generation, export.end_ids, self._config.adapter, today
        )
        self._notes += made.notes
        names = [path.name for path in self._gguf_paths]
        origin.require_other_folder(out)
        destination.require_free_names(out, names)
        with destination.staged_folder(out) as staged:
            self._find_base(staged.parent, [out / name for name in (*names, *read_record(out))])
            (staged / modelfile.NAME).write_text(made.text, encoding="utf-8", newline="\n")
            self._write_gguf(export, staged / modelfile.MODEL_FILE, staged / modelfile.ADAPTER_FILE)
        name = re.sub(r"[^a-z0-9]+", "-", out.resolve().name.lower())[:_MAX_NAME_LENGTH].strip("-") or "model"
        create = shlex.join(["ollama", "create", name, "-f", str(out / modelfile.NAME)])
        return self._result(self._gguf_paths, f"{create} && ollama run {name}", self._upload_gguf())

    def _write_gguf(self, export: GgufExport, path: Path, adapter_path: Path) -> None:
        config = self._config
        scratch = path.parent.parent
        export.prepare(scratch)
        self._create_repo()
        is_trained = not isinstance(self._origin, ModelSource)
        # What is not known yet is taken at its smallest, since an export that would fit must not be refused.
        is_float = not (config.quantize or config.adapter) and (config.dtype or is_trained)
        self._require_disk(scratch, _bytes_per_weight(config.dtype or "float32") if is_float else 0.5)
        trained = self._trained_folder(scratch, scratch / "merged-adapter")
        text = self._text.calibration if config.quantize else None
        exported = export.write(trained, text, path, adapter_path, scratch)
        self._notes += export.notes
        self._check(exported, trained, scratch)

    def _find_base(self, scratch: Path, replaced: list[Path]) -> None:
        self._origin.find_base(scratch, for_check=not self._checks_briefly)
        destination.require_not_inputs(replaced, self._origin.input_paths())

    def _trained_folder(self, scratch: Path, adapter_out: Path) -> Path:
        """The whole model with its exact weights."""
        origin = self._origin
        if isinstance(origin, ModelSource) and source.weight_files(origin.folder):
            return origin.folder
        trained = scratch / "trained"
        trained.mkdir()
        origin.write(trained, adapter_out)
        return trained

    def _require_disk(self, folder: Path, output_bytes_per_weight: float) -> None:
        """For the output and the trained model in fp32. Merging an adapter takes that model's size twice, before it."""
        trained = 0 if isinstance(self._origin, ModelSource) else 4
        merging = 4 if self._origin.has_adapter else 0
        num_bytes = int(self._num_parameters * (trained + max(merging, output_bytes_per_weight)))
        destination.require_disk(folder, num_bytes)

    @cached_property
    def _num_parameters(self) -> int:
        return source.empty_model(self._origin.model_config(), self._config.trust_remote_code).num_parameters()

    @cached_property
    def _text(self) -> ExportText:
        origin = self._origin
        config = self._config
        max_length = context_length(origin.model_config()) or 2**24
        if self._checks_briefly:  # Reading the run's data may take long, or need the network.
            return built_in_text(origin.tokenizer(), _BRIEF_CHECK_TOKENS, max_length)
        num_tokens = default_check_tokens(self._num_parameters) if config.check_tokens is None else config.check_tokens
        is_needed = num_tokens or (config.quantize and not config.calibrate)
        text = run_text(origin, num_tokens, self._notes.append) if is_needed and isinstance(origin, RunSource) else None
        if text and text.checked:
            return text
        other = built_in_text(origin.tokenizer(), num_tokens, max_length)
        return ExportText(other.kind, other.checked, text.calibration if text else None)

    def _check(self, exported: Exported, trained: Path, scratch: Path) -> None:
        origin = self._origin
        seed = origin.config.seed if isinstance(origin, RunSource) else 0
        check = ExportCheck(self._text, scratch, seed, self._config.trust_remote_code, self._notes.append)
        self._figures = check.run(exported, trained, origin.base, origin.tokenizer())
        gain_kept = self._figures and self._figures["gain_kept"]
        if isinstance(gain_kept, float) and gain_kept < _MIN_GAIN_KEPT and exported.is_requantized:
            exact = " or --adapter, which is exact" if origin.has_adapter and not exported.lora else ""
            self._notes.append(f"To keep more of the fine-tune, give --quantize int8{exact}.")

    @cached_property
    def _card(self) -> ModelCard:
        return self._origin.card()

    def _create_repo(self) -> None:
        if self._repo:
            self._repo.create()

    def _upload_gguf(self) -> str | None:
        config = self._config
        weights = Weights(
            "ollama" if config.format == "ollama" else "gguf",
            precision=config.quantize or config.dtype,
            is_quantized=bool(config.quantize),
            gguf_files=[path.name for path in self._gguf_paths[: 2 if config.adapter else 1]],
        )
        return self._upload({path.name: path for path in self._gguf_paths}, weights)

    def _upload(self, files: dict[str, Path], weights: Weights) -> str | None:
        repo = self._repo
        return repo.upload({**files, **self._card.files(weights, repo.name)}, self._out, self._say) if repo else None

    def _result(self, files: list[Path], command: str, hub_url: str | None) -> dict[str, Any]:
        origin = self._origin
        adapter = None
        if origin.has_adapter:
            adapter = "separate" if self._config.adapter else "merged"
        return {
            "out": str(self._out),
            **origin.labels,
            "format": self._config.format,
            "files": [str(path) for path in files],
            "bytes": sum(path.stat().st_size for path in files),
            "adapter": adapter,
            "check": self._figures,
            "notes": self._notes,
            "command": command,
            "hub_url": hub_url,
        }


def _gguf_paths(config: ExportConfig, out: Path) -> list[Path]:
    """The model's file, then any adapter's, then any Modelfile. The transformers format has none."""
    if config.format == "gguf":
        adapter = out.with_name(f"{out.stem}-adapter.gguf") if out.name else out
        return [out, adapter] if config.adapter else [out]
    if config.format == "ollama":
        adapters = [out / modelfile.ADAPTER_FILE] if config.adapter else []
        return [out / modelfile.MODEL_FILE, *adapters, out / modelfile.NAME]
    return []


def _bytes_per_weight(dtype: str) -> int:
    return 4 if dtype == "float32" else 2
