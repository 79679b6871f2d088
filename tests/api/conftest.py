import pytest
from families import save_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def rows():
    return [{"prompt": f"Say {number}", "completion": "ab" * number} for number in range(1, 10)]


@pytest.fixture
def recipe(model, rows, tmp_path):
    options = {"steps": 8, "batch": 4, "lr": 0.01, "dtype": "float32", "threads": 1}
    return {"model": model, "data": rows, "out": tmp_path / "run", **options}
