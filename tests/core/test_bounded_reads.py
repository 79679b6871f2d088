"""A wrong path, such as a model's weights, is refused without being read into memory."""

import tracemalloc

import pytest

from atoll.config.options import read_toml
from atoll.core.errors import UserError
from atoll.methods.delay_profile import read_profile
from atoll.planning.hardware.file import read_hardware
from atoll.planning.hardware.probed import read_probe

READERS = {
    "options": (read_toml, "longer than 1,000,000 characters"),
    "hardware": (lambda path: read_hardware(path, "float32"), "larger than 1 MB"),
    "probe": (lambda path: read_probe(path, "float32"), "longer than 64,000,000 characters"),
    "delay profile": (read_profile, "fewer than 10 steps"),
}


@pytest.mark.parametrize("name", READERS)
def test_a_huge_file_of_one_line_is_refused_in_little_memory(tmp_path, name):
    read, message = READERS[name]
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(400_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            read(tmp_path / "huge")
        assert tracemalloc.get_traced_memory()[1] < 200_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("part", [".a", ' . "a.b"', ".'a'"])
def test_a_toml_key_of_thousands_of_parts_is_refused(tmp_path, part):
    (tmp_path / "a.toml").write_text("a" + part * 5000 + " = 1")
    with pytest.raises(UserError, match="a key has more than 100 parts"):
        read_toml(tmp_path / "a.toml")


def test_toml_values_may_hold_many_dots(tmp_path):
    (tmp_path / "a.toml").write_text(f'lr = {[0.5] * 500}\nsystem = "{"Be brief. " * 500}"')
    assert read_toml(tmp_path / "a.toml") == {"lr": [0.5] * 500, "system": "Be brief. " * 500}
