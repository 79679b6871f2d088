"""Several sources, files that are named as splits, and slices."""

from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
from data.look_alikes import BYTES, answers_of, jsonl

from atoll.core.errors import UserError
from atoll.core.records import ReadNotes
from atoll.data.prepare import ReadOptions, prepare, seq_len_for_whole_chats
from atoll.data.preview import check_samples
from atoll.data.readers.decoder import Decoder
from atoll.data.rules_v1 import fingerprint_v1
from atoll.serving.prompts import read_records


def write(path, answers):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(jsonl([{"prompt": "q", "completion": str(answer)} for answer in answers]))
    return str(path)


def answers(sources, purpose="train"):
    return answers_of(prepare(sources, BYTES, ReadOptions(256), purpose))


@pytest.mark.parametrize(
    ("training", "held_out"),
    [
        (["train.jsonl"], ["test.jsonl", "validation.jsonl"]),
        (["gsm8k_train_1.jsonl", "train_val.jsonl"], ["Dev.jsonl", "gsm8k-test-00000.jsonl", "myTestSet.jsonl"]),
        (["trainset.jsonl"], ["devset.jsonl"]),
        (["train/a.jsonl"], ["test/a.jsonl"]),
    ],
)
def test_a_folder_trains_on_its_training_files_and_evaluates_on_the_others(tmp_path, training, held_out):
    for name in training + held_out:
        write(tmp_path / "dev" / name, [name])
    for source in (str(tmp_path / "dev"), f"{tmp_path}/**/*.jsonl"):
        assert answers(source) == training
        assert answers(source, "eval") == held_out


def test_only_whole_words_name_a_split_and_a_named_file_is_always_read(tmp_path):
    for name in ("contest.jsonl", "latest.jsonl", "test.jsonl"):
        write(tmp_path / name, [name])
    corpus = prepare(str(tmp_path), BYTES, ReadOptions(256))
    assert answers_of(corpus) == ["contest.jsonl", "latest.jsonl"]
    assert "Files skipped since their names say validation or test: 1." in corpus.stats.notes
    assert answers(str(tmp_path / "test.jsonl")) == answers(f"{tmp_path}/t*") == ["test.jsonl"]


def test_documents_about_testing_are_no_split(tmp_path):
    for name in ("guide.md", "unit-testing.md", "test.md"):
        (tmp_path / name).write_text(name)
    corpus = prepare(str(tmp_path), BYTES, ReadOptions(256))
    assert [BYTES.decode(row.ids) for row in (corpus[0], corpus[-1])] == ["guide.md", "unit-testing.md"]
    assert len(corpus) == 2


def test_several_sources_are_read_in_order(tmp_path):
    assert answers((write(tmp_path / "b.jsonl", [1]), write(tmp_path / "a.jsonl", [2, 3]))) == ["1", "2", "3"]


def test_a_list_that_mixes_splits_is_refused_and_the_remedy_works(tmp_path):
    """A shell makes such a list of an unquoted pattern."""
    test, train, dev = (write(tmp_path / f"{name}.jsonl", [name]) for name in ("test", "train", "dev"))
    folders = [str(Path(write(tmp_path / name / "a.jsonl", [name])).parent) for name in ("test", "train")]
    for sources in ([test, train], folders):
        for read in (answers, read_prompts, lambda sources: check_samples(sources, {}, "train")):
            with pytest.raises(UserError, match=r"test(\.jsonl)? is named as test data.*to train on"):
                read(sources)
    with pytest.raises(UserError, match=r"train\.jsonl is named as train data.*to evaluate on.*train\.jsonl::train"):
        answers([test, train], "eval")
    assert answers([f"{test}::train", train]) == answers([test, f"{train}::train"], "eval") == ["test", "train"]
    assert answers([dev, test]) == ["dev", "test"]


@pytest.mark.parametrize("place", ["dev/a.jsonl", "dev/project/data/a.jsonl", "test/project/a.jsonl"])
def test_a_folder_to_work_in_is_no_split_unless_a_training_folder_is_beside_it(tmp_path, place):
    sources = [write(tmp_path / place, ["a"]), write(tmp_path / "downloads/b.jsonl", ["b"])]
    assert answers(sources) == answers([str(Path(source).parent) for source in sources]) == ["a", "b"]
    (tmp_path / "train").mkdir()
    with pytest.raises(UserError, match=r"a\.jsonl is named as (validation|test) data"):
        answers(sources)


