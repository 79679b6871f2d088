"""The options of `export`."""

import dataclasses
from typing import Annotated, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic.dataclasses import dataclass

from atoll.config import combinations, sections
from atoll.config.options import STRICT, Count, Size, SmallCount, Sources, Text, flag, listed, size_bytes
from atoll.config.scopes import option_names
from atoll.core.errors import UserError
from atoll.core.urls import refuse_url

QUANTIZATIONS = (
    *("int4", "int8", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "iq4_xs"),
    *("q3_k", "q4_k", "q4_k_s", "q4_k_m", "q5_k", "q5_k_s", "q5_k_m", "q6_k"),
)
_CALIBRATION_OPTIONS = ("calibrate", "calibrate_tokens", "quantize_size")


@dataclasses.dataclass(frozen=True)
class ExportSourceOptions:
    title: ClassVar[str] = "What to export"

    run: Text
    """A run's folder, one checkpoint in it, a peft adapter, or a model: a hub name, a folder, a GGUF file or a
    preset."""
    _: dataclasses.KW_ONLY
    step: int | None = None
    """Step of the checkpoint to export. By default, the newest complete one, or the best of a run with --patience."""
    variant: Text | None = None
    """Run of a sweep to export, such as lr=0.001. By default, the best so far."""
    base: Text | None = None
    """Base model of an adapter, as a hub name, a folder or a GGUF file. By default, the one that it names."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportFormatOptions:
    title: ClassVar[str] = "Format and precision"

    out: Text
    """Output folder, or with --format gguf the output file. It must be given."""
    format: Literal["transformers", "gguf", "ollama"] = "transformers"
    """Format to write. gguf is one file for llama.cpp, and ollama is a folder with that file and a Modelfile."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Precision of the weights that are not quantized. By default float32, but a GGUF of weights that were not trained
    keeps their own types."""
    quantize: Text | None = None
    """Quantization of a GGUF: int4, which chooses each matrix's type by its error per byte, int8, or one of
    llama.cpp's names: q4_0, q4_1, q5_0, q5_1, q8_0, iq4_nl, iq4_xs, q3_k, q4_k, q4_k_s, q4_k_m, q5_k, q5_k_s, q5_k_m,
    q6_k."""
    calibrate: Sources | None = None
    """Text or conversations that --quantize is calibrated on, or none to round without calibration. By default, the
    run's training data."""
    calibrate_tokens: Count | None = None
    """Number of tokens to calibrate on. More take longer, and bring the model closer to the unquantized one."""
    quantize_size: Size | None = None
    """Size that the GGUF file must fit, such as 95MB. It needs --quantize."""
    adapter: bool = False
    """Write a LoRA adapter as its own GGUF file beside the base model, in place of merging the two."""
    check_tokens: Annotated[int, Field(ge=0, le=2**24)] | None = None
    """Number of tokens on which the export is compared with the trained model. By default 2,048, and fewer for a large
    model or for float32 in the transformers format. 0 only reads the files back."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportComputeOptions:
    title: ClassVar[str] = sections.ComputeOptions.title

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Device to calibrate on. auto is the GPU if torch finds one, and otherwise the CPU."""
    threads: SmallCount | None = None
    memory: Size | None = None


@dataclass(frozen=True, config=STRICT)
class ExportConfig(
    sections.OutputOptions, ExportComputeOptions, sections.HubOptions, ExportFormatOptions, ExportSourceOptions
):
    """The options of `atoll export`."""

    @model_validator(mode="after")
    def _check_export(self) -> "ExportConfig":
        refuse_url("--out", self.out)
        combinations.check(combinations.HUB, self)
        if self.quantize:
            if self.quantize.lower() not in QUANTIZATIONS:
                raise UserError(
                    f"--quantize cannot be {self.quantize!r}. Give one of {', '.join(QUANTIZATIONS)}. "
                    "For 16 or 32 bits, give --dtype."
                )
            object.__setattr__(self, "quantize", self.quantize.lower())
        if self.format == "transformers" and self.quantize:
            raise UserError("transformers cannot load atoll's quantized weights. Add --format gguf or --format ollama.")
        if self.format == "transformers" and self.adapter:
            raise UserError(
                "--adapter needs --format gguf or --format ollama. A transformers export of a LoRA run always has the "
                "adapter in adapter/."
            )
        for option in _CALIBRATION_OPTIONS:
            if getattr(self, option) and not self.quantize:
                raise UserError(f"{flag(option)} has no effect without --quantize. Add --quantize int4.")
        if self.calibrate_tokens and listed(self.calibrate) == ["none"]:
            raise UserError("--calibrate-tokens does not work with --calibrate none. Leave out one of them.")
        return self

    @property
    def memory_bytes(self) -> int | None:
        return size_bytes(self.memory)

    @property
    def quantization_options(self) -> sections.QuantizationOptions:
        shared = {*option_names(sections.QuantizationOptions)} & {*option_names(self)} - {"quantize", "base"}
        return sections.QuantizationOptions(**{option: getattr(self, option) for option in shared})
