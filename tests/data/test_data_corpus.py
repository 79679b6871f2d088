import json
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from data import look_alikes as like
from data.look_alikes import BYTES, answers_of, jsonl, load, tokenizer_with

from atoll.core.errors import UserError
from atoll.data import encoder, sources, writer
from atoll.data.corpus import Corpus
from atoll.data.describe import describe
from atoll.data.prepare import BUILTIN, BUILTIN_EVAL, ReadOptions, prepare
from atoll.data.readers.builtin import builtin_text
from atoll.data.readers.decoder import Decoder

SHORT = {"prompt": "a", "completion": "b"}
LONG_ANSWER = {"prompt": "a", "completion": "c" * 100}
LONG_PROMPT = {"prompt": "a" * 100_000, "completion": "d"}


def texts_of(corpus, tokenizer=BYTES):
    return [tokenizer.decode(corpus[index].ids) for index in range(len(corpus))]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_text_file_is_one_document_in_windows(tmp_path):
    corpus = load(tmp_path / "a.txt", "\ufeffabc\r\ndefghi", seq_len=4)
    assert texts_of(corpus) == ["abc\n", "defg", "hi"]
    assert corpus[2].loss_mask.tolist() == [False, True]
    assert (corpus.lengths.tolist(), corpus.loss_token_counts.tolist()) == ([4, 4, 2], [3, 3, 1])


def test_text_records_end_in_eos_and_never_share_a_row(tmp_path):
    tokenizer = tokenizer_with(None)
    texts = ["a", "bcdef", "ghi", "<s>j</s>"]
    corpus = load(tmp_path / "a.jsonl", [{"text": text} for text in texts], tokenizer, seq_len=4)
    assert texts_of(corpus, tokenizer) == ["<s>a</s>", "<s>bcd", "ef</s>", "<s>ghi", "<s>j</s>"]
    assert (corpus.stats.rows_cut, corpus.stats.rows_unscored) == (0, 1)


@pytest.mark.parametrize("style", ["metaspace", "bytelevel"])
def test_tokenising_in_pieces_gives_the_tokens_of_the_whole(tmp_path, monkeypatch, style):
    text = builtin_text(BUILTIN_EVAL)
    tokenizer = like.word_piece_tokenizer(text, style)
    monkeypatch.setattr(encoder, "PIECE_CHARS", 300)
    corpus = load(tmp_path / "a.txt", text, tokenizer, seq_len=100_000)
    assert corpus[0].ids.tolist() == tokenizer.encode(text)


def test_rows_read_back_across_the_writers_flushes(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_FLUSH_TOKENS", 50)
    answers = ["x" * length for length in range(1, 20)]
    corpus = load(tmp_path / "a.jsonl", [{"prompt": "q", "completion": answer} for answer in answers])
    assert answers_of(corpus) == answers
    assert corpus.loss_token_counts.tolist() == [len(answer) + 1 for answer in answers]
    assert (corpus.folder / "ids.bin").stat().st_size == 2 * corpus.stats.tokens


def test_overlong_rows_are_cut_without_an_eos_or_dropped(tmp_path):
    cut = load(tmp_path / "a.jsonl", [SHORT, LONG_ANSWER, LONG_PROMPT], seq_len=30)
    assert texts_of(cut)[1].endswith("c" * 11) and cut.lengths[1] == 30
    assert (len(cut), cut.stats.rows_cut, cut.stats.rows_unscored) == (2, 2, 1)
    assert "Samples longer than 30 tokens that are cut: 2." in cut.stats.notes

    dropped = load(tmp_path / "a.jsonl", [SHORT, LONG_ANSWER, LONG_PROMPT], seq_len=30, overlong="drop")
    assert answers_of(dropped) == ["b"]
    assert dropped.stats.notes == ["Samples longer than 30 tokens that are dropped: 2."]

    with pytest.raises(UserError, match=r"no loss token.*raise --seq-len"):
        load(tmp_path / "a.jsonl", [LONG_PROMPT], seq_len=30)


def test_the_cache_follows_content_tokenizer_and_template(tmp_path):
    path, tokenizer = tmp_path / "a.jsonl", tokenizer_with(like.CHATML)
    first = load(path, [SHORT], tokenizer)
    written = first.folder.stat().st_ino
    assert load(tmp_path / "moved.jsonl", [SHORT], tokenizer).folder.stat().st_ino == written
    others = [
        load(path, [{**SHORT, "completion": "c"}], tokenizer),
        load(path, [SHORT], tokenizer_with(like.LLAMA3)),
        load(path, [SHORT], tokenizer_with(like.CHATML, merges=(("u", "s"),))),
        load(path, [SHORT], tokenizer, columns={"prompt": "completion", "completion": "prompt"}),
    ]
    assert len({corpus.fingerprint for corpus in [first, *others]}) == 5


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path, monkeypatch):
    def hash_then_append(path):
        path.write_text(jsonl([SHORT, SHORT]))
        return "the old content"

    monkeypatch.setattr(sources, "sha256", hash_then_append)
    for _ in range(2):
        with pytest.raises(UserError, match="changed while it was being read"):
            load(tmp_path / "a.jsonl", [SHORT])


