"""Everything that a resume reads from a run's folder or a store.

An input's first byte picks a file, and the rest is its content. Checksums would stop nearly every mutation at the
door, so most choices renew them. What is read is then restored into a real island.
"""

import atexit
import functools
import json
import random
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec
import torch
from fuzz import mutations

from atoll.checkpoint import format
from atoll.checkpoint.best import best_of, read_scores
from atoll.checkpoint.remote import RemoteStore
from atoll.codecs.dense import DENSE
from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.core.progress import ProgressDisplay
from atoll.methods.zeroth_order.replay import logged_steps
from atoll.models.loading.presets import byte_tokenizer
from atoll.sync.presets import KINDS
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.build import build_learner
from atoll.training.elastic.bootstrap import FleetRecord
from atoll.training.job import prepare_job
from atoll.training.parts import training_parts
from atoll.training.state import TrainState
from atoll.training.telemetry.logger import RunLogger, read_lines

STORED = Path(__file__).parents[1] / "training" / "stored"
_CHECKPOINT = "checkpoints/step-00000004"
_PARTS = sorted(str(path.relative_to(STORED / "store-1")) for path in STORED.glob("store-1/step-*/*"))


@functools.cache
def _scratch():
    """A copy of the stored runs, in which one file at a time is replaced."""
    root = Path(tempfile.mkdtemp(prefix="atoll-fuzz-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    shutil.copytree(STORED, root, dirs_exist_ok=True)
    return root


@functools.cache
def _island():
    root = _scratch()
    byte_tokenizer().save_pretrained(root / "model")
    (root / "data.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 4)
    options = {"model": root / "model", "data": root / "data.jsonl", "steps": 8, "batch": 4, "dtype": "float32"}
    job = prepare_job(make(TrainConfig, options))
    folder = RunDirectory(root / "resumed")
    folder.path.mkdir()
    logger = RunLogger(ProgressDisplay(quiet=True))
    logger.open(folder, [])
    learner, sizing, _ = build_learner(job, torch.device("cpu"), folder.path)
    return TrainState(job, folder, logger, torch.device("cpu"), learner, sizing)


def _resume_from(snapshot):
    if snapshot is None:
        return
    island = _island()
    training_parts(island.job.config).replay(island).restore(snapshot)
    # What was accepted must be fit for use, and for the next checkpoint.
    assert island.totals.goodput <= 1 and island.claim <= island.job.steps
    format.manifest(island.snapshot(), {})


def _read_checkpoint(folder):
    _resume_from(format.read(folder / _CHECKPOINT))


def _read_store(folder):
    store = RemoteStore(str(folder), 2, _scratch(), lambda _: None)
    store.claim(json.loads((STORED / "store-1/store.json").read_text())["identity"])
    assert isinstance(store.id, int)
    _resume_from(store.latest())


def _read_record(folder):
    with RunDirectory(folder).claim(RunDirectory(STORED / folder.name).identity()):
        pass


def _read_config(folder):
    RunDirectory(folder).read_config()


def _read_memo(folder):
    FleetRecord.read(RunDirectory(folder))


def _read_metrics(folder):
    scores = read_scores(folder / "metrics.jsonl")
    best_of(scores, scores)
    logged_steps(read_lines(folder / "metrics.jsonl"), 0, 8, 1)
    _island().logger.rewind(8, (folder / "metrics.jsonl").read_bytes())


def _renew_checksums(folder):
    path = folder / format.MANIFEST
    with suppress(ValueError, RecursionError):
        manifest = msgspec.json.decode(path.read_bytes(), type=format._Manifest)
        for group in manifest.xxh3:
            if (file := folder / f"{group}.safetensors").exists():
                manifest.xxh3[group] = format.new_checksum(file.read_bytes()).hexdigest()
        path.write_bytes(msgspec.json.encode(manifest.sealed()))


# The stored run, its file, how it is read, and whether the checksums are renewed.
_FILES = [
    ("checkpoint-1", f"{_CHECKPOINT}/checkpoint.json", _read_checkpoint, False),
    ("checkpoint-2", f"{_CHECKPOINT}/checkpoint.json", _read_checkpoint, False),
    ("checkpoint-2", f"{_CHECKPOINT}/checkpoint.json", _read_checkpoint, True),
    ("checkpoint-2", f"{_CHECKPOINT}/weights.safetensors", _read_checkpoint, True),
    ("checkpoint-2", f"{_CHECKPOINT}/optimizer.safetensors", _read_checkpoint, True),
    ("checkpoint-2", f"{_CHECKPOINT}/sync.safetensors", _read_checkpoint, True),
    ("store-1", f"{_PARTS[0]}/checkpoint.json", _read_store, True),
    ("store-1", f"{_PARTS[0]}/log.safetensors", _read_store, True),
    ("store-1", f"{_PARTS[1]}/checkpoint.json", _read_store, True),
    ("store-1", f"{_PARTS[1]}/weights.safetensors", _read_store, True),
    ("store-1", "store.json", _read_store, False),
    ("checkpoint-2", "run.json", _read_record, False),
    ("checkpoint-2", "config.toml", _read_config, False),
    ("checkpoint-2", "fleet.json", _read_memo, False),
    ("slopes-1", "metrics.jsonl", _read_metrics, False),
    ("sweep-2", "metrics.jsonl", _read_metrics, False),
]


def seeds():
    return [bytes([index]) + (STORED / run / name).read_bytes() for index, (run, name, _, _) in enumerate(_FILES)]


def read(data):
    """Raises `UserError` if the input is refused."""
    run, name, reader, renew = _FILES[data[0] % len(_FILES)]
    path = _scratch() / run / name
    changed = [path, path.with_name(format.MANIFEST)] if renew else [path]
    path.unlink()  # Tensors of an earlier input may still map the file.
    path.write_bytes(data[1:])
    try:
        if renew:
            _renew_checksums(path.parent)
        reader(_scratch() / run)
    finally:
        for file in changed:
            file.unlink()
            shutil.copyfile(STORED / file.relative_to(_scratch()), file)


def run(data):
    if data:
        with suppress(UserError):
            read(data)


_NUMBERS = [-1, 0, 1, 2, 3, 16, 4096, 2**31, 2**63 - 1, 2**64, 1e-300, 1e300, 0.5]
_WORDS = [*sorted(KINDS), *DENSE, "lowrank", "topk", "mask", "byte", "plain", "ef21", "econtrol"]
_ITEM_BYTES = {"U8": 1, "BOOL": 1, "F8_E4M3": 1, "F8_E8M0": 1, "U16": 2, "BF16": 2, "U32": 4, "I64": 8, "C64": 8}


def mutate(data, max_size, seed):
    """Bytes at random rarely stay valid JSON, so half of the changes are made to a parsed document."""
    rng = random.Random(seed)
    if data and rng.random() < 0.5:
        is_tensors = _FILES[data[0] % len(_FILES)][1].endswith(".safetensors")
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return (data[:1] + (_change_tensor if is_tensors else _change_json)(data[1:], rng))[:max_size]
    return mutations.mutate(data, data, rng)[:max_size]


def _change_json(text, rng):
    document = json.loads(text)
    place = document
    while True:
        key = rng.choice(list(place) if isinstance(place, dict) else range(len(place)))
        if not (isinstance(place[key], dict | list) and place[key]) or rng.random() < 0.1:
            break
        place = place[key]
    if rng.random() < 0.1:
        del place[key]
    else:
        place[key] = rng.choice(_WORDS if isinstance(place[key], str) else [*_NUMBERS, None, [], {}, [[0, 0]]])
    return json.dumps(document).encode()


def _change_tensor(content, rng):
    """One tensor gets another name, or another dtype and shape for the same bytes."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    name = rng.choice(list(header))
    start, stop = header[name]["data_offsets"]
    dtype = rng.choice(list(_ITEM_BYTES))
    count = (stop - start) // _ITEM_BYTES[dtype]
    match rng.choice(["name", "dtype", "shape", "empty"]):
        case "name":
            header[name + "x"] = header.pop(name)
        case "dtype":
            header[name] |= {
                "dtype": dtype,
                "shape": rng.choice([[count], [1, count], [count, 1], header[name]["shape"]]),
            }
        case "shape":
            header[name]["shape"] = rng.choice([header[name]["shape"][::-1], [1] * 100 + header[name]["shape"]])
        case "empty":
            shape = [0, rng.choice(_NUMBERS), rng.choice(_NUMBERS)]
            header["empty"] = {"dtype": dtype, "shape": rng.sample(shape, 3), "data_offsets": [0, 0]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[end:]
