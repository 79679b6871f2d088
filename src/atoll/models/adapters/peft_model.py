"""Running stock peft on an adapter and a base model that lies in files, and merging the two."""

import json
import re
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from atoll.core import mapped
from atoll.core.errors import AtollError, UserError
from atoll.core.files import link_file
from atoll.core.tensor_file import write_tensors
from atoll.kernels.quantized.tensor import QuantizedTensor, dequantized, set_data
from atoll.models.adapters import virtual_tokens
from atoll.models.adapters.folder import AdapterFolder, find_adapter, refuse_base_without_adapter, resolve_base
from atoll.models.adapters.peft_imports import without_bitsandbytes
from atoll.models.adapters.peft_settings import is_prompt_learning, peft_config
from atoll.models.adapters.token_rows import end_paths
from atoll.models.adapters.vocabulary_growth import resize_vocabulary
from atoll.models.loading import multimodal, portable, source
from atoll.models.loading.cache import cached_folder, hash_of
from atoll.models.loading.mapped_mode import ReleaseMappedMode
from atoll.models.loading.save import save_model
from atoll.models.loading.weights import make_writable, mapped_model
from atoll.models.transforms import ADAPTER

_TRIAL_IDS = (10, 17, 24, 31, 38, 45)
_TOLERANCE = 1e-3


def merged_folder(model: str, base: str | None = None, trust_remote_code: bool = False) -> Path:
    """As `source.resolve`. An adapter is merged into its base model, once, in the cache."""
    source.quiet_libraries()
    adapter = find_adapter(model, trust_remote_code)
    if not adapter:
        refuse_base_without_adapter(model, base)
        return source.resolve(model, trust_remote_code=trust_remote_code)
    _, base_folder = resolve_base(adapter, base, True, trust_remote_code)
    key = hash_of([*source.weight_files(base_folder), *small_files(base_folder), *adapter.files])
    if is_prompt_learning(adapter.settings):
        key = hash_of([], key, str(base_folder.absolute()))  # The folder links to the base model's weights.
        return cached_folder("merged", key, lambda out: _write_prompted(adapter, base_folder, out, trust_remote_code))
    return cached_folder("merged", key, lambda out: write_merged(adapter, base_folder, out, trust_remote_code))


def write_merged(adapter: AdapterFolder, base: Path, out: Path, trust_remote_code: bool) -> None:
    """A whole model in fp32, which computes what peft does with the adapter."""
    tokenizer = adapter.tokenizer(base, trust_remote_code)
    allocator = mapped.MmapAllocator(out)
    with loading(adapter):
        require_mergeable_kind(adapter)
        model = resized_base(adapter, tokenizer, base, allocator, trust_remote_code)
        make_writable(model, allocator)
        towers = detach_unadapted_towers(adapter, model)
        wrapped = load_adapter(adapter, model)
        model = checked_merge(wrapped, allocator)
    multimodal.attach_towers(model, towers)
    save_derived(model, out, allocator)
    save_small_files(tokenizer, [base, adapter.tokenizer_folder], out)
    portable.add_legacy_keys(out, model.config, tokenizer)


def _write_prompted(adapter: AdapterFolder, base: Path, out: Path, trust_remote_code: bool) -> None:
    allocator = mapped.MmapAllocator(out)
    with loading(adapter):
        model = mapped_model(base, allocator, trust_remote_code=trust_remote_code)
        make_writable(model, allocator)
        wrapped = load_adapter(adapter, model)
        expected = trial_logits(wrapped)[:, -len(_TRIAL_IDS) :]
        with ReleaseMappedMode():
            kv_cache = virtual_tokens.kv_cache_of(wrapped)
        virtual_tokens.prepend_kv_cache(model, kv_cache)
        if not is_close(trial_logits(model), expected):
            raise ValueError("its virtual tokens are more than a KV cache before the prompt")
    write_tensors(out / virtual_tokens.FILE, kv_cache)
    link_base(adapter, base, virtual_tokens.CONFIG_KEY, out, trust_remote_code)
    save_small_files(adapter.tokenizer(base, trust_remote_code), [base, adapter.tokenizer_folder], out)


