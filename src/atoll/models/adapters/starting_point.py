"""What a model folder says of itself when atoll has derived it from an adapter or with added tokens.

Such a folder holds the base model as the adapter needs it, and these two files. They go into a run's `base/`, and from
there to joiners.
"""

import shutil
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from atoll.core.errors import UserError
from atoll.core.tensor_file import open_tensors
from atoll.models.adapters.token_rows import EMBEDDING_ROWS, HEAD_ROWS

FORMAT = 1
RECORD = "starting_point.json"
ADAPTER_WEIGHTS = "starting_adapter.safetensors"


class StartingPoint(msgspec.Struct, frozen=True):
    format: int = FORMAT
    model_id: str = ""
    """A hash of what the folder was derived from. Its own bytes may depend on the machine, as PiSSA's SVD does."""
    base: str | None = None
    """The model that an exported adapter names: a hub name with its commit, or a folder."""
    base_id: str | None = None
    """The hash of that model's weights, if the folder has them unchanged."""
    adapter: dict[str, Any] | None = None
    """The settings of the adapter that training continues."""
    commit: str | None = None
    """The commit of `--model`, if that is a hub name."""
    embedding_ids: list[int] = []
    head_ids: list[int] = []
    """The tokens whose rows that adapter trains."""
    adapts_ends: bool = False
    """Whether it changes the embedding or the head in another way."""
    added_ids: list[int] = []
    """Tokens that were added, and whose rows nothing has trained yet."""
    saves_embeddings: bool = False
    """Whether an exported adapter needs the whole embedding and head, since they are not the base model's."""


def read_starting_point(folder: Path) -> StartingPoint:
    """An ordinary model folder gives the defaults."""
    path = folder / RECORD
    if not path.exists():
        return StartingPoint()
    try:
        start = msgspec.json.decode(path.read_bytes(), type=StartingPoint)
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}. Delete its folder, and run the command again.") from None
    if start.format > FORMAT:
        raise UserError(f"{path} has format {start.format}, and this atoll reads up to {FORMAT}. Upgrade.")
    return start


def copy_starting_point(folder: Path, out: Path) -> None:
    for name in (RECORD, ADAPTER_WEIGHTS):
        if (folder / name).exists():
            shutil.copyfile(folder / name, out / name)


def starting_adapter(folder: Path) -> dict[str, Tensor]:
    """The tensors of the adapter that training continues, by their names in the model that is trained."""
    path = folder / ADAPTER_WEIGHTS
    return open_tensors(path) if path.exists() else {}


@torch.no_grad()
def load_starting_adapter(model: Any, folder: Path) -> None:
    """Loads that adapter into a whole model that `AddLora` has changed."""
    saved = starting_adapter(folder)
    if not saved:
        return
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in saved:
            continue
        if name in (EMBEDDING_ROWS, HEAD_ROWS):
            # A run may train further tokens, which come after the adapter's own.
            tensor[: len(saved[name])] = saved[name]
        else:
            # Not a copy into it: peft gives some tensors the frozen weights' narrower type.
            tensor.data = saved[name].to(tensor.device, copy=True)
