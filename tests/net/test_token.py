"""The token: one that the user sets, or one that a listener generates."""

import shlex
import socket
import stat
from types import SimpleNamespace

import psutil
import pytest

from atoll.cli import run
from atoll.net.address import for_other_machines
from atoll.net.transport.token import generated_secret, join_command, kept_token, listener_token


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOLL_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("verb", ["train", "rl", "probe", "serve"])
def test_a_short_token_is_refused(verb, monkeypatch, capsys):
    monkeypatch.setenv("ATOLL_TOKEN", "a" * 15)
    assert run([verb, "--join", "127.0.0.1:1"]) == 2
    assert "at least 16 characters" in capsys.readouterr().err


def test_a_generated_token_is_private_and_stays_with_its_run():
    token, path = generated_secret("run a", 7700)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and path.read_text().strip() == token
    assert generated_secret("run a", 7701)[0] == token != generated_secret("run b", 7702)[0]
    assert kept_token(7700) == token and kept_token(770) is None


def test_deleting_the_file_gives_a_new_token_after_the_run_has_used_several_ports():
    token, _ = generated_secret("run", 7700)
    generated_secret("run", 7701)[1].unlink()
    assert kept_token(7700) is None
    assert generated_secret("run", 7701)[0] != token


def test_a_token_that_others_could_read_is_not_used_again():
    token, path = generated_secret("run", 7700)
    path.chmod(0o644)
    assert kept_token(7700) is None and generated_secret("run", 7700)[0] != token


def test_only_a_generated_token_is_printed(monkeypatch):
    token, text = listener_token("train", "run", "192.168.1.5:7700")
    assert text.splitlines()[-1].split() == [f"ATOLL_TOKEN={token}", "atoll", "train", "--join", "192.168.1.5:7700"]
    monkeypatch.setenv("ATOLL_TOKEN", "a secret for tests")
    token, text = listener_token("train", "run", "192.168.1.5:7700")
    assert token == "a secret for tests" and token not in text and "atoll train --join 192.168.1.5:7700" in text


def test_an_ipv6_address_is_quoted_for_the_shell():
    command = join_command("rl", "[fd00::1]:7700", None)
    assert "'[" in command and shlex.split(command)[-1] == "[fd00::1]:7700"


def test_every_interface_is_printed_as_the_lan_address(monkeypatch):
    listed = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "wg0": "10.8.0.2", "eth0": "10.0.0.9", "wlan0": "192.168.1.5"}
    entries = {name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in listed.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: entries)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"eth0": SimpleNamespace(isup=False)})
    assert for_other_machines("0.0.0.0:7700") == "192.168.1.5:7700"
    assert for_other_machines("10.8.0.2:7700") == "10.8.0.2:7700"
