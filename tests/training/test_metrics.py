"""`--metric` and `--patience`, against greedy decoding by stock transformers and against sacrebleu."""

import json
import shutil
import signal

import pytest
import sacrebleu
import torch
from faults import hold_at, signal_at, slow_steps, small_checkpoint_chunks
from processes import events, free_address, lines, until
from results import wait
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import atoll
from atoll.config.train import TrainConfig
from atoll.scoring.stored import read_completions, read_summary
from atoll.training.elastic.bootstrap import JoinConfig
from atoll.training.elastic.receive_job import fleet_config
from atoll.training.job import prepare_job

MAX_TOKENS = 10
SCORE = "def score(completion, row):\n    return completion.count('a') * row['factor']\n"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """Each of 18 prompts has two responses, which lie apart in the file."""
    folder = tmp_path_factory.mktemp("scored")
    rows = [
        {"prompt": f"Say {number}", "completion": response + "c" * (number % 3), "factor": number + 1}
        for response in ("abab", "aabb")
        for number in range(18)
    ]
    (folder / "score.py").write_text(SCORE)
    return {
        "data": write_rows(folder / "rows.jsonl", rows),
        "holdout": 20,
        "metric": f"chrf,exact,{folder}/score.py:score",
        "metric_tokens": MAX_TOKENS,
        "steps": 12,
        "lr": 0.03,
    }


@pytest.fixture(scope="module")
def alone(recipe, scored, tmp_path_factory):
    """One process's run, and its result."""
    run = tmp_path_factory.mktemp("alone") / "run"
    return run, atoll.train(**recipe | scored | {"out": run, "sample": "Say 1"})


def greedy(folder, prompts):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    texts = []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, inputs["input_ids"].shape[1] :]
        texts.append(tokenizer.decode(ids, skip_special_tokens=True).strip())
    return texts


def assert_generated_by_the_export(run, step):
    stored = read_completions(run, step)
    assert stored and [each.completion for each in stored] == greedy(run / "model", [each.prompt for each in stored])
    assert stored != read_completions(run, 0)


def metric_values(run):
    return {line["step"]: line["eval_metrics"] for line in lines(run, "eval_metrics")}


@pytest.mark.e2e
def test_the_summary_scores_the_exported_model_as_sacrebleu_does(alone):
    run, result = alone
    assert_generated_by_the_export(run, 12)
    for step, values in (0, result.first_metrics), (12, result.metrics):
        stored = read_completions(run, step)
        texts = [each.completion for each in stored]
        numbers = [int(each.prompt.split()[1]) for each in stored]
        references = [[response + "c" * (number % 3) for number in numbers] for response in ("abab", "aabb")]
        assert len(stored) == result.num_prompts == 10
        assert values["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, references).score)
        assert values["exact"] == sum(text in pair for text, *pair in zip(texts, *references, strict=True)) / 10
        assert values["score"] == sum(text.count("a") * (n + 1) for text, n in zip(texts, numbers, strict=True)) / 10
    low, high = result.metric_intervals["chrf"]
    assert 0 < low <= result.metrics["chrf"] - result.first_metrics["chrf"] <= high
    summary = read_summary(run)
    assert summary.metrics["chrf"].interval == (low, high)
    assert summary.sample.before == result.first_sample != result.sample == summary.sample.after


def test_eval_gives_the_same_and_a_finished_run_repeats_its_summary(alone, recipe, scored, command, tmp_path):
    run, result = alone
    prompts = {each.prompt for each in read_completions(run, 12)}
    rows = [row for row in map(json.loads, scored["data"].read_text().splitlines()) if row["prompt"] in prompts]
    options = {"metric": scored["metric"], "metric_tokens": MAX_TOKENS, "dtype": "float32", "json": True}
    printed = command("eval", model=run / "model", data=write_rows(tmp_path / "held.jsonl", rows), **options)
    assert json.loads(printed)["metrics"] == pytest.approx(result.metrics)
    words = command("train", **recipe | scored | {"out": run, "sample": "Say 1"})
    assert f"{result.metrics['chrf']:.2f} after, a change of +" in words and "95% confidence interval" in words


@pytest.mark.parametrize(
    "options",
    [{"lora": 4, "train_embeddings": True}, {"lora": 4, "memory": "64GB"}, {"sweep": "lr=0.0,0.03", "lr": None}],
    ids=["lora", "memory", "sweep"],
)
def test_the_engine_has_the_trained_weights(options, scored, train):
    assert_generated_by_the_export(train(**scored | options), 24 if "sweep" in options else 12)


@pytest.mark.parametrize("options", [{"layout": "tp=2"}, {"islands": 2, "sync": "exact"}], ids=["tp", "islands"])
def test_several_processes_give_one_process_result(options, alone, scored, start, tmp_path):
    start(**scored | options).wait()
    assert metric_values(tmp_path / "run") == metric_values(alone[0])


def test_a_joiner_gets_the_scores_and_neither_the_code_nor_the_rows(alone, scored, fleet, tmp_path):
    importers = tmp_path / "importers"
    (tmp_path / "score.py").write_text(f"import os\nopen({str(importers)!r}, 'a').write(f'{{os.getpid()}} ')\n{SCORE}")
    islands = fleet(2, sync="exact", **scored | {"metric": f"chrf,exact,{tmp_path}/score.py:score"})
    wait(islands)
    assert metric_values(tmp_path / "island1") == metric_values(alone[0])
    assert read_summary(tmp_path / "island1").metrics == read_summary(alone[0]).metrics
    assert set(importers.read_text().split()) == {str(islands[0].process.pid)}
    assert "factor" not in (tmp_path / "island1/data/eval/prompts.json").read_text()


def test_a_joiner_keeps_only_the_name_of_a_function_that_a_peer_gives():
    offered = JoinConfig({"metric": ["chrf", "/tmp/theirs.py:score", "python:other"]}, "float32", {}, False, 1)
    assert fleet_config(TrainConfig(join="127.0.0.1:1"), offered).metric == ("chrf", "remote:score", "remote:other")


def prompts_of(model, path, rows, **options):
    job = prepare_job(TrainConfig(model=str(model), data=str(write_rows(path, rows)), metric="exact", **options))
    return {prompt.text: prompt.references for prompt in job.eval_prompts.prompts}, job.notes


def test_a_held_out_prompt_that_is_trained_on_is_left_out(model, tmp_path):
    first = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "1"}]
    second = [{"role": "user", "content": "two"}, {"role": "assistant", "content": "2"}]
    rows = [{"messages": messages} for messages in (first + second, first, second)]
    prompts, notes = prompts_of(model, tmp_path / "rows.jsonl", rows, holdout=2, holdout_split="last")
    assert prompts == {"two": ["2"]} and any("also trained on: 1" in note for note in notes)
    with pytest.raises(atoll.UserError, match="Every held-out prompt is also trained on"):
        prompts_of(model, tmp_path / "rows.jsonl", rows[:2], holdout=1, holdout_split="last")


