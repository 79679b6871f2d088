"""`--memory` as the system counts it: the peak resident memory of real processes, from loading to export."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
from families import save_model
from processes import column, events, free_address
from resident import in_container, needs_proc, note_peak
from results import wait

from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core import containers
from atoll.core.errors import UserError

SHAPES = {
    "llama": {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16, "vocab_size": 20_000},
    "gpt2": {"n_embd": 512, "n_layer": 16, "vocab_size": 20_000},
}
"""About 250 MB of weights."""
SHORT = {"steps": 2, "batch": 2, "seq_len": 64, "lr": 1e-4, "holdout": 1, "checkpoint_every": 1}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_model(tmp_path_factory.mktemp(family), family, **shape) for family, shape in SHAPES.items()}


def smallest_ceiling(start, **options):
    errors = start("refused", memory="50MB", **options).wait(2).errors
    return int(re.search(r"The smallest that works is --memory (\d+)MB", errors)[1])


@needs_proc
@pytest.mark.parametrize(
    "family, options", [("llama", {}), ("llama", {"optimizer": "zo"}), ("gpt2", {"lora": 4})], ids=str
)
def test_the_smallest_ceiling_that_a_refusal_names_holds(family, options, models, start, tmp_path):
    options = SHORT | options | {"model": models[family]}
    ceiling = smallest_ceiling(start, **options)
    peaks = {name: tmp_path / f"{name}.peak" for name in ("run", "whole")}
    memory = {"run": f"{ceiling}MB", "whole": None}
    wait([start(name, [partial(note_peak, path)], memory=memory[name], **options) for name, path in peaks.items()])
    held, whole = (int(path.read_text()) for path in peaks.values())
    assert held < ceiling * 1e6 and held < whole - 100e6
    for key in ("loss", "eval_loss"):
        assert column(tmp_path / "run", key) == pytest.approx(column(tmp_path / "whole", key), rel=1e-4)
    assert f"To fit --memory {ceiling}MB" in events(tmp_path / "run", "loaded")[0]["message"]


@needs_proc
@pytest.mark.parametrize(
    "shape, options",
    [
        ({"vocab_size": 150_000}, {"steps": 1}),
        ({"vocab_size": 40_000}, {"sync": "diloco", "sync_every": 1, "steps": 4}),
        ({"vocab_size": 20_000}, {"sync": "diloco", "sync_every": 1, "steps": 4, "snapshot_every": 1}),
    ],
    ids=["exact", "diloco", "parity"],
)
def test_islands_exchange_under_the_ceiling(shape, options, start, fleet, tmp_path):
    """The embedding is most of this model."""
    options = options | {"model": save_model(tmp_path / "model", hidden_size=512, **shape), "batch": 2, "seq_len": 32}
    ceiling = smallest_ceiling(start, listen=free_address(), **options)
    wait(fleet(2, cues={0: [partial(note_peak, tmp_path / "peak")]}, memory=f"{ceiling}MB", **options))
    assert int((tmp_path / "peak").read_text()) < ceiling * 1e6


@needs_proc
def test_a_resume_long_rows_to_evaluate_and_a_sample_stay_under_it(start, tmp_path):
    (long := tmp_path / "long.jsonl").write_text(json.dumps({"prompt": "a" * 1500, "completion": "b"}))
    options = {"model": save_model(tmp_path / "model", hidden_size=512, vocab_size=150_000), "eval_data": long}
    options |= {"batch": 1, "schedule": "constant", "warmup": 0, "optimizer": "sgd", "lr": 1e-4}
    assert re.search(r"sequences of up to 1,5\d\d tokens", start("refused", memory="50MB", **options).wait(2).errors)
    ceiling = smallest_ceiling(start, **options)
    for own in ({"steps": 1}, {"steps": 2, "sample": "Say"}):
        start("run", [partial(note_peak, tmp_path / "peak")], memory=f"{ceiling}MB", **options | own).wait()
        assert int((tmp_path / "peak").read_text()) < ceiling * 1e6
    assert events(tmp_path / "run", "resumed")


def test_without_a_flag_it_fits_the_container(models, start, tmp_path):
    options = SHORT | {"model": models["llama"], "steps": 1}
    assert "Too little memory is free" in start("none", [partial(in_container, 10**7)], **options).wait(2).errors
    start("run", [partial(in_container, 400 * 10**6)], **options).wait()
    message = events(tmp_path / "run", "loaded")[0]["message"]
    assert "layer-wise offloading" in message and "To fit the memory that is free" in message


@pytest.mark.parametrize(
    "own, files, rooms",
    [
        ("0::/a/b", {"a/b": ("max", "anon 10"), "a": (900, "anon 100\nfile 700")}, [800]),
        ("0::/hidden/group", {"": (500, "anon 20")}, [480]),
        ("5:cpu:/job\n4:memory:/job", {"memory/job": (700, "total_cache 600\ntotal_rss 50")}, [650]),
        ("0::/", {}, []),
    ],
    ids=["parent", "namespace", "v1", "none"],
)
def test_a_containers_room_is_its_limit_less_what_cannot_be_dropped(own, files, rooms, tmp_path):
    (tmp_path / "own").write_text(own + "\n")
    for group, (limit, counts) in files.items():
        (folder := Path(tmp_path, "root", group)).mkdir(parents=True, exist_ok=True)
        (folder / ("memory.limit_in_bytes" if "memory" in group else "memory.max")).write_text(f"{limit}\n")
        (folder / "memory.stat").write_text(counts + "\n")
    assert list(containers.rooms(tmp_path / "own", tmp_path / "root")) == rooms


@pytest.mark.parametrize("text, size", [("1200MB", 12e8), ("1.5 gb", 15e8), ("2G", 2e9), ("1Gi", 2**30)])
def test_sizes(text, size, recipe):
    assert make(TrainConfig, recipe | {"memory": text}).memory_bytes == size


@pytest.mark.parametrize("text", ["0", "-1GB", "much", "1,5GB", "nan", "1e400MB", "4Gbit"])
def test_what_is_no_size_is_refused(text, recipe):
    with pytest.raises(UserError, match="--memory"):
        make(TrainConfig, recipe | {"memory": text})


def test_a_dry_run_refuses_a_layout_as_training_would(command, recipe):
    errors = command("data", code=2, layout="fsdp=2", memory="50MB", **recipe)
    assert "for the shards of --layout fsdp=2" in errors and "The smallest that works" in errors
