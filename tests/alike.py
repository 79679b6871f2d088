"""The recipe under which a layout is compared with one process."""

# SGD shows a wrong factor in any gradient, which AdamW would hide. The clip acts at every step.
STEPS = {"steps": 3, "batch": 7, "optimizer": "sgd", "lr": 0.5, "clip": 0.1, "weight_decay": 0.1, "holdout": 2}
CHANGES = {
    "llama": {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
    "granite": {"tie_word_embeddings": True},
    "qwen2": {"num_attention_heads": 6, "num_key_value_heads": 3},
    "mixtral": {"router_aux_loss_coef": 0.5},
    "qwen3_moe": {"router_aux_loss_coef": 0.5, "output_router_logits": True},
}
