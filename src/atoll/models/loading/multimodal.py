"""Models that wrap a language model with vision or audio towers. atoll runs their text, under the whole model's names.

A *tower* here is any part that text does not pass through, projectors included. Towers are detached after loading, so
they take no memory and are never trained, and they are attached again for an export.
"""

from collections.abc import Iterator, Mapping
from inspect import Parameter, signature
from typing import Any

import transformers
from torch import nn

Towers = dict[str, nn.Module | nn.Parameter]
"""By their paths in the whole model."""


def is_multimodal(config: Any) -> bool:
    return (
        type(config).__module__.startswith("transformers.models.")
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and config.get_text_config() is not config
    )


def auto_class(config: Any) -> Any:
    """For some multimodal configs `AutoModelForCausalLM` builds the language model alone, under other names."""
    return transformers.AutoModelForImageTextToText if is_multimodal(config) else transformers.AutoModelForCausalLM


def is_causal_on_text(config: Any) -> bool:
    """Whether a multimodal model runs without an image, with each token attending only to those before it."""
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    _, *inputs = signature(model_class.forward).parameters.values()
    required = {each.name for each in inputs if each.default is Parameter.empty and each.kind != Parameter.VAR_KEYWORD}
    text = config.get_text_config()
    is_bidirectional = getattr(text, "use_bidirectional_attention", None) in (True, "all")
    return required <= {"input_ids"} and not (is_bidirectional or text.is_encoder_decoder)


def detach_towers(model: Any) -> Towers:
    """Takes the towers out of the model. A text-only model has none."""
    if not is_multimodal(model.config):
        return {}
    towers = dict(_towers_below(model, "", {model.get_decoder(), model.get_output_embeddings()}))
    for path in towers:
        _set(model, path, None)
    return towers


def attach_towers(model: Any, towers: Towers) -> None:
    for path, tower in towers.items():
        _set(model, path, tower)


def decoder_path(model: Any) -> str:
    """Where the language model lies in a multimodal model, such as `model.language_model`."""
    decoder = model.get_decoder()
    return next(path for path, module in model.named_modules() if module is decoder)


def text_only_prefixes(model: Any) -> dict[str, str]:
    """From the prefixes of names in the language model as a class of its own to those in this multimodal model."""
    paths = {module: path for path, module in model.named_modules()}
    decoder = model.get_decoder()
    if decoder.get_output_embeddings() is not None:
        return {f"{name}.": f"{paths[child]}." for name, child in decoder.named_children()}
    return {"model.": f"{paths[decoder]}.", "lm_head.": f"{paths[model.get_output_embeddings()]}."}


def with_prefix_replaced(name: str, prefixes: Mapping[str, str]) -> str:
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def _towers_below(
    module: nn.Module, prefix: str, text_parts: set[nn.Module]
) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    if module in text_parts:
        return
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, parameter
    for name, child in module.named_children():
        if not text_parts.isdisjoint(child.modules()):
            yield from _towers_below(child, f"{prefix}{name}.", text_parts)
        elif any(True for _ in child.parameters()) and not _embeds_tokens(child):
            yield prefix + name, child


def _embeds_tokens(module: nn.Module) -> bool:
    """A small table beside the language model's, as in Gemma 3n, which the forward pass consults for text too."""
    is_model = isinstance(module, transformers.PreTrainedModel)
    return not is_model and any(isinstance(child, nn.Embedding) for child in module.children())


def _set(model: nn.Module, path: str, value: nn.Module | nn.Parameter | None) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, value)
