"""`atoll generate` against stock transformers, under every option that promises the same result."""

import json
import re
import shutil
import signal
from functools import partial

import pytest
import torch
from families import FAMILIES, save_model
from processes import Process, as_flags, until
from resident import needs_proc, note_peak
from served import (
    END,
    PROMPTS,
    TOKENIZER,
    assert_greedy,
    save_adapter,
    slow_passes,
    stock_log_p,
    stock_model,
    write_prompts,
)

import atoll
from atoll.cli import run
from atoll.serving.offline.kinetics import KineticsShape, completion_cost


def answers(result):
    return [output["token_ids"] for output in result["outputs"]]


def assert_stock(result, model, prompts=PROMPTS, length=24):
    for prompt, answer in zip(prompts, answers(result), strict=True):
        assert len(answer) == length
        assert_greedy(model, prompt, answer)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_answers_as_the_stock_model(generate, family, name, kernels):
    result = generate(model=family(name), kernels=kernels, batch_tokens=64, threads=2)
    assert_stock(result, stock_model(family(name)))


@pytest.mark.slow
def test_the_command_prints_what_transformers_generates(tmp_path, capsys):
    model, chat = (
        stock_model(save_model(tmp_path / "m", eos_token_id=[*range(0, 250, 7), END])),
        [{"role": "user", "content": "Hi"}],
    )
    path = write_prompts(tmp_path / "prompts.jsonl")
    path.write_text(path.read_text() + json.dumps({"messages": chat}))
    flags = as_flags({"model": model.name_or_path, "prompts": path, "max_tokens": 40, "dtype": "float32", "json": True})
    assert run(["generate", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    rendered = TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    for prompt, output in zip([*PROMPTS, rendered], result["outputs"], strict=True):
        ids = torch.tensor([TOKENIZER.encode(prompt)])
        wanted = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=40)[0, ids.shape[1] :].tolist()
        assert output["token_ids"] == wanted
        assert output["text"] == TOKENIZER.decode(wanted[: -1 if output["finish_reason"] == "stop" else None], True)
    assert result["seconds"] > 0 and {output["finish_reason"] for output in result["outputs"]} == {"stop", "length"}


@pytest.mark.parametrize("name", ["llama", "mamba"])
@pytest.mark.parametrize(
    "options",
    [
        {"batch_tokens": 1},
        {"batch_tokens": 7, "max_running": 3},
        {"prefix_cache": False, "shared_attention": False, "group": False},
        {"ttft": 0.01, "tpot": 0.001},
        {"cache_tokens": 240, "max_tokens": 80},
    ],
    ids=str,
)
def test_scheduling_changes_no_answer(generate, family, name, options):
    result = generate(model=family(name), **options)
    assert_stock(result, stock_model(family(name)), length=options.get("max_tokens", 24))
    assert bool(result["preemptions"]) == ("cache_tokens" in options)


def test_grouping_computes_each_prefix_once_where_the_cache_holds_only_one(generate, family, tmp_path):
    prompts = [letter * 96 + str(number) for number in range(5) for letter in "abcd"]
    options = {"prompts": write_prompts(tmp_path / "p.jsonl", prompts), "cache_tokens": 160, "max_tokens": 1}
    grouped, plain = generate(**options), generate(**options, group=False)
    assert grouped["computed_tokens"] == 4 * 96 + 20 < plain["computed_tokens"] / 2
    assert_stock(grouped, stock_model(family()), prompts, 1)


@pytest.mark.parametrize("temperature", [0, 0.2])
@pytest.mark.parametrize("draft", ["lookup", "perfect", "useless"])
def test_speculation_changes_no_answer_sampled_or_not(generate, family, draft, temperature):
    drafts = {"lookup": None, "perfect": family(), "useless": family("gpt2")}
    options = {"temperature": temperature, "max_tokens": 60, "context": 500, "cache_tokens": 400, "ignore_eos": False}
    plain, result = generate(**options), generate(**options, speculate=3, draft_model=drafts[draft])
    assert result["outputs"] == plain["outputs"] and result["guessed_tokens"]
    if draft == "perfect":
        assert result["kept_guesses"] > 0.95 * result["guessed_tokens"] and result["passes"] < plain["passes"] / 2


def test_sampling_follows_the_seed_and_not_the_batch(generate):
    first = answers(generate(temperature=1.0))
    assert (
        first
        == answers(generate(temperature=1.0, batch_tokens=5, group=False))
        != answers(generate(temperature=1.0, seed=1))
    )


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"dtype": "bfloat16"}, {"top_pages": 2}], ids=str)
def test_lossy_options_stay_near_the_stock_model(generate, family, options, kernels):
    result = generate(**options, kernels=kernels)
    for prompt, answer in zip(PROMPTS, answers(result), strict=True):
        log_p = stock_log_p(stock_model(family()), TOKENIZER.encode(prompt) + answer)[len(prompt) - 1 : -1]
        assert (log_p.max(1).values - log_p[range(24), answer]).mean() < (0.2 if "top_pages" in options else 0.01)
    if "top_pages" in options:
        assert result["cost"]["cache_bytes"] < generate()["cost"]["cache_bytes"]
        assert_stock(generate(top_pages=8, kernels=kernels), stock_model(family()))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_sparse_attention_leaves_prompts_exact_however_they_are_cut(generate, family, tmp_path, kernels):
    prompts = [(prompt * 200)[:193] for prompt in PROMPTS]
    result = generate(
        prompts=write_prompts(tmp_path / "p.jsonl", prompts), max_tokens=1, top_pages=1, batch_tokens=1, kernels=kernels
    )
    assert_stock(result, stock_model(family()), prompts, 1)


