"""A QLoRA run as its adapter and its packed base model, which take a quarter of the memory of its merged model."""

from contextlib import suppress
from pathlib import Path

from atoll.core.errors import UserError
from atoll.models.adapters.folder import CONFIG, AdapterFolder, base_id_of_run, resolve_base, weights_id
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
        if base == run.absolute() / "base" or weights_id(base) == base_id_of_run(run):
            return adapter, base
    return None
