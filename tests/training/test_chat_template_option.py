"""`--chat-template`, a template in `chat_template.json`, and one prompt in every verb."""

import json
import shutil

import pytest
from data.look_alikes import QWEN3, assistant, user
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import column
from transformers import AutoTokenizer

import atoll
from atoll.config.rl import RlConfig
from atoll.config.serve import GenerateConfig, ServeConfig
from atoll.config.train import EvalConfig, TrainConfig
from atoll.core.errors import UserError
from atoll.core.records import ReadNotes
from atoll.models.loading import source
from atoll.models.loading.chat_template import read_chat_template
from atoll.reinforcement.job import prepare_rl_job
from atoll.serving.api.bodies import ChatCompletionBody
from atoll.serving.api.requests import RequestBuilder
from atoll.serving.model_info import ModelInfo
from atoll.serving.prompts import read_prompts
from atoll.training.job import open_inputs, prepare_job

OTHER = (
    "{% for m in messages %}<|start|>{{ m.role | upper }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>ASSISTANT: {% endif %}"
)
WITH_TOOLS = "{{ 'Think.' if enable_thinking }}" + QWEN3.replace("<|im_start|>", "<|start|>").replace("im_end", "end")


@pytest.fixture
def template_file(tmp_path):
    path = tmp_path / "other.jinja"
    path.write_text(OTHER)
    return path


@pytest.fixture
def model_with_json_template(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "with-json")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": OTHER}))
    return folder


def test_a_template_only_in_chat_template_json_is_used(model_with_json_template):
    assert source.load_tokenizer(model_with_json_template).chat_template == OTHER


def test_the_template_comes_from_a_file_or_a_model(template_file, model_with_json_template):
    for given_as in (template_file, model_with_json_template, model_with_json_template / "chat_template.json", OTHER):
        assert read_chat_template(str(given_as)) == OTHER


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "is no file"), (b"Hi", "no chat template"), (b"\xff", "Cannot read")]
)
def test_what_is_no_template_is_refused(tmp_path, content, cause):
    if content:
        (tmp_path / "a.jinja").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_chat_template(str(tmp_path / "a.jinja"))


def test_a_run_trains_with_the_template_exports_it_and_is_known_by_it(train, template_file, model_with_json_template):
    run = train(chat_template=template_file, steps=2)
    assert column(run) == column(train("own", model=model_with_json_template, steps=2))
    assert AutoTokenizer.from_pretrained(run / "model").chat_template == OTHER

    template_file.write_text(OTHER + "{# The same tokens. #}")
    with pytest.raises(UserError, match="different run: now --chat-template"):
        train(chat_template=template_file, steps=3)
    assert len(column(train(chat_template=model_with_json_template, steps=3))) == 3


def test_generate_uses_the_template(model, chats, template_file, model_with_json_template):
    options = {"prompts": chats, "max_tokens": 4, "dtype": "float32", "threads": 1}
    given_one = atoll.generate(model=model, chat_template=template_file, **options)["outputs"]
    assert given_one == atoll.generate(model=model_with_json_template, **options)["outputs"]


@pytest.mark.slow
def test_a_joiner_gets_the_template_without_the_file(fleet, template_file, tmp_path):
    islands = fleet(2, chat_template=template_file.name, steps=2)
    for island in islands:
        island.wait()
    assert AutoTokenizer.from_pretrained(tmp_path / "island1/model").chat_template == OTHER
    assert template_file.name not in (tmp_path / "island1/fleet.json").read_text()


PIECES = ["a", " ", "\n", "é", "<|end|>", "<|start|>user\n", "{{ x }}", '"', "\\"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map(lambda pieces: f"w{''.join(pieces)}")
CALL = {"id": "call00001", "type": "function", "function": {"name": "price", "arguments": {"of": "tea"}}}
TOOLS = [{"type": "function", "function": {"name": "price", "description": "Looks up a price."}}]


@st.composite
def requests(draw):
    """A conversation up to the model's turn, as a row and as the body of a request."""
    messages = [{"role": "system", "content": text} for text in draw(st.lists(TEXTS, max_size=2))]
    for question, answer in draw(st.lists(st.tuples(TEXTS, TEXTS), max_size=2)):
        messages += [user(question), assistant(answer)]
    messages.append(user(draw(TEXTS)))
    request = {"messages": messages}
    if draw(st.booleans()):
        result = {"role": "tool", "content": draw(TEXTS), "tool_call_id": CALL["id"]}
        request = {"messages": [*messages, assistant("", tool_calls=[CALL]), result], "tools": TOOLS}
    if draw(st.booleans()):
        request["chat_template_kwargs"] = {"enable_thinking": draw(st.booleans())}
    return request


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, WITH_TOOLS], ids=["own", "given"])
@settings(max_examples=8)
@given(batch=st.lists(requests(), min_size=6, max_size=6))
def test_a_prompt_has_the_same_ids_in_every_verb(model, tmp_path_factory, template, batch):
    path = tmp_path_factory.mktemp("prompts") / "chats.jsonl"
    rows = [request | {"messages": [*request["messages"], assistant("Done.")]} for request in batch]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    shared = {"model": str(model), "chat_template": template}
    on_data = shared | {"data": str(path)}

    def before_last_answer(corpus):
        samples = [corpus[index] for index in range(len(corpus))]
        starts = [(sample.loss_mask[1:] & ~sample.loss_mask[:-1]).nonzero()[0][-1] + 1 for sample in samples]
        return [sample.ids[:start].tolist() for sample, start in zip(samples, starts, strict=True)]

    trained = before_last_answer(prepare_job(TrainConfig(**on_data), weights=False).corpus)
    assert trained == before_last_answer(open_inputs(EvalConfig(**on_data)).read(str(path)))

    model_info = ModelInfo(GenerateConfig(**shared), model)
    assert trained == [prompt.ids for prompt in read_prompts(str(path), model_info, None, ReadNotes())]

    serving = ServeConfig(**shared)
    request_builder = RequestBuilder(serving, ModelInfo(serving, model))
    assert trained == [request_builder.for_chat(ChatCompletionBody(**request), 2048)[0].prompt for request in batch]

    rl = RlConfig(**on_data, reward="exact", lr=0.01)
    prompts = prepare_rl_job(rl, rl.for_trainer(), [], lambda row: None).prompts
    assert trained == [prompt.ids.tolist() for prompt in prompts]