def test_references_stay_with_their_prompts_when_rows_are_dropped(model, tmp_path):
    responses = {"a": "1", "b": "x" * 200, "c": "", "d": "4", "e": "x" * 200, "f": "6"}
    rows = [{"prompt": prompt, "completion": response} for prompt, response in responses.items()]
    options = {"holdout": 2, "holdout_split": "last", "seq_len": 64, "overlong": "drop"}
    assert prompts_of(model, tmp_path / "rows.jsonl", rows, **options)[0] == {"d": ["4"], "f": ["6"]}


def test_eval_rows_keeps_all_references_of_its_prompts(model, tmp_path):
    rows = [{"prompt": prompt, "completion": str(number)} for number, prompt in enumerate("abcbc")]
    options = {"holdout": 4, "holdout_split": "last", "eval_rows": 1}
    assert prompts_of(model, tmp_path / "rows.jsonl", rows, **options)[0] == {"b": ["1", "3"]}


@pytest.mark.parametrize(
    "last",
    [
        [{"prompt": "b", "chosen": "good", "rejected": "bad"}],
        [{"prompt": "b", "completion": "bad", "label": False}, {"prompt": "b", "completion": "good", "label": True}],
    ],
    ids=["pairs", "labeled"],
)
def test_only_preferred_responses_are_references(last, model, tmp_path):
    rows = [row | {"prompt": "a"} for row in last] + last
    options = {"holdout": len(last), "holdout_split": "last"}
    assert prompts_of(model, tmp_path / "rows.jsonl", rows, **options)[0] == {"b": ["good"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": None}, "nothing to evaluate on"),
        ({"data": "builtin:eval", "holdout": 2}, "plain text"),
        ({"metric": "numeric"}, "--metric numeric finds no number"),
        ({"metric": "gone.py:score"}, "there is no Python file"),
        ({"metric": "remote:score"}, "on another machine"),
        ({"patience": 1, "sweep": "lr=0.1,0.2", "lr": None}, "--patience does not work with --sweep"),
    ],
)
def test_mistakes_are_refused_before_the_run_has_a_folder(options, message, scored, train, tmp_path):
    with pytest.raises(atoll.UserError, match=message):
        train(**scored | options)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def overfitting(tmp_path_factory):
    """The held-out response shares some letters with the trained one, so its loss falls and then rises."""
    folder = tmp_path_factory.mktemp("overfitting")
    options = {"steps": 40, "eval_every": 2, "keep_checkpoints": 1, "schedule": "constant", "warmup": 0, "lr": 0.03}
    for name, response in ("data", "ab" * 20), ("eval_data", "ab" * 13 + "xyzuvw" * 2 + "ba" * 3):
        options[name] = write_rows(folder / f"{name}.jsonl", [{"prompt": "Say", "completion": response}] * 4)
    return options | {"patience": 3, "checkpoint_every": 1}


def best_and_last(run):
    losses = {line["step"]: line["eval_loss"] for line in lines(run, "eval_loss")}
    return min(losses, key=losses.get), max(losses)


def assert_holds_step(model, run, step):
    exported = load_file(model / "model.safetensors")
    saved = load_file(run / f"checkpoints/step-{step:08d}/weights.safetensors")
    assert all(exported[name].equal(saved[name]) for name in exported)


