"""`--help`, other projects' names for options, and the manual's page of options."""

import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import atoll
from atoll.cli import VERBS, run
from atoll.cli.config import parse
from atoll.cli.doctor import DoctorFlags
from atoll.cli.export import ExportFlags
from atoll.cli.flags import read_flags
from atoll.cli.report import ReportFlags
from atoll.config.descriptions import describe_options
from atoll.config.options import flag, make
from atoll.config.probe import ProbeConfig
from atoll.config.scopes import option_names
from atoll.config.spellings import SPELLINGS
from atoll.config.train import EvalConfig

ROOT = Path(__file__).parents[2]
CONFIGS = {
    "train": atoll.TrainConfig,
    "data": atoll.DataConfig,
    "eval": EvalConfig,
    "rl": atoll.RlConfig,
    "serve": atoll.ServeConfig,
    "generate": atoll.GenerateConfig,
    "plan": atoll.PlanConfig,
    "probe": ProbeConfig,
    "relay": atoll.RelayConfig,
}
FLAGS = {"export": ExportFlags, "doctor": DoctorFlags, "report": ReportFlags}


def test_the_page_of_options_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/options_page.py"))
    page = script["PAGE"].read_text()
    assert script["regenerate"](page) == page, "Run `make docs`."


@pytest.mark.parametrize("verb", VERBS)
def test_help_has_a_valid_example_and_describes_every_option_once(verb, capsys):
    with pytest.raises(SystemExit, match="0"):
        run([verb, "--help"])
    lines = capsys.readouterr().out.splitlines()
    config_class = (CONFIGS | FLAGS)[verb]
    read = parse if verb in CONFIGS else read_flags
    read(config_class, verb, shlex.split(lines[lines.index("Example:") + 1])[2:])

    listed = [line.split()[0].rstrip(",") for line in lines if line.startswith(("  --", "  RUN"))]
    assert sorted(listed) == sorted("RUN" if name == "run" else flag(name) for name in option_names(config_class))
    assert listed[: len(VERBS[verb].common)] == [flag(name) for name in VERBS[verb].common]
    assert [option.name for option in describe_options(config_class) if not option.help.endswith(".")] == []


def test_help_and_hints_import_nothing_heavy():
    code = """
import contextlib, sys
from atoll.cli import VERBS, run
for verb in VERBS:
    with contextlib.suppress(SystemExit):
        run([verb, "--help"])
assert run(["train", "--learning-rate", "1"]) == run(["serve", "--max-model-len", "1"]) == 2
assert not {"torch", "transformers"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("usage: atoll") == len(VERBS)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("train --data a.jsonl --learning-rate 1e-4", "There is no option --learning-rate. Did you mean --lr?"),
        ("train --gradient_accumulation_steps=4", "Did you mean --batch? It is the global batch size"),
        ("rl --num-generations 4", "Did you mean --group-size?"),
        ("serve --tensor-parallel-size 2", "Did you mean --layout? Write it as tp=N."),
        ("serve --no-enable-prefix-caching", "Did you mean --prefix-cache?"),
        ("export run --output-dir x", "Did you mean --out?"),
    ],
)
def test_another_projects_flag_is_translated(line, advice, capsys):
    assert run(line.split()) == 2
    assert advice in capsys.readouterr().err


def test_so_is_a_key_of_a_file_and_an_argument_in_python(tmp_path, capsys):
    (tmp_path / "run.toml").write_text("sequence_len = 512")
    assert run(["train", str(tmp_path / "run.toml")]) == 2
    assert "Did you mean seq_len?" in capsys.readouterr().err
    with pytest.raises(atoll.UserError, match=r"Did you mean lr\?"):
        atoll.train(learning_rate=1e-4)


def test_no_option_is_suggested_that_the_verb_lacks():
    with pytest.raises(atoll.UserError, match=r"^There is no option learning_rate\.$"):
        make(EvalConfig, {"learning_rate": 1})


def test_every_spelling_leads_to_an_option_and_hides_none():
    for row in SPELLINGS:
        verbs = [option_names(config) for config in CONFIGS.values() if row.option in option_names(config)]
        foreign = set(row.names)
        assert any(foreign.isdisjoint(options) for options in verbs), row
