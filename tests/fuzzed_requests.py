"""Requests that schemathesis generates from a server's OpenAPI schema, with generated JSON schemas in them."""

import json
import random
from dataclasses import dataclass
from urllib.parse import quote

import httpx
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

_GENERATING = ("/v1/chat/completions", "/v1/completions")
_CONSTRAINTS = (
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)
_COUNTS = st.integers(0, 5) | st.sampled_from([100, 10**4, 10**9, 2**64])
_NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
_SCALARS = st.none() | st.booleans() | _NUMBERS | st.text(max_size=8)
_NAMES = st.sampled_from("abc")
_ATOMS = st.sampled_from(["a", ".", r"\d", r"\w", "[a-z]", r"\p{L}", '[^"]', "é", "(?=a)", r"\1", "^", "$"])
_REPEATS = st.sampled_from(["*", "+", "?", "{3}", "{0,200}", "{1000}"])
_PATTERNS = st.recursive(
    _ATOMS,
    lambda inner: (
        st.builds("({}){}".format, inner, _REPEATS)
        | st.builds("({}|{})".format, inner, inner)
        | st.builds("{}{}".format, inner, inner)
    ),
    max_leaves=6,
)


def _typed(kind, **optional):
    return st.fixed_dictionaries({"type": st.just(kind)}, optional=optional)


def _containers(inner):
    properties = st.dictionaries(_NAMES | st.text(max_size=4), inner, max_size=4)
    return st.one_of(
        _typed("array", items=inner, prefixItems=st.lists(inner, max_size=2), minItems=_COUNTS, maxItems=_COUNTS),
        _typed("object", properties=properties, required=st.lists(_NAMES, unique=True), additionalProperties=inner),
        _typed("object", patternProperties=st.dictionaries(_PATTERNS, inner, max_size=2), minProperties=_COUNTS),
        st.dictionaries(st.sampled_from(["anyOf", "allOf", "oneOf"]), st.lists(inner, max_size=3), max_size=1),
    )


_LEAVES = st.one_of(
    _typed("string", minLength=_COUNTS, maxLength=_COUNTS),
    _typed("string", pattern=_PATTERNS, format=st.sampled_from(["date-time", "email", "uuid", "uri", "ipv6"])),
    _typed("integer", minimum=_NUMBERS, exclusiveMaximum=_NUMBERS, multipleOf=_NUMBERS),
    _typed("number", exclusiveMinimum=_NUMBERS, maximum=_NUMBERS, multipleOf=_NUMBERS),
    _typed("boolean"),
    st.fixed_dictionaries({"enum": st.lists(_SCALARS, max_size=5)}),
    st.fixed_dictionaries({"$ref": st.sampled_from(["#", "#/$defs/a", "#/$defs/b", "#/nowhere"])}),
)
_TREES = st.recursive(_LEAVES, _containers, max_leaves=8)


def chained(count, link=lambda reference: reference):
    """Each definition is `link` of a reference to the next."""
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(count)}
    return {"$defs": definitions | {f"d{count}": {"type": "boolean"}}, "$ref": "#/$defs/d0"}


def optional_properties(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(count)}}


def nested(count):
    schema = {"type": "boolean"}
    for _ in range(count):
        schema = {"type": "array", "items": schema}
    return schema


def doubling(count):
    """Expanded, it has 2**count branches."""
    return chained(count, lambda next: {"allOf": [{"anyOf": [next, next]}, {"anyOf": [next, next]}]})


_SMALL_SCHEMAS = st.builds(lambda root, a, b: root | {"$defs": {"a": a, "b": b}}, _TREES, _TREES, _TREES)
_LARGE_SCHEMAS = st.one_of(
    st.builds(chained, st.integers(1, 5000)),
    st.builds(chained, st.integers(1, 2000), st.just(lambda next: {"type": "object", "properties": {"a": next}})),
    st.builds(optional_properties, st.integers(1, 6000)),
    st.builds(nested, st.integers(1, 300)),
    st.builds(doubling, st.integers(1, 40)),
    st.builds(lambda count: {"enum": [f"v{n * 7919}" for n in range(count)]}, st.integers(1, 50_000)),
)


def _chat(text="Hello", **fields):
    return "/v1/chat/completions", {"messages": [{"role": "user", "content": text}], "max_tokens": 50} | fields


def _text(prompt, **fields):
    return "/v1/completions", {"prompt": prompt, "max_tokens": 50} | fields


