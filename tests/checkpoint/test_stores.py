import json
import os
import threading
import uuid

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from atoll.checkpoint import capture
from atoll.checkpoint.base import DamagedCheckpoint, Snapshot
from atoll.checkpoint.capture import AsyncCapture
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.format import read
from atoll.checkpoint.remote import RemoteStore
from atoll.checkpoint.saver import AsyncSaver, interval_s
from atoll.checkpoint.slices import part_of
from atoll.core.errors import UserError


def snapshot(step):
    flat = torch.arange(5006.0) + step
    weights = {"a": flat[:5000].view(100, 50), "b": flat[5000:], "odd": torch.arange(3).byte(), "none": flat[:0]}
    others = {"count": torch.tensor(step), "strided": flat[:8:2].bfloat16(), "flags": torch.tensor([True])}
    return Snapshot(step, {"note": step}, {"weights": weights, "optimizer": others, "sync": {}})


def save(store, saved):
    return store.write(saved.step, AsyncCapture(saved))


@pytest.mark.parametrize("chunk_bytes", [1000, 4096, 8 << 20])
def test_the_files_are_stock_safetensors(chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "CHUNK_BYTES", chunk_bytes)
    place = save(FolderStore(tmp_path, 1, pytest.fail), snapshot(1))
    for group, tensors in snapshot(1).tensors.items():
        torch.testing.assert_close(load_file(f"{place}/{group}.safetensors"), tensors, rtol=0, atol=0)


def test_the_newest_steps_are_kept_and_deleted_only_after_the_new_one_is_whole(tmp_path):
    store, present = FolderStore(tmp_path, 2, pytest.fail), []
    for step in (9, 10, 11):
        for path in tmp_path.rglob("*"):
            os.utime(path, (1, 1))
        store.write(step, (present.append(store.steps()) or piece for piece in AsyncCapture(snapshot(step))))
    assert present[-1] == [9, 10] and store.steps() == [10, 11]
    found = store.latest()
    assert (found.step, found.metadata) == (11, {"note": 11})
    torch.testing.assert_close(found.tensors, snapshot(11).tensors)


def test_a_newer_format_is_refused_rather_than_skipped(tmp_path):
    store = FolderStore(tmp_path, 2, pytest.fail)
    save(store, snapshot(1))
    (store.path(1) / "checkpoint.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        store.latest()


@settings(max_examples=200)
@given(st.sampled_from(["weights.safetensors", "checkpoint.json"]), st.data())
def test_any_damage_is_noticed_or_harmless(tmp_path_factory, name, data):
    folder, saved = tmp_path_factory.mktemp("store"), part_of(snapshot(1), 0, 2)
    files = {}
    for file, piece in AsyncCapture(saved):
        files[file] = files.get(file, b"") + piece
    at = data.draw(st.integers(0, len(files[name]) - 1))
    rest = data.draw(st.sampled_from([b"", files[name][at + 1 :]]))
    files[name] = files[name][:at] + data.draw(st.binary(max_size=3)) + rest
    for file, content in files.items():
        (folder / file).write_bytes(content)
    try:
        found = read(folder)
    except UserError as error:
        assert isinstance(error, DamagedCheckpoint) or "Upgrade" in str(error)
    else:
        assert (found.step, found.metadata, found.slices) == (1, saved.metadata, saved.slices)
        torch.testing.assert_close(found.tensors, saved.tensors, rtol=0, atol=0)


def test_training_waits_for_the_copy_and_not_for_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "CHUNK_BYTES", 512)
    store, release, saved = FolderStore(tmp_path, 1, pytest.fail), threading.Event(), snapshot(1)
    write = store.write
    store.write = lambda *arguments: release.wait(20) and write(*arguments)
    saver = AsyncSaver(store, lambda *_: None, lambda: None)
    saver.save(saved, unhurried_s=1000, max_bytes=10**6, start=0.0)
    assert len(saver._capture._filled) <= 4
    saver.fence()
    saved.tensors["weights"]["a"].zero_()
    assert saver.busy
    release.set()
    saver.wait()
    torch.testing.assert_close(store.latest().tensors, snapshot(1).tensors, rtol=0, atol=0)


