"""What was rewritten for other systems still does on Linux what it did."""

import fcntl
import os
import sys
from contextlib import ExitStack
from datetime import date

import pytest
from jinja2 import Template

from atoll.chat.template import fixed_clock
from atoll.core.locks import is_locked, locked_file, locked_folder


@pytest.mark.parametrize("name", [".", "file"])
def test_locks_and_the_plain_flocks_of_earlier_releases_exclude_each_other(tmp_path, name):
    (tmp_path / "file").write_text("kept")
    path = tmp_path / name
    with ExitStack() as stack:
        file = stack.enter_context((tmp_path / "file").open("a"))
        earlier = os.open(path, os.O_RDONLY)
        stack.callback(os.close, earlier)

        def lock():
            return locked_folder(path) if path.is_dir() else locked_file(file)

        fcntl.flock(earlier, fcntl.LOCK_EX)
        assert is_locked(path)
        with pytest.raises(BlockingIOError), lock():
            pass
        fcntl.flock(earlier, fcntl.LOCK_UN)
        assert not is_locked(path)
        with lock(), pytest.raises(BlockingIOError):
            file.close()
            fcntl.flock(earlier, fcntl.LOCK_SH | fcntl.LOCK_NB)
        assert not is_locked(path)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"file": "kept"}


class _WindowsDate(date):
    def strftime(self, format):
        if not format[1].isalpha():
            raise ValueError("Invalid format string")
        return super().strftime(format)


@pytest.mark.skipif(sys.platform != "linux", reason="It compares with glibc's strftime.")
@pytest.mark.parametrize("day", [(2005, 1, 2), (2026, 3, 9), (2031, 12, 28)])
def test_a_templates_date_is_glibcs_also_where_strftime_takes_no_flags(day):
    directives = [f"%{flag}{letter}" for flag in ("", *"-_^0") for letter in "aAbBcCdDeFGhHIjmMpRSTuUVwWxXyYzZ"]
    template = Template(fixed_clock(_WindowsDate(*day)) + "{{ strftime_now(format) }}")
    printed = template.render(format="|".join(directives)).lstrip("\n").split("|")
    assert dict(zip(directives, printed, strict=True)) == {each: date(*day).strftime(each) for each in directives}
