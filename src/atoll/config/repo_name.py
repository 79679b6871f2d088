"""The value of `--push-to-hub`."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_PART = r"\w([\w.-]{0,94}\w)?"


def _as_repo_name(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(f"{_PART}/{_PART}", value, re.ASCII)):
        raise ValueError("give the repository as OWNER/NAME, where OWNER is your user name or an organization")
    if "--" in value or ".." in value or value.endswith(".git"):
        raise ValueError("the hub takes no name that has -- or .., or that ends in .git")
    return value


RepoName = Annotated[str, BeforeValidator(_as_repo_name)]