def test_a_key_that_the_family_ignores_is_ignored(generate, family):
    folder = family(embedding_multiplier=12.0)
    assert_stock(generate(model=folder), stock_model(folder))


def test_columns_that_are_not_read_are_named(generate, tmp_path, capsys):
    (path := tmp_path / "p.jsonl").write_text(json.dumps({"instruction": "Sum up.", "topic": "Foxes"}))
    generate(prompts=path)
    assert "Columns that are not read: topic." in capsys.readouterr().err


def test_a_stored_file_of_answers_resumes(generate, stored):
    result = generate(model=stored / "model", out=stored / "answers-1.jsonl", max_tokens=3)
    assert result["generated_tokens"] == 3 * (len(PROMPTS) - 2)


def test_the_cost_law_counts_what_each_token_reads():
    shape, lengths = KineticsShape(10**6, 1000, 3, 2), range(100, 2100)
    for top_pages, seen in ((None, sum(lengths)), (8, sum(min(n, 13 * 16) + n / 32 for n in lengths))):
        wanted = 2 * 10**6 * 2000 + 2 * 3 * 1000 * seen, 2 * 1000 * seen
        assert completion_cost(shape, 100, 2000, top_pages) == pytest.approx(wanted, rel=1e-3)


def test_weights_in_bfloat16_are_computed_in_float32(generate, family, tmp_path):
    folder = shutil.copytree(family("gemma"), tmp_path / "narrow")
    stock_model.__wrapped__(folder).bfloat16().save_pretrained(folder)
    assert_stock(generate(model=folder), stock_model(folder))


