"""A QLoRA run as its adapter and its packed base model, which take a quarter of the memory of its merged model."""

from contextlib import suppress
from pathlib import Path

import msgspec

from atoll.core.errors import UserError
from atoll.models.adapters.folder import CONFIG, AdapterFolder, resolve_base
from atoll.models.adapters.starting_folder import weights_id
from atoll.models.adapters.starting_point import read_starting_point
from atoll.models.loading import source


def adapter_of_qlora_run(run: Path, trust_remote_code: bool) -> tuple[AdapterFolder, Path] | None:
    """The run's adapter and its base, if this machine still has the very weights that the run trained on."""
    if (run / "config.json").exists() or not (run / "adapter" / CONFIG).is_file():
        return None
    with suppress(UserError):
        adapter = AdapterFolder.open(run / "adapter")
        name = adapter.base_name()
        if not name or not (Path(name).exists() or source.cached_snapshot(name)):
            return None
        if not source.is_quantized(resolve_base(adapter, None, False, trust_remote_code)[1]):
            return None
        base = resolve_base(adapter, None, True, trust_remote_code)[1]
        if base == run.absolute() / "base" or weights_id(base) == _recorded_weights_id(run):
            return adapter, base
    return None


def _recorded_weights_id(run: Path) -> str | None:
    try:
        record = msgspec.json.decode((run / "run.json").read_bytes())
        return read_starting_point(run / "base").base_id or record["identity"]["model"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
