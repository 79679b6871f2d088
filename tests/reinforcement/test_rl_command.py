"""`rl` in one process, as its users drive it."""

import dataclasses
import json
import shutil
import signal
from functools import partial
from pathlib import Path
from statistics import fmean

import psutil
import pytest
from families import assert_same_weights
from processes import as_flags, column, events, lines, until
from rollouts import completions_of, groups_of, hold_commit, write_rows

import atoll
from atoll.cli import run as command
from atoll.cli.config import parse
from atoll.config.options import flag
from atoll.diagnose.doctor import diagnose
from atoll.models.loading.presets import byte_tokenizer

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"staleness": 1}, {"lora": 4, "train_embeddings": True}], ids=str)
def test_a_tiny_random_model_learns_with_the_defaults(options, recipe, rewards, tmp_path):
    given = {"model": recipe["model"], "data": recipe["data"], "reward": f"{rewards}:letters", "max_tokens": 16}
    result = atoll.rl(**given, steps=30, holdout=4, out=tmp_path / "run", **options)
    curve = column(tmp_path / "run", "reward")
    assert fmean(curve[:3]) < 0.2 and fmean(curve[-3:]) > 0.7
    assert result["eval_reward"] > 0.7 > result["first_eval_reward"] and result["samples"] == 30 * 64
    assert max(column(tmp_path / "run", "staleness")) == options.get("staleness", 0)


def test_the_command_keeps_the_contract(start, tmp_path):
    result, run = json.loads(start(json=True, holdout=3, eval_every=2).wait().output), tmp_path / "run"
    assert column(run, "step") == [0, 1, 2, 2, 3, 4, 4] and result["reward"] == column(run, "reward")[-1]
    assert all({"time", "lr", "tokens", "islands", "bytes_sent", "reward"} <= line.keys() for line in lines(run))
    for line in lines(run):
        scores = [score for group in groups_of(run) if group["step"] == line["step"] for score in group["rewards"]]
        assert len(scores) == 12 and line["reward"] == pytest.approx(fmean(scores))
    assert all(0 <= score - group["row"] < 1 for group in groups_of(run) for score in group["rewards"])
    assert (diagnose(run).state, diagnose(run).findings) == ("finished", [])
    page = (run / "report.html").read_text()
    assert all(f'id="{key}"' in page for key in ("reward", "lengths", "staleness", "samples"))
    assert "Warning" not in page
    assert command(["export", str(run), "--out", str(tmp_path / "copy/model")]) == 0
    assert_same_weights(run, tmp_path / "copy")


def test_prompts_stay_text_in_the_report(rl, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "<script>alert(1)</script>", "bonus": 0}])
    page = (rl(data=data, steps=1) / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page


def test_a_reward_that_fails_costs_its_group_and_names_its_row(start, rewards, tmp_path):
    process = start(reward=f"{rewards}:fickle", steps=2, batch=12, call_timeout=2, json=True).wait()
    run, causes = (
        tmp_path / "run",
        ["raised KeyError: 'oops' (reward.py, line", "timed out", "nan", "ended its", "'1.0'"],
    )
    told = {event["row"]: event["message"] for event in events(run, "unscored")}
    assert sorted(told) == [1, 2, 3, 4, 5] and json.loads(process.output)["samples"] == 19 * 4
    for row, cause in enumerate(causes, 1):
        assert f"prompts.jsonl, line {row + 1}: " in told[row] and cause in told[row] and told[row] in process.errors
    assert sum(column(run, "failed_groups")) == 5 and min(column(run, "grad_norm")) > 0


def test_an_async_reward_keeps_its_loop(rl, rewards):
    assert column(rl(reward=f"{rewards}:judged"), "reward") == pytest.approx(column(rl("plain"), "reward"))


def test_a_reward_that_always_fails_ends_the_run(rl, tmp_path):
    with pytest.raises(atoll.UserError, match=r"No group was scored in 5 steps.*KeyError: 'bonus'"):
        rl(data=write_rows(tmp_path / "rows.jsonl", [{"prompt": "Hi"}]), steps=50)


def test_the_doctor_names_a_slow_reward(rl, rewards):
    (finding,) = diagnose(rl(reward=f"{rewards}:slow", batch=1, group_size=2)).findings
    assert (finding.kind, finding.island) == ("slow_data", "island-0") and "reward" in finding.evidence


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_run_resumes_to_the_same_result(number, start, rl, tmp_path):
    first = start([partial(hold_commit, 4, tmp_path / "go")], steps=6, checkpoint_every=2)
    until(lambda: (tmp_path / "go.held").exists() and events(tmp_path / "run", "checkpoint"))
    helpers = psutil.Process(first.process.pid).children()
    first.signal(number)
    (tmp_path / "go").touch()
    first.wait(-number if number == signal.SIGKILL else 128 + number)
    assert helpers
    until(lambda: not any(helper.is_running() and helper.status() != "zombie" for helper in helpers), 20)
    assert command(["rl", str(tmp_path / "run/config.toml")]) == 0
    run, clean = tmp_path / "run", rl("clean", steps=6)
    assert events(run, "resumed")[0]["step"] >= 2 and completions_of(run) == completions_of(clean)
    assert column(run, "tokens") == column(clean, "tokens")
    assert_same_weights(run, clean, 1e-6)


def test_a_stored_run_resumes(rl, tmp_path):
    shutil.copytree(Path(__file__).parent / "stored/run-1", run := tmp_path / "run")
    byte_tokenizer().save_pretrained(model := shutil.copytree(ROOT / "tests/training/stored/model", tmp_path / "model"))
    before = groups_of(run)
    assert parse(atoll.RlConfig, "rl", [str(run / "config.toml")]).group_size == 4
    rl(model=model)
    assert events(run, "resumed")[0]["step"] == 2 and groups_of(run)[:6] == before
    assert column(run, "grad_norm") == pytest.approx(column(rl("clean", model=model), "grad_norm"), rel=1e-3)


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.csv", "\ufeffMy sums\n\nPrompt;Answer\r\nOne and one?;2\r\n;\r\nTwo and one?;3\r\n", {}),
        ("a.tsv", "q\tgold\nOne and one?\t2\nTwo and one?\t3\n", {"columns": "prompt=Q,answer=gold"}),
        ("a.json", '[{"question": "One and one?", "answer": 2}, {"question": "Two and one?", "answer": 3.0}]', {}),
        (
            "a.jsonl",
            '{"messages": [{"role": "user", "content": "One and one?"}], "solution": "1+1 #### 2"}\n'
            '{"messages": [{"role": "user", "content": "Two and one?"}, {"role": "assistant", "content": "3"}]}',
            {},
        ),
    ],
    ids=lambda value: str(value)[:8],
)
def test_files_as_people_save_them_give_the_clean_result(name, text, options, rl, tmp_path):
    rows = [{"prompt": "One and one?", "answer": "2"}, {"prompt": "Two and one?", "answer": "3"}]
    (tmp_path / name).write_text(text, newline="")
    shared = {"reward": "numeric", "steps": 1, "group_size": 64}
    clean = groups_of(rl("clean", data=write_rows(tmp_path / "clean.jsonl", rows), **shared))
    assert groups_of(rl(data=tmp_path / name, **shared, **options)) == clean
    assert all(0 < sum(group["rewards"]) < 64 for group in clean)


