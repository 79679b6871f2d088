"""Whole runs against GRPO's formula on stock transformers."""

import json
from pathlib import Path

import pytest
import torch
from families import FAMILIES, save_model, tiny_model
from peft import PeftModel
from processes import column, lines
from rollouts import groups_of, plain_loss, sampled_logprobs, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import atoll
from atoll.models.transforms import AddLora

CALCULATOR = Path(__file__).parents[2] / "examples/rl/calculator.py"


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def follow(model, steps, lr=0.1, **loss):
    """Plain SGD on the run's own rollouts. Returns the gradients' norms."""
    trained, norms = [p for p in model.parameters() if p.requires_grad], []
    for groups in steps:
        for group in groups:
            for rollout in group.rollouts:
                expected = sampled_logprobs(model, group, rollout, loss.get("temperature", 1.0)).tolist()
                assert rollout.sampled_logprobs == pytest.approx(expected, abs=1e-4)
        gradients = torch.autograd.grad(plain_loss(model, groups, **loss), trained, materialize_grads=True)
        norms.append(torch.cat([gradient.flatten() for gradient in gradients]).norm().item())
        with torch.no_grad():
            for parameter, gradient in zip(trained, gradients, strict=True):
                parameter -= lr * gradient
    return norms


def assert_same(run, model, norms):
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4) and min(norms) > 0
    torch.testing.assert_close(load(run / "model").state_dict(), model.state_dict(), rtol=0, atol=2e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_updates_and_the_engines_weights_are_those_of_plain_grpo(family, rl, trained_on, tmp_path):
    run = rl(model=(start := save_model(tmp_path / "start", family)), steps=2, batch=2, clip=0, temperature=0.7)
    assert_same(run, model := load(start), follow(model, trained_on, temperature=0.7))
    assert column(run, "staleness") == [0, 0] and max(column(run, "log_ratio")) < 1e-5


@pytest.mark.parametrize(
    "options", [{"kernels": "torch"}, {"micro_tokens": 1}, {"recompute": "all"}, {"max_running": 1}], ids=str
)
def test_the_update_does_not_depend_on_passes_or_kernels(options, rl, recipe, trained_on):
    run = rl(steps=3, clip=0, **options)
    assert_same(run, model := load(recipe["model"]), follow(model, trained_on))


def test_the_kl_term_is_the_formulas_and_its_reference_outlasts_a_resume(rl, recipe, trained_on):
    run = [rl(steps=steps, clip=0, kl=2.0) for steps in (2, 4)][-1]
    assert_same(run, model := load(recipe["model"]), follow(model, trained_on, kl=2.0, reference=tiny_model()))
    assert column(run, "kl")[0] == 0 and min(column(run, "kl")[1:]) > 1e-5


@pytest.mark.parametrize(
    ("family", "embeddings"), [("llama", False), ("llama", True), ("qwen2", True), ("gpt2", False), ("mixtral", False)]
)
def test_adapters_follow_the_formula_and_reach_the_engine(family, embeddings, rl, trained_on, tmp_path):
    start = save_model(tmp_path / "start", family)
    run = rl(model=start, steps=3, clip=0, kl=0.5, lora=2, train_embeddings=embeddings)
    wrapped = AddLora(2, 4.0, embeddings).wrap(load(start)).eval()
    norms = follow(wrapped, trained_on, kl=0.5, reference=load(start))
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    ids = torch.arange(20)[None]
    for saved in (load(run / "model"), PeftModel.from_pretrained(load(start), run / "adapter")):
        torch.testing.assert_close(saved(ids).logits, wrapped(ids).logits, rtol=0, atol=1e-4)


def test_equal_rewards_change_nothing_and_the_run_says_so(rl, recipe, rewards, capsys):
    run = rl(reward=f"{rewards}:constant", steps=5, optimizer="adamw")
    torch.testing.assert_close(load(run / "model").state_dict(), load(recipe["model"]).state_dict(), rtol=0, atol=0)
    assert column(run, "tied_groups") == [3] * 5 and "teaches nothing" in capsys.readouterr().err


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A model that has learned to ask the calculator for 6*7 or to nap, and then to answer."""
    folder = tmp_path_factory.mktemp("caller")
    nap = 'def nap(seconds: int):\n    __import__("time").sleep(seconds)\n'
    (folder / "tools.py").write_text(f"{CALCULATOR.read_text()}\n{nap}")
    (folder / "reward.py").write_text(
        "def score(completion, row):\n    return len(row['turns']) + (completion == 'It is 42.')\n"
    )

    def chat(question, name, arguments, result, answer):
        call = {"function": {"name": name, "arguments": arguments}}
        turns = [("user", question), ("assistant", ""), ("tool", result), ("assistant", answer)]
        messages = [{"role": role, "content": content} for role, content in turns]
        return {"messages": [messages[0], messages[1] | {"tool_calls": [call]}, *messages[2:]]}

    rows = [chat("Sum?", "calculate", {"expression": "6*7"}, "42", answer) for answer in ("It is 42.", "No idea.")]
    rows += [chat("Tired!", "nap", {"seconds": 600}, "", "Done.")]
    # A template that leaves out the tools' long descriptions, so that the model has little to learn.
    start = save_model(folder / "start", hidden_size=64, intermediate_size=128, head_dim=16)
    tokenizer = AutoTokenizer.from_pretrained(start)
    tokenizer.chat_template = tokenizer.chat_template.replace("in messages", "in messages if message.role != 'system'")
    tokenizer.chat_template = tokenizer.chat_template.replace("message.content", "message.content.split('\\n\\n')[-1]")
    tokenizer.save_pretrained(start)
    data = write_rows(folder / "chats.jsonl", rows)
    options = {"steps": 300, "lr": 5e-3, "dtype": "float32", "threads": 1}
    # That template also cuts the nap's empty result, at its blank line.
    atoll.train(model=start, data=data, out=folder / "run", allow_dropped_text=True, **options)
    tools = {"tools": folder / "tools.py", "reward": f"{folder}/reward.py:score", "max_tokens": 160}
    return tools | {"model": folder / "run/model", "temperature": 0.7}


def test_tool_turns_are_read_by_the_model_and_not_scored(caller, rl, trained_on, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Sum?"}])
    run = rl(**caller, data=data, steps=1, group_size=16, clip=0)
    assert_same(run, model := load(caller["model"]), follow(model, trained_on, temperature=0.7))
    rollout = next(rollout for rollout in trained_on[0][0].rollouts if rollout.completion == "It is 42.")
    seen = [token for token, is_own in zip(rollout.ids, rollout.loss_mask, strict=True) if not is_own]
    expected = "<|start|>user\n<tool_response>\n42\n</tool_response><|end|><|start|>assistant\n"
    assert AutoTokenizer.from_pretrained(caller["model"]).decode(seen) == expected
    assert json.loads(rollout.turns[0]["tool_calls"][0]["function"]["arguments"]) == {"expression": "6*7"}
    assert max(groups_of(run)[0]["rewards"]) == 4 and column(run, "tool_calls")[0] > 8


@pytest.mark.timing
def test_a_tool_that_hangs_ends_its_own_rollout_alone(caller, rl, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Tired!"}, {"prompt": "Sum?"}])
    run = rl(**caller | {"temperature": 0.1}, data=data, steps=1, group_size=2, call_timeout=3)
    tired, busy = groups_of(run)
    assert tired["rewards"] == [1, 1] and all("[tool] 42" in text for text in busy["answers"])
    assert lines(run)[0]["failed_tools"] == 2


def test_without_tools_nothing_is_called(caller, rl, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Sum?", "answer": 7}])
    run = rl(model=caller["model"], data=data, reward="numeric", steps=1, temperature=0.1, max_tokens=160)
    assert all(text.endswith("</tool_call>") for text in groups_of(run)[0]["answers"])
