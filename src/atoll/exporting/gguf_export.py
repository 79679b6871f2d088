"""The GGUF files of `--format gguf` and `--format ollama`."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from atoll.calibration.folder import quantized_as
from atoll.calibration.target import QuantizationTarget
from atoll.config.export import ExportConfig
from atoll.config.options import size_bytes
from atoll.core.device import pick_device, release_memory
from atoll.core.errors import UserError
from atoll.core.units import scaled
from atoll.exporting.check import Exported
from atoll.exporting.checksum import PLACEHOLDER, write_checksum
from atoll.exporting.gguf_weights import foreign_types, needs_quantizing, stored_block_types, writable_tensors
from atoll.exporting.lora import LoraMatrices, lora_matrices
from atoll.exporting.sources import ModelSource, Source, turn_end_ids
from atoll.models.gguf.header import encode_header
from atoll.models.gguf.vocabulary_export import encode_vocabulary
from atoll.models.gguf.write import check_writable, write_gguf, write_gguf_adapter
from atoll.models.loading import source
from atoll.models.loading.weights import open_weights

_SETTINGS_BYTES = 4096
"""For the metadata besides the vocabulary. `QuantizationTarget` counts the tensors' entries in the header."""


class GgufExport:
    """Making one refuses an architecture or a tokenizer that llama.cpp lacks, and reads no weights."""

    def __init__(self, origin: Source, config: ExportConfig, say: Callable[[str], None]) -> None:
        if config.adapter and not origin.has_adapter:
            raise UserError(f"--adapter needs a LoRA run or a peft adapter, and {config.run} is neither. Leave it out.")
        self._origin = origin
        self._config = config
        self._say = say
        self._lora: LoraMatrices | None = None
        self.tokenizer = origin.tokenizer()
        if not self.copied_file:
            check_writable(origin.model_config(), self.tokenizer)
        self.generation = origin.generation_settings()
        self.end_ids = _end_ids(self.generation, self.tokenizer)
        self.notes: list[str] = []

    @cached_property
    def copied_file(self) -> Path | None:
        """The source's GGUF file, if nothing about it is to change."""
        origin = self._origin
        files = source.weight_files(origin.folder)
        if not isinstance(origin, ModelSource) or [file.suffix for file in files] != [".gguf"] or self._config.dtype:
            return None
        return None if needs_quantizing(origin.folder, self._config) else files[0]

    def prepare(self, scratch: Path) -> None:
        """Refuses what only the base model or the adapter shows. Call it after `Source.find_base`."""
        origin = self._origin
        config = self._config
        if origin.missing_base and origin.has_adapter:
            raise UserError(f"{origin.missing_base} Restore the base model, or give --base.")
        if not config.adapter:
            return
        assert origin.base
        lacking = foreign_types(stored_block_types(origin.base))
        if lacking and not (config.dtype or config.quantize):
            raise UserError(
                f"The base model's weights are {lacking[0]}, which llama.cpp cannot hold. Leave out --adapter and give "
                "--quantize int4 to merge the two, or add --dtype float16 to expand the base model."
            )
        model = source.empty_model(origin.model_config(), config.trust_remote_code)
        matrices = lora_matrices(origin.adapter(scratch), model)
        # Rounded here, so that the check runs what the file holds.
        dtype = self._adapter_dtype
        self._lora = {name: (a.to(dtype).float(), b.to(dtype).float()) for name, (a, b) in matrices.items()}

    @property
    def _adapter_dtype(self) -> torch.dtype:
        return getattr(torch, self._config.dtype or "float32")

    def write(
        self, trained: Path, text: Sequence[Tensor] | None, path: Path, adapter_path: Path, scratch: Path
    ) -> Exported:
        """`trained` is the whole model, and `text` the default calibration text."""
        origin = self._origin
        config = self._config
        folder = origin.base if self._lora and origin.base else trained
        lacking = foreign_types(stored_block_types(folder))
        is_requantized = needs_quantizing(folder, config)
        if is_requantized:
            folder = self._quantize(folder, text)
        elif config.quantize:
            self.notes.append(f"The weights are {config.quantize} already, so they keep their bits.")
        elif lacking and not config.dtype:
            self.notes.append(
                f"GGUF has no {lacking[0]}, so those weights are written in bfloat16. "
                "For a smaller file, give --quantize int4."
            )

        if self.copied_file:
            shutil.copyfile(self.copied_file, path)
        else:
            with open_weights(folder, scratch, trust_remote_code=config.trust_remote_code) as weights:
                self._write(path, folder, writable_tensors(weights, config, scratch))
        if self._lora:
            write_gguf_adapter(
                adapter_path,
                origin.model_config(),
                self._lora,
                name=origin.name,
                dtype=self._adapter_dtype,
                metadata=PLACEHOLDER,
            )
            write_checksum(adapter_path)
        return Exported(source.resolve(str(path)), is_requantized, self._lora)

    def _quantize(self, folder: Path, text: Sequence[Tensor] | None) -> Path:
        config = self._config
        base = self._origin.base
        assert config.quantize
        is_tuned_from_blocks = base and base != folder and self._origin.has_adapter and source.is_quantized(base)
        target = QuantizationTarget(config.quantize, self._max_tensor_bytes(), base if is_tuned_from_blocks else None)
        options = config.quantization_options
        made = quantized_as(folder, options, target, self._say, text, pick_device(config.device), config.memory_bytes)
        release_memory()
        return made

    def _max_tensor_bytes(self) -> int | None:
        """What `--quantize-size` leaves beside the file's header, most of which is the tokenizer."""
        max_bytes = size_bytes(self._config.quantize_size)
        if max_bytes is None:
            return None
        text_config = self._origin.model_config().get_text_config()
        vocabulary = encode_vocabulary(self.tokenizer, text_config, self._origin.name, self.end_ids)
        header_bytes = len(encode_header(vocabulary, {})) + _SETTINGS_BYTES
        if header_bytes >= max_bytes:
            raise UserError(
                f"--quantize-size {self._config.quantize_size} is too little: the tokenizer and the file's header "
                f"alone take {scaled(header_bytes, 'B')}."
            )
        return max_bytes - header_bytes

    def _write(self, path: Path, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        config = self._config
        generation = GenerationConfig()
        vars(generation).update(self.generation)  # Its constructor refuses some settings that models come with.
        write_gguf(
            path,
            source.load_config(folder, config.trust_remote_code),
            self.tokenizer,
            tensors,
            name=self._origin.name,
            end_tokens=self.end_ids,
            generation=generation,
            dtype=getattr(torch, config.dtype) if config.dtype else None,
            metadata=PLACEHOLDER,
        )
        write_checksum(path)


def _end_ids(generation: Mapping[str, Any], tokenizer: Any) -> list[int]:
    """Every token at which atoll ends a completion."""
    saved = generation.get("eos_token_id")
    ids = [*turn_end_ids(tokenizer), *(saved if isinstance(saved, list) else [saved]), tokenizer.eos_token_id]
    return list(dict.fromkeys(token for token in ids if isinstance(token, int) and 0 <= token < len(tokenizer)))
