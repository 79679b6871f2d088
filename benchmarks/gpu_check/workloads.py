"""The models and the sizes that are timed."""

from dataclasses import dataclass

GB = 10**9


@dataclass(frozen=True)
class Shape:
    """A Llama. Its weights are drawn at random, which changes no timing."""

    name: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    tie_word_embeddings: bool

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def matmul_parameters(self) -> int:
        """Those that decoding reads for each token: the blocks' matrices and the head."""
        kv_size = self.num_key_value_heads * self.head_dim
        block = self.hidden_size * (2 * self.hidden_size + 2 * kv_size + 3 * self.intermediate_size)
        return self.num_hidden_layers * block + self.vocab_size * self.hidden_size

    @property
    def parameters(self) -> int:
        return self.matmul_parameters + (0 if self.tie_word_embeddings else self.vocab_size * self.hidden_size)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim


@dataclass(frozen=True)
class Training:
    shape: Shape
    lora: int | None
    activation_bytes: float
    """What the card must have beside the weights and the optimizer's state, for atoll not to offload."""
    shortest: int = 64
    longest: int = 1024
    """The lengths of the samples are spread log-uniformly between the two, in tokens."""
    batch: int = 8
    warmup_steps: int = 3
    timed_steps: int = 12

    @property
    def name(self) -> str:
        return f"train {self.shape.name}, {'LoRA' if self.lora else 'full'}"

    @property
    def steps(self) -> int:
        return self.warmup_steps + self.timed_steps

    def needed_bytes(self, itemsize: int) -> float:
        return self.shape.parameters * (itemsize if self.lora else 16 + itemsize) + self.activation_bytes


@dataclass(frozen=True)
class Decoding:
    shape: Shape
    requests: tuple[int, ...] = (1, 16, 64)
    prompt_tokens: int = 128
    new_tokens: int = 96

    @property
    def name(self) -> str:
        return f"decode {self.shape.name}"

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.new_tokens

    @property
    def cache_tokens(self) -> int:
        return max(self.requests) * (self.context + 32)

    def needed_bytes(self, itemsize: int) -> float:
        return 1.25 * itemsize * (self.shape.parameters + self.cache_tokens * self.shape.kv_values_per_token)


_SMOLLM2_135M = Shape("135M", 49152, 576, 1536, 30, 9, 3, True)
_LLAMA_1B = Shape("1B", 128256, 2048, 8192, 16, 32, 8, True)
_LLAMA_8B = Shape("8B", 128256, 4096, 14336, 32, 32, 8, False)
_TINY = Shape("tiny", 320, 32, 64, 1, 2, 1, True)

WORKLOADS: list[Training | Decoding] = [
    Training(_LLAMA_8B, 16, 6 * GB),
    Decoding(_LLAMA_8B),
    Training(_LLAMA_1B, 16, 3 * GB),
    Decoding(_LLAMA_1B),
    Training(_SMOLLM2_135M, None, 1 * GB),
    Training(_LLAMA_1B, None, 5 * GB),
]
"""Those that say the most come first, in case time runs out."""

REHEARSAL: list[Training | Decoding] = [
    Training(_LLAMA_8B, 16, 6 * GB),
    Training(_TINY, 2, 0, shortest=32, longest=48, batch=2, warmup_steps=1, timed_steps=1),
    Decoding(_TINY, requests=(1, 2), prompt_tokens=4, new_tokens=3),
]
"""The first does not fit the strict device."""
