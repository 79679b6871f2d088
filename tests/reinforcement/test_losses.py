"""DAPO, Dr. GRPO and GSPO against TRL's loss, off-policy in isolation, and then in whole runs on each executor."""

from collections import defaultdict
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from families import final_weights
from processes import column, events
from rollouts import sampled_logprobs
from tiers import forced
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from atoll import UserError
from atoll.config.rl import RlConfig
from atoll.models.token_loss import TokenLoss, extras_on
from atoll.training.batch import Batch
from atoll.training.objectives.grpo import Grpo

MAX_TOKENS = 12
IN_TRL = {
    "dapo": {"loss_type": "dapo", "epsilon_low": 0.2, "epsilon_high": 0.28},
    "dr_grpo": {"loss_type": "dr_grpo", "epsilon_low": 0.2, "epsilon_high": 0.2},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4},
}


def trl_loss(loss, logprobs, sampled, reference, advantages, kl):
    """`GRPOTrainer`'s own loss, on a trainer that has nothing but these settings and log-probabilities."""
    from trl import GRPOTrainer

    mask = pad_sequence([torch.ones(len(each)) for each in logprobs], batch_first=True)
    trainer = MagicMock(
        **{"importance_sampling_level": "token", **IN_TRL[loss]},
        beta=kl,
        max_completion_length=MAX_TOKENS,
        current_gradient_accumulation_steps=1,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        use_vllm=False,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        _metrics=defaultdict(lambda: defaultdict(list)),
        args=MagicMock(delta=None, use_bias_correction_kl=False, steps_per_generation=1),
        accelerator=MagicMock(num_processes=1, gather=lambda x: x, reduce=lambda x, **_: x),
    )
    trainer._get_per_token_logps_and_entropies.return_value = pad_sequence(logprobs, batch_first=True), mask, None
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask)
    inputs["old_per_token_logps"] = pad_sequence(sampled, batch_first=True)
    inputs["ref_per_token_logps"] = pad_sequence(reference, batch_first=True)
    return GRPOTrainer._compute_loss(
        trainer, None, inputs | {"advantages": advantages, "num_items_in_batch": mask.sum()}
    )


@pytest.mark.slow
@pytest.mark.parametrize("loss", IN_TRL)
def test_the_loss_and_its_gradient_are_trls_where_ratios_are_clipped(loss):
    torch.manual_seed(0)
    lengths = torch.randint(1, MAX_TOKENS, (40,)).tolist()
    logprobs = [(-3 * torch.rand(length)).requires_grad_() for length in lengths]
    spread = 1e-3 if loss == "gspo" else 0.7
    sampled = [each.detach() + spread * torch.randn(len(each)) for each in logprobs]
    reference = [each.detach() + 0.1 * torch.randn(len(each)) for each in logprobs]
    advantages = torch.randn(len(lengths))
    expected = trl_loss(loss, logprobs, sampled, reference, advantages, kl=0.3)

    low, high = RlConfig(loss=loss).clip_range
    objective = Grpo(1.0, low, 0.3, loss=loss, ratio_clip_high=high, max_tokens=MAX_TOKENS)
    batch = Batch.of([(np.zeros(length + 1), np.arange(length + 1) > 0) for length in lengths]).with_extras(
        sampled_logprobs=[each.numpy() for each in sampled],
        advantages=[np.full(length, value, np.float32) for length, value in zip(lengths, advantages, strict=True)],
    )
    model = MagicMock()
    model.reference_logprobs.return_value = [each.numpy() for each in reference]
    extras = objective.prepare(batch, model).extras_of(range(len(batch)))
    token_loss = TokenLoss(objective, extras_on(torch.device("cpu"), extras), loss_token_counts=lengths)
    factor = 1 / objective.weight(np.array(lengths))
    losses, gradient = token_loss(torch.cat(logprobs), slice(None), factor)

    totals = token_loss.totals
    num_clipped, count = totals.row_metrics["clipped"] if loss == "gspo" else (totals.metrics["clipped"], sum(lengths))
    assert 0.1 < num_clipped / count < 0.9
    torch.testing.assert_close(factor * losses.sum(), expected.detach(), rtol=1e-5, atol=1e-7)
    torch.testing.assert_close(gradient, torch.cat(torch.autograd.grad(expected, logprobs)), rtol=1e-4, atol=1e-8)


def follow_trl(loss, folder, steps, lr, kl):
    """SGD on TRL's loss of the run's own rollouts. Returns each step's loss and gradient norm, and the last weights."""
    model, start = (AutoModelForCausalLM.from_pretrained(folder).eval() for _ in range(2))
    optimizer = torch.optim.SGD(model.parameters(), lr)
    losses = []
    norms = []
    for groups in steps:
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        rewards = torch.tensor([group.rewards for group in groups], dtype=torch.float64)
        advantages = rewards - rewards.mean(1, keepdim=True)
        if loss != "dr_grpo":
            advantages /= rewards.std(1, keepdim=True) + 1e-6
        logprobs = [sampled_logprobs(model, *pair, 1.0) for pair in pairs]
        reference = [sampled_logprobs(start, *pair, 1.0).detach() for pair in pairs]
        sampled = [torch.tensor(rollout.sampled_logprobs) for _, rollout in pairs]
        value = trl_loss(loss, logprobs, sampled, reference, advantages.flatten().float(), kl)
        optimizer.zero_grad()
        value.backward()
        losses.append(value.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item())
        optimizer.step()
    return losses, norms, model.state_dict()


@pytest.mark.parametrize(
    ("loss", "elsewhere"),
    [("dapo", {"layout": "tp=2"}), ("dr_grpo", {"trainers": 2, "layout": "pp=2"}), ("gspo", {"trainers": 2})],
)
def test_runs_follow_trl(loss, elsewhere, rl, start, recipe, trained_on, tmp_path):
    options = {"loss": loss, "steps": 2, "clip": 0, "kl": 0.5, "max_tokens": MAX_TOKENS}
    others = {"elsewhere": start(**options, **elsewhere, out=tmp_path / "elsewhere")}
    if loss == "gspo":
        others["offloaded"] = start([forced()], **options, memory="4GB", out=tmp_path / "offloaded")
        others["sharded"] = start(**options, layout="pp=2", out=tmp_path / "sharded")
    rl("alone", **options)
    losses, norms, weights = follow_trl(loss, recipe["model"], trained_on, recipe["lr"], options["kl"])
    for process in others.values():
        process.wait()
    for name in ("alone", *others):
        run = tmp_path / name
        assert bool(events(run, "loaded")[0]["tiers"]) == (name == "offloaded")
        assert column(run) == pytest.approx(losses, rel=1e-4, abs=1e-6)
        assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
        for key, tensor in final_weights(run).items():
            torch.testing.assert_close(tensor, weights[key], rtol=0, atol=2e-6)
    with pytest.raises(UserError, match=f"--loss is None, not {loss}"):
        rl("alone", **options | {"loss": None})


def test_the_held_out_reward_does_not_depend_on_the_loss(rl, tmp_path):
    (tmp_path / "constant.py").write_text("def half(completion, row):\n    return 0.5\n")
    run = rl("run", loss="dr_grpo", reward=f"{tmp_path / 'constant.py'}:half", steps=1, holdout=2)
    assert column(run, "eval_reward") == [0.5, 0.5]
