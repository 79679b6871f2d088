import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atoll.checkpoint import folder
from atoll.checkpoint.base import Snapshot
from atoll.checkpoint.folder import Damaged, FolderStore, read
from atoll.core.errors import UserError


def snapshot(step):
    flat = torch.arange(6.0) + step
    return Snapshot(step, {"note": step}, {"weights": {"a": flat[:4].view(2, 2), "b": flat[4:]}, "sync": {}})


def test_the_newest_steps_are_kept_and_deleted_only_after_the_new_one_is_whole(tmp_path, monkeypatch):
    store, present = FolderStore(tmp_path, 2, pytest.fail), []
    real = folder.sha256
    monkeypatch.setattr(folder, "sha256", lambda path: present.append(store.steps()) or real(path))
    for step in (9, 10, 11):
        for path in tmp_path.rglob("*"):
            os.utime(path, (1, 1))
        store.save(snapshot(step))
    assert present[-1] == [9, 10] and store.steps() == [10, 11]
    found = store.latest()
    assert (found.step, found.facts) == (11, {"note": 11})
    torch.testing.assert_close(found.tensors, snapshot(11).tensors)


def test_a_newer_format_is_refused_rather_than_skipped(tmp_path):
    store = FolderStore(tmp_path, 2, pytest.fail)
    store.save(snapshot(1))
    (store.path(1) / "checkpoint.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        store.latest()


@given(st.data())
def test_any_changed_byte_of_the_tensors_is_noticed(tmp_path_factory, data):
    store = FolderStore(tmp_path_factory.mktemp("store"), 1, pytest.fail)
    store.save(snapshot(1))
    path = store.path(1) / "weights.safetensors"
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    with pytest.raises(Damaged):
        read(store.path(1))
