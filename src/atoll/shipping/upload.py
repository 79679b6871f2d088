"""`--push-to-hub`: one commit to a model repository, which replaces only what atoll has uploaded there before."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.hf_api import RepoFile

from atoll.config.sections import HubOptions
from atoll.core.errors import AtollError, UserError
from atoll.core.owned_files import CARD, DOCUMENTS, read_record
from atoll.core.urls import redact
from atoll.models.adapters.folder import CONFIG as ADAPTER_CONFIG
from atoll.shipping.origin import hub_model

COMMIT_TITLE = "Upload with atoll"
"""A file on the hub is atoll's if the last commit that changed it has this title."""
_TIMEOUT_S = 30
_MODEL_FILE = re.compile(
    r"(adapter/)?((adapter_|pytorch_)?model[\w.-]*\.(safetensors|bin)(\.index\.json)?|(\w+_)?config\.json"
    r"|tokenizer\.(json|model)|(special_tokens_map|added_tokens)\.json|chat_template\.j\w+)"
    r"|(adapter/)?additional_chat_templates/.*"
)
"""What transformers or peft would load. Such a file of another model must not stay beside a new one."""
_LOG_IN = "Log in with `hf auth login` or set HF_TOKEN, with a token that may write to it."

Files = Mapping[str, Path | bytes]
"""By their path in the repository."""


@dataclass(frozen=True)
class _Contents:
    commit: str | None
    is_private: bool
    own: set[str]
    foreign: set[str]
    """The files that atoll has not uploaded, or that were edited since."""


class HubRepo:
    def __init__(self, options: HubOptions, gguf_names: Collection[str] = ()) -> None:
        """`gguf_names` are the files to come, unless they are in transformers' format."""
        assert options.push_to_hub
        self.name = options.push_to_hub
        self._may_be_public = options.hub_public
        self._gguf_names = gguf_names
        self._exists = False
        self._api = HfApi(token=True)

    def check(self) -> None:
        """Refuses a token or a repository that will not do, and changes nothing."""
        with self._checking_access():
            if not huggingface_hub.get_token():
                raise UserError(f"--push-to-hub {self.name} needs a token. {_LOG_IN}")
            try:
                self._read_contents()
                self._api.auth_check(self.name, write=True)
                self._exists = True
            except RepositoryNotFoundError:
                self._api.whoami()  # The hub also answers a wrong token with "not found".

    def create(self) -> None:
        """Only this shows whether the token may make a new repository."""
        if not self._exists:
            with self._checking_access():
                self._api.create_repo(self.name, private=not self._may_be_public, exist_ok=True)
                self._api.auth_check(self.name, write=True)
            self._exists = True

    def upload(self, files: Files, saved_in: Path, say: Callable[[str], None]) -> str:
        """Returns the repository's URL. After an error, the repository is as it was."""
        say(f"Uploading to {self.name}.")
        try:
            # Again, since training may have taken days.
            contents = self._read_contents(files)
            kept = self._documents_to_keep(contents) & files.keys()
            stale = {name for name in contents.own - files.keys() if self._is_replaced(name)}
            operations: list[CommitOperationAdd | CommitOperationDelete] = [
                *(CommitOperationAdd(name, _shareable(name, files[name])) for name in sorted(files.keys() - kept)),
                *(CommitOperationDelete(name) for name in sorted(stale)),
            ]
            self._api.create_commit(self.name, operations, commit_message=COMMIT_TITLE, parent_commit=contents.commit)
        except Exception as error:  # The hub's client raises its own errors, the HTTP library's and the system's.
            problem = str(error) if isinstance(error, UserError) else self._describe(error)
            raise AtollError(
                f"The model is saved in {saved_in}, but its upload to {self.name} failed. {problem} "
                "The same command tries again."
            ) from None
        if kept:
            say(f"{self.name} keeps its own {', '.join(sorted(kept))}.")
        if contents.is_private and self._may_be_public:
            say(f"{self.name} was private, and stays so. Change that in its settings on the hub.")
        return f"{self._api.endpoint}/{self.name}"

    def _read_contents(self, names: Collection[str] = ()) -> _Contents:
        """Refuses a repository that must not get the model, or the files of these `names`."""
        info = self._api.model_info(self.name, timeout=_TIMEOUT_S)
        if not (info.private or self._may_be_public):
            raise UserError(f"{self.name} is public. Add --hub-public to upload to it, or name another repository.")
        entries = self._api.list_repo_tree(self.name, recursive=True, expand=True, revision=info.sha)
        files = [entry for entry in entries if isinstance(entry, RepoFile)]
        own = {file.path for file in files if file.last_commit and file.last_commit.title == COMMIT_TITLE}
        foreign = {file.path for file in files} - own
        for name in sorted(foreign):
            if self._is_replaced(name) or (name in names and name not in DOCUMENTS):
                raise UserError(
                    f"{self.name} holds {name}, which atoll did not upload or which was edited since. "
                    "Delete it there, or give --push-to-hub another repository."
                )
        return _Contents(info.sha, bool(info.private), own, foreign)

    def _is_replaced(self, name: str) -> bool:
        """GGUF files under other names stay, since a repository often holds a model in several precisions."""
        return name in self._gguf_names if self._gguf_names else bool(_MODEL_FILE.fullmatch(name))

    def _documents_to_keep(self, contents: _Contents) -> set[str]:
        kept = contents.foreign.intersection(DOCUMENTS)
        if self._gguf_names and "config.json" in contents.own | contents.foreign:
            kept |= contents.own & {CARD}  # It describes the model that the hub shows and loads.
        return kept

    @contextmanager
    def _checking_access(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            is_denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404)
            advice = _LOG_IN if is_denied else "Try again, or leave out --push-to-hub and upload later."
            raise UserError(f"Cannot upload to {self.name}. {self._describe(error)} {advice}") from None

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, RuntimeError) and error.__cause__:
            error = error.__cause__  # The client's own message only names the file.
        text = str(error) or type(error).__name__
        if isinstance(error, HfHubHTTPError):
            text = f"The hub answered {error.response.status_code}: {error.server_message or 'no reason given'}"
        return f"{redact(' '.join(text.split()))[:500].rstrip('.')}."


def recorded_files(folder: Path, prefix: str = "") -> dict[str, Path]:
    """What atoll has just written to `folder`, without the documents: those may be the user's."""
    names = [name for name in read_record(folder) if PurePosixPath(name).name not in DOCUMENTS]
    return {f"{prefix}{name}": folder / name for name in names}


def _shareable(name: str, content: Path | bytes) -> Path | bytes:
    """An adapter names a local base model by its path, which would tell others only about this machine."""
    if isinstance(content, bytes) or PurePosixPath(name).name != ADAPTER_CONFIG:
        return content
    settings = json.loads(content.read_bytes())
    base = settings.get("base_model_name_or_path")
    on_hub = hub_model(base) if base else None
    if on_hub and on_hub.name == base:
        return content
    return json.dumps(settings | {"base_model_name_or_path": None}, indent=2, sort_keys=True).encode()