def link_base(adapter: AdapterFolder, base: Path, config_key: str, out: Path, trust_remote_code: bool) -> None:
    """Links to the base model's weights and code. Its config gains `config_key`, which identifies the adapter."""
    settings = json.loads((base / "config.json").read_bytes()) | {config_key: hash_of(adapter.files)}
    (out / "config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
    linked = source.weight_files(base)
    if trust_remote_code:
        linked += base.glob("*.py")
    for path in linked:
        link_file(out / path.name, path)


@contextmanager
def loading(adapter: AdapterFolder) -> Iterator[None]:
    """peft raises every kind of error for settings or tensors that do not fit, and warns of what is checked here."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (AtollError, MemoryError):
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        # torch names the tensor of the wrong shape in the second line.
        problem = " ".join(" ".join(lines[:2]).split())[:500].rstrip(".")
        hint = " If it was trained on another model, name that with --base." if "size mismatch" in problem else ""
        raise UserError(f"Cannot load the adapter in {adapter.path}: {problem}.{hint}") from error


def resized_base(
    adapter: AdapterFolder, tokenizer: Any, base: Path, allocator: mapped.MmapAllocator, trusted: bool
) -> Any:
    model = mapped_model(base, allocator, trust_remote_code=trusted, keep_towers=True)
    resize_vocabulary(model, vocabulary_size(adapter, tokenizer, base, model, trusted), {}, allocator)
    return model


def vocabulary_size(adapter: AdapterFolder, tokenizer: Any, base: Path, model: Any, trusted: bool) -> int:
    """How many rows the embedding had when the adapter was trained. `model` is the base model, perhaps empty."""
    embedding, head = (re.escape(path.rpartition(".")[2]) for path in end_paths(model))
    wrappers = r"(\.(base_layer|original_module|token_adapter|modules_to_save))*"
    rows_first = re.compile(rf".*\.(({embedding}|{head}){wrappers}|{head}\.lora_B)\.weight")
    for name, tensor in adapter.tensors.items():
        if rows_first.fullmatch(name):
            return len(tensor)
        if re.fullmatch(rf".*\.{embedding}\.lora_embedding_A", name):
            return tensor.shape[1]
    size = len(model.get_input_embeddings().weight)
    # Some base models' own tokenizers have tokens beyond their embedding.
    if len(tokenizer) > size and len(tokenizer) > len(source.load_tokenizer(base, trusted)):
        return len(tokenizer)
    return size


def detach_unadapted_towers(adapter: AdapterFolder, model: Any) -> multimodal.Towers:
    """All of a multimodal model's towers, unless the adapter changes one."""
    towers = multimodal.detach_towers(model)
    if adapts_towers(adapter, towers):
        multimodal.attach_towers(model, towers)
        return {}
    return towers


def adapts_towers(adapter: AdapterFolder, towers: multimodal.Towers) -> bool:
    names = {path.rpartition(".")[2] for path in towers}
    return any(not names.isdisjoint(key.split(".")) for key in adapter.tensors)


def load_adapter(adapter: AdapterFolder, model: Any, is_trainable: bool = False) -> Any:
    """peft's own model object, in evaluation mode. Call it under `loading`."""
    from peft import PeftModel

    config = peft_config(adapter.settings)
    options = {"is_trainable": is_trainable, "torch_device": "cpu", "key_mapping": key_mapping(adapter, model)}
    torch.manual_seed(0)  # PiSSA's fast SVD draws random numbers.
    with ReleaseMappedMode(), without_bitsandbytes():
        wrapped = PeftModel.from_pretrained(model, adapter.path, config=config, **options)
        # Only this call says what did not fit.
        report = wrapped.load_adapter(adapter.path, ADAPTER, **options)
    if config.is_prompt_learning:
        return wrapped.eval()  # peft loads its one tensor apart, and strictly.
    # With resized embeddings, peft saves a second copy of `modules_to_save` under names that it does not load.
    unexpected = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
    if unexpected:
        raise ValueError(f"its base model has no place for {unexpected[0]}")
    if report.missing_keys:
        raise ValueError(f"it lacks {report.missing_keys[0]}")
    return wrapped.eval()


def require_mergeable_kind(adapter: AdapterFolder) -> None:
    if is_prompt_learning(adapter.settings):
        raise UserError(
            f"{adapter.path} adds virtual tokens to each prompt ({adapter.settings.get('peft_type')}), which can be "
            "neither merged into a model nor trained further. eval, generate and serve take it."
        )


def key_mapping(adapter: AdapterFolder, model: Any) -> dict[str, str] | None:
    """For an adapter that was trained on the language model of a multimodal model, as a class of its own."""
    if not multimodal.is_multimodal(model.config):
        return None
    decoder = multimodal.decoder_path(model).rpartition(".")[2]
    if any(decoder in key.split(".") for key in adapter.tensors):
        return dict(getattr(model, "_checkpoint_conversion_mapping", {}))
    return {f"^{re.escape(old)}": new for old, new in multimodal.text_only_prefixes(model).items()}


def checked_merge(wrapped: Any, allocator: mapped.MmapAllocator) -> Any:
    """`merge`, for a kind of adapter that may compute something else once it is merged."""
    expected = trial_logits(wrapped)
    if not hasattr(wrapped.base_model, "merge_and_unload"):
        raise ValueError("peft cannot merge this kind into the model's weights")
    model = merge(wrapped, allocator)
    if not is_close(trial_logits(model), expected):
        raise ValueError("merging it into the model's weights changes its result")
    return model


class _InPlaceRowMerge(ReleaseMappedMode):
    """Makes peft write trained token rows into these matrices. Its own `index_copy` would copy each into memory."""

    def __init__(self, matrices: Sequence[Tensor]) -> None:
        super().__init__()
        self._addresses = {matrix.data_ptr() for matrix in matrices}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.index_copy and args[0].data_ptr() in self._addresses:
            func = Tensor.index_copy_
        return super().__torch_function__(func, types, args, kwargs)


def merge(wrapped: Any, allocator: mapped.MmapAllocator) -> Any:
    """The stock model, whose weights must be writable. Tied embeddings stay tied if they stay equal."""
    model = wrapped.get_base_model()
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    embedding, head = (_stock_layer(end) for end in ends)
    was_tied = head.weight is embedding.weight
    if was_tied and any("base_layer" in end._modules or "token_adapter" in end._modules for end in ends):
        # peft merges in place, and each of the two would get the other's change too.
        head.weight = nn.Parameter(allocator.put(head.weight), requires_grad=False)
    with _InPlaceRowMerge([embedding.weight, head.weight]), warnings.catch_warnings():
        # It would mislead: they are tied again below if they are equal.
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        model = wrapped.merge_and_unload()
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        is_tied = was_tied and (head.weight is embedding.weight or torch.equal(head.weight, embedding.weight))
    if is_tied:
        head.weight = embedding.weight
    if was_tied:
        model.config.tie_word_embeddings = is_tied
        model.config.get_text_config().tie_word_embeddings = is_tied
    return model


def merge_quantized(wrapped: Any, allocator: mapped.MmapAllocator, dtype: torch.dtype) -> Any:
    """`merge`, for quantized weights. One layer at a time is expanded, merged in fp32, and put on disk in `dtype`."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    model = wrapped.get_base_model()
    ends = {*model.get_input_embeddings().modules(), *model.get_output_embeddings().modules()}
    done = []
    for layer in model.modules():
        if not isinstance(layer, BaseTunerLayer) or layer.merged or layer in ends:
            continue
        for parameter in layer.get_base_layer().parameters():
            stored = parameter.detach()
            is_packed = isinstance(stored, QuantizedTensor)
            set_data(parameter, dequantized(stored, torch.float32) if is_packed else stored.float().clone())
            mapped.release(stored)
        # The adapters of a layer's stacks of experts wrap one another.
        for adapter in layer.modules():
            if isinstance(adapter, BaseTunerLayer):
                adapter.merge()
        for parameter in layer.get_base_layer().parameters():
            parameter.data = allocator.put(parameter, dtype)
        done += layer.parameters()
    make_writable(model, allocator, dtype, done)
    with warnings.catch_warnings(action="ignore"):  # peft says that these layers are merged already.
        return merge(wrapped, allocator)


@torch.no_grad()
def trial_logits(model: Any) -> Tensor:
    ids = torch.tensor([_TRIAL_IDS]) % model.config.get_text_config().vocab_size
    with ReleaseMappedMode():
        return model.eval()(input_ids=ids, use_cache=False).logits.float()


def is_close(logits: Tensor, expected: Tensor) -> bool:
    return logits.shape == expected.shape and bool((logits - expected).norm() <= _TOLERANCE * expected.norm())


def save_derived(model: Any, out: Path, allocator: mapped.MmapAllocator) -> None:
    # Saving checks a generation config more strictly than loading does, so `save_small_files` copies the real one.
    model.generation_config = GenerationConfig()
    save_model(model, out, allocator)
    (out / "generation_config.json").unlink(missing_ok=True)


def save_small_files(tokenizer: Any, origins: Sequence[Path], out: Path) -> None:
    """Saves all of a model but its config and weights. The files of later `origins` win."""
    for origin in origins:
        portable.copy_companion_files(origin, out)
        if (origin / "generation_config.json").is_file():
            shutil.copyfile(origin / "generation_config.json", out / "generation_config.json")
    tokenizer.save_pretrained(out)


def small_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.j*") if path.is_file())


def _stock_layer(end: Any) -> Any:
    """The layer below peft's wrappers."""
    return end.get_base_layer() if "base_layer" in end._modules else getattr(end, "original_module", end)