_TOOL = {"type": "function", "function": {"name": "f", "parameters": optional_properties(80)}}
LARGE_REQUESTS = {
    "logprobs": lambda: _chat(n=128, max_tokens=400, logprobs=True, top_logprobs=20, ignore_eos=True),
    "streamed logprobs": lambda: _chat(n=128, max_tokens=100, logprobs=True, top_logprobs=20, stream=True),
    "echo": lambda: _text([97] * 900, n=24, echo=True, logprobs=20, max_tokens=1),
    "prompts": lambda: _text([[n % 256, n // 256] * 50 for n in range(1024)], max_tokens=2),
    "stops": lambda: _text("a", n=128, stop=["a" * 255 + str(n % 10) for n in range(16)], logit_bias={"64": 100}),
    "logit_bias": lambda: _text("a", n=128, logit_bias={f"{n % 256:0{3 + n // 256}}": 1 for n in range(1792)}),
    "bad_words": lambda: _text(
        ["a" * n for n in range(1, 129)], bad_words=["a" * n for n in range(2, 120)], min_tokens=8
    ),
    "allowed tokens": lambda: _text("a", n=128, allowed_token_ids=[n % 256 for n in range(20_000)]),
    "choices": lambda: _chat(guided_choice=[f"{n:0100}" for n in range(20_000)]),
    "grammar": lambda: _chat(
        guided_grammar="root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(50_000))
    ),
    "text": lambda: _chat("a " * 7_000_000),
    "token ids": lambda: _text([1] * 1_900_000),
    "messages": lambda: _chat(messages=[{"role": "user", "content": "a"}] * 20_000),
    "parts": lambda: _chat(["a"] * 1_900_000),
    "keys": lambda: _chat(messages=[{"role": "user", "content": "a"} | dict.fromkeys(map(str, range(490_000)), 0)]),
    "tools": lambda: _chat(tools=[_TOOL] * 1024, tool_choice="required"),
    "tool values": lambda: _chat(tools=[{"name": "f", "parameters": {"enum": [0] * 1_900_000}}]),
}
"""They are near the limits of size, where schemathesis does not go."""


@dataclass(frozen=True)
class FuzzedRequest:
    method: str
    path: str
    content: bytes
    has_schema: bool

    def __repr__(self):
        return f"{self.method} {self.path} {self.content[:2000]!r}"


def generate_requests(document, count, seed_value, large=True):
    """About `count` requests. Most are for completions, and are mended to name this server's model and tokens."""
    api = schemathesis.openapi.from_dict(document)
    operations = [api[path][method] for path, methods in document["paths"].items() for method in methods]
    valid = st.one_of([api[path]["post"].as_strategy() for path in _GENERATING])
    invalid = st.one_of([api[path]["post"].as_strategy(GenerationMode.NEGATIVE) for path in _GENERATING])
    anything = st.one_of([operation.as_strategy() for operation in operations])
    requests = []

    @seed(seed_value)
    @settings(
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data(), st.randoms(use_true_random=True))
    def collect(data, draw):
        (cases,) = draw.choices([valid, invalid, anything], [7, 1.5, 1.5])
        case = data.draw(cases)
        body = case.body
        has_schema = cases is valid and draw.random() < 0.6
        if cases is valid:
            body = _mended(body)
        if has_schema:
            is_large = large and draw.random() < 0.15
            body = _with_schema(body, data.draw(_LARGE_SCHEMAS if is_large else _SMALL_SCHEMAS), draw)
        path = case.path.format_map({name: quote(str(value)) for name, value in (case.path_parameters or {}).items()})
        content = body if isinstance(body, bytes) else json.dumps(body, default=str).encode()
        requests.append(FuzzedRequest(case.method, path, content if case.method == "POST" else b"", has_schema))

    collect()
    if large:
        path, body = random.Random(seed_value).choice(list(LARGE_REQUESTS.values()))()
        requests.append(FuzzedRequest("POST", path, json.dumps(body).encode(), has_schema=False))
    return requests


def _mended(body):
    """OpenAPI cannot say which models, tokens and tools there are, so few requests would reach the engine."""
    body = {key: value for key, value in body.items() if key not in ("model", "best_of", "tool_choice")}
    body["logit_bias"] = {str(n): bias for n, bias in enumerate(body.get("logit_bias", {}).values(), start=120)}
    if "json_schema" not in (body.get("response_format") or {}):
        body.pop("response_format", None)
    for key in ("stop_token_ids", "allowed_token_ids"):
        body[key] = [int(token) % 256 for token in body.get(key) or []] or None
    if body.get("top_logprobs"):
        body["logprobs"] = True
    for key in [key for key in _CONSTRAINTS if body.get(key)][1:]:
        del body[key]
    if "messages" in body:
        body["messages"] = [turn | {"content": turn.get("content") or ""} for turn in body["messages"]]
    else:
        body["prompt"] = _mended_prompt(body["prompt"])
    return body


def _mended_prompt(prompt):
    if isinstance(prompt, int | float):
        return int(prompt) % 256
    if isinstance(prompt, str):
        return prompt or "a"
    return [_mended_prompt(part) for part in prompt] or [97]


def _with_schema(body, schema, draw):
    body = {key: value for key, value in body.items() if key not in (*_CONSTRAINTS, "min_tokens")}
    if "messages" in body and draw.random() < 0.4:
        parameters = {"type": "object", "properties": {"a": schema}, "$defs": schema.get("$defs", {})}
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
        return body | {"tools": [tool], "tool_choice": draw.choice(["required", "required", "auto"])}
    return body | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


def send(client, request):
    """The status. A stream that ends with a server's error counts as 500."""
    with client.stream(request.method, request.path, content=request.content) as reply:
        content = reply.read()
    if reply.headers.get("content-type") == "text/event-stream":
        *_, last, done, _ = [b"", *content.split(b"\n\n")]
        assert done == b"data: [DONE]", request
        error = json.loads(last.removeprefix(b"data: ")).get("error")
        return 200 if not error else 500 if error["type"] == "server_error" else 400
    if 400 <= reply.status_code < 500:
        assert json.loads(content)["error"]["message"], request
    return reply.status_code


def client_of(server, timeout_s=100):
    return httpx.Client(base_url=server.http.base_url, timeout=timeout_s, trust_env=False)
