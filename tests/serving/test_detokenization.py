"""Incremental detokenization and stop strings against stock `decode`, for byte-level and SentencePiece tokenizers."""

import copy
import random
from functools import cache, partial

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from atoll.core.errors import UserError
from atoll.serving.detokenizer import TextDelta, TextStreamFactory
from atoll.serving.messages import RequestUpdate

SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>"]
TEXT = "a red fox, é 🦊 狐狸\n  ate the red hen ."
KINDS = ["byte-level", "llama", "gemma", "metaspace"]


@cache
def tokenizer_of(kind):
    if kind == "byte-level":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=285, special_tokens=SPECIAL, initial_alphabet=alphabet)
        backend.train_from_iterator([TEXT], trainer)
    else:
        pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁aredfoxthn,."]
        merges = [("▁", "▁"), ("▁", "a"), ("▁", "r"), ("e", "d"), ("▁r", "ed"), ("▁", "f"), ("o", "x"), ("▁", ".")]
        vocabulary = {piece: id for id, piece in enumerate([*pieces, *map("".join, merges)])}
        backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = {
            "llama": decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)]),
            "gemma": decoders.Sequence(steps),
            "metaspace": decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()]),
        }[kind]
        backend.add_special_tokens(SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="</s>")


def written(kind, tokens, stops=(), before=(), step=1, skips=True, **options):
    tokenizer = tokenizer_of(kind)
    writer = TextStreamFactory(tokenizer)(
        partial(tokenizer.decode, skip_special_tokens=skips), before, stops, [], **options
    )
    whole = TextDelta()
    for start in range(0, len(tokens), step):
        finish = "length" if start + step >= len(tokens) else None
        whole.add(writer.take(RequestUpdate(0, tokens[start : start + step], finish=finish)))
        if whole.finish:
            break
    return whole


def random_tokens(draw, tokenizer, is_valid=False):
    """Pieces of text and runs of special tokens. Unless `is_valid`, cut characters and ids past the vocabulary too."""
    tokens = []
    for _ in range(draw.randint(1, 6)):
        start = draw.randrange(len(TEXT))
        piece = tokenizer.encode(TEXT[start : start + draw.randint(1, 5)])
        kinds = [piece, piece, draw.choices(range(len(SPECIAL)), k=draw.randint(1, 6))]
        if not is_valid:
            kinds += [piece[: draw.randint(1, len(piece))], [draw.randrange(len(tokenizer) + 5)]]
        tokens += draw.choice(kinds)
    return tokens


@pytest.mark.slow
@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_any_tokens_give_stock_decodes_text(kind, skips):
    draw, tokenizer = random.Random(0), tokenizer_of(kind)
    for _ in range(400):
        tokens = random_tokens(draw, tokenizer)
        whole = written(kind, tokens, step=draw.randint(1, 3), skips=skips)
        assert (whole.text, whole.tokens) == (tokenizer.decode(tokens, skip_special_tokens=skips), tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_and_its_completion_add_up_to_stock_decodes_text(kind):
    draw, tokenizer = random.Random(0), tokenizer_of(kind)
    decode = partial(tokenizer.decode, skip_special_tokens=True)
    for _ in range(400):
        prompt, tokens = (random_tokens(draw, tokenizer, is_valid=True) for _ in range(2))
        assert decode(prompt) + written(kind, tokens, before=prompt).text == decode(prompt + tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_run_of_byte_tokens_keeps_every_character(kind):
    text = "é🦊狐" * 60
    assert written(kind, tokenizer_of(kind).encode(text)).text == text


@pytest.mark.slow
@pytest.mark.parametrize("includes_stop", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_completion_ends_at_the_token_that_completes_a_stop_string(kind, includes_stop):
    draw, tokenizer = random.Random(0), tokenizer_of(kind)
    for _ in range(300):
        tokens = random_tokens(draw, tokenizer, is_valid=True)
        stop = draw.choice(["\n", "é", "🦊 ", "狐狸", " red", "e", "d f", "\n "])
        texts = [tokenizer.decode(tokens[:end], skip_special_tokens=True) for end in range(len(tokens) + 1)]
        end = next((end for end, text in enumerate(texts) if stop in text), None)
        wanted = (texts[-1], tokens, "length")
        if end:
            wanted = (texts[end].partition(stop)[0] + stop * includes_stop, tokens[:end], "stop")
        whole = written(kind, tokens, [stop], step=draw.randint(1, 3), includes_stop=includes_stop)
        assert (whole.text, whole.tokens, whole.finish) == wanted


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stop_string_may_be_or_hold_a_special_token(kind, skips):
    tokens = tokenizer_of(kind).encode("a<|user|>red\n<|user|>fox")
    first = "a" + "<|user|>" * (not skips)
    for stop, text in (("<|user|>", "a"), ("\n<|user|>", f"{first}red"), ("<|user|>f", f"{first}red\n")):
        whole = written(kind, tokens, [stop], skips=skips)
        assert (whole.text, whole.finish) == (text, "stop")
    spelled = [token for piece in ("a<|us", "er|>red") for token in tokenizer_of(kind).encode(piece)]
    assert written(kind, spelled, ["<|user|>"], skips=skips).text == "a"


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize(("min_tokens", "text"), [(1, ""), (2, "n,,"), (4, "n,,"), (5, "n,,n,,")])
def test_no_stop_string_counts_that_ends_within_min_tokens(min_tokens, text, step):
    tokens = tokenizer_of("gemma").encode("n,,n,,n,,")
    assert written("gemma", tokens, ["n,"], step=step, min_tokens=min_tokens).text == text


def test_stop_strings_that_spell_too_many_special_tokens_are_refused():
    tokenizer = copy.deepcopy(tokenizer_of("gemma"))
    tokenizer.add_tokens(names := [f"<unused{number}>" for number in range(65)], special_tokens=True)
    with pytest.raises(UserError, match="more than 64 special tokens"):
        TextStreamFactory(tokenizer)(tokenizer.decode, [], ["".join(names)], [])
