"""From `--model` to a folder on this machine, and from a folder to a config, a tokenizer and a model."""

import json
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from filelock import FileLock
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer
from transformers.initialization import no_init_weights

from atoll.core import mapped
from atoll.core.errors import UserError
from atoll.core.files import cache_dir, cache_root, replace_folder
from atoll.core.seeds import derive
from atoll.models import ladder
from atoll.models.gguf.download import fetch_gguf
from atoll.models.gguf.folder import LINK_PATTERN, gguf_folder, linked_files
from atoll.models.gguf.locate import has_gguf_suffix, local_files
from atoll.models.gguf.weights import has_quantized_tensors, open_gguf
from atoll.models.loading import hub, multimodal, prequantized
from atoll.models.loading.download import fetch
from atoll.models.loading.portable import PROCESSOR_FILES
from atoll.models.loading.presets import PRESETS, byte_tokenizer, preset_config
from atoll.net.files.partial import current_path, is_partial
from atoll.quantization import weights_file

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
SAFE_FILE = re.compile(rf"((?!adapter_)[\w-][\w.-]*\.(json|txt|model|jinja|tiktoken|safetensors)|{LINK_PATTERN})")
"""What a peer may send of a model: no code, no pickle, and no adapter config, which could name another model."""
_FOREIGN_WEIGHTS = {".gguf", ".onnx", ".pt", ".pth", ".h5", ".msgpack", ".ckpt", ".safetensors", ".bin"}


def quiet_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def resolve(model: str, weights: bool = True, trust_remote_code: bool = False) -> Path:
    """The folder of a preset, a local model or a hub model (`NAME` or `NAME@REVISION`), downloaded once.

    For a GGUF model it is a folder in the cache.
    """
    folder = Path(model).expanduser()
    if (folder / "config.json").is_file():
        if weights:
            refuse_partial_weights(folder)
        files = local_files(folder) if any(folder.glob("*.[gG][gG][uU][fF]")) and not weight_files(folder) else []
        return gguf_folder(files) if files else folder
    if (folder / "model" / "config.json").is_file():
        return folder / "model"
    if model in PRESETS:
        return _preset(model)
    if (folder / "adapter_config.json").is_file():
        raise UserError(f"{model} holds an adapter alone. Merge it with `atoll export {model} --out DIR`.")
    if files := local_files(folder):
        return gguf_folder(files)
    if folder.exists():
        raise UserError(
            f"--model {model} is not a folder with a config.json, nor a GGUF file. "
            "Give the folder that transformers saved."
        )
    if has_gguf_suffix(model) and (folder.parent.exists() or not hub.parse(model)):
        raise UserError(f"--model {model} does not exist. A file on the hub is named OWNER/NAME/FILE.gguf.")
    cached = cached_snapshot(model)
    if cached and not trust_remote_code and _is_complete(cached, weights):
        return cached
    return _download(model, weights, trust_remote_code)


def cached_snapshot(name: str) -> Path | None:
    """Where this machine keeps what it has of a hub model."""
    named = hub.parse(name)
    if not named:
        return None
    try:
        config = huggingface_hub.try_to_load_from_cache(named.name, "config.json", revision=named.revision)
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def _is_complete(folder: Path, weights: bool) -> bool:
    """Whether a folder of the cache can be used without asking the hub."""
    has_towers = b'"vision_config"' in (folder / "config.json").read_bytes()
    if has_towers and not any((folder / name).exists() for name in PROCESSOR_FILES):
        return False
    return _has_chat_tokenizer(folder) and (not weights or _has_weights(folder))


def _has_chat_tokenizer(folder: Path) -> bool:
    """Without a template, only the hub can tell whether there is none or it has not been fetched."""
    settings = folder / "tokenizer_config.json"
    if not (settings.exists() and (folder / "tokenizer.json").exists()):
        return False
    return any(folder.glob("chat_template.j*")) or b'"chat_template"' in settings.read_bytes()


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)


def _download(name: str, weights: bool, trust_remote_code: bool) -> Path:
    named = hub.parse(name)
    if not named:
        raise UserError(
            f"--model {name} is not a folder or a preset ({', '.join(PRESETS)}), nor a hub name such as "
            "OWNER/NAME or OWNER/NAME@REVISION."
        )
    patterns = list(_SMALL_FILES)
    if trust_remote_code:
        patterns.append("*.py")
    if weights:
        patterns.append("model*.safetensors")
    try:
        if named.file or named.quantization:
            gguf_files = fetch_gguf(named)
        else:
            folder = fetch(named, patterns)
            if weights and not _has_weights(folder):
                fetch(hub.HubModel(named.name, folder.name), ["pytorch_model*.bin"])
            gguf_files = fetch_gguf(named) if _may_be_gguf(folder, weights) else []
    except UserError:
        raise
    except huggingface_hub.errors.GatedRepoError as error:
        raise UserError(
            f"{named.repo} is a gated model. Log in with `hf auth login` or set HF_TOKEN, for an account that has been "
            "granted access on the model's page."
        ) from error
    except Exception as error:
        is_unknown = isinstance(error, huggingface_hub.errors.RepositoryNotFoundError)
        hint = " Check the name. A private model needs `hf auth login` or HF_TOKEN." if is_unknown else ""
        # The hub's client raises its own errors, the HTTP library's and the system's.
        raise UserError(
            f"--model {name} is not a folder or a preset ({', '.join(PRESETS)}), and the hub did not give it: "
            f"{first_error_line(error)}{hint}"
        ) from error
    if gguf_files:
        return gguf_folder(gguf_files)
    if weights and not _has_weights(folder):
        raise UserError(f"The hub model {name} has no weights that transformers saved.")
    return folder


