"""The secret that the machines of a run share: `ATOLL_TOKEN`, or one that the listener generates."""

import functools
import hashlib
import os
import secrets
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from atoll.core.errors import UserError
from atoll.core.files import cache_dir
from atoll.net import address as addresses

MIN_LENGTH = 16
"""Whoever poses as a listener can test guesses against a caller's proof, so a word is not enough."""


def given_token() -> str | None:
    """The value of `ATOLL_TOKEN`, if it is set."""
    token = os.environ.get("ATOLL_TOKEN")
    if token and len(token) < MIN_LENGTH:
        raise UserError(
            f"ATOLL_TOKEN is too short to be a secret: it needs at least {MIN_LENGTH} characters. "
            "Make one with `openssl rand -hex 32`, or unset it, and --listen generates one."
        )
    return token or None


@functools.lru_cache(maxsize=8)
def stretched(token: str) -> str:
    """A key from which each guess of the token costs 32 MB and a run of scrypt.

    All that a relay or the local network gets to see is derived from this, and not from the token.
    """
    secret = token.encode(errors="surrogateescape")
    return hashlib.scrypt(secret, salt=b"atoll meeting", n=1 << 15, r=8, p=1, maxmem=1 << 26, dklen=32).hex()


def generated_secret(scope: str, port: int) -> tuple[str, Path]:
    """A secret for a listener, and the file that keeps it, which only its owner can read.

    One `scope`, such as a run's folder, always gets the same secret, so its join command survives a restart.
    """
    folder = cache_dir("secrets")
    scope_hash = hashlib.sha256(os.fsencode(scope)).hexdigest()[:MIN_LENGTH]
    path = folder / scope_hash
    secret = _read_private(path) or secrets.token_hex(24)
    try:
        _write_private(path, secret)
        # Only the file's name, so that the secret has no copy that would outlive that file.
        _write_private(folder / f"port-{port}", path.name)
    except OSError as error:
        raise UserError(f"Cannot keep a token in {folder}: {error.strerror}. Set ATOLL_TOKEN or ATOLL_CACHE.") from None
    return secret, path


def kept_token(port: int) -> str | None:
    """The secret that this user's latest listener on that port generated. A joiner with no token tries it."""
    folder = cache_dir("secrets")
    name = _read_private(folder / f"port-{port}")
    return _read_private(folder / name) if name else None


def keep_for_port(token: str, port: int) -> None:
    """If this user's listener generated the token, let local joiners find it at another island's port too."""
    with suppress(OSError, UserError):
        folder = cache_dir("secrets")
        for path in folder.glob("[0-9a-f]*"):
            if _read_private(path) == token:
                _write_private(folder / f"port-{port}", path.name)


def listener_token(verb: str, scope: str, listener_address: str, relay: str | None = None) -> tuple[str, str]:
    """The token of a `--listen` port, and the lines that tell the user how to join.

    The lines may hold the token, so they are for the terminal and never for a run's files.
    """
    if token := given_token():
        command = join_command(verb, listener_address, None, relay)
        return token, f"To join from a machine with the same ATOLL_TOKEN:\n  {command}"
    port = addresses.split(listener_address, "--listen")[1]
    token, path = generated_secret(f"{verb} {scope}", port)
    command = join_command(verb, listener_address, token, relay)
    return token, f"Generated a token, which is kept in {path}. To join:\n  {command}"


def join_command(verb: str, listener_address: str, generated_token: str | None, relay: str | None = None) -> str:
    """A command to paste on another machine. A token that the user has set is not printed."""
    option = "--relay" if relay else "--join"
    address = relay or addresses.for_other_machines(listener_address)
    if address.startswith("["):
        address = f"'{address}'"  # A shell would read the brackets as a pattern.
    command = f"atoll {verb} {option} {address}"
    return f"ATOLL_TOKEN={generated_token} {command}" if generated_token else command


def _write_private(path: Path, line: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".", delete=False) as file:
        file.write(f"{line}\n")
    Path(file.name).replace(path)


def _read_private(path: Path) -> str | None:
    """A file that another user could have planted or read does not count, and nor does one that was cut short."""
    with suppress(OSError, ValueError):
        if _is_private(path):
            line = path.read_text().strip()
            return line if len(line) >= MIN_LENGTH else None
    return None


def _is_private(path: Path) -> bool:
    if sys.platform == "win32":
        # A file's mode says nothing there. What lies in a user's profile folder inherits its access rules.
        return path.resolve().is_relative_to(Path.home().resolve())
    status = path.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
