"""Small chat templates that behave like those of well-known models, and helpers around them."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from atoll.data.describe import loss_spans
from atoll.data.prepare import ReadOptions, prepare
from atoll.models.loading.presets import byte_tokenizer

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
NO_GENERATION_PROMPT = CHATML.partition("{% if")[0]
MARKED = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>\\n' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
LLAMA2 = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content.strip() + ' [/INST]' }}"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content.strip() + ' ' + eos_token }}{% endif %}{% endfor %}"
)
MISTRAL = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' + m.content + '[/INST]' }}"
    "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% else %}{{ raise_exception('Only user and assistant') }}{% endif %}{% endfor %}"
)
LLAMA3 = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '<|head|>' + m.role + '<|/head|>\\n\\n' + m.content | trim + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|head|>assistant<|/head|>\\n\\n' }}{% endif %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{{ '<start_of_turn>' + m.role.replace('assistant', 'model') + '\\n' + m.content | trim + '<end_of_turn>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)
QWEN3 = (
    "{% if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% set inline = m.content.rpartition('</think>') %}"
    "{% if loop.last %}{% set thought = m.reasoning_content or inline[0].replace('<think>', '') %}"
    "{{ '<think>\\n' + thought.strip() + '\\n</think>\\n\\n' }}{% endif %}{{ inline[2].lstrip('\\n') }}"
    "{% for call in m.tool_calls %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# It pastes arguments in as text, ends a call with a token of its own, and names each result after the call before it.
PASTES_ARGUMENTS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'tool' %}"
    "{{ '<|head|>' + loop.previtem.tool_calls[0].function.name + '\\n' + m.content + '<|eot_id|>\\n' }}"
    "{% elif m.tool_calls %}{{ '<|head|>assistant\\n' + m.tool_calls[0].function.arguments + '<|eom_id|>\\n' }}"
    "{% else %}{{ '<|head|>' + m.role + '\\n' + m.content + '<|eot_id|>\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|head|>assistant\\n' }}{% endif %}"
)
SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot_id|>", "<|eom_id|>"]
SPECIALS += ["<start_of_turn>", "<end_of_turn>"]

BYTES = byte_tokenizer()


@cache
def tokenizer_with(template, merges=()):
    """Bytes, and a token for each pair in `merges`. It adds a BOS, and pads with its EOS."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, list(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(symbols))])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def word_piece_tokenizer(text, style):
    """Trained on `text`. Both styles add a space at the start of whatever they are given."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace() if style == "metaspace" else pre_tokenizers.ByteLevel()
    backend.train_from_iterator([text], trainers.BpeTrainer(vocab_size=400, show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def load(path, content, tokenizer=BYTES, seq_len=2048, **reading):
    """Save text, bytes or a list of records, and prepare the file."""
    content = jsonl(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return prepare(str(path), tokenizer, ReadOptions(seq_len, **reading))


def scored_texts(row, tokenizer=BYTES):
    return [span["text"] for span in loss_spans(row, tokenizer) if span["scored"]]


def answers_of(corpus):
    return [text.removesuffix("<|end|>") for index in range(len(corpus)) for text in scored_texts(corpus[index])]
