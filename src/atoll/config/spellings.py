"""What TRL, Axolotl, vLLM and llama.cpp call atoll's options. Errors suggest atoll's name from this table."""

from collections.abc import Collection
from typing import NamedTuple


class Spelling(NamedTuple):
    """Each project's names are separated by spaces. TRL's include those of transformers' `TrainingArguments`."""

    option: str
    trl: str = ""
    axolotl: str = ""
    vllm: str = ""
    note: str = ""
    """How the meaning differs."""
    llama_cpp: str = ""

    @property
    def names(self) -> list[str]:
        return f"{self.trl} {self.axolotl} {self.vllm} {self.llama_cpp}".split()


SPELLINGS = (
    Spelling("model", "model_name_or_path", "base_model"),
    Spelling("model", "model_revision", "revision_of_model", "revision", "Write it as NAME@REVISION."),
    Spelling("chat_template", "chat_template_path", "chat_template_jinja"),
    Spelling("data", "dataset_name", "datasets"),
    Spelling("eval_data", axolotl="test_datasets"),
    Spelling("holdout", axolotl="val_set_size"),
    Spelling("columns", "dataset_text_field", note="Write it as text=NAME."),
    Spelling("seq_len", "max_length", "sequence_len"),
    Spelling("out", "output_dir", "output_dir"),
    Spelling("out", "resume_from_checkpoint", "resume_from_checkpoint", note="The same output folder resumes a run."),
    Spelling("steps", "max_steps", "max_steps"),
    Spelling("epochs", "num_train_epochs", "num_epochs"),
    Spelling(
        "batch",
        "per_device_train_batch_size gradient_accumulation_steps",
        "batch_size micro_batch_size gradient_accumulation_steps",
        note="It is the global batch size: the per-device size, times the accumulation steps, times the devices.",
    ),
    Spelling("lr", "learning_rate", "learning_rate"),
    Spelling("warmup", "warmup_steps", "warmup_steps warmup_ratio", note="A value below 1 is a fraction of all steps."),
    Spelling("schedule", "lr_scheduler_type", "lr_scheduler"),
    Spelling("min_lr", "min_lr_rate", "cosine_min_lr_ratio", note="It is the learning rate itself, not a ratio."),
    Spelling("optimizer", "optim"),
    Spelling("clip", "max_grad_norm", "max_grad_norm"),
    Spelling("lora", "use_peft lora_r", "adapter lora_r", note="Give it the LoRA rank, such as 16."),
    Spelling("lora_targets", "lora_target_modules target_modules", "lora_target_modules lora_target_linear"),
    Spelling("rslora", "use_rslora", "peft_use_rslora"),
    Spelling("dora", "use_dora", "peft_use_dora"),
    Spelling("train_embeddings", "lora_modules_to_save", "lora_modules_to_save", note="It is a switch for both ends."),
    Spelling("add_tokens", axolotl="tokens"),
    Spelling("dtype", "bf16", "bf16", note="Give it bfloat16."),
    Spelling("dtype", "fp16", "fp16", note="Give it float16."),
    Spelling("recompute", "gradient_checkpointing", "gradient_checkpointing", note="Give it all or none."),
    Spelling("compile", "torch_compile", "torch_compile", note="Give it always or never."),
    Spelling("layout", "fsdp deepspeed", "fsdp deepspeed", note="Write it as fsdp=N."),
    Spelling("layout", "", "tensor_parallel_size", "tensor_parallel_size", "Write it as tp=N."),
    Spelling("layout", vllm="pipeline_parallel_size", note="Write it as pp=N."),
    Spelling("layout", vllm="data_parallel_size", note="Write it as dp=N."),
    Spelling("layout", vllm="enable_expert_parallel", note="Write it as ep=N."),
    Spelling("eval_every", "eval_steps", "eval_steps"),
    Spelling("metric", "metric_for_best_model predict_with_generate", "do_causal_lm_eval eval_causal_lm_metrics"),
    Spelling("metric_tokens", "generation_max_length", "eval_max_new_tokens"),
    Spelling("patience", "load_best_model_at_end", "early_stopping_patience", note="Give it a number of evaluations."),
    Spelling("checkpoint_every", "save_steps", "save_steps"),
    Spelling("keep_checkpoints", "save_total_limit", "save_total_limit"),
    Spelling("push_to_hub", "hub_model_id", "hub_model_id"),
    Spelling("hub_public", "hub_private_repo", note="A repository is private unless it is given."),
    Spelling("teacher", "teacher_model_name_or_path"),
    Spelling("distill_temperature", axolotl="kd_temperature"),
    Spelling("distill_weight", axolotl="kd_alpha kd_ce_alpha", note="The cross-entropy's weight is 1 minus it."),
    Spelling("group_size", "num_generations"),
    Spelling("max_tokens", "max_completion_length"),
    Spelling("kl", "beta"),
    Spelling("objective", "loss_type", "rl", note="Give it dpo, orpo, simpo or kto."),
    Spelling("beta", axolotl="rl_beta dpo_beta orpo_alpha"),
    Spelling("desirable_weight", axolotl="kto_desirable_weight"),
    Spelling("undesirable_weight", axolotl="kto_undesirable_weight"),
    Spelling("ratio_clip", "epsilon"),
    Spelling("ratio_clip_high", "epsilon_high"),
    Spelling("loss", "loss_type importance_sampling_level scale_rewards", note="Give it dapo, dr_grpo or gspo."),
    Spelling("reward", "reward_funcs", note="Write it as FILE.py:FUNCTION."),
    Spelling("listen", vllm="host port", note="Write it as HOST:PORT."),
    Spelling("name", vllm="served_model_name"),
    Spelling("context", vllm="max_model_len"),
    Spelling("max_running", vllm="max_num_seqs"),
    Spelling("batch_tokens", vllm="max_num_batched_tokens"),
    Spelling("cache_tokens", vllm="gpu_memory_utilization", note="It is the size of the KV cache in tokens."),
    Spelling("cache_dtype", vllm="kv_cache_dtype", note="For 8 bits, give it int8."),
    Spelling("cache_dtype", llama_cpp="cache_type_k cache_type_v ctk ctv", note="It sets both keys and values."),
    Spelling("prefix_cache", vllm="enable_prefix_caching", note="It is on by default."),
    Spelling("quantize", vllm="quantization"),
    Spelling("speculate", vllm="speculative_config", note="Give it the number of draft tokens."),
    Spelling("adapters", vllm="enable_lora lora_modules", note="Write each as NAME=FOLDER."),
)


def find_spelling(name: str, options: Collection[str]) -> Spelling | None:
    """The row in which another project's `name` stands for one of a verb's `options`."""
    for row in SPELLINGS:
        if row.option in options and name in row.names:
            return row
    return None
