"""Whether atoll and llama.cpp agree on GGUF files, in both directions.

    python benchmarks/gguf_parity.py llama.cpp/build/bin

The folder holds libllama and llama-quantize, and lies two levels below llama.cpp's source, whose converter and test
vocabularies are used. This script and that converter need the sentencepiece package. For each model:

- exported: llama.cpp runs `atoll export`'s fp32 file, against transformers on the original model.
- 4 bits: llama.cpp runs `atoll export --quantize int4`'s file, against atoll on that file.
- converted: atoll reads the converter's fp32 file, against transformers on the original model.
- its Q4_0: atoll reads what llama-quantize makes of that, against llama.cpp on the same file.
- adapter: llama.cpp adds a LoRA adapter to the exported file, against transformers on the merged model.

An error is the root mean square of the logits' difference, over their standard deviation. llama.cpp keeps its KV cache
in fp16, and rounds activations to 8 bits beside quantized weights.
"""

import argparse
import ctypes
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GemmaTokenizer, LlamaTokenizer

import atoll
from atoll.kernels.quantized.tensor import dequantized
from atoll.models.gguf.header import read_header
from atoll.models.gguf.vocabulary import Vocabulary
from atoll.models.gguf.write import write_gguf_adapter
from atoll.models.loading import source
from atoll.models.loading.weights import resident_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 24
FLOAT_ERROR = 0.01
QUANTIZED_ERROR = 0.1
TEXTS = [
    "The quick brown fox, it's said, doesn't jump... (Or does it?!) x+=1; a->b // c",
    "In 2024, 1234567 people paid $3.50 for 12,000 items:   42 more.",
    "Größe, naïve café, 日本語のテキスト, привет, नमस्ते 😀 — “quoted”",
    "def f(x):\n    if x:\n\t\treturn  'A'\r\n\n\n",
]
CHAT = [
    {"role": "user", "content": "What is 12 + 7?"},
    {"role": "assistant", "content": "It's 19."},
    {"role": "user", "content": "Thanks! And 3 * 4?"},
]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 3.0, 5.0, 9.0]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.3, "residual_multiplier": 0.5}
MODELS = {
    "llama": ("llama-bpe", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "mistral": ("llama", {"sliding_window": None}),
    "mixtral": ("llama", {"num_local_experts": 4}),
    "smollm3": ("smollm", {"num_hidden_layers": 4}),
    "granite": ("smollm", GRANITE),
    "granitemoe": ("smollm", {**GRANITE, "num_local_experts": 4, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 2048}),
    "qwen3": ("qwen2", {"head_dim": 32, "tie_word_embeddings": True}),
    "qwen2_moe": ("smollm", {**EXPERTS, "shared_expert_intermediate_size": 64}),
    "qwen3_moe": ("smollm", {**EXPERTS, "norm_topk_prob": True}),
    "olmoe": ("smollm", {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4}),
    "phi3": ("llama", {"rope_parameters": LONGROPE, "partial_rotary_factor": 0.5}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma2": ("gemma", {**GEMMA, "attn_logit_softcapping": 5.0}),
    "gemma3_text": ("gemma", {**GEMMA, "num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}),
}
"""The vocabulary and the settings of each tiny model."""
_CONVERT = """
import runpy, sys
script, *folders = sys.argv[1:]
for folder in folders:
    sys.argv = [script, folder, "--outtype", "f32", "--outfile", folder + "-converted.gguf"]
    runpy.run_path(script, run_name="__main__")
"""


class _Parameters(ctypes.Structure):
    """The start of llama.cpp's context parameters, and room for any version of them or of the model's."""

    _fields_ = (("context", ctypes.c_uint32), ("rest", ctypes.c_uint32 * 127))


class _Batch(ctypes.Structure):
    _fields_ = (("size", ctypes.c_int32), ("pointers", ctypes.c_void_p * 6))


class LlamaCpp:
    """One file in libllama."""

    def __init__(self, library: ctypes.CDLL, path: Path, adapter: Path | None = None) -> None:
        self._library = library
        self._model = self._pointer("model_load_from_file", bytes(path), self._defaults("model"))
        self._vocabulary = self._pointer("model_get_vocab", self._model)
        parameters = self._defaults("context")
        parameters.context = 256
        self._context = self._pointer("init_from_model", self._model, parameters)
        library.llama_set_n_threads(self._context, 1, 1)
        if adapter:
            loaded = self._pointer("adapter_lora_init", self._model, bytes(adapter))
            scale = ctypes.c_float(1)
            library.llama_set_adapters_lora(
                self._context, ctypes.byref(loaded), ctypes.c_size_t(1), ctypes.byref(scale)
            )

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        encoded = text.encode()
        ids = (ctypes.c_int32 * (len(encoded) + 16))()
        return ids[
            : self._library.llama_tokenize(self._vocabulary, encoded, len(encoded), ids, len(ids), add_special, 1)
        ]

    def greedy(self, prompt: list[int]) -> tuple[list[int], torch.Tensor]:
        """The new tokens, and the logits that chose them."""
        size = self._library.llama_vocab_n_tokens(self._vocabulary)
        self._library.llama_batch_get_one.restype = _Batch
        rows = []
        for _ in range(NEW_TOKENS):
            ids = (ctypes.c_int32 * len(prompt))(*prompt)
            if self._library.llama_decode(self._context, self._library.llama_batch_get_one(ids, len(ids))):
                raise RuntimeError("llama_decode failed")
            logits = ctypes.string_at(self._pointer("get_logits_ith", self._context, -1), 4 * size)
            rows.append(torch.frombuffer(bytearray(logits), dtype=torch.float32))
            prompt = [int(rows[-1].argmax())]
        return [int(row.argmax()) for row in rows], torch.stack(rows)

    def close(self) -> None:
        self._library.llama_free(self._context)
        self._library.llama_model_free(self._model)

    def _defaults(self, of: str) -> _Parameters:
        function = getattr(self._library, f"llama_{of}_default_params")
        function.restype = _Parameters
        return function()

    def _pointer(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        function = getattr(self._library, f"llama_{name}")
        function.restype = ctypes.c_void_p
        address = function(*arguments)
        if not address:
            raise RuntimeError(f"llama_{name} failed")
        return ctypes.c_void_p(address)


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)
def _log_errors(level: int, text: bytes, _: int) -> None:
    if level == 4:
        sys.stderr.write(text.decode(errors="replace"))


@cache
def make_tokenizer(kind: str, checkout: Path, scratch: Path) -> Any:
    """The real vocabularies of Llama 3, Qwen2 and SmolLM2, or SentencePiece with Llama 2's or Gemma's settings."""
    if kind == "smollm":
        return source.load_tokenizer(source.resolve(SMOL, weights=False))
    if kind in ("llama-bpe", "qwen2"):
        tokenizer = Vocabulary(read_header(checkout / "models" / f"ggml-vocab-{kind}.gguf").metadata).tokenizer()
    else:
        import sentencepiece

        (scratch / kind).mkdir()
        with (scratch / kind / "tokenizer.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter((checkout / "README.md").read_text("utf-8").splitlines() + TEXTS * 20),
                model_writer=file,
                model_type="bpe",
                vocab_size=900,
                byte_fallback=True,
                split_digits=True,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=kind == "llama",
                user_defined_symbols=["<start_of_turn>", "<end_of_turn>"] if kind == "gemma" else [],
                minloglevel=2,
            )
        tokenizer_class = GemmaTokenizer if kind == "gemma" else LlamaTokenizer
        named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": None, "mask_token": None}
        tokenizer = tokenizer_class.from_pretrained(scratch / kind, add_bos_token=True, legacy=True, **named)
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    return tokenizer


def save_tiny_model(family: str, checkout: Path, scratch: Path) -> Path:
    kind, settings = MODELS[family]
    tokenizer = make_tokenizer(kind, checkout, scratch)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 16384, "vocab_size": len(tokenizer)}
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, initializer_range=0.15, **sizes | ids | settings)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.add_(0.1 * torch.randn_like(parameter))
    # llama.cpp expects certain tokens of a model that has "phi3" in its name.
    folder = scratch / f"tiny-{family}".replace("phi3", "phi_3")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if kind in ("llama", "gemma"):
        (folder / "tokenizer.model").symlink_to(scratch / kind / "tokenizer.model")
    return folder


def prompts(tokenizer: Any) -> list[tuple[str, bool]]:
    """Each with whether BOS is added to it. A chat has its own."""
    chat = tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    return [*((text, True) for text in TEXTS), (f"a{tokenizer.eos_token}b, {tokenizer.eos_token}", True), (chat, False)]


def logits_after(model: Any, prompt: list[int], new: list[int]) -> torch.Tensor:
    model.set_attn_implementation("eager")
    return model(torch.tensor([prompt + new[:-1]]), logits_to_keep=len(new)).logits[0]


def error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The median over the positions, since a router's near tie may choose another expert at one."""
    return float(((ours - theirs).square().mean(1).sqrt() / ours.std(1)).median())


def open_model(path: Path) -> tuple[Any, Any]:
    folder = source.resolve(str(path))
    model = resident_model(folder, torch.float32)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(dequantized(parameter)))
    return model, source.load_tokenizer(folder)


def against_llama_cpp(
    library: ctypes.CDLL, path: Path, model: Any, tokenizer: Any, adapter: Path | None = None
) -> dict[str, Any]:
    peer = LlamaCpp(library, path, adapter)
    cases = prompts(tokenizer)
    same = [peer.tokenize(text, bos) == tokenizer.encode(text, add_special_tokens=bos) for text, bos in cases]
    prompt = tokenizer.encode(cases[-1][0], add_special_tokens=False)
    new, theirs = peer.greedy(prompt)
    peer.close()
    ours = logits_after(model, prompt, new)
    greedy = int((ours.argmax(1) == torch.tensor(new)).sum())
    return {"prompts": sum(same), "of": len(same), "greedy": greedy, "error": error(ours, theirs)}


def compare(library: ctypes.CDLL, binaries: Path, folder: Path) -> Iterator[tuple[str, dict[str, Any], bool]]:
    def agrees(result: dict[str, Any], is_float: bool) -> bool:
        is_close = result["error"] < (FLOAT_ERROR if is_float else QUANTIZED_ERROR)
        return is_close and result["prompts"] == result["of"] and (result["greedy"] == NEW_TOKENS or not is_float)

    model, tokenizer = open_model(folder)
    exported, small, converted, theirs, adapter = (
        Path(f"{folder}-{name}.gguf") for name in ("f32", "int4", "converted", "Q4_0", "lora")
    )
    options = {"format": "gguf", "check_tokens": 0, "threads": 1}
    atoll.export(str(folder), out=str(exported), dtype="float32", **options)
    result = against_llama_cpp(library, exported, model, tokenizer)
    yield "exported", result, agrees(result, True)

    atoll.export(str(folder), out=str(small), quantize="int4", calibrate="none", **options)
    result = against_llama_cpp(library, small, open_model(small)[0], tokenizer)
    yield "4 bits", result, agrees(result, False)

    read, read_tokenizer = open_model(converted)
    ids = tokenizer.encode(TEXTS[0])
    result = {"error": error(logits_after(model, ids[:1], ids[1:]), logits_after(read, ids[:1], ids[1:]))}
    yield "converted", result, result["error"] < 1e-4

    subprocess.run([binaries / "llama-quantize", converted, theirs, "Q4_0", "1"], check=True, capture_output=True)
    result = against_llama_cpp(library, theirs, open_model(theirs)[0], read_tokenizer)
    yield "its Q4_0", result, agrees(result, False)

    matrices = {}
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and (".layers." in name or not model.config.tie_word_embeddings):
            *experts, rows, columns = weight.shape
            down = torch.randn(*experts, 4, columns) / columns**0.5
            matrices[name] = (down, 0.1 * torch.randn(*experts, rows, 4))
            weight += 2 * matrices[name][1] @ down
    write_gguf_adapter(adapter, model.config, matrices, name="lora", alpha=8)
    result = against_llama_cpp(library, exported, model, tokenizer, adapter)
    yield "adapter", result, result["error"] < FLOAT_ERROR
    for path in (exported, small, converted, theirs):
        path.unlink()


@contextmanager
def models_with_conversions(names: list[str], checkout: Path) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        folders = [save_tiny_model(name, checkout, Path(scratch)) for name in names if name in MODELS]
        if "smol" in names:
            folders.append(Path(scratch, "SmolLM2-135M"))
            folders[-1].symlink_to(source.resolve(SMOL))
        command = [sys.executable, "-c", _CONVERT, checkout / "convert_hf_to_gguf.py", *folders]
        converter = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
        if converter.returncode:
            sys.exit(converter.stderr[-3000:])
        yield folders


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binaries", type=Path, help="llama.cpp's build/bin")
    parser.add_argument("--only", nargs="+", choices=[*MODELS, "smol"], default=[*MODELS, "smol"], help="models")
    arguments = parser.parse_args()
    binaries = arguments.binaries.resolve()
    library = ctypes.CDLL(str(binaries / ("libllama.dylib" if sys.platform == "darwin" else "libllama.so")))
    library.llama_log_set(_log_errors, None)
    library.llama_backend_init()
    source.quiet_libraries()
    torch.set_num_threads(1)
    failures = 0
    with torch.no_grad(), models_with_conversions(arguments.only, binaries.parents[1]) as folders:
        for folder in folders:
            for check, result, passed in compare(library, binaries, folder):
                failures += not passed
                shown = json.dumps(result | {"error": float(f"{result['error']:.2g}")})
                print(f"{folder.name:18} {check:10} {'ok' if passed else 'DIFFERS':8} {shown}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