def test_a_listed_file_in_a_test_folder_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"a\.jsonl is named as test data"):
        answers([write(tmp_path / "test/a.jsonl", ["a"]), write(tmp_path / "b.jsonl", ["b"])])


def write_with_splits(path, splits):
    path.write_text(jsonl([{"prompt": "q", "completion": split, "Split": split} for split in splits]))
    return str(path)


def read_prompts(sources, **options):
    return [record.fields["completion"] for record in read_records(sources, ReadNotes(), purpose="train", **options)]


def test_a_split_column_divides_the_rows(tmp_path):
    splits = ["test", "train", "Validation", "other", "test_sft"]
    path = write_with_splits(tmp_path / "a.jsonl", splits)
    corpus = prepare(path, BYTES, ReadOptions(256))
    assert answers_of(corpus) == read_prompts(path) == answers(f"{path}::train") == ["train", "other"]
    assert any(
        note.startswith("Rows skipped since their split") and note.endswith(" 3.") for note in corpus.stats.notes
    )
    assert answers(path, "eval") == ["test", "Validation", "other", "test_sft"]
    assert answers_of(prepare(path, BYTES, ReadOptions(256, {"split": "-"}))) == splits
    assert read_prompts(path, columns_left_out=["split"]) == splits


def test_test_rows_are_trained_on_only_if_they_are_all_or_are_asked_for(tmp_path):
    held_out = write_with_splits(tmp_path / "a.jsonl", ["test", "dev"])
    corpus = prepare(held_out, BYTES, ReadOptions(256))
    assert answers_of(corpus) == read_prompts(held_out) == ["test", "dev"] and not corpus.stats.notes
    training = write_with_splits(tmp_path / "b.jsonl", ["train"])
    assert answers(str(tmp_path)) == read_prompts([held_out, training]) == ["train"]
    write_with_splits(tmp_path / "test.jsonl", ["test"])
    assert answers(f"{tmp_path}::test+train")[0] == "test"


def test_skipped_rows_need_no_answers(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(jsonl([{"prompt": "q", "split": "test"}, {"prompt": "q", "completion": "a", "split": "train"}]))
    check_samples(str(path), {}, "train")
    assert answers(str(path)) == ["a"]


def test_version_1_still_identifies_a_run_by_all_its_rows(tmp_path):
    path = write_with_splits(tmp_path / "a.jsonl", ["test", "train"])
    all_rows = prepare(path, BYTES, ReadOptions(256, {"split": "-"}))
    assert fingerprint_v1([path], BYTES, ReadOptions(256), uses_default_template=False) == all_rows.fingerprint


SLICES = {
    "train[:1%]": range(3),
    "train[:2]": range(2),
    "train[-2:]": range(298, 300),
    "train[50%:51%]+test": [150, 151, 152, "t"],
    "test": ["t"],
}


@pytest.mark.parametrize("spec", SLICES)
def test_a_slice_of_a_folder_or_a_hub_data_set(tmp_path, monkeypatch, spec):
    write(tmp_path / "set/train.jsonl", range(300))
    write(tmp_path / "set/test.jsonl", ["t"])
    load_dataset = datasets.load_dataset

    def load_folder(name, config, split, revision, streaming):
        return load_dataset(str(tmp_path / "set"), split=split, streaming=streaming, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name, **options: SimpleNamespace(sha="1", siblings=[]))
    monkeypatch.setattr(datasets, "load_dataset", load_folder)
    monkeypatch.setattr(Decoder, "records", lambda self, request: request.decode())
    assert answers(f"me/sliced::{spec}") == answers(f"{tmp_path}/set::{spec}") == list(map(str, SLICES[spec]))


def test_a_bad_slice_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", range(3))
    for spec, cause in {"train[:200%]": "Write it as in", "train[1]": "Write it as in", "test": "no file of"}.items():
        with pytest.raises(UserError, match=cause):
            answers(f"{path}::{spec}")


@pytest.mark.parametrize(("length", "limit", "expected"), [(9, 999, 64), (200, 999, 256), (600, 700, 700)])
def test_seq_len_doubles_until_every_conversation_fits(tmp_path, length, limit, expected):
    path = write(tmp_path / "a.jsonl", ["a" * length, "b"])
    assert seq_len_for_whole_chats(path, BYTES, ReadOptions(64), "train", limit) == expected
    prepare(path, BYTES, ReadOptions(64))  # A cut corpus in the cache does not pass for a whole one.
    assert seq_len_for_whole_chats(path, BYTES, ReadOptions(64), "train", limit) == expected
