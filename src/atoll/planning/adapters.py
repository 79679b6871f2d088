"""A plan for a peft adapter is one for its base model, with LoRA of the adapter's rank."""

from dataclasses import asdict
from pathlib import Path

from atoll.config.options import make
from atoll.config.plan import PlanConfig
from atoll.planning.shape import ModelShape, read_shape


def planned_model(config: PlanConfig) -> tuple[PlanConfig, ModelShape]:
    model = config.model or ""
    path = Path(model).expanduser()
    is_plain = path.is_file() or ((path / "config.json").is_file() and not (path / "adapter_config.json").exists())
    if is_plain and not config.base:
        return config, read_shape(model, config.trust_remote_code)

    # Importing transformers takes longer than all of a plan.
    from atoll.models import source
    from atoll.models.adapter_folder import find_adapter, refuse_base_without_adapter, resolve_base
    from atoll.models.peft_settings import rank_of

    source.quiet_libraries()
    adapter = find_adapter(model, config.trust_remote_code)
    if not adapter:
        refuse_base_without_adapter(model, config.base)
        return config, read_shape(model, config.trust_remote_code)
    _, base = resolve_base(adapter, config.base, False, config.trust_remote_code)
    if not config.requests:
        trains_ends = config.train_embeddings or "lm_head" in (adapter.settings.get("modules_to_save") or ())
        own = {"lora": config.lora or rank_of(adapter.settings), "train_embeddings": trains_ends}
        config = make(PlanConfig, asdict(config) | own)
    return config, read_shape(str(base), config.trust_remote_code)
