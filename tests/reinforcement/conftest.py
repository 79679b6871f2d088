import pytest
from families import save_model
from processes import Process, as_flags, free_address
from quantized_runs import twins  # noqa: F401
from rollouts import REWARDS, write_rows

import atoll
from atoll.reinforcement.source import RolloutSource


@pytest.fixture(scope="session")
def rewards(tmp_path_factory):
    path = tmp_path_factory.mktemp("rewards") / "reward.py"
    path.write_text(REWARDS)
    return path


@pytest.fixture(scope="session")
def recipe(tmp_path_factory, rewards):
    folder = tmp_path_factory.mktemp("task")
    rows = [{"prompt": f"Say {n} " + "and more " * (n % 5), "bonus": n} for n in range(24)]
    files = {"model": save_model(folder / "model"), "data": write_rows(folder / "prompts.jsonl", rows)}
    options = {"steps": 4, "batch": 3, "group_size": 4, "max_tokens": 12, "dtype": "float32", "threads": 1}
    return files | options | {"reward": f"{rewards}:varied", "optimizer": "sgd", "lr": 0.1}


@pytest.fixture
def rl(recipe, tmp_path):
    """Runs in this process, and returns the run's folder."""

    def rl(out="run", **options):
        atoll.rl(**{key: value for key, value in (recipe | options).items() if value is not None}, out=tmp_path / out)
        return tmp_path / out

    return rl


@pytest.fixture
def trained_on(monkeypatch):
    """The groups of each step of the runs in this process."""
    steps = []
    commit = RolloutSource.commit

    def record(source, step):
        steps.append(source._own_groups)
        commit(source, step)

    monkeypatch.setattr(RolloutSource, "commit", record)
    return steps


@pytest.fixture
def start(recipe, tmp_path):
    """Starts `atoll rl` in a new process: with the recipe, unless it joins."""
    started = []

    def start(prepare=(), environment=None, **options):
        flags = as_flags(({"threads": 1} if "join" in options else recipe | {"out": tmp_path / "run"}) | options)
        started.append(Process(["rl", *flags], tmp_path / f"log{len(started)}", prepare, environment))
        return started[-1]

    yield start
    for one in started:
        one.process.kill()
        one.process.join()


@pytest.fixture
def start_with_workers(start):
    """A trainer, and a worker for each of the `cues`, named w0, w1 and so on."""

    def start_with_workers(*cues, prepare=(), own=None, **options):
        address = free_address()
        trainer = start(prepare, listen=address, min_islands=1 + len(cues), **options)
        return trainer, *(start(cue, join=address, name=f"w{n}", **own or {}) for n, cue in enumerate(cues))

    return start_with_workers
