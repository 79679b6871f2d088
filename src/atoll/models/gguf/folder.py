"""The model folder that stands for GGUF files: their config and tokenizer in transformers' form, and links to them."""

import json
from collections.abc import Sequence
from pathlib import Path

import transformers

from atoll.core.files import link_file
from atoll.models.gguf.cache import derived_folder
from atoll.models.gguf.weights import index_folder

_LINK_PREFIX = "atoll-weights-"
"""No GGUF file of a user's has such a name, so one that lies beside a config is not taken for that config's weights."""
LINK_PATTERN = rf"{_LINK_PREFIX}\d{{5}}\.gguf"


def gguf_folder(files: Sequence[Path]) -> Path:
    """It is made once. `files` are absolute, and are the parts of one model in order."""

    def write(folder: Path) -> None:
        from atoll.models.gguf.read import read_model, refusing  # A second start needs none of what this imports.

        model = read_model(files)
        with refusing(files[0]):
            tokenizer = model.vocabulary.tokenizer()
            generation = model.vocabulary.generation_settings()
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n", encoding="utf-8")
        for number, file in enumerate(files, 1):
            link_file(folder / f"{_LINK_PREFIX}{number:05d}.gguf", file)
        index_folder(files, model.weights)

    return derived_folder("gguf", files, write, f"{files[0]} {transformers.__version__}")


def linked_files(folder: Path) -> list[Path]:
    """The weights of a folder that `gguf_folder` made, or of a copy of it."""
    return sorted(folder.glob(f"{_LINK_PREFIX}*.gguf"))
