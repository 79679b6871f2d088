"""What an export needs beyond `save_pretrained`, for processors and for tools that read transformers 4's layout.

Ollama's converter is one such tool. It takes defaults for the keys that it misses, and the model then writes garbage.
"""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from atoll.models.loading.context_length import global_rope

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
COMPANION_FILES = (*PROCESSOR_FILES, "tokenizer.model")
"""Files of a model that neither the model nor its tokenizer saves. Converters read SentencePiece's own file."""
_PROCESSOR_TEMPLATE = "chat_template.json"
_LEGACY_KEYS = ("torch_dtype", "rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor")


def copy_companion_files(origin: Path, out: Path) -> None:
    for name in COMPANION_FILES:
        if (origin / name).is_file():
            shutil.copyfile(origin / name, out / name)
    if _has_separate_processor_template(origin):
        shutil.copyfile(origin / _PROCESSOR_TEMPLATE, out / _PROCESSOR_TEMPLATE)


def _has_separate_processor_template(folder: Path) -> bool:
    """Such a template places the images. Without its file, the processor would take the tokenizer's, for text alone."""
    try:
        of_processor = _read(folder / _PROCESSOR_TEMPLATE)["chat_template"]
        if (folder / "chat_template.jinja").is_file():
            of_tokenizer = (folder / "chat_template.jinja").read_text("utf-8")
        else:
            of_tokenizer = _read(folder / "tokenizer_config.json")["chat_template"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return bool(of_tokenizer) and of_processor != of_tokenizer


def add_legacy_keys(folder: Path, config: Any, tokenizer: Any) -> None:
    """Repeats settings under their older names, in the folder to which `config` and `tokenizer` were saved."""
    settings = _read(folder / "config.json")
    settings["torch_dtype"] = settings["dtype"]
    text = config.get_text_config()
    text_settings = settings if text is config else settings.get("text_config")
    if text_settings:
        text_settings.update(_legacy_rope(text, text_settings))
    _write(folder / "config.json", settings)

    settings = _read(folder / "tokenizer_config.json")
    if isinstance(tokenizer.chat_template, dict):
        templates = tokenizer.chat_template.items()
        settings["chat_template"] = [{"name": name, "template": template} for name, template in templates]
    elif tokenizer.chat_template:
        settings["chat_template"] = tokenizer.chat_template
    # transformers reads this from tokenizer.json, and ignores the key if that file is there.
    if (folder / "tokenizer.json").exists():
        settings["add_bos_token"] = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    _write(folder / "tokenizer_config.json", settings)


def without_legacy_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """The content of a config.json, less what `add_legacy_keys` may have added."""
    kept = {key: value for key, value in settings.items() if key not in _LEGACY_KEYS}
    if isinstance(kept.get("text_config"), dict):
        kept["text_config"] = without_legacy_keys(kept["text_config"])
    return kept


def _legacy_rope(text_config: Any, settings: dict[str, Any]) -> dict[str, Any]:
    rope = global_rope(text_config)
    if "rope_theta" not in rope:
        return {}
    keys: dict[str, Any] = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in keys}
    if scaling != {"rope_type": "default"}:
        keys["rope_scaling"] = scaling | {"type": rope.get("type", rope["rope_type"])}
    local = text_config.rope_parameters.get("sliding_attention") or {}
    if "rope_theta" in local:
        keys["rope_local_base_freq"] = local["rope_theta"]
    # transformers prefers the old keys, and a family with RoPE for each kind of layer may read them in its own way.
    try:
        reloaded = type(text_config).from_dict(copy.deepcopy(settings | keys))
    except Exception:  # A config's own validation can fail in any way.
        return {}
    return keys if _without_type(reloaded.rope_parameters) == _without_type(text_config.rope_parameters) else {}


def _without_type(rope: Any) -> Any:
    """`type` is the old name of `rope_type`."""
    return (
        {key: _without_type(value) for key, value in rope.items() if key != "type"} if isinstance(rope, dict) else rope
    )


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _write(path: Path, settings: dict[str, Any]) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