def test_patience_stops_and_exports_the_best(overfitting, recipe, command, tmp_path):
    run = tmp_path / "run"
    options = recipe | overfitting | {"out": run, "json": True}
    result = json.loads(command("train", **options))
    best, last = best_and_last(run)
    assert (result["model_step"], result["steps"], result["stopped_early"]) == (best, best + 6, True) and last < 40
    assert result["tokens"] == lines(run)[-1]["tokens"]
    evaluated = command("eval", model=run / "model", data=options["eval_data"], dtype="float32", json=True)
    assert json.loads(evaluated)["loss"] == pytest.approx(result["eval_loss"], rel=1e-4)
    command("export", run, out=tmp_path / "exported")
    assert_holds_step(tmp_path / "exported", run, best)

    assert json.loads(command("train", **options)) == result
    longer = json.loads(command("train", **options | {"patience": 4}))
    assert (longer["model_step"], longer["steps"]) == (best, best + 8)


def test_the_first_metric_decides_and_an_equal_value_is_no_gain(scored, recipe, tmp_path):
    values = [9.0, 1.0, 3.0, 2.0, 3.0]
    (tmp_path / "planned.py").write_text(f"VALUES = iter({values})\ndef planned(_, row):\n    return next(VALUES)")
    one_prompt = write_rows(tmp_path / "one.jsonl", [{"prompt": "Say", "completion": "abab"}])
    options = {"holdout": None, "eval_data": one_prompt, "metric": f"{tmp_path}/planned.py:planned,chrf"}
    result = atoll.train(**recipe | scored | options | {"patience": 2, "out": tmp_path / "run"})
    assert (result.model_step, result.steps, result.metrics["planned"]) == (2, 4, 3.0)
    assert any("starting model" in note for note in result.notes)
    assert_holds_step(tmp_path / "run/model", tmp_path / "run", 2)


def test_a_metric_that_never_changes_is_pointed_out(scored, train):
    summary = read_summary(train(**scored | {"metric": {"flat": lambda completion, row: 0}, "patience": 1}))
    assert summary.step == 1 and any("flat never changed" in note for note in summary.notes)


def test_patience_counts_on_after_a_kill(overfitting, start, train, tmp_path):
    best, last = best_and_last(train("whole", **overfitting))
    start(prepare=[signal_at(last - 1, signal.SIGKILL)], **overfitting).wait(-signal.SIGKILL)
    run = train(**overfitting)
    assert best_and_last(run) == (best, last)
    assert_holds_step(run / "model", tmp_path / "whole", best)


@pytest.mark.parametrize("sync", ["exact", "delta"])
def test_all_islands_stop_together(sync, overfitting, fleet, tmp_path):
    wait(fleet(2, sync=sync, **overfitting))
    best, last = best_and_last(tmp_path / "island0")
    assert last == best + 6 < 40
    for run in tmp_path / "island0", tmp_path / "island1":
        assert (read_summary(run).step, read_summary(run).last_step) == (best, last)
        assert_holds_step(run / "model", run, best)


def test_a_machine_that_joins_after_the_best_step_exports_it_too(overfitting, start, capsys, tmp_path):
    run, late = tmp_path / "run", tmp_path / "late"
    address = free_address()
    cues = [hold_at(25, tmp_path / "go"), slow_steps(0.03), small_checkpoint_chunks]
    first = start(listen=address, prepare=cues, sync="exact", **overfitting | {"patience": 100})
    until(lambda: len(lines(run)) > 22 or not first.process.is_alive())
    joiner = start("late", [small_checkpoint_chunks], join=address)
    until(lambda: events(late, "following") or not joiner.process.is_alive())
    (tmp_path / "go").touch()
    wait([first, joiner])
    best, _ = best_and_last(run)
    assert best < 22 and read_summary(late).step == best
    assert_holds_step(late / "model", run, best)

    shutil.rmtree(late / f"checkpoints/step-{best:08d}")
    atoll.export(late, out=tmp_path / "exported")
    assert f"Step {best} evaluated best, but its checkpoint is not here" in capsys.readouterr().err


def test_the_others_stop_at_the_same_step_when_the_first_machine_dies(overfitting, fleet, train, tmp_path):
    options = overfitting | {"metric": "chrf", "metric_tokens": MAX_TOKENS, "patience": 2}
    expected = read_summary(train("whole", **options))
    cues = {0: [signal_at(expected.last_step - 1, signal.SIGKILL)]}
    first, second = fleet(2, cues=cues, sync="exact", failure_timeout=2, **options)
    first.wait(-signal.SIGKILL)
    second.wait()
    assert expected.stopped_early and read_summary(tmp_path / "island1") == expected


def test_preference_training_is_scored(scored, train, tmp_path):
    pairs = [{"prompt": f"Say {number}", "chosen": "abab", "rejected": "zzzz"} for number in range(8)]
    run = train(**scored | {"data": write_rows(tmp_path / "pairs.jsonl", pairs), "holdout": 2, "metric": "chrf"})
    assert_generated_by_the_export(run, 12)
    assert [each.references for each in read_completions(run, 12)] == [["abab"], ["abab"]]
