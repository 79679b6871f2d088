"""From a model's folder to that of its Ladder variant: the same files under another config."""

import shutil
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from atoll.core.errors import UserError
from atoll.core.files import cache_dir, cache_root, link_file, replace_folder, scratch_beside
from atoll.core.seeds import derive
from atoll.models.ladder import family_of, ladder_layers, sublayer
from atoll.models.loading import source
from atoll.models.modeling_ladder import copy_code, has_plain_parts, ladder_classes


def convert(folder: Path, config: Any, count: int) -> Path:
    """A folder in the cache whose last `count` blocks are ladder blocks. It links to the weights, and reads none."""
    if count == ladder_layers(config):
        return folder
    family = family_of(config.model_type)
    # Code that came with the model may differ from the family's of the same name.
    is_known = family and (type(config) is family or type(config) is ladder_classes(family)[0])
    is_flat = is_known and config.get_text_config() is config
    if not (is_flat and (ladder_layers(config) or _has_plain_blocks(source.empty_model(config)))):
        raise UserError(
            f"--ladder needs transformers' own code for blocks like Llama's: a norm and attention, then a norm and an "
            f"MLP. This {config.model_type} model is built otherwise. Leave out --ladder, or give another --model."
        )
    if count > config.num_hidden_layers:
        raise UserError(f"--ladder is {count}, but the model has only {config.num_hidden_layers} blocks. Lower it.")
    settings = {key: value for key, value in config.to_dict().items() if key != "model_type"}
    ladder = ladder_classes(family)[0].from_dict(settings | {"ladder_layers": count})
    files = sorted(path for path in folder.absolute().iterdir() if path.is_file())
    converted = cache_dir("ladders") / f"{config.model_type}-{derive(ladder.to_json_string(), str(files)):x}"
    with FileLock(converted.with_suffix(".lock")):
        if not converted.exists():
            with replace_folder(converted) as scratch:
                ladder.save_pretrained(scratch)
                for path in files:
                    if not (scratch / path.name).exists():
                        link_file(scratch / path.name, path)
    return converted


def complete_base_folder(base: Path, folder: Path) -> None:
    """Make `base`, which has the config of the Ladder model in `folder`, a model that an adapter can name.

    On the model that it was converted from, the adapter would load too, and compute another function.
    """
    copy_code(base)
    if folder.parent == cache_root() / "ladders" and not source.weight_files(base):
        # An index comes last, since it says that the weights are there.
        for path in reversed(source.weight_files(folder)):
            with scratch_beside(base) as scratch:
                shutil.copyfile(path, scratch)
                scratch.replace(base / path.name)


@torch.no_grad()
def _has_plain_blocks(model: Any) -> bool:
    """Whether the family's own loop and blocks do what `sublayer` does. Cheap functions stand in for all weights."""
    if not has_plain_parts(model):
        return False
    base = model.eval().base_model
    entered = []
    for block in base.layers:
        block.input_layernorm.forward = torch.sin
        block.post_attention_layernorm.forward = torch.cos
        block.self_attn.forward = lambda hidden_states, **_: (hidden_states.tanh(), None)
        block.mlp.forward = torch.exp
    base.layers[0].register_forward_pre_hook(lambda _, args: entered.append(args))
    try:
        base.rotary_emb.forward = lambda *_, **__: None
        base.norm.forward = torch.clone
        stock = base(inputs_embeds=torch.linspace(-1, 1, 12).view(1, 3, 4), use_cache=False)[0]
        [(x,)] = entered
        for block in base.layers:
            for index in (0, 1):
                x = x + sublayer(block, index, x)
        return torch.equal(x, stock)
    except Exception:
        # Another kind of model fails on these functions, in any way at all.
        return False
