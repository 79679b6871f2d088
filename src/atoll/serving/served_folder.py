"""From `--model` to the folder that is served.

An adapter is merged into its base model, unless that is quantized, since merging would expand it. The folder then links
to the base model's weights, and has the adapter in a file and a key in its config.
"""

from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load

from atoll.calibration.folder import quantized_folder, stays_quantized
from atoll.config import combinations
from atoll.config.serve import EngineConfig
from atoll.core.device import pick_device, use_threads
from atoll.core.errors import UserError
from atoll.core.tensor_file import write_tensors
from atoll.models.adapters import peft_model
from atoll.models.adapters.folder import AdapterFolder, find_adapter, resolve_base
from atoll.models.adapters.qlora_run import adapter_of_qlora_run
from atoll.models.loading import source
from atoll.models.loading.cache import cached_folder, hash_of
from atoll.models.loading.weights import make_meta_model
from atoll.serving.adapters import Lora, read_lora
from atoll.serving.runner.lora import BUILT_IN_FILE, BUILT_IN_KEY
from atoll.serving.runner.parallel_plan import make_serving_plan


def served_folder(config: EngineConfig, say: Callable[[str], None]) -> Path:
    """For the first process. The others take its files, so all have the same weights. int8 is applied while loading."""
    combinations.check(combinations.QUANTIZATION, config)
    folder = source.require_weights(resolve(config))
    if config.quantize != "int4":
        return folder
    use_threads(config.threads)
    return quantized_folder(folder, config, say, None, pick_device(config.device), config.memory_bytes)


def resolve(config: EngineConfig) -> Path:
    if not config.model:
        raise UserError("Give --model: a hub name, a folder, a run or an adapter.")
    source.quiet_libraries()
    return _unmerged_folder(config) or peft_model.merged_folder(config.model, config.base, config.trust_remote_code)


def _unmerged_folder(config: EngineConfig) -> Path | None:
    """None if `--model` is no such adapter or its run, or if only merging can apply the adapter."""
    assert config.model
    trusted = config.trust_remote_code
    run = Path(config.model).expanduser()
    adapter = find_adapter(config.model, trusted)
    if adapter:
        base = resolve_base(adapter, config.base, True, trusted)[1]
        settings_folder = adapter.tokenizer_folder
    elif not config.base and (found := adapter_of_qlora_run(run, trusted)):
        adapter, base = found
        settings_folder = run / "model"
    else:
        return None
    if not stays_quantized(base, config):
        return None

    try:
        make_serving_plan(config, source.load_config(base, trusted))
    except NotImplementedError:
        return None  # Only the paged engine runs an adapter beside its layers.
    tokenizer = adapter.tokenizer(base, trusted)
    lora = _lora_to_run_unmerged(adapter, base, len(tokenizer), trusted)
    if not lora:
        return None

    def write(out: Path) -> None:
        tensors = load(lora.weights)
        for name, scale in lora.scales.items():
            tensors[f"{name}.B"] = tensors[f"{name}.B"].float() * scale
        write_tensors(out / BUILT_IN_FILE, tensors)
        peft_model.link_base(adapter, base, BUILT_IN_KEY, out, trusted)
        peft_model.save_small_files(tokenizer, [base, settings_folder], out)

    files = [*peft_model.small_files(base), *adapter.files, *settings_folder.glob("generation_config.json")]
    return cached_folder("unmerged", hash_of(files, str(base.absolute())), write)


def _lora_to_run_unmerged(adapter: AdapterFolder, base: Path, num_tokens: int, trusted: bool) -> Lora | None:
    """None if only merging can apply the adapter, or if its tokenizer has more tokens than the base model."""
    meta_model = make_meta_model(source.load_config(base, trusted), trusted)
    if num_tokens > len(meta_model.get_input_embeddings().weight):
        return None
    try:
        return read_lora(adapter, meta_model)
    except UserError:
        return None
