"""The links and the commands in the Markdown files lead to things that exist."""

import re
from collections import Counter
from pathlib import Path

import pytest

from atoll.cli.doctor import DoctorFlags
from atoll.cli.export import ExportFlags
from atoll.cli.report import ReportFlags
from atoll.config.data import DataConfig
from atoll.config.descriptions import describe_options
from atoll.config.plan import PlanConfig
from atoll.config.probe import ProbeConfig
from atoll.config.relay import RelayConfig
from atoll.config.rl import RlConfig
from atoll.config.serve import GenerateConfig, ServeConfig
from atoll.config.train import EvalConfig, TrainConfig

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
CONFIG_OF_VERB = {
    "train": TrainConfig,
    "data": DataConfig,
    "eval": EvalConfig,
    "rl": RlConfig,
    "serve": ServeConfig,
    "generate": GenerateConfig,
    "plan": PlanConfig,
    "probe": ProbeConfig,
    "relay": RelayConfig,
    "export": ExportFlags,
    "doctor": DoctorFlags,
    "report": ReportFlags,
}
CODE_BLOCK = re.compile(r"^ *```.*?^ *```$", re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"`([^`]+)`")
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{index}" if index else slug for slug, count in counts.items() for index in range(count)}


def broken_links(page):
    prose = INLINE_CODE.sub("", CODE_BLOCK.sub("", page.read_text()))
    broken = []
    for link in re.findall(r'(?:\]\(|src="|href=")([^)"\s]+)', prose):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def commands(text):
    """The verb and the arguments of each atoll command in code blocks and inline code."""
    blocks = [block.replace("\\\n", " ") for block in CODE_BLOCK.findall(text)]
    spans = [span.replace("\n", " ") for span in INLINE_CODE.findall(CODE_BLOCK.sub("", text))]
    return re.findall(rf"\batoll +({'|'.join(CONFIG_OF_VERB)})\b([^#|;&\n]*)", "\n".join(blocks + spans))


def flags_of(config_class):
    return {"--help", *(flag for option in describe_options(config_class) for flag in FLAG.findall(option.usage))}


def unknown_flags(text):
    return [
        f"{verb} {flag}"
        for verb, arguments in commands(text)
        for flag in FLAG.findall(arguments)
        if flag not in flags_of(CONFIG_OF_VERB[verb])
    ]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_and_anchors_resolve(page):
    assert broken_links(page) == []


@pytest.mark.parametrize("page", [ROOT / "README.md", *MANUAL], ids=name_of)
def test_commands_use_only_flags_of_their_verb(page):
    assert unknown_flags(page.read_text()) == []


def test_the_index_links_to_every_page():
    index = ROOT / "docs/README.md"
    linked = {index.parent / path for path in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert set(MANUAL) - linked == {index}


def test_a_missing_file_and_a_missing_anchor_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `--lr` flag\n[a](#the---lr-flag) [b](gone.md) [c](page.md#note)\n```sh\n# note\n```\n")
    assert broken_links(page) == ["gone.md", "page.md#note"]


def test_a_wrong_flag_is_found_in_blocks_and_in_inline_code():
    text = "```sh\ntorchrun --nnodes 2 -m atoll train --no-dropout \\\n  --rate 1  # --note\n```\n`atoll serve --lr 1`"
    assert unknown_flags(text) == ["train --rate", "serve --lr"]