def _may_be_gguf(snapshot: Path, weights: bool) -> bool:
    """Repositories of GGUF files have no config, or one without a tokenizer or weights beside it."""
    if (snapshot / "adapter_config.json").exists() or _has_weights(snapshot):
        return False
    return weights or not all((snapshot / name).exists() for name in ("config.json", "tokenizer_config.json"))


def _preset(name: str) -> Path:
    config = preset_config(name)
    folder = cache_dir("presets") / f"{name}-{derive(config.to_json_string(), byte_tokenizer().chat_template):x}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with replace_folder(folder) as scratch:
                config.save_pretrained(scratch)
                byte_tokenizer().save_pretrained(scratch)
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The files that hold the weights. An empty list means random weights. In a pool, some may be partial."""
    for name in (weights_file.NAME, "model.safetensors", "pytorch_model.bin"):
        path = current_path(folder / name)
        if path.exists():
            return [path]
        index = folder / f"{name}.index.json"
        if name != weights_file.NAME and index.exists():
            with reading_files(f"the index of {folder}"):
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            if any(Path(shard).suffix != Path(name).suffix or Path(shard).name != shard for shard in shards):
                raise UserError(f"{index} names a file that is not one of the weights beside it.")
            return [index, *(current_path(folder / shard) for shard in shards)]
    return linked_files(folder)


def is_quantized(folder: Path) -> bool:
    """Whether some of the stored weights are `QuantizedTensor`s, which transformers cannot load by itself."""
    if files := linked_files(folder):
        return has_quantized_tensors(files)
    return current_path(folder / weights_file.NAME).exists() or (
        prequantized.is_prequantized(folder) and bool(weight_files(folder))
    )


def has_partial_weights(folder: Path) -> bool:
    """Whether the folder is a pool's joiner's, which has fetched only the weights of its own stages."""
    return any(map(is_partial, weight_files(folder)))


def refuse_partial_weights(folder: Path) -> None:
    if has_partial_weights(folder):
        raise UserError(
            f"{folder} has only the weights that this machine needed as a stage of a --pool. Use the run's folder on a "
            "machine that has the whole model, such as the first, or copy the model's safetensors files here."
        )


def require_weights(folder: Path) -> Path:
    """For verbs that only run a model, where random weights would give completions that mean nothing. Presets pass."""
    refuse_partial_weights(folder)
    files = weight_files(folder)
    if absent := [file.name for file in files if not file.exists()]:
        raise UserError(f"{folder} lacks {absent[0]}, which its index names. Copy or download the model again.")
    if not files and folder.parent != cache_root() / "presets":
        _require_no_weights(folder)
        raise UserError(
            f"{folder} has a config but no weights, such as model.safetensors. Copy or download them there. "
            "Only training starts from random weights."
        )
    return folder


def load_config(folder: Path, trust_remote_code: bool = False) -> Any:
    ladder.register_for(folder)
    with reading_files(f"the config in {folder}"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if multimodal.is_multimodal(config):
        is_causal = multimodal.is_causal_on_text(config)
    else:
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or trust_remote_code
    if config.is_encoder_decoder or not is_causal:
        raise UserError(f"{folder} holds a {config.model_type} model. atoll needs a causal language model.")
    prequantized.strip_config(config, folder)
    # A config can name kernels on the hub, which are code, and a weights file of any kind.
    config._attn_implementation = config._experts_implementation = None
    vars(config).pop("transformers_weights", None)
    return config


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    ladder.register_for(folder)  # transformers reads the config too.
    with reading_files(f"the tokenizer in {folder}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # With no files at all, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{folder} has no tokenizer. Save one there with save_pretrained.")
    if has_only_processor_template(folder):
        tokenizer.chat_template = template_in_json(folder / "chat_template.json")
    return tokenizer


def has_only_processor_template(folder: Path) -> bool:
    """Whether the chat template is only in `chat_template.json`, which transformers' tokenizers do not read."""
    if not (folder / "chat_template.json").is_file() or (folder / "chat_template.jinja").is_file():
        return False
    settings = folder / "tokenizer_config.json"
    return not (settings.is_file() and template_in_json(settings))


