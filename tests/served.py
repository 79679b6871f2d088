"""What tests of serving share: the stock model's answers, a server in a real process, and cues for it."""

import json
import random
import time
from functools import cache, partial

import httpx
import torch
from processes import Process, as_flags, free_address, until
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM

from atoll.models import ladder
from atoll.models.loading.presets import byte_tokenizer
from atoll.serving.runner.base import PagedRunner

TOKENIZER, END = byte_tokenizer(), 257
_draw = random.Random(0)
_OPENING = "".join(_draw.choices("abcdefgh ", k=50))
PROMPTS = [
    *(_OPENING + "".join(_draw.choices("xyz", k=length)) for length in (1, 14, 30)),
    *("".join(_draw.choices("klmnop ", k=length)) for length in (1, 16, 17, 150)),
]
"""Three open alike, and others end at a page's edges."""


@cache
def stock_model(folder):
    ladder.register_for(folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def stock_log_p(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def assert_greedy(model, prompt, answer):
    """Another token is excused only where the two likeliest tie within rounding."""
    ids = TOKENIZER.encode(prompt) if isinstance(prompt, str) else prompt
    log_p = stock_log_p(model, ids + answer)[len(ids) - 1 : -1]
    assert answer and (log_p.max(1).values - log_p[range(len(answer)), answer]).max() < 1e-4


def write_prompts(path, prompts=PROMPTS):
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


def save_adapter(folder, base, seed=0, **settings):
    """It returns the model with the adapter, as stock peft runs it."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **settings})
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager"), config)
    model.save_pretrained(folder)
    return model.eval()


class Server(Process):
    def __init__(self, log, prepare=(), environment=None, **options):
        self.address = options.get("join") or options.setdefault("listen", free_address())
        own = {"threads": 1} if "join" in options else {"threads": 1, "dtype": "float32", "name": "m"}
        super().__init__(["serve", *as_flags(own | options)], log, prepare, environment)
        self.http = httpx.Client(base_url=f"http://{self.address}", timeout=100, trust_env=False)

    def ready(self):
        return self.wait_for("Serving ")

    def client(self, key="none"):
        import openai

        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"http://{self.address}/v1", api_key=key, max_retries=0, http_client=http)

    def complete(self, prompt, **fields):
        reply = self.http.post(
            "/v1/completions", json={"prompt": prompt, "temperature": 0, "ignore_eos": True, **fields}
        )
        assert reply.status_code == 200, reply.text
        return reply.json()

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        )
        return sum(s.value for s in samples if s.name == f"atoll_{name}" and labels.items() <= s.labels.items())

    def until_idle(self):
        until(lambda: not (self.metric("running") or self.metric("waiting") or self.metric("pages_used")))

    def assert_matches(self, reference, prompts=PROMPTS, **fields):
        """Each token of the prompts and of their answers has the stock model's probability, and answers are greedy."""
        scored = self.complete(prompts, max_tokens=12, logprobs=1, echo=True, **fields)["choices"]
        plain = self.complete(prompts, max_tokens=12, logprobs=0, **fields)["choices"]
        for prompt, first, second in zip(prompts, scored, plain, strict=True):
            ids = [_id_of(token) for token in first["logprobs"]["tokens"]]
            assert ids[:-12] == TOKENIZER.encode(prompt)
            wanted = stock_log_p(reference, ids)[range(len(ids) - 1), ids[1:]]
            torch.testing.assert_close(torch.tensor(first["logprobs"]["token_logprobs"][1:]), wanted, rtol=0, atol=1e-4)
            for choice in (first, second):
                assert_greedy(reference, prompt, ids_of(choice)[-12:])

    def end(self):
        self.http.close()
        self.process.kill()
        self.process.join()


def _id_of(token):
    if token.startswith("<|"):
        return TOKENIZER.convert_tokens_to_ids(token)
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return TOKENIZER.convert_tokens_to_ids(bytes_to_unicode()[ord(token) if len(token) == 1 else int(token[2:], 16)])


def ids_of(choice):
    return [_id_of(token) for token in choice["logprobs"]["tokens"]]


def _slow(seconds):
    start = PagedRunner.start
    PagedRunner.start = lambda self, pieces: (time.sleep(seconds), start(self, pieces))[1]


def slow_passes(seconds):
    return partial(_slow, seconds)


def recite():
    """The model then says what stands between [[ and ]] in its prompt, and ends."""
    start = PagedRunner.start

    def scripted(self, pieces):
        logits = start(self, pieces)()
        for row, sequence in enumerate(piece.sequence for piece in pieces if piece.num_logits):
            _, found, rest = TOKENIZER.decode(sequence.request.prompt).rpartition("[[")
            script = [*TOKENIZER.encode(rest.rpartition("]]")[0]), END]
            if found and sequence.num_output < len(script):
                logits[row, script[sequence.num_output]] += 100
        return lambda: logits

    PagedRunner.start = scripted


def fail_on_long_prompts():
    """As when memory runs out in a stock model."""

    def watch(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].shape[-1] > 30:
            raise RuntimeError("out of memory")

    torch.nn.modules.module.register_module_forward_pre_hook(watch)
