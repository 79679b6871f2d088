"""What is fixed when a run starts, and could otherwise change under the same command: a commit, a date, a default."""

import json
from pathlib import Path
from typing import Any

import msgspec
from transformers import CONFIG_MAPPING

from atoll.core.errors import UserError
from atoll.models.loading import hub
from atoll.training.job import Job

_NOT_ARCHITECTURE = ("transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype", "architectures")


class RunStart(msgspec.Struct, frozen=True, omit_defaults=True):
    model: str = ""
    """`--model` as it was given, if it is a hub name."""
    commit: str | None = None
    template_date: str | None = None
    base: str | None = None
    """The base model and commit of an adapter that the run continues, if that is a hub model."""
    model_config: dict[str, Any] | None = None
    defaults: dict[str, Any] | None = None
    """The values that the run took for options that were not given, and that might be chosen differently later."""
    tokens: str = ""
    """The start of the fingerprint of the tokens that it trains on. Runs of tokenization rules 1 recorded none."""

    @classmethod
    def of(cls, job: Job, given_model: str | None, defaults: dict[str, Any] | None = None) -> "RunStart":
        named = hub.parse(job.config.model or "")
        return cls(
            model=(given_model or "") if named else "",
            commit=named.revision if named else None,
            template_date=job.config.template_date,
            base=job.config.base if hub.parse(job.config.base or "") else None,
            model_config=read_model_config(job.inputs.folder),
            defaults=defaults,
            tokens=job.current_identity["data"],
        )

    def require_same_config(self, now: "RunStart", place: str) -> None:
        if self.model_config is None or now.model_config is None or self.model_config == now.model_config:
            return
        old = _architecture(self.model_config)
        new = _architecture(now.model_config)
        changes = [f"{key} is {new.get(key)}, not {old.get(key)}" for key in old | new if old.get(key) != new.get(key)]
        if changes:
            raise UserError(
                f"{place} holds a different run: the model's config.json has changed. Now {'; '.join(changes)[:500]}. "
                "Undo that to resume, or start a new run in another folder."
            )


def read_model_config(folder: Path) -> dict[str, Any] | None:
    try:
        # Python's own reader takes the Infinity that some configs hold, which no other JSON file may.
        return dict(json.loads((folder / "config.json").read_bytes(), parse_constant=str))
    except (OSError, ValueError, TypeError, RecursionError):
        return None


def _architecture(settings: dict[str, Any]) -> dict[str, Any]:
    """The config with defaults filled in and old names translated, so that saving it again changes nothing."""
    try:
        config = CONFIG_MAPPING[settings["model_type"]].from_dict(json.loads(json.dumps(settings)))
        settings = json.loads(config.to_json_string(use_diff=False), parse_constant=str)
    except Exception:
        pass  # The model's own code defines the config, or transformers refuses it in one of many ways.
    return _without_metadata(settings)


def _without_metadata(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in settings.items() if key not in _NOT_ARCHITECTURE}
    return {key: _without_metadata(value) if isinstance(value, dict) else value for key, value in kept.items()}