def test_a_folder_is_the_same_bytes_anywhere_and_opens_when_moved(tmp_path, monkeypatch):
    first = load(tmp_path / "a.jsonl", [SHORT, LONG_ANSWER])
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "elsewhere"))
    second = load(tmp_path / "b.jsonl", [SHORT, LONG_ANSWER])
    assert first.folder != second.folder and files_of(first.folder) == files_of(second.folder)
    assert answers_of(Corpus(shutil.copytree(first.folder, tmp_path / "copy"))) == answers_of(first)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("ids.bin", lambda data: data[:-2], "bytes instead of"),
        ("scored.bin", lambda data: bytes(len(data)), "fingerprint"),
        ("corpus.json", lambda data: data.replace(b'"version": 1', b'"version": 99'), "format version 99"),
        ("corpus.json", lambda data: data[:20], "truncated"),
    ],
)
def test_damage_is_refused_on_opening_and_mended_by_preparing(tmp_path, name, damage, message):
    folder = load(tmp_path / "a.jsonl", [SHORT]).folder
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(UserError, match=message):
        Corpus(folder)
    assert answers_of(load(tmp_path / "a.jsonl", [SHORT])) == ["b"]


def test_preparers_at_the_same_time_share_one_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.jsonl").write_text(jsonl([LONG_ANSWER] * 200))
    with ThreadPoolExecutor(3) as pool:
        corpora = list(pool.map(lambda _: prepare(str(tmp_path / "a.jsonl"), BYTES, ReadOptions(64)), range(3)))
    assert [len(corpus) for corpus in corpora] == [200] * 3
    assert [path for path in (tmp_path / "cache" / "tokens").iterdir() if path.is_dir()] == [corpora[0].folder]


@pytest.mark.parametrize("name", ["one-line.txt", "one-line.json"])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(encoder, "_BATCH_CHARS", 1 << 12)
    monkeypatch.setattr(writer, "_FLUSH_TOKENS", 1 << 12)
    # One token for the whole word keeps this quick.
    word = "a" * 64
    tokenizer = tokenizer_with(None, merges=tuple((word[: 2**n],) * 2 for n in range(6)))
    peaks = []
    for copies in (200, 800):
        (tmp_path / name).write_text(
            f"{word} " * 16 * copies if "txt" in name else json.dumps([{"text": word * 16}] * copies)
        )
        tracemalloc.start()
        prepare(str(tmp_path / name), tokenizer, ReadOptions(64))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_the_built_in_parts_share_no_paragraph():
    train, held_out = builtin_text(BUILTIN), builtin_text(BUILTIN_EVAL)
    assert not set(train.split("\n\n")) & set(held_out.split("\n\n"))
    assert 0.03 < len(held_out) / len(train) < 0.08
    assert (
        BYTES.decode(np.concatenate([row.ids for row in prepare(BUILTIN_EVAL, BYTES, ReadOptions(1 << 20))]))
        == held_out
    )


def test_a_hub_data_set_is_streamed_and_cached_by_commit(tmp_path, monkeypatch):
    import datasets

    commit, asked = SimpleNamespace(sha="1", siblings=[]), []

    def load_dataset(name, config, split, revision, streaming):
        asked.append((name, config, split, revision, streaming))
        if split == "nope":
            raise ValueError("Bad split: nope. Available splits: ['train']")
        return iter([SHORT])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name, **options: commit)
    # The stand-in for `datasets` exists only in this process.
    monkeypatch.setattr(Decoder, "records", lambda self, request: request.decode())
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for source in ("me/set", "me/set", "me/set:main:test"):
        assert answers_of(prepare(source, BYTES, ReadOptions(64))) == ["b"]
    commit.sha = "2"
    prepare("me/set", BYTES, ReadOptions(64))
    assert [call[1:] for call in asked] == [
        (None, "train", "1", True),
        ("main", "test", "1", True),
        (None, "train", "2", True),
    ]
    with pytest.raises(UserError, match=r"Available splits.*me/set:CONFIG:SPLIT"):
        prepare("me/set::nope", BYTES, ReadOptions(64))


@pytest.mark.parametrize(
    ("source", "asks_hub"), [("dta/train.jsonl", False), ("data/trian", False), ("trian", False), ("me/set", True)]
)
def test_a_mistyped_path_is_named(tmp_path, monkeypatch, source, asks_hub):
    def dataset_info(name, timeout):
        raise ConnectionError("no route")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "dataset_info", dataset_info)
    (tmp_path / "data").mkdir()
    with pytest.raises(UserError, match=f"no file or folder '{source}'") as caught:
        prepare(source, BYTES, ReadOptions(64))
    assert ("no route" in str(caught.value)) == asks_hub


def test_describe_gives_lengths_and_a_marked_example(tmp_path):
    facts = json.loads(json.dumps(describe(load(tmp_path / "a.jsonl", [SHORT, SHORT, LONG_ANSWER]), BYTES)))
    assert (facts["format"], facts["rows"], facts["tokens"], facts["scored_tokens"]) == (
        "prompt/completion",
        3,
        162,
        105,
    )
    assert facts["lengths"] == {"min": 21, "median": 21, "mean": 54.0, "p95": 120, "max": 120}
    assert facts["example"] == [
        {"text": "<|start|>user\na<|end|><|start|>assistant\n", "scored": False},
        {"text": "b<|end|>", "scored": True},
    ]