def test_the_interval_follows_youngs_formula_within_its_limits():
    assert interval_s(2.0, 5.0, 7140.0, 2) == pytest.approx((2 * 2.0 * 3600) ** 0.5)
    assert interval_s(2.0, 5.0, 7140.0, 0) > interval_s(2.0, 5.0, 7140.0, 1) > interval_s(2.0, 5.0, 7140.0, 2)
    assert (interval_s(2.0, 5.0, 100.0, 50), interval_s(0.1, 300.0, 100.0, 1)) == (100.0, 600.0)


@pytest.fixture(params=["memory", "file"])
def remote(request, tmp_path):
    url = f"memory://{uuid.uuid4()}" if request.param == "memory" else str(tmp_path / "bucket")
    store = RemoteStore(url, 2, tmp_path, lambda message: store.warnings.append(message))
    store.warnings = []
    store.claim({"seed": 0})
    return store


def save_parts(store, step, count, indices=None, history="a"):
    for index in range(count) if indices is None else indices:
        store.part = history, index, count
        place = save(store, part_of(snapshot(step), index, count))
    return place


def test_a_step_counts_only_when_all_its_parts_are_there(remote):
    for step, count in ((1, 1), (2, 4), (3, 3)):
        save_parts(remote, step, count)
    save_parts(remote, 4, 2, [0])
    save_parts(remote, 4, 2, [1], history="b")
    assert sorted(step for step, _, _ in remote._complete_checkpoints()) == [2, 3]
    torch.testing.assert_close(remote.latest().tensors, snapshot(3).tensors, rtol=0, atol=0)
    assert remote.latest(after_step=3) is None


def test_a_damaged_part_gives_way_to_the_step_before(remote):
    save_parts(remote, 1, 2)
    remote._fs.pipe_file(f"{save_parts(remote, 2, 2)}/weights.safetensors", b"rubbish")
    assert remote.latest().step == 1 and "Step 2" in remote.warnings[0]


def test_a_step_that_is_pruned_while_it_is_read_gives_way_to_a_newer_one(remote):
    save_parts(remote, 1, 2)
    download = remote._download

    def overtaken(folder):
        remote._download = download
        for step in (2, 3):
            save_parts(remote, step, 1)
        return download(folder)

    remote._download = overtaken
    assert remote.latest().step == 3 and not remote.warnings


def test_a_run_stops_writing_to_a_store_that_another_has_taken(remote, tmp_path):
    other = RemoteStore(remote.url, 2, tmp_path, pytest.fail)
    other.claim({"seed": 1})
    with pytest.raises(UserError, match="different run has taken"):
        save_parts(remote, 1, 1)
    save_parts(other, 1, 1)
    with pytest.raises(UserError, match="of a different run"):
        remote.claim({"seed": 0})
    remote._fs.pipe_file(f"{remote._root}/store.json", b"")
    with pytest.raises(UserError, match="of an unknown run"):
        other.claim({"seed": 1})


def test_one_path_on_two_machines_is_two_stores(tmp_path):
    def claimed_id():
        store = RemoteStore(str(tmp_path / "bucket"), 2, tmp_path, pytest.fail)
        store.claim({"seed": 0})
        return store.id

    first, beside = claimed_id(), claimed_id()
    (tmp_path / "bucket").rename(tmp_path / "elsewhere")
    assert first == beside != claimed_id()


def test_a_damaged_step_does_not_push_out_a_whole_one(tmp_path):
    store = FolderStore(tmp_path, 2, lambda _: None)
    for step in (1, 2):
        save(store, snapshot(step))
    (store.path(2) / "weights.safetensors").unlink()
    assert store.latest().step == 1
    save(store, snapshot(3))
    assert store.steps() == [1, 3]
