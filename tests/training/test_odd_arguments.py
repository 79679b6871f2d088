"""Names that are not UTF-8, control characters in flags, and a launcher's variables."""

import json
import shutil

import pytest
from processes import as_flags, events, free_address
from results import assert_matches, wait

import atoll
from atoll.cli import VERBS, run

LATIN_1 = "caf\udce9"


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--data", LATIN_1],
        ["train", "--out", LATIN_1],
        ["eval", "--model", LATIN_1],
        ["rl", "--reward", f"{LATIN_1}.py:score"],
        ["generate", "--prompts", LATIN_1],
        ["serve", "--adapters", f"a={LATIN_1}"],
        ["export", "run", "--out", LATIN_1],
        ["probe", "--out", LATIN_1],
    ],
)
def test_a_given_name_that_is_not_utf8_gets_a_sentence(arguments, command):
    errors = command(*arguments, code=2)
    assert "caf\\xe9" in errors and "is not UTF-8" in errors


def test_a_working_folder_that_is_not_utf8_is_refused_before_anything_is_written(train, chats, tmp_path, monkeypatch):
    (tmp_path / LATIN_1).mkdir()
    shutil.copy(chats, tmp_path / LATIN_1)
    monkeypatch.chdir(tmp_path / LATIN_1)
    with pytest.raises(atoll.UserError, match=r"caf\\xe9/chats.jsonl, is not UTF-8"):
        train(data=chats.name)
    assert not (tmp_path / "run").exists()


def test_a_cache_folder_that_is_not_utf8_gets_a_sentence(command, chats, tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / LATIN_1))
    errors = command("eval", code=2, model="tiny", data=chats)
    assert "caf\\xe9" in errors and "is not UTF-8" in errors


def test_a_found_file_is_read_whatever_its_name(command, model, chats, tmp_path):
    shutil.copy(chats, tmp_path / f"{LATIN_1}.jsonl")
    assert json.loads(command("data", model=model, data=tmp_path, json=True))["rows"] == 9


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize("argument", ["--x\x1b]0;title\x07", "--json=\x1b]0;title\x07", "--\x9b2J"])
def test_control_characters_in_a_flag_are_spelt_out(verb, argument, capsys):
    with pytest.raises(SystemExit, match="2"):
        run([verb, *["run"] * (verb in ("export", "doctor", "report")), argument])
    printed = "".join(capsys.readouterr())
    assert printed and not any(code in printed for code in ("\x1b]", "\x07", "\x9b"))


def test_a_value_keeps_its_control_characters():
    from atoll.cli.config import parse
    from atoll.config.train import TrainConfig

    assert parse(TrainConfig, "train", ["--sample", "a\r\x1b"]).sample == "a\r\x1b"


LAUNCHERS = [{"WORLD_SIZE": "2", "RANK": "1"}, {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}]


@pytest.mark.parametrize("variables", LAUNCHERS, ids=["torchrun", "srun"])
@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["train"], "Set MASTER_ADDR"),
        (["train", "--layout", "dp=1"], "give --layout dp=2"),
        (["train", "--listen", "127.0.0.1:0"], "give --layout dp=2"),
        (["train", "--islands", "2"], "start one island"),
        (["rl"], "Start it once"),
        (["generate"], "Start it once"),
        (["serve"], "Start it once"),
        (["export", "run", "--out", "model"], "Start it once"),
    ],
)
def test_work_that_each_rank_would_repeat_is_refused(arguments, advice, variables, command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert advice in command(*arguments, code=2)
    assert not list(tmp_path.iterdir())


def test_ranks_with_no_layout_train_one_data_parallel_run(start, train, tmp_path):
    host, port = free_address().split(":")
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": host, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    wait([start(f"rank{rank}", environment=shared | {"RANK": str(rank)}, steps=3) for rank in range(2)])
    assert not (tmp_path / "rank1").exists()
    assert 'layout = "dp=2"' in (tmp_path / "rank0/config.toml").read_text()
    assert_matches(tmp_path / "rank0", train(steps=3))


def test_a_slurm_task_can_ask_to_work_on_its_own(recipe, tmp_path, monkeypatch):
    for name, value in (LAUNCHERS[1] | {"WORLD_SIZE": "1"}).items():
        monkeypatch.setenv(name, value)
    assert run(["train", *as_flags(recipe | {"steps": 1, "out": tmp_path / "run"})]) == 0
    assert events(tmp_path / "run", "finished")
