import json
import os

import psutil
import pytest
import torch
from resident import MB, growth, needs_proc
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from atoll.checkpoint.base import Snapshot
from atoll.checkpoint.capture import AsyncCapture
from atoll.checkpoint.remote import RemoteStore
from atoll.checkpoint.slices import part_of
from atoll.core import mapped
from atoll.core.tensor_file import open_tensors


@needs_proc
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[None, :, 5:900]])
def test_a_copy_between_files_holds_neither(tmp_path, view):
    values = torch.randn(4096, 4096)
    save_file({"w": values}, tmp_path / "file")
    source = view(open_tensors(tmp_path / "file")["w"])
    target = mapped.scratch(source.numel(), torch.float64, tmp_path).view(source.shape)
    assert growth(lambda: mapped.copy(target, source)) < 24 * MB
    assert target._version and torch.equal(target, view(values).double())
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_release_loses_no_write(tmp_path):
    save_file({"a": torch.zeros(5000), "b": torch.zeros(5000)}, tmp_path / "file")
    opened = open_tensors(tmp_path / "file")
    for tensor in (torch.zeros(MB), mapped.scratch(MB, torch.float32, tmp_path), opened["a"]):
        tensor[7:].add_(1)
        for released in (tensor, tensor[100:], tensor[:0], opened["b"]):
            mapped.release(released)
        assert tensor.sum() == len(tensor) - 7
    assert not load_file(tmp_path / "file")["a"].any()


@needs_proc
def test_scratch_takes_disk_only_when_reserved_and_goes_with_its_last_view(tmp_path):
    before = psutil.Process().num_fds()
    view = mapped.scratch(64 * MB, torch.float32, tmp_path)[MB : 2 * MB]
    descriptor = mapped._mapping_of(view).descriptor
    assert os.fstat(descriptor).st_blocks == 0
    mapped.reserve(view)
    assert 4 * MB <= os.fstat(descriptor).st_blocks * 512 < 8 * MB
    del view
    assert psutil.Process().num_fds() <= before


def test_a_shelf_keeps_many_tensors_in_few_files(tmp_path):
    shelf, before = mapped.MmapAllocator(tmp_path), psutil.Process().num_fds()
    values = [torch.full((size, 3), size, dtype=(torch.int16, torch.float64)[size % 2]) for size in range(500)]
    kept = [shelf.put(tensor) for tensor in values]
    torch.testing.assert_close(kept, values, rtol=0, atol=0)
    assert psutil.Process().num_fds() - before < 50


def test_files_open_as_the_library_reads_them(tmp_path):
    odd = {"scalar": torch.tensor(3), "none": torch.zeros(0, 2), "rare": torch.ones(3, dtype=torch.uint16)}
    for tensors in ({}, {"none": torch.zeros(0)}, odd | {"half": torch.randn(3, 5).bfloat16()}):
        save_file(tensors, tmp_path / "file", {"format": "pt"})
        torch.testing.assert_close(open_tensors(tmp_path / "file"), tensors, rtol=0, atol=0)
    (tmp_path / "cut").write_bytes((tmp_path / "file").read_bytes()[:-1])
    with pytest.raises(SafetensorError):
        open_tensors(tmp_path / "cut")


@needs_proc
def test_a_checkpoint_in_parts_is_written_and_joined_without_holding_it(tmp_path):
    values = torch.randn(40, MB)
    whole = Snapshot(1, {}, {"weights": {"w": mapped.MmapAllocator(tmp_path).put(values)}})
    store, found = RemoteStore(str(tmp_path / "store"), 1, tmp_path, print), []

    def there_and_back():
        for index in range(2):
            store.part = "a", index, 2
            store.write(1, AsyncCapture(part_of(whole, index, 2)))
        found.append(store.latest())

    assert growth(there_and_back) < values.nbytes / 2
    assert torch.equal(found[0].tensors["weights"]["w"], values)


@needs_proc
def test_a_file_larger_than_the_machines_memory_opens(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    with (path := tmp_path / "sparse").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    assert open_tensors(path)["w"][-1] == 0
    path.unlink()
