"""URLs in options. Options reach the run's folder, joiners and trackers, so they must hold no secret."""

import re

from atoll.core.errors import UserError

OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oss")
"""The schemes whose paths start with a bucket."""

_SECRETS = (
    # A password may hold a slash, as AWS's secret keys do. Digits up to a slash are a port.
    (re.compile(r"(?<=://)[^/@\s:]*:(?!\d+/)[^@\s]*@"), "a password"),
    # Other schemes name an account or a container there, but HTTP often takes a token as the user.
    (re.compile(r"(?:(?<=http://)|(?<=https://))[^/@\s]+@", re.IGNORECASE), "a user name or token"),
)
_PARAMETERS = re.compile(r"(://[^\s?#;&]*)(?:\?\S+|[#;&]\S*=\S*)")
_URL = re.compile(r"[a-z][a-z0-9+:]*://", re.IGNORECASE)
_MISTYPED = re.compile(rf"([a-z][a-z0-9+]+):/(?!/)|({'|'.join(OBJECT_STORES)})(?::(?!//)|//)", re.IGNORECASE)


def refuse_secret(flag: str, value: str) -> None:
    """Refuse a URL that holds credentials. The error does not repeat the value."""
    for pattern, what in (*_SECRETS, (_PARAMETERS, "URL parameters, such as a signature")):
        if pattern.search(value):
            raise UserError(
                f"{flag} holds {what}, which would reach the run's files and logs. Leave that out, and put "
                "credentials in the back end's own settings, such as its environment variables."
            )


def refuse_mistyped(flag: str, value: str) -> None:
    """`s3:/bucket` is also a relative path, which would quietly keep on this machine what was meant to outlast it."""
    match = _MISTYPED.match(value.lstrip())
    if not match:
        return
    scheme = (match[1] or match[2]).lower()
    if scheme not in ("file", "local"):
        raise UserError(
            f"{flag} looks like a mistyped URL. A URL starts with {scheme}://, and in Python it must be a str, "
            "because a Path drops one slash. For a folder of that name, start with ./"
        )


def refuse_url(flag: str, value: str | None) -> None:
    """For an output that can only be local. As a path, `s3://bucket` would make a folder named `s3:`."""
    text = (value or "").lstrip()
    if _URL.match(text) or _MISTYPED.match(text):
        raise UserError(
            f"{flag} looks like a URL, but atoll writes it on this machine. Give a path, and copy the result from "
            "there. For a folder of that name, start with ./"
        )


def redact(text: str) -> str:
    """`text` without the credentials and parameters of the URLs in it."""
    for pattern, _ in _SECRETS:
        text = pattern.sub("***@", text)
    return _PARAMETERS.sub(r"\1?***", text)
