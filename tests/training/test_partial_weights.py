"""Joiners of a pool fetch only the weights that they need. These islands use real sockets, and train nothing."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import msgspec
import pytest
import torch
from families import FAMILIES, save_model, tiny_model
from multimodal_models import MULTIMODAL, save_multimodal
from processes import free_address, until
from safetensors.torch import load_file, save_file

from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core.errors import PeerLost, UserError
from atoll.core.files import sha256
from atoll.core.progress import ProgressDisplay
from atoll.kernels.quantized.tensor import dequantized
from atoll.kernels.select import select_backend
from atoll.models.loading import source
from atoll.models.loading.block_types import stored_block_types
from atoll.models.loading.weights import is_tied, open_weights, resident_model
from atoll.models.meta_model import prepare_meta_model
from atoll.net.files import fetcher, pieces
from atoll.net.files.partial import partial_path
from atoll.net.membership.fleet import Fleet
from atoll.net.membership.join_service import JoinService
from atoll.net.membership.state_machine import new_id
from atoll.net.messages import Member
from atoll.net.transport.tls import TlsStream
from atoll.training.artifacts.base_weights import OpenBaseWeights, assemble_base
from atoll.training.elastic.create_run import create_run
from atoll.training.elastic.join import join
from atoll.training.elastic.partial_weights import BaseWeights
from atoll.training.memory.planner import weight_source_of
from atoll.training.task import TrainingTask
from atoll.training.telemetry.logger import RunLogger

SIZES = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 16}
PIECE_BYTES = 1 << 16


class Island:
    def __init__(self, bootstrap, stack, settings):
        self.bootstrap = bootstrap
        self.leave = stack.close
        self.folder = bootstrap.job.inputs.folder
        self.address = bootstrap.connections.address
        self.id = new_id()
        self.on_event = lambda *_, **__: None
        service = JoinService(settings, bootstrap.files(), 0.05, self.on_event)
        member = Member(self.id, bootstrap.name, new_id())
        self.fleet = Fleet(member, bootstrap.connections, service, 9, 60.0, self.on_event)
        bootstrap.connections.add_addresses(bootstrap.known_addresses)
        stack.enter_context(self.fleet.open(bootstrap.job.key, gather=False))
        self.weights = BaseWeights(bootstrap.job, self.fleet.dial_files, lambda *args, **_: self.on_event(*args))

    def fetch(self, names, *others, check=lambda: None):
        self.weights.fetch(names, self._ids(others), check)

    def complete(self, *others):
        self.weights.complete(self._ids(others), lambda: None)

    def _ids(self, others):
        until(lambda: all(other.id in self.fleet.statuses for other in others if other.is_running))
        return [other.id for other in others]

    @property
    def is_running(self):
        return not self.fleet._closed.is_set()

    def values(self):
        with open_weights(self.folder, self.bootstrap.folder.path) as weights:
            return {
                name: dequantized(each, torch.float32).clone() for name, each in weights.items() if not each.is_meta
            }


class Pool:
    def __init__(self, stack, folder, chats):
        self._stack = stack
        self._folder = folder
        self._chats = chats
        self._num_bytes = 0

    def create(self, model, **options):
        options = {"model": model, "data": self._chats, "listen": free_address(), "pool": True, **options}
        stack, logger, config = self._prepare("first", options)
        bootstrap = create_run(config, "", logger, stack, TrainingTask())
        # On another machine, the first one's path would lead nowhere.
        self.settings = msgspec.to_builtins(bootstrap.join_config)
        self.settings["config"]["model"] = str(self._folder / "elsewhere")
        return Island(bootstrap, stack, self.settings)

    def join(self, name, other, **options):
        stack, logger, config = self._prepare(name, {"join": other.address, **options})
        bootstrap = join(config, logger, stack, TrainingTask())
        bootstrap.on_loaded()
        return Island(bootstrap, stack, self.settings)

    def _prepare(self, name, options):
        stack = self._stack.enter_context(ExitStack())
        logger = RunLogger(ProgressDisplay(quiet=True))
        stack.callback(logger.close)
        options = {key: str(value) if hasattr(value, "exists") else value for key, value in options.items()}
        return stack, logger, make(TrainConfig, {"name": name, "out": str(self._folder / name), **options})

    def count(self, num_bytes):
        self._num_bytes += num_bytes

    def traffic(self):
        """The bytes that all islands have read from their connections since the last call."""
        num_bytes = self._num_bytes
        self._num_bytes = 0
        return num_bytes


@pytest.fixture
def pool(tmp_path, chats, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("ATOLL_TOKEN", "a secret for these tests")
    monkeypatch.setattr(pieces, "PIECE_BYTES", PIECE_BYTES)
    read_into = TlsStream.read_into

    def counted(stream, buffer, *args, **kwargs):
        read_into(stream, buffer, *args, **kwargs)
        pool.count(len(buffer))

    with ExitStack() as stack:
        pool = Pool(stack, tmp_path, chats)
        monkeypatch.setattr(TlsStream, "read_into", counted)
        yield pool


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("single"), **SIZES)


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("sharded"), **SIZES)
    (folder / "model.safetensors").unlink()
    tiny_model(**SIZES).save_pretrained(folder, max_shard_size="1MB")
    return folder


def block(values, *indices):
    return [name for name in values if any(f".{index}." in name for index in indices)]


def size_of(values, names):
    return sum(values[name].nbytes for name in names)


def assert_holds(island, names, expected):
    values = island.values()
    assert island.weights.has(names)
    assert set(names) <= set(values)
    assert all(torch.equal(values[name], expected[name]) for name in values)


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_a_joiner_receives_the_headers_and_then_only_the_tensors_that_it_names(pool, layout, request):
    model = request.getfixturevalue(layout)
    first = pool.create(model)
    expected = first.values()
    joiner = pool.join("joiner", first)
    assert pool.traffic() < size_of(expected, expected) / 30
    assert joiner.values() == {}
    assert is_tied(joiner.folder)
    with open_weights(joiner.folder, joiner.folder.parent) as weights:
        assert {name: each.shape for name, each in weights.items()} == {n: e.shape for n, e in expected.items()}

    names = block(expected, 2)
    assert joiner.weights.missing_bytes(names) == size_of(expected, names)
    joiner.fetch(names, first)
    assert pool.traffic() == pytest.approx(size_of(expected, names), rel=0.03)
    assert set(joiner.values()) == set(names)
    assert_holds(joiner, names, expected)
    assert not (joiner.weights.has(block(expected, 1, 2)) or joiner.weights.is_complete)

    joiner.complete(first)
    assert pool.traffic() == pytest.approx(size_of(expected, expected) - size_of(expected, names), rel=0.05)
    assert joiner.weights.is_complete
    assert list(map(sha256, source.weight_files(joiner.folder))) == list(map(sha256, source.weight_files(model)))
    assert not list(joiner.folder.glob(".incomplete*"))


@pytest.mark.parametrize("family", [*FAMILIES, *MULTIMODAL])
def test_each_weight_can_be_fetched_by_its_stock_name(pool, tmp_path, family):
    save = save_multimodal if family in MULTIMODAL else save_model
    save(tmp_path / "model", family)
    first = pool.create(tmp_path / "model")
    expected = first.values()
    joiner = pool.join("joiner", first)
    assert is_tied(joiner.folder) == is_tied(first.folder)
    joiner.fetch(block(expected, 1), first)
    assert_holds(joiner, block(expected, 1), expected)
    assert not joiner.weights.has(block(expected, 0))
    joiner.fetch(expected, first)
    assert_holds(joiner, expected, expected)


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_is_tied_as_on_the_first_machine(pool, tmp_path, differs):
    model = save_model(tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + differs
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    joiner = pool.join("joiner", pool.create(model))
    assert not joiner.weights.is_complete
    assert is_tied(joiner.folder) == (not differs)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_adapters_and_trained_token_rows_start_as_on_the_first_machine(pool, single, tmp_path, quantize):
    def adapter_values(island):
        job = island.bootstrap.job
        backend = select_backend(torch.device("cpu"), torch.float32)
        meta_model = prepare_meta_model(weight_source_of(job.inputs, job.config), backend, dropout=False)
        with meta_model.origin.values(meta_model.model, meta_model.adapters, tmp_path) as values:
            return {name: values[name].clone() for name, p in meta_model.model.named_parameters() if p.requires_grad}

    first = pool.create(single, lora=4, train_tokens="5,9", quantize=quantize)
    joiner = pool.join("joiner", first)
    assert not joiner.weights.is_complete
    torch.testing.assert_close(adapter_values(joiner), adapter_values(first), rtol=0, atol=0)


def test_a_quantized_base_is_fetched_in_part(pool, single):
    first = pool.create(single, lora=4, quantize="int8")
    expected = first.values()
    joiner = pool.join("joiner", first)
    assert stored_block_types(joiner.folder) == stored_block_types(first.folder) != {}
    pool.traffic()
    joiner.fetch(block(expected, 0), first)
    assert pool.traffic() < (first.folder / "quantized.safetensors").stat().st_size / 3
    assert_holds(joiner, block(expected, 0), expected)
    joiner.complete(first)
    assert joiner.bootstrap.job.key == first.bootstrap.job.key


def test_partial_islands_admit_a_joiner_and_serve_it_when_the_first_is_gone(pool, single):
    first = pool.create(single)
    expected = first.values()
    one = pool.join("one", first)
    two = pool.join("two", first)
    one.fetch(block(expected, 0, 1), first)
    two.fetch(block(expected, 1, 2), first)
    first.leave()
    late = pool.join("late", one)
    pool.traffic()
    names = block(expected, 0, 1, 2)
    late.fetch(names, first, one, two)
    assert pool.traffic() == pytest.approx(size_of(expected, names), rel=0.05)
    assert_holds(late, names, expected)
    with pytest.raises(PeerLost, match=r"No island in reach has 0\.8 MB"):
        late.fetch(block(expected, 3), first, one, two)
    assert not late.weights.has(block(expected, 3))


def test_a_transfer_that_is_interrupted_goes_on_after_a_restart(pool, single, monkeypatch):
    first = pool.create(single)
    expected = first.values()
    joiner = pool.join("joiner", first)
    names = block(expected, 0, 1)
    reports = []

    def interrupt(*event):
        reports.append(event)
        if len(reports) == 12:
            raise KeyError

    monkeypatch.setattr(fetcher, "PROGRESS_S", 0.0)
    joiner.on_event = interrupt
    with pytest.raises(KeyError):
        joiner.fetch(names, first)
    joiner.leave()
    joiner = pool.join("joiner", first)
    missing_bytes = joiner.weights.missing_bytes(names)
    assert 0 < missing_bytes < size_of(expected, names) - 4 * PIECE_BYTES
    pool.traffic()
    joiner.fetch(names, first)
    assert pool.traffic() == pytest.approx(missing_bytes, rel=0.03)
    assert_holds(joiner, names, expected)


def test_check_ends_the_wait_for_an_island_that_does_not_answer(pool, single):
    first = pool.create(single)
    joiner = pool.join("joiner", first)
    calls = []

    def check():
        calls.append(None)
        if len(calls) == 5:
            raise PeerLost("The generation is over.")

    silent = []
    first.fleet._join_service.serve = lambda connection, *_: silent.append(connection) or until(lambda: len(calls) >= 5)
    with pytest.raises(PeerLost, match=r"^The generation is over\.$"):
        joiner.fetch(["model.norm.weight"], first, check=check)
    assert len(calls) == 5


def damage(path):
    with path.open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"oops")


def test_a_damaged_piece_is_refused_and_taken_from_another_island(pool, single):
    first = pool.create(single)
    names = ["model.norm.weight"]
    damaged = pool.join("damaged", first)
    damaged.fetch(names, first)
    damage(partial_path(damaged.folder / "model.safetensors"))
    joiner = pool.join("joiner", first)
    with pytest.raises(PeerLost, match="wrong hash"):
        joiner.fetch(names, damaged)
    joiner.fetch(names, damaged, first)
    assert_holds(joiner, names, first.values())
    damaged.complete(first)
    assert sha256(damaged.folder / "model.safetensors") == sha256(single / "model.safetensors")


def test_a_lost_record_is_reported_and_joining_again_repairs_it(pool, single):
    first = pool.create(single)
    joiner = pool.join("joiner", first)
    next(joiner.folder.glob("*.pieces")).write_text("{")
    with pytest.raises(UserError, match="Join the run again"):
        joiner.values()
    joiner.leave()
    joiner = pool.join("joiner", first)
    joiner.complete(first)
    assert joiner.values().keys() == first.values().keys()


def test_whole_files_on_this_machine_are_used_with_no_transfer(pool, single, tmp_path):
    first = pool.create(single)
    pool.join("joiner", first).leave()
    pool.traffic()
    joiner = pool.join("joiner", first, model=shutil.copytree(single, tmp_path / "copy"))
    for island in (first, joiner):
        assert island.weights.is_complete
        assert island.weights.has(["model.norm.weight"])
        island.complete()
    assert pool.traffic() < (single / "model.safetensors").stat().st_size / 30
    assert not list(joiner.folder.glob(".incomplete*"))


def test_a_name_that_cannot_be_told_apart_fetches_everything(pool, single):
    first = pool.create(single)
    joiner = pool.join("joiner", first)
    joiner.fetch(["some.other.weight"], first)
    assert joiner.weights.is_complete


@pytest.mark.parametrize("options", [{"pool": False}, {"lora": 4, "dora": True}], ids=["no pool", "dora"])
def test_a_run_that_reads_all_weights_gets_whole_files(pool, single, options):
    joiner = pool.join("joiner", pool.create(single, **options))
    assert sha256(joiner.folder / "model.safetensors") == sha256(single / "model.safetensors")


@pytest.mark.parametrize("layout", ["single", "sharded"])
def test_nothing_takes_the_holes_for_weights(pool, layout, request, command, tmp_path):
    joiner = pool.join("joiner", pool.create(request.getfixturevalue(layout), lora=4))
    job = joiner.bootstrap.job
    message = "only the weights that this machine needed"
    assert message in command("generate", model=joiner.folder, prompts=job.config.data, code=2)
    assert message in command("train", model=joiner.folder, data=job.config.data, out=tmp_path / "next", code=2)
    with pytest.raises(UserError, match=message):
        resident_model(joiner.folder, torch.float32)
    with ExitStack() as stack, pytest.raises(UserError, match=message):
        assemble_base(joiner.bootstrap.folder, tmp_path, OpenBaseWeights(job, stack))
    with pytest.raises(UserError, match=message):
        replace(joiner.bootstrap, job=replace(job, config=replace(job.config, pool=False)))
    with pytest.raises(OSError):
        type(tiny_model()).from_pretrained(joiner.folder)
