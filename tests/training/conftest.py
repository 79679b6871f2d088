import json
import random

import pytest
from alike import CHANGES, STEPS
from families import assert_same_weights, save_model
from processes import Process, as_flags, free_address
from quantized_runs import expanded_run, twins  # noqa: F401
from results import assert_matches

import atoll
from atoll.cli import run


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A Llama with tied embeddings."""
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Nine rows, whose answers have from 1 to 200 tokens."""
    path, draw = tmp_path_factory.mktemp("data") / "chats.jsonl", random.Random(0)
    lengths = (1, 200, 3, 40, 17, 90, 8, 25, 60)
    rows = [{"prompt": f"Say {n}", "completion": "".join(draw.choices("abc", k=n))} for n in lengths]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def recipe(model, chats):
    return {"model": model, "data": chats, "steps": 8, "batch": 4, "lr": 0.01, "dtype": "float32", "threads": 1}


@pytest.fixture
def train(recipe, tmp_path):
    """Trains in this process, and returns the run's folder."""

    def train(out="run", **options):
        atoll.train(**{**recipe, "out": tmp_path / out, **options})
        return tmp_path / out

    return train


@pytest.fixture
def command(capsys):
    """Runs the command in this process. Returns its standard output, or the errors if it is to fail."""

    def command(*arguments, code=0, **options):
        capsys.readouterr()
        assert run([*map(str, arguments), *as_flags(options)]) == code, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return command


@pytest.fixture
def start(recipe, tmp_path):
    """Starts `atoll train` in a new process: with the recipe, unless it joins."""
    started = []

    def start(out="run", prepare=(), environment=None, **options):
        flags = as_flags({**({"threads": 1} if "join" in options else recipe), "out": tmp_path / out, **options})
        started.append(Process(["train", *flags], tmp_path / f"log{len(started)}", prepare, environment))
        started[-1].again = lambda: start(out, (), environment, **options)
        return started[-1]

    yield start
    for one in started:
        one.process.kill()
        one.process.join()


@pytest.fixture
def fleet(start):
    """Starts islands with the folders NAME0, NAME1 and so on. `cues` maps an island's index to its preparation."""

    def fleet(count, name="island", cues=None, **options):
        address, cues = free_address(), cues or {}
        first = start(f"{name}0", cues.get(0, ()), listen=address, name="i0", **{"min_islands": count} | options)
        first.address = address
        own = {key: options[key] for key in ("micro_tokens", "store", "compile", "kernels") if key in options}
        return [
            first,
            *(start(f"{name}{i}", cues.get(i, ()), join=address, name=f"i{i}", **own) for i in range(1, count)),
        ]

    return fleet


@pytest.fixture(scope="session")
def reference(recipe, tmp_path_factory):
    """The model's folder and one process's run."""
    known = {}

    def reference(family, blocks, changes, **options):
        if (key := str((family, blocks, changes, options))) not in known:
            folder = tmp_path_factory.mktemp(family)
            depth = {"num_hidden_layers": blocks} if blocks != 2 else {}
            model = save_model(folder / "start", family, **depth, **CHANGES.get(family, {}) | changes)
            atoll.train(**{**recipe, **STEPS, "model": model, "out": folder / "run", **options})
            known[key] = model, folder / "run"
        return known[key]

    return reference


@pytest.fixture
def compare(reference, start, tmp_path):
    def compare(family, layout, blocks=2, shared=None, changes=None, **options):
        model, alone = reference(family, blocks, changes or {}, **shared or {})
        start(**{**STEPS, "model": model, "layout": layout, **(shared or {}), **options}).wait()
        assert_matches(tmp_path / "run", alone)
        assert_same_weights(tmp_path / "run", alone, 2e-5)
        return tmp_path / "run"

    return compare