def test_without_a_compiler_torch_stands_in(generate, family, monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert_stock(generate(), stock_model(family()))
    assert "Using torch's kernels" in capsys.readouterr().err
    with pytest.raises(atoll.UserError, match="no-such-compiler"):
        generate(kernels="native")


@pytest.mark.parametrize("settings", [{}, {"use_dora": True, "modules_to_save": ["norm"]}], ids=str)
def test_an_adapter_is_a_model(generate, family, tmp_path, settings):
    adapted = save_adapter(tmp_path / "adapter", family(), **settings)
    assert_stock(result := generate(model=tmp_path / "adapter"), adapted)
    assert answers(result) != answers(generate())


def test_a_run_and_its_adapter_answer_alike_after_the_ids_that_training_saw(generate, family, tmp_path):
    folder, data = shutil.copytree(family(), tmp_path / "base"), tmp_path / "data.jsonl"
    data.write_text(
        json.dumps({"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]})
    )
    options = {"lora": 8, "train_embeddings": True, "steps": 60, "lr": 0.02, "batch": 1, "dtype": "float32"}
    atoll.train(model=folder, data=data, out=tmp_path / "run", **options)
    for model in (tmp_path / "run", tmp_path / "run/adapter"):
        (output,) = generate(model=model, prompts=data, ignore_eos=False)["outputs"]
        assert (output["text"], output["finish_reason"]) == ("Yo", "stop")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '\ufeff{"Prompt": "one, 1", "id": 1}\r\n\r\n{"Prompt": "two", "id": "x"}\r\n'),
        ("a.json", '[{"prompt": "one, 1"}, {"prompt": "two"}]'),
        ("a.csv", 'My questions\n\nid;PROMPT\n1;one, 1\n;\n2;"two"\n'),
        ("a.csv", 'prompt\n"one, 1"\ntwo\n'),
        ("a.txt", "\ufeffone, 1\r\n\r\ntwo"),
    ],
)
def test_files_as_people_save_them(generate, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    clean = generate(prompts=write_prompts(tmp_path / "clean.jsonl", ["one, 1", "two"]))
    assert generate(prompts=tmp_path / name)["outputs"] == clean["outputs"]


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ('{"title": "x"}', {}, "line 2: a row needs text in `prompt`"),
        ('{"prompt": {"a": 1}}', {}, "line 2: 'prompt' must be text"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', {}, "only text parts"),
        (
            json.dumps({"prompt": "x" * 50}),
            {"context": 40},
            "line 2: The prompt has 50 tokens, and the context holds 40",
        ),
        (json.dumps({"prompt": "x" * 10**7}), {}, "about 10000000 tokens"),
        ("", {"context": 10**6}, "more than this model's"),
        ("", {"layout": "fsdp=2"}, "no fsdp"),
        ("", {"layout": "tp=5"}, "only 4 attention heads"),
        ("", {"layout": "pp=3"}, "only 2 blocks"),
        ("", {"prefill_workers": 1}, "dp=2"),
        ("", {"memory": "100MB"}, "The smallest that works is --memory"),
        ("", {"model": None}, "Give --model"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named(generate, tmp_path, row, options, words):
    (path := tmp_path / "p.jsonl").write_text(f'{{"prompt": "a"}}\n{row}\n')
    with pytest.raises(atoll.UserError, match=re.escape(words)):
        generate(prompts=path, **options)


def test_a_killed_run_resumes_and_another_runs_file_is_left_alone(generate, family, tmp_path):
    out, options = tmp_path / "out.jsonl", {"temperature": 1.0, "max_tokens": 24, "max_running": 1}
    flags = {"model": family(), "prompts": write_prompts(tmp_path / "p.jsonl"), "dtype": "float32", "ignore_eos": True}
    killed = Process(["generate", *as_flags(flags | options | {"out": out})], tmp_path / "log", [slow_passes(0.02)])
    until(lambda: out.exists() and out.read_text().count("\n") >= 2)
    with pytest.raises(atoll.UserError, match="Another atoll"):
        generate(**options, out=out)
    killed.signal(signal.SIGKILL)
    killed.wait(-signal.SIGKILL)
    done = out.read_text().count("\n")
    out.write_text(out.read_text() + '{"format":1,"ind')
    resumed = generate(**options, out=out)
    assert resumed["outputs"] == generate(**options)["outputs"] and resumed["generated_tokens"] == 24 * (7 - done) > 0
    rows = [json.loads(line) for line in out.read_text().split("\n")[:-1]]
    assert [(row["index"], row["token_ids"]) for row in rows] == list(enumerate(answers(resumed)))
    assert generate(**options, out=out)["generated_tokens"] == 0
    for path, changes in (
        (out, {"max_tokens": 5}),
        (out, {"model": family("qwen2")}),
        (out, {"dtype": "bfloat16"}),
        (out, {"context": 160}),
        (tmp_path / "new.jsonl", {"prompts": tmp_path}),
        (tmp_path / "p.jsonl", {}),
    ):
        path.touch()
        before = path.read_bytes()
        with pytest.raises(atoll.UserError, match="Give another --out"):
            generate(**options | changes, out=path)
        assert path.read_bytes() == before


@pytest.mark.slow
@needs_proc
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_model_larger_than_the_ceiling_answers_under_it(tmp_path, kernels):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24, "vocab_size": 30000}
    folder, prompts = save_model(tmp_path / "large", **sizes, initializer_range=0.03), PROMPTS[:4]
    options = {"model": folder, "prompts": write_prompts(tmp_path / "p.jsonl", prompts), "kernels": kernels}
    flags = ["generate", *as_flags(options | {"max_tokens": 4, "dtype": "float32", "json": True, "ignore_eos": True})]
    refusal = Process([*flags, "--memory", "10MB"], tmp_path / "refused").wait(2).errors
    smallest = int(re.search(r"--memory (\d+)MB\.", refusal)[1])
    done = Process(
        [*flags, "--memory", f"{smallest}MB"], tmp_path / "log", [partial(note_peak, tmp_path / "peak")]
    ).wait()
    assert int((tmp_path / "peak").read_text()) < smallest * 10**6 and "read from disk" in done.errors
    assert_stock(json.loads(done.output), stock_model.__wrapped__(folder), prompts, 4)
