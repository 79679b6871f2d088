"""Outputs that are local paths, and what they must not replace."""

from pathlib import Path

import pytest

from atoll import UserError
from atoll.checkpoint.remote import RemoteStore
from atoll.core.files import replace_folder


@pytest.mark.parametrize("url", ["s3:/bucket/x", "s3://bucket/x", "gs:bucket", "https://example.invalid/x"])
@pytest.mark.parametrize(
    "arguments",
    [
        ("export", "run", "--out"),
        ("generate", "--prompts", "prompts.txt", "--out"),
        ("report", "run", "--out"),
        ("report", "run", "--trace"),
        ("plan", "--timeline"),
    ],
    ids=" ".join,
)
def test_a_url_is_never_made_into_a_folder(arguments, url, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("Hello\n")
    assert f"{arguments[-1]} looks like a URL" in command(*arguments, url, code=2)
    assert [path.name for path in tmp_path.iterdir()] == ["prompts.txt"]


def test_an_export_spares_what_another_run_needs(train, command, tmp_path, monkeypatch):
    run = train(steps=1)
    other = train("other", steps=1, lora=2)
    before = {path: path.read_bytes() for path in other.rglob("*") if path.is_file()}
    for name in ("base", "adapter", "checkpoints/step-00000001"):
        assert "belongs to the run" in command("export", run, out=other / name, code=2)
    assert {path: path.read_bytes() for path in other.rglob("*") if path.is_file()} == before

    monkeypatch.chdir(tmp_path)
    command("export", run, out="./s3:/bucket")
    assert (tmp_path / "s3:/bucket/config.json").exists()


def test_a_store_spares_a_users_file_of_its_records_name(tmp_path):
    store = RemoteStore(str(tmp_path), 1, tmp_path, pytest.fail)
    (tmp_path / "store.json").write_text('{"shops": 3}')
    with pytest.raises(UserError, match="atoll did not write"):
        store.claim({"seed": 0})
    assert (tmp_path / "store.json").read_text() == '{"shops": 3}'
    (tmp_path / "store.json").write_text('{"format":1,"iden')
    store.claim({"seed": 0})
    assert '"seed":0' in (tmp_path / "store.json").read_text()


def test_a_folder_survives_a_failed_replacement(tmp_path, monkeypatch):
    target = tmp_path / "step"
    target.mkdir()
    (target / "weights").write_text("old")
    rename = Path.rename

    def fail_for_the_new(path, to):
        if path != target and path.name == target.name:
            raise OSError("on cue")
        return rename(path, to)

    monkeypatch.setattr(Path, "rename", fail_for_the_new)
    with pytest.raises(OSError, match="on cue"), replace_folder(target) as scratch:
        (scratch / "weights").write_text("new")
    assert (target / "weights").read_text() == "old"
