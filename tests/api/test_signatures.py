"""Editors, `inspect.signature` and `help` show every option."""

import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import atoll
from atoll.config.scopes import option_names

FUNCTIONS = [name for name in atoll.__all__ if name.islower()]


def test_the_stub_is_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/api_stub.py"))
    assert script["STUB"].read_text() == script["stub"](), "Run `make docs`."
    compile(script["stub"](), "public.pyi", "exec")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_signature_has_the_options_of_its_config_with_their_defaults(name):
    function = getattr(atoll, name)
    first, *keywords = inspect.signature(function).parameters.values()
    config_class = getattr(atoll, first.annotation.split()[0])
    options = {each.name: each.default for each in keywords if each.name not in ("on_step", "on_eval")}
    assert options.keys() == set(option_names(config_class)) - {"json", first.name}
    for option, default in options.items():
        assert default is ... or default == getattr(config_class, option)
        assert f"\n    {option}: " in function.__doc__


def test_looking_at_the_functions_imports_no_torch():
    program = "import atoll, sys; atoll.train.__doc__; atoll.Server; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
