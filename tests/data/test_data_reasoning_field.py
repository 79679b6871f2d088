from data.look_alikes import assistant, load, scored_texts, tokenizer_with, user

# As gpt-oss's does, it reads an answer's reasoning from `thinking`, and writes it in a channel of its own.
READS_THINKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role }}"
    "{% if m.thinking %}{{ '<|head|>analysis<|/head|>' + m.thinking + '<|eom_id|><|im_start|>assistant' }}{% endif %}"
    "{{ ('<|head|>final' if m.role == 'assistant' else '') + '<|/head|>' + m.content + '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant' }}{% endif %}"
)


def test_reasoning_is_trained_with_a_template_that_calls_it_thinking(tmp_path):
    """transformers passes `reasoning_content` on under that name from 5.21, which is why that is the lower bound."""
    tokenizer = tokenizer_with(READS_THINKING)
    records = [{"messages": [user("Hi"), assistant("Hello!", reasoning_content="Greet.")]}]
    (trained,) = scored_texts(load(tmp_path / "a.jsonl", records, tokenizer)[0], tokenizer)
    assert "Greet." in trained
    assert trained.endswith("Hello!<|eot_id|>")
