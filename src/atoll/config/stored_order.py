"""The order in which a run's folder lists options. It is fixed, so that regrouping the sections changes no file.

The name of a run's default folder is a hash of its identity, which lists the recipe in this order too. An option that
is not named here comes last.
"""

from collections.abc import Iterable

TRAIN_ORDER = """
    model base data columns seq_len overlong chat_template allow_dropped_text template_date dtype threads micro_tokens
    memory seed trust_remote_code json out steps epochs batch lr warmup schedule objective optimizer zo_epsilon
    zo_directions zo_parallel weight_decay clip dropout balance lora lora_alpha train_embeddings train_tokens add_tokens
    ladder recompute compile layout hardware zero shard_degrees zeropp overlap sequence_parallel pipeline
    pipeline_chunks micro_batches stages spread_vocabulary cp_method cp_states split_rows expert_chunks hot_experts
    sweep eval_data holdout holdout_split eval_every eval_rows checkpoint_every keep_checkpoints store sample report_to
    islands listen min_islands join name advertise failure_timeout snapshot_every share set_aside
"""
RL_ORDER = """
    model base data reward out columns chat_template template_date chat steps epochs batch group_size max_tokens seq_len
    temperature staleness stream ratio_clip kl tools max_turns call_timeout call_processes lr warmup schedule optimizer
    weight_decay clip lora lora_alpha train_embeddings seed eval_data holdout holdout_split eval_every eval_rows
    checkpoint_every keep_checkpoints store report_to islands listen min_islands join name layout weight_coding
    max_running failure_timeout dtype kernels threads micro_tokens recompute trust_remote_code json
"""


def in_order(options: Iterable[str], order: str) -> list[str]:
    positions = {option: position for position, option in enumerate(order.split())}
    return sorted(options, key=lambda option: positions.get(option, len(positions)))