def test_long_prompts_are_dropped_and_completions_fit(rl, trained_on, capsys):
    rl(seq_len=40, steps=None, epochs=1)
    groups = [group for groups in trained_on for group in groups]
    assert sorted(group.prompt.row["bonus"] for group in groups) == [n for n in range(24) if n % 5 < 2]
    assert max(len(group.prompt.ids) + len(rollout.ids) for group in groups for rollout in group.rollouts) == 40
    assert "no room for a completion within --seq-len: 14." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reward": None}, "needs prompts and a reward"),
        ({"reward": "fuzzy"}, "FILE.py:FUNCTION, exact or numeric"),
        ({"reward": "absent.py:score"}, "no Python file"),
        ({"reward": "{rewards}"}, "must name one function"),
        ({"reward": "{rewards}:absent"}, "It has: letters, varied"),
        ({"reward": "{rewards}:lonely"}, "lonely(completion, row)"),
        ({"reward": "{broken}:score"}, "SyntaxError"),
        ({"reward": "exact"}, "line 1: --reward exact needs text in `answer`"),
        ({"tools": "{rewards}:absent"}, "no function 'absent'"),
        ({"columns": "prompt=absent"}, "--columns names 'absent'"),
        ({"seq_len": 4}, "Raise --seq-len"),
        ({"group_size": 1}, "--group-size cannot be 1"),
        ({"temperature": 0}, "--temperature cannot be"),
        ({"staleness": -1}, "--staleness cannot be"),
        ({"staleness": 1, "no_stream": True}, "takes turns"),
        ({"layout": "tp=two"}, "--layout cannot hold"),
        ({"trainers": 3, "islands": 2}, "less than --trainers 3"),
        ({"trainers": 2, "listen": "127.0.0.1:0"}, "--trainers does not work with --listen"),
        ({"min_islands": 2}, "would wait for ever"),
        ({"join": "127.0.0.1:1"}, "Leave it out with --join"),
    ],
    ids=str,
)
def test_a_mistake_is_named(options, words, recipe, rewards, tmp_path, capsys):
    (broken := tmp_path / "broken.py").write_text("def score(:")
    flags = [word.format(rewards=rewards, broken=broken) for word in as_flags(recipe | options)]
    assert command(["rl", *flags, "--out", str(tmp_path / "run")]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_training_file_loses_no_option_in_silence(tmp_path, capsys):
    (tmp_path / "run.toml").write_text("snapshot_every = 5")
    assert command(["rl", str(tmp_path / "run.toml")]) == 2 and "no option snapshot_every" in capsys.readouterr().err


def test_another_reward_group_or_label_does_not_resume_a_run(rl, recipe, rewards, tmp_path):
    rl(steps=1)
    (relabelled := tmp_path / "rows.jsonl").write_text(recipe["data"].read_text().replace(": 7}", ": 8}"))
    for options in ({"reward": f"{rewards}:letters"}, {"group_size": 2}, {"data": relabelled}):
        with pytest.raises(atoll.UserError, match="holds a different run"):
            rl(**options)


def test_the_examples_load_and_the_manual_has_every_option():
    assert all(parse(atoll.RlConfig, "rl", [str(path)]).reward for path in [*ROOT.glob("examples/rl/*.toml")] or [""])
    manual = (ROOT / "docs/options.md").read_text().replace("--no-", "--").partition("## Reinforcement")[2]
    manual = manual.partition("\n## ")[0]
    assert [field.name for field in dataclasses.fields(atoll.RlConfig) if f"`{flag(field.name)}" not in manual] == []
