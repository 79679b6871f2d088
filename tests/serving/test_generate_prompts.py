"""`generate` asks as `train` taught, and the files that version 1 wrote resume."""

import json

import pytest
from processes import as_flags
from served import TOKENIZER

import atoll
from atoll.chat.messages import Chat
from atoll.cli.flags import read_flags
from atoll.core.records import ReadNotes
from atoll.data.schemas import ColumnMapping
from atoll.serving.offline import results
from atoll.serving.prompts import content_of

ASKED = [{"role": "user", "content": "Hi"}]
PAIRS = [{"prompt": f"Question {number}", "completion": "Yes"} for number in range(3)]
INSTRUCTIONS = [{"instruction": f"Task {number}", "context": "A text.", "response": "Yes"} for number in range(3)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("row", "answer", "renames"),
    [
        ({"prompt": "Hi"}, {"completion": "Yo"}, {}),
        ({"Input": "Hi"}, {"Output": "Yo"}, {}),
        ({"prompt": "Ready-made", "instruction": "Sum up.", "input": "A text."}, {"output": "Yo"}, {}),
        ({"instruction": "Sum up.", "context": "A text.", "text": "All of it"}, {"response": "Yo"}, {}),
        ({"system_prompt": "Be brief.", "question": "Hi", "history": [["A", "B"]]}, {"response": "Yo"}, {}),
        ({"prompt": json.dumps(ASKED), "chat_template_kwargs": {"a": 1}}, {"completion": "Yo"}, {}),
        ({"mr": "Hi", "prompt": "Other"}, {"ref": "Yo"}, {"prompt": "mr", "completion": "ref"}),
        ({"context": "Hi", "passage": "A text."}, {"answer": "Yo"}, {"question": "context", "passage": "-"}),
    ],
    ids=str,
)
def test_a_rows_prompt_is_what_training_puts_before_its_answer(row, answer, renames):
    columns = ColumnMapping(renames)
    trained = columns.read(row | answer, ReadNotes())[1]
    wanted = trained._replace(messages=trained.messages[:-1])
    assert content_of(row | answer, None, columns)[0] == wanted
    assert content_of(row | dict.fromkeys(answer), None, columns)[0] == wanted
    assert columns.has_prompt([*row, *answer])


def test_a_prompt_is_continued_when_it_stands_alone_or_on_request():
    assert content_of({"prompt": "Hi", "input": "you"}, None)[0] == "Hi\n\nyou"
    assert content_of({"prompt": "Hi", "completion": "Yo"}, False)[0] == "Hi"
    assert content_of({"prompt": "Hi"}, True)[0] == Chat(ASKED, [])
    assert content_of({"mr": "Hi"}, None, ColumnMapping({"prompt": "mr"}))[0] == "Hi"
    assert content_of({"mr": "Hi"}, None, ColumnMapping({"prompt": "mr", "completion": "ref"}))[0] == Chat(ASKED, [])
    with pytest.raises(atoll.UserError, match="--columns names 'mr'"):
        content_of({"prompt": "Hi"}, None, ColumnMapping({"prompt": "mr"}))
    for flags, chat in (([], None), (["--chat"], True), (["--no-chat"], False)):
        assert read_flags(atoll.GenerateConfig, "generate", [*flags, *as_flags({"model": "m"})]).chat is chat


def test_a_fine_tune_gives_the_completions_of_the_table_that_it_was_trained_on(generate, family, tmp_path):
    (data := tmp_path / "data.csv").write_text("mr,ref\nHi,Yo\n")
    columns = "prompt=mr,completion=ref"
    options = {"steps": 40, "lr": 0.01, "batch": 1, "dtype": "float32", "threads": 1}
    atoll.train(model=family(), data=data, columns=columns, out=tmp_path / "run", **options)
    asking = {"model": tmp_path / "run", "prompts": data, "columns": columns, "ignore_eos": False}
    result = generate(**asking)
    assert [(output["text"], output["finish_reason"]) for output in result["outputs"]] == [("Yo", "stop")]
    assert result["prompt_tokens"] == len(TOKENIZER.encode("<|start|>user\nHi<|end|><|start|>assistant\n"))
    assert generate(**asking, chat=False)["prompt_tokens"] == 2


@pytest.mark.parametrize(
    ("name", "rows", "last_prompt", "words"),
    [
        ("pairs", PAIRS, "Question 2", "goes on that way"),
        (
            "instructions",
            INSTRUCTIONS,
            "<|start|>user\nTask 2\n\nA text.<|end|><|start|>assistant\n",
            "Its completions stay",
        ),
    ],
)
def test_a_file_of_version_1_resumes(generate, stored, tmp_path, capsys, name, rows, last_prompt, words):
    (stored / "model/generation_config.json").write_text('{"eos_token_id": 257, "suppress_tokens": [7]}')
    out = stored / f"{name}-1.jsonl"
    before = out.read_text()
    options = {"model": stored / "model", "out": out, "max_tokens": 3, "ignore_eos": False}
    result = generate(prompts=write_rows(tmp_path / "rows.jsonl", rows), **options)
    assert result["prompt_tokens"] == len(TOKENIZER.encode(last_prompt))
    assert out.read_text().startswith(before) and words in capsys.readouterr().err
    assert generate(prompts=tmp_path / "rows.jsonl", **options)["outputs"] == result["outputs"]
    with pytest.raises(atoll.UserError, match="Give another --out"):
        generate(prompts=write_rows(tmp_path / "rows.jsonl", rows[::-1]), **options)


def test_an_overlong_line_in_the_file_is_refused_and_kept(generate, tmp_path):
    out = tmp_path / "out.jsonl"
    with out.open("wb") as file:
        file.write(b'{"format":1,"index":')
        file.truncate(100 * results.MAX_LINE_BYTES)
    with pytest.raises(atoll.UserError, match="line 1, is longer than 64 MiB"):
        generate(out=out)
    assert out.stat().st_size == 100 * results.MAX_LINE_BYTES
    out.unlink()
