"""Regenerates the tables of docs/options.md from the config classes. `make docs` runs it.

Each table stands between `<!-- begin NAME -->` and `<!-- end -->`. The rest of the page is written by hand.
"""

import re
from itertools import groupby
from pathlib import Path

from atoll.cli.doctor import DoctorFlags
from atoll.cli.export import ExportFlags
from atoll.cli.report import ReportFlags
from atoll.config import combinations
from atoll.config.data import DataConfig
from atoll.config.descriptions import by_section, describe_options
from atoll.config.options import flag
from atoll.config.plan import PlanConfig
from atoll.config.probe import ProbeConfig
from atoll.config.relay import RelayConfig
from atoll.config.rl import RlConfig
from atoll.config.serve import GenerateConfig, ServeConfig
from atoll.config.spellings import SPELLINGS
from atoll.config.train import EvalConfig, TrainConfig

PAGE = Path(__file__).parents[1] / "docs/options.md"
LINKS = {
    "model": "reference/models.md",
    "base": "adapters.md",
    "chat_template": "chat-templates.md",
    "data": "reference/data-formats.md",
    "seq_len": "data.md#set-the-sequence-length",
    "allow_dropped_text": "chat-templates.md#what-a-template-cannot-render",
    "dedup": "cleaning.md#remove-duplicates",
    "threads": "#threads",
    "memory": "memory.md",
    "sweep": "sweeps.md",
    "zo_epsilon": "zo.md",
    "balance": "experts.md#the-load-balancing-loss",
    "train_tokens": "adapters.md#train-the-stop-token-of-a-base-model",
    "add_tokens": "adapters.md#add-tokens",
    "holdout": "data.md#hold-out-validation-data",
    "checkpoint_every": "checkpoints.md#choose-how-often-to-save",
    "keep_checkpoints": "checkpoints.md#use-the-best-checkpoint",
    "store": "checkpoints.md#save-to-s3-or-another-object-store",
    "ladder": "ladder.md",
    "advertise": "network.md",
    "set_aside": "doctor.md#setting-a-slow-island-aside",
    "ratio_clip": "rl.md#the-grpo-loss",
    "override_generation_config": "reference/http-api.md#the-models-generation-config",
    "prompts": "generate.md#write-the-prompts",
}
"""Where the manual says more about an option."""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |".replace("|  |", "| |") for cells in lines)


def with_code(text):
    """Flags become code."""
    return re.sub(r"--[a-z][a-z-]*", r"`\g<0>`", text)


def option_row(option):
    name = f"`{option.usage}`"
    if option.name in LINKS:
        name = f"[{name}]({LINKS[option.name]})"
    meaning = with_code(option.help)
    if option.choices:
        meaning += f" Choices: {', '.join(f'`{choice}`' for choice in option.choices)}."
    return [name, option.default, meaning]


def options_of(config_class, earlier_verb="", earlier_class=None, names_same=True):
    """Options that are the same as an earlier verb's are only named."""

    def meaning(option):
        return option.usage, option.choices, option.default, option.help

    earlier = {meaning(option) for option in describe_options(earlier_class)} if earlier_class else set()
    options = describe_options(config_class)
    same = [f"`{flag(option.name)}`" for option in options if meaning(option) in earlier]
    parts = []
    if same and names_same:
        parts.append(f"As in `{earlier_verb}`: {', '.join(same)}.")
    for title, members in by_section([option for option in options if meaning(option) not in earlier]).items():
        parts += [f"**{title}**", table(["option", "default", "meaning"], map(option_row, members))]
    return "\n\n".join(parts)


def matrix():
    features = combinations.MAIN_FEATURES
    limits = {frozenset(pair) for pair in combinations.LIMITS}

    def cell(first, second):
        if first == second:
            return ""
        if combinations.refusal_of_pair(first, second):
            return "no"
        return "in part" if {first, second} in limits else "yes"

    rows = [[with_code(first.label), *(cell(first, second) for second in features)] for first in features]
    rows.append(["the trainer of `rl`", *("no" if combinations.refusal_in_rl(each) else "yes" for each in features)])
    notes = [[with_code(f"{a.label} with {b.label}"), with_code(note)] for (a, b), note in combinations.LIMITS.items()]
    header = ["", *(with_code(feature.label) for feature in features)]
    return f"{table(header, rows)}\n\n{table(['in part', 'limit'], notes)}"


def refusals():
    groups = {
        "train": (*combinations.TRAINING, *combinations.NEW_RUN, *combinations.PARALLELISM),
        "rl": combinations.RL,
        "serve, generate": (*combinations.SERVING, *combinations.GENERATION, *combinations.SERVING_LAYOUT),
        "train, eval": combinations.OBJECTIVE,
        "eval, serve, generate": combinations.QUANTIZATION,
        "plan": combinations.PLANNING,
    }
    rows = []
    for first, second in combinations.ALTERNATIVES:
        rows.append(["train", f"{flag(first)} with {flag(second)}", "They are alternatives.", "Give one of them."])
    for dimension in dict.fromkeys(combinations.DIMENSION_OF.values()):
        options = [option for option, needed in combinations.DIMENSION_OF.items() if needed == dimension]
        refused = f"{', '.join(map(flag, options))} without {dimension} in --layout"
        rows.append(["train", refused, "They tune that dimension.", f"Add {dimension} to --layout."])
    for verbs, group in groups.items():
        for (reason, fix), alike in groupby(group, lambda refusal: (refusal.reason, refusal.fix)):
            rows.append([verbs, "; ".join(map(refused_combination, alike)), reason, fix])
    return table(["verb", "refused", "reason", "fix"], [map(with_code, row) for row in rows])


def refused_combination(refusal):
    if refusal.beside:
        return f"{refusal.feature.label} with {refusal.beside.label}"
    if refusal.needs:
        return f"{refusal.feature.label} without {' or '.join(needed.label for needed in refusal.needs)}"
    return refusal.feature.label


def spellings():
    def names(text):
        return ", ".join(f"`{name}`" for name in text.split())

    rows = [
        [*map(names, (row.trl, row.axolotl, row.vllm, row.llama_cpp, flag(row.option))), row.note] for row in SPELLINGS
    ]
    return table(["TRL", "Axolotl", "vLLM", "llama.cpp", "atoll", "note"], rows)


def regenerate(page):
    blocks = {
        "train": options_of(TrainConfig),
        "data": options_of(DataConfig, "train", TrainConfig, names_same=False),
        "eval": options_of(EvalConfig, "train", TrainConfig),
        "rl": options_of(RlConfig, "train", TrainConfig),
        "serve": options_of(ServeConfig, "train", TrainConfig),
        "generate": options_of(GenerateConfig, "serve", ServeConfig),
        "plan": options_of(PlanConfig, "train", TrainConfig),
        "probe": options_of(ProbeConfig, "train", TrainConfig),
        "relay": options_of(RelayConfig),
        "export": options_of(ExportFlags, "train", TrainConfig),
        "doctor": options_of(DoctorFlags, "train", TrainConfig),
        "report": options_of(ReportFlags, "train", TrainConfig),
        "matrix": matrix(),
        "refusals": refusals(),
        "spellings": spellings(),
    }
    for name, text in blocks.items():
        before, begin, rest = page.partition(f"<!-- begin {name} -->")
        _, end, after = rest.partition("<!-- end -->")
        if not (begin and end):
            raise ValueError(f"The page lacks the markers of its table {name}.")
        page = f"{before}{begin}\n\n{text}\n\n{end}{after}"
    return page


if __name__ == "__main__":
    PAGE.write_text(regenerate(PAGE.read_text()))
