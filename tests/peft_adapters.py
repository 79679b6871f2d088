"""Adapter folders as stock peft and its trainers write them, and the models that peft makes of them."""

from functools import partial

import peft
import torch
from families import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from atoll.models.loading.presets import byte_tokenizer

_QV = ["q_proj", "v_proj"]
KINDS = {
    "lora": lambda: peft.LoraConfig(r=4, target_modules="all-linear"),
    "patterns": lambda: peft.LoraConfig(
        r=4,
        target_modules=[*_QV, "k_proj", "up_proj", "down_proj"],
        use_rslora=True,
        rank_pattern={"k_proj": 2},
        alpha_pattern={"layers.1.self_attn.v_proj": 3},
    ),
    "dropout": lambda: peft.LoraConfig(r=4, target_modules=r".*\.[qv]_proj", lora_dropout=0.2),
    "dora": lambda: peft.LoraConfig(r=4, target_modules="all-linear", use_dora=True),
    "pissa": lambda: peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights="pissa"),
    "olora": lambda: peft.LoraConfig(r=4, target_modules=_QV, init_lora_weights="olora"),
    "saved head": lambda: peft.LoraConfig(r=4, target_modules=_QV, modules_to_save=["lm_head", "norm"]),
    "saved ends": lambda: peft.LoraConfig(r=4, target_modules=_QV, modules_to_save=["embed_tokens", "lm_head"]),
    "lora on ends": lambda: peft.LoraConfig(r=4, target_modules=["embed_tokens", "lm_head", "q_proj"]),
    "tokens": lambda: peft.LoraConfig(r=4, target_modules=_QV, trainable_token_indices=[257, 97, 5]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "lokr": lambda: peft.LoKrConfig(r=2, target_modules=_QV),
    "vera": lambda: peft.VeraConfig(r=4, target_modules=_QV),
}
PROMPT_KINDS = {
    "prompt tuning": peft.PromptTuningConfig,
    "prefix tuning": peft.PrefixTuningConfig,
    "p-tuning": partial(peft.PromptEncoderConfig, encoder_hidden_size=8),
}


def adapted(base, kind="lora", new_tokens=(), name="default"):
    """peft's model and its tokenizer, as if it had been trained."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(base)
    if new_tokens:
        tokenizer.add_tokens(list(new_tokens))
        model.resize_token_embeddings(len(tokenizer))
    config = KINDS[kind]()
    config.task_type = "CAUSAL_LM"
    model = peft.get_peft_model(model, config, adapter_name=name)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval(), tokenizer


def save_adapter(folder, base, kind="lora", **options):
    model, _ = adapted(base, kind)
    model.save_pretrained(folder, **options)
    return model


def save_prompted(folder, base, kind):
    """It returns peft's forward pass, without the logits of the virtual tokens."""
    torch.manual_seed(0)
    config = PROMPT_KINDS[kind](task_type="CAUSAL_LM", num_virtual_tokens=3)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    model = stock_peft(folder)

    def forward(input_ids, **options):
        output = model(input_ids=input_ids, **options)
        output.logits = output.logits[:, -input_ids.shape[1] :]
        return output

    return forward


def stock_peft(folder, **options):
    return peft.AutoPeftModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options).eval()


@torch.no_grad()
def assert_same_logits(model, expected):
    size = expected.config.get_text_config().vocab_size
    ids = torch.tensor([[5, 97, 256, 257, 98, size - 1, 99, 10]])
    torch.testing.assert_close(model(input_ids=ids).logits, expected(input_ids=ids).logits, rtol=1e-4, atol=1e-4)


def save_base_model(folder, family="llama", **changes):
    """A model whose template ends a turn with token 257, which has rows of zeros."""
    model = tiny_model(family, **changes)
    with torch.no_grad():
        model.get_input_embeddings().weight[257] = 0
        model.get_output_embeddings().weight[257] = 0
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder
