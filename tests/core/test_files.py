"""Scratch folders, the cache, and updates of folders that also hold the user's files."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from atoll.core.errors import UserError
from atoll.core.files import cache_dir, remembered_sha256, sha256, write_text
from atoll.core.owned_files import RECORD, publish

WRITER = """
import sys
from pathlib import Path
from atoll.core.files import replace_folder
with replace_folder(Path(sys.argv[1])) as scratch:
    (scratch / "half").write_text("written")
    print(flush=True)
    sys.stdin.read()
"""


def start_writing(target):
    writer = subprocess.Popen([sys.executable, "-c", WRITER, target], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    return writer


@pytest.mark.parametrize("place", ["cache", "elsewhere"])
def test_the_next_run_removes_a_dead_writers_partial_folder_and_no_live_ones(place, tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / place / "tokens"
    with start_writing(folder / "dead") as dead, start_writing(folder / "live") as live:
        (folder / ".partial-download").mkdir()
        dead.send_signal(signal.SIGTERM)
        dead.wait()
        assert len(list(folder.glob(".partial-*/*/half"))) == 2
        cache_dir("presets") if place == "cache" else write_text(folder / "next", "")
        assert [path.parent.name for path in folder.glob(".partial-*/*/half")] == ["live"]
    assert live.returncode == 0 and (folder / "live/half").exists()
    assert [path.name for path in folder.glob(".partial-*")] == [".partial-download"]


def test_partial_folders_without_a_lock_leave_the_cache_once_they_are_old(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path))
    for name in ("old", "new"):
        (tmp_path / f"tokens/.partial-{name}").mkdir(parents=True)
    os.utime(tmp_path / "tokens/.partial-old", (0, 0))
    assert [path.name for path in cache_dir("tokens").iterdir()] == [".partial-new"]


def test_a_read_only_cache_is_named_with_the_fix(monkeypatch):
    with tempfile.TemporaryDirectory() as name:
        cache = Path(name)
        weights = cache / "weights"
        weights.write_bytes(bytes(9 << 20))
        (cache / "there").mkdir(0o555)
        cache.chmod(0o555)
        monkeypatch.setenv("ATOLL_CACHE", name)
        user = os.geteuid()
        os.seteuid(user or 65534)  # root may write anywhere.
        try:
            for kind in ("there", "missing"):
                with pytest.raises(UserError, match=f"cache {cache / kind}: Permission denied. Set ATOLL_CACHE"):
                    cache_dir(kind)
            assert remembered_sha256(weights) == sha256(weights)
        finally:
            os.seteuid(user)


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


NAMES = ["config.json", "model.safetensors", "model.safetensors.index.json", "README.md", "a.gguf", "adapter/b.json"]


@given(st.lists(st.tuples(st.booleans(), st.sets(st.sampled_from(NAMES), min_size=1)), max_size=5))
def test_no_order_of_exports_and_edits_loses_what_the_user_wrote(turns):
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "target")

        def texts():
            return {path.read_text() for path in target.rglob("*") if path.is_file() and path.name != RECORD}

        for number, (by_user, names) in enumerate(turns):
            files = {name: f"{'user' if by_user else 'atoll'} {number} {name}" for name in names}
            if by_user:
                fill(target, files)
                continue
            users = {text for text in texts() if text.startswith("user")}
            publish(fill(Path(scratch, str(number)), files), target, lambda _: None)
            assert users <= texts() <= users | set(files.values())
            assert all((target / name).read_text() == files[name] for name in names - {"README.md"})


def test_an_update_that_is_cut_short_mixes_no_two_models_and_can_be_repeated(tmp_path, monkeypatch):
    def staged(version):
        return fill(tmp_path / version, dict.fromkeys(["config.json", "model-1-of-2", "model-2-of-2"], version))

    target = tmp_path / "target"
    replace = Path.replace

    def fail_at_second_shard(path, to):
        if path.name == "model-2-of-2":
            raise KeyboardInterrupt
        return replace(path, to)

    publish(staged("first"), target, pytest.fail)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", fail_at_second_shard)
        publish(staged("second"), target, pytest.fail)
    assert {path.name: path.read_text() for path in target.glob("[!.]*")} == {"model-1-of-2": "second"}
    publish(staged("third"), target, pytest.fail)
    assert [path.read_text() for path in target.glob("[!.]*")] == ["third"] * 3


def test_a_record_cannot_name_a_file_outside_its_folder(tmp_path):
    outside = fill(tmp_path, {"notes": "mine"}) / "notes"
    record = {"format": 1, "files": {"../notes": [sha256(outside)], str(outside): [sha256(outside)]}}
    publish(fill(tmp_path / "new", {"a": ""}), fill(tmp_path / "target", {RECORD: json.dumps(record)}), print)
    assert outside.read_text() == "mine"