def template_in_json(path: Path) -> str | dict[str, str] | None:
    """The `chat_template` of a JSON file: one template, or several by name."""
    with reading_files(f"the chat template in {path}"):
        template = dict(json.loads(path.read_bytes())).get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}
        if not isinstance(template, str | dict | None):
            raise TypeError("chat_template is not text.")
        return template


def empty_model(config: Any, trust_remote_code: bool = False, keep_towers: bool = False) -> Any:
    """The model's shape, with no memory behind it."""
    with torch.device("meta"), hub.without_kernel_downloads(), reading_files("the model's config"):
        model = multimodal.auto_class(config).from_config(config, trust_remote_code=trust_remote_code)
    if not keep_towers:
        multimodal.detach_towers(model)
    return model


def random_model(folder: Path, seed: int, trust_remote_code: bool = False, keep_towers: bool = False) -> Any:
    config = load_config(folder, trust_remote_code)
    torch.manual_seed(derive(seed, "weights"))
    auto_class = multimodal.auto_class(config)
    with hub.without_kernel_downloads(), reading_files(f"the config in {folder}"):
        model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    if not keep_towers:
        multimodal.detach_towers(model)
    return model


def blank_model(folder: Path, names: Collection[str], trust_remote_code: bool = False) -> Any:
    """A model whose weights are about to be overwritten, by tensors of these names."""
    with no_init_weights():
        model = random_model(folder, 0, trust_remote_code)
    model.tie_weights()
    head = model.get_output_embeddings()
    distinct = dict(model.named_parameters())
    if any(name in names and name not in distinct for name, _ in model.named_parameters(remove_duplicate=False)):
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
        model.config.tie_word_embeddings = False
    return model


def load_model(
    folder: Path,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
    trust_remote_code: bool = False,
    keep_towers: bool = False,
) -> Any:
    """The stock model, on the CPU, by default without a multimodal model's towers. Random weights are always fp32."""
    assert not is_quantized(folder)
    refuse_partial_weights(folder)
    if not weight_files(folder):
        _require_no_weights(folder)
        return random_model(folder, seed, trust_remote_code, keep_towers)
    config = load_config(folder, trust_remote_code)
    with hub.without_kernel_downloads(), reading_files(f"the weights in {folder}"):
        state = _gguf_state(folder, dtype)
        model_class = type(empty_model(config)) if state else multimodal.auto_class(config)
        model, info = model_class.from_pretrained(
            None if state else folder,
            state_dict=state,
            config=config,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            # Or each switch between train() and eval() would fetch code from the hub, and replace atoll's forwards.
            use_kernels=False,
        )
    finish_loading(model, info["missing_keys"], folder, keep_towers)
    if state:
        model.name_or_path = model.config.name_or_path = str(folder)
        model._weight_conversions = None  # Saving then uses the names of the family's checkpoints.
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        # transformers unties two matrices that differ, but would save the config that ties them.
        model.config.tie_word_embeddings = False
    return model


def _gguf_state(folder: Path, dtype: torch.dtype) -> dict[str, torch.Tensor] | None:
    """The weights of an unquantized GGUF model in memory, where they can be trained. It is None for other models."""
    files = linked_files(folder)
    if not files:
        return None
    state = {}
    for name, tensor in open_gguf(files).items():
        state[name] = torch.empty(tensor.shape, dtype=dtype, device="cpu")
        mapped.copy(state[name], tensor)
    return state


def finish_loading(model: Any, missing_keys: Collection[str], folder: Path, keep_towers: bool) -> None:
    """Detaches towers that are not wanted or not in the files, and refuses a model that lacks any other tensor."""
    if missing_keys or not keep_towers:
        multimodal.detach_towers(model)
    if missing := sorted(set(missing_keys) & set(model.state_dict())):
        raise UserError(f"The weights in {folder} lack {len(missing)} of the model's tensors, such as {missing[0]}.")


def _require_no_weights(folder: Path) -> None:
    """Random weights are a surprise to someone whose weights are there under another name."""
    for path in folder.iterdir():
        if path.suffix in _FOREIGN_WEIGHTS and path.name != "training_args.bin":
            raise UserError(f"atoll cannot read {path} as weights. It needs a folder that save_pretrained wrote.")
    prequantized.refuse_random_weights(folder)


def first_error_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@contextmanager
def reading_files(what: str) -> Iterator[None]:
    """Turns the libraries' errors for a damaged file into a `UserError`."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, ImportError, SafetensorError) as error:
        hint = " If you trust its code, add --trust-remote-code." if "trust_remote_code" in str(error) else ""
        raise UserError(f"Cannot load {what}: {first_error_line(error)}{hint}") from error
    except huggingface_hub.errors.StrictDataclassError as error:
        raise UserError(f"Cannot load {what}: {' '.join(str(error).split())}") from error
