"""Mistakes are reported before torch is imported, and nothing is refused that a run would accept."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import atoll
from atoll import preflight

GOOD = {"prompt": "Say a", "completion": "a"}
ODD = {"mr": "Say a", "ref": "a b"}


def write(name, *rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for check in (preflight.check_training, preflight.check_rl, preflight.check_generation):
        check.cache_clear()
    write("good.jsonl", GOOD)
    write("odd.jsonl", ODD)
    (tmp_path / "odd.csv").write_text("mr,ref\nSay a,a b\n")


def test_mistakes_are_reported_before_torch_is_imported(tmp_path):
    pq.write_table(pa.Table.from_pylist([ODD]), "odd.parquet")
    mistakes = {
        "train --data odd.jsonl": "odd.jsonl, line 1: the columns 'mr', 'ref' are not ones that atoll knows",
        "train --data odd.csv --columns prompt=mr,completion=rev": "--columns names 'rev'",
        "train --data good.jsonl odd.parquet": "odd.parquet",
        "train --data good.jsonl --eval-data absent.jsonl --layout auto": "no file or folder 'absent.jsonl'",
        "train --data good.jsonl --zero 2": "--zero has no meaning without fsdp",
        "train --data good.jsonl --sweep lr=1": "from 2 to 64 runs",
        "data --data odd.csv": "Say which is which",
        "eval --data odd.jsonl --columns text=body": "--columns names 'body'",
        "rl --data odd.jsonl --reward exact": "a row needs text in `prompt`",
        "rl --data odd.csv --reward exact --columns prompt=mr,answer=rev": "--columns names 'rev'",
        "generate --prompts odd.jsonl --columns prompt=rm": "--columns names 'rm'",
    }
    code = """
import sys
from atoll.cli import run
for line in sys.argv[1:]:
    assert run(line.split()) == 2
assert not {"torch", "transformers"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code, *mistakes], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for error, words in zip(done.stderr.splitlines(), mistakes.values(), strict=True):
        assert words in error
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    "options",
    [
        {},  # A run that began without --data resumes so.
        {"data": "builtin:train"},
        {"data": "owner/name"},
        {"data": "odd.jsonl", "join": "127.0.0.1:1"},  # The run gives the columns.
        {"data": "odd.csv", "columns": "prompt=mr,completion=ref"},
        {"data": "gaps.jsonl"},
        {"data": "late.jsonl::train[1:]"},
        {"data": "splits"},
    ],
    ids=str,
)
def test_what_a_run_may_accept_is_let_through(options, tmp_path):
    write("gaps.jsonl", {"note": ""}, GOOD)
    write("late.jsonl", ODD, GOOD)
    (tmp_path / "splits").mkdir()
    write("splits/test.jsonl", ODD)
    write("splits/train.jsonl", GOOD)
    assert preflight.check_training(atoll.TrainConfig(**options)) is None


def test_only_the_first_rank_needs_the_data(monkeypatch):
    config = atoll.TrainConfig(data="absent.jsonl")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(atoll.UserError, match="no file or folder"):
        preflight.check_training(config)
    monkeypatch.setenv("RANK", "1")
    preflight.check_training(config)


def test_prompts_need_no_completion_and_rl_takes_any_column_for_its_reward():
    assert preflight.check_generation(atoll.GenerateConfig(prompts="odd.csv", columns="prompt=mr")) is None
    assert preflight.check_rl(atoll.RlConfig(data="odd.csv", columns="prompt=mr,target=ref")) is None
