"""From `--lora-targets` to the layers that peft gives adapters."""

import re
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from atoll.config.lora_targets import ALL_LINEAR, is_pattern
from atoll.core.errors import UserError

_GROUPS = {
    "attention": re.compile(r".*att(n|ention)"),
    "mlp": re.compile(r"(?!.*(router|\.gate$)).*(mlp|ffn|feed_forward|moe|expert|fc\d)"),
}
"""Each is matched with the start of a layer's name within its block."""
_FUSED_STACK = "gate_up_proj"
_FUSED_HALVES = ({"gate_proj", "w1"}, {"up_proj", "w3"})
_OLD_STACK_NAMES = {"w2": "down_proj"} | {name: _FUSED_STACK for half in _FUSED_HALVES for name in half}
"""What the experts' layers were called before transformers stacked them. peft still takes these names."""


@dataclass(frozen=True)
class LoraTargets:
    modules: str | list[str]
    stacks: list[str]
    """Parameters that hold one matrix for each expert."""

    def peft_settings(self, rank: int, alpha: float) -> dict[str, Any]:
        if not self.stacks:
            return {"target_modules": self.modules}
        # As in peft, two layers in one stack get the rank and the alpha of both.
        fused = [rf"(.*\.)?{re.escape(name)}" for name in self.stacks if name.endswith(_FUSED_STACK)]
        return {
            "target_modules": self.modules,
            "target_parameters": self.stacks,
            "rank_pattern": dict.fromkeys(fused, 2 * rank),
            "alpha_pattern": dict.fromkeys(fused, 2 * alpha),
        }


def find_targets(model: Any, wanted: str | None) -> LoraTargets:
    """`wanted` is a regular expression, or groups and names with commas between. `model` has no adapters yet."""
    head = model.get_output_embeddings()
    linears = [name for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head]
    if "mamba" in model.config.model_type:
        # These models read their other layers' weights directly, which would bypass an adapter.
        linears = [name for name in linears if name.endswith(".in_proj")]
        wanted = wanted or "in_proj"
    if not wanted:
        return LoraTargets(ALL_LINEAR, [])
    stacks = [name for name, p in model.named_parameters() if p.ndim == 3 and name.endswith("_proj")]
    targets = [wanted] if is_pattern(wanted) else wanted.split(",")
    chosen: set[str] = set()
    for target in targets:
        _refuse_ends(model, target)
        matches = _matches(target, linears, stacks)
        if not matches:
            raise _unknown_target_error(target, linears, stacks)
        chosen.update(matches)
    _require_both_halves(targets, stacks)
    others = [name for name, _ in model.named_modules() if name not in chosen]
    for name in set(stacks) - chosen:
        others += [name, *(f"{name.rpartition('.')[0]}.{old}" for old in _OLD_STACK_NAMES)]
    return LoraTargets(_short_names(chosen - set(stacks), others), _short_names(chosen & set(stacks), others))


def _matches(target: str, linears: list[str], stacks: list[str]) -> list[str]:
    candidates = [*linears, *stacks]
    if target in _GROUPS:
        return [name for name in candidates if _GROUPS[target].match(_within_block(name))]
    if is_pattern(target):
        return [name for name in candidates if re.fullmatch(target, name)]
    owner, dot, leaf = target.rpartition(".")
    stacked = f"{owner}{dot}{_OLD_STACK_NAMES.get(leaf, leaf)}"
    by_old_name = [name for name in stacks if _ends_with(name, stacked)]
    return [name for name in candidates if _ends_with(name, target)] + by_old_name


def _ends_with(name: str, ending: str) -> bool:
    return name == ending or name.endswith(f".{ending}")


def _within_block(name: str) -> str:
    """Such as self_attn.q_proj. A layer outside the blocks keeps its name."""
    return re.sub(r"^.*?\.\d+\.", "", name)


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _short_names(chosen: set[str], others: list[str]) -> list[str]:
    """The shortest endings that peft would match with none of `others`. They go into the adapter's settings."""
    taken = {name[dot.end() :] for name in others for dot in re.finditer(r"^|\.", name)}
    return sorted({next((e for e in (_leaf(name), _within_block(name)) if e not in taken), name) for name in chosen})


def _refuse_ends(model: Any, target: str) -> None:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for name, module in model.named_modules():
        if module in ends and (re.fullmatch(target, name) if is_pattern(target) else _ends_with(name, target)):
            raise UserError(
                f"--lora-targets includes {name}, and atoll puts no new adapter on the embedding or the head. "
                "Leave it out, and give --train-embeddings to train both."
            )


def _require_both_halves(targets: list[str], stacks: list[str]) -> None:
    named = {_leaf(target) for target in targets if _matches(target, [], stacks)}
    halves = [half & named for half in _FUSED_HALVES]
    if any(halves) and not all(halves) and named.isdisjoint((_FUSED_STACK, "mlp")):
        raise UserError(
            f"This model's experts hold their gate and up projections in one matrix, {_FUSED_STACK}. "
            "Give --lora-targets both of them, or that name."
        )


def _unknown_target_error(target: str, linears: list[str], stacks: list[str]) -> UserError:
    names = ", ".join(dict.fromkeys(map(_leaf, [*linears, *stacks])))
    groups = ", ".join([*(group for group in _GROUPS if _matches(group, linears, stacks)), ALL_LINEAR])
    example = f" A regular expression must match a whole name, such as {linears[0]}." if linears else ""
    return UserError(
        f"--lora-targets {target[:200]} matches no linear layer of this model. Its layers are {names}, and its groups "
        f"are {groups}.{example if is_pattern(target) else ''}"
    )
