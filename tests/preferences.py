"""Preference data, and the four objectives as their papers' formulas on a stock model."""

import json
import random

import torch
from torch.nn import functional as F

from atoll.models import head

SETTINGS = {
    "dpo": {"beta": 0.3},
    "orpo": {"beta": 0.4},
    "simpo": {"beta": 1.5, "simpo_gamma": 0.7},
    "kto": {"beta": 0.2, "desirable_weight": 1.5, "undesirable_weight": 0.5},
}


def write_preferences(path, kind="pairs", num_rows=7, seed=0):
    """Prompts and responses have from 1 to 40 letters. Some pairs' responses begin alike."""
    draw = random.Random(seed)

    def text(letters):
        return "".join(draw.choices(letters, k=draw.randint(1, 40)))

    rows = []
    for index in range(num_rows):
        prompt = f"{index} {text('pqr')}"
        opening = "So, " * (index % 2)
        chosen = opening + text("abc")
        rejected = opening + text("cde")
        if kind == "pairs":
            rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
        else:
            is_desirable = index % 3 > 0
            rows.append({"prompt": prompt, "completion": chosen if is_desirable else rejected, "label": is_desirable})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def small_chunks(patch=setattr):
    """For `prepare`: a response then spans several of the head's chunks."""
    patch(head, "logits_chunk_tokens", lambda *_: 24)


def logprobs_of(model, sample):
    ids, loss_mask = map(torch.from_numpy, sample)
    logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    return logprobs[loss_mask[1:]]


def log_ratio(model, reference, sample):
    return logprobs_of(model, sample).sum() - logprobs_of(reference, sample).sum().detach()


def pair_loss(objective, model, reference, pairs, beta, simpo_gamma=0.0):
    """The mean loss, and the metrics."""
    if objective == "dpo":
        scores = torch.stack([log_ratio(model, reference, sample) for pair in pairs for sample in pair])
    else:
        scores = torch.stack([logprobs_of(model, sample).mean() for pair in pairs for sample in pair])
    chosen, rejected = scores.view(-1, 2).T
    if objective == "orpo":
        log_odds_ratios = torch.logit(chosen.exp()) - torch.logit(rejected.exp())
        losses = -chosen - beta * F.logsigmoid(log_odds_ratios)
    else:
        losses = -F.logsigmoid(beta * (chosen - rejected) - simpo_gamma)
    metrics = {
        "reward_margin": beta * (chosen - rejected),
        "reward_accuracy": (chosen > rejected).float(),
        "chosen_reward": beta * chosen,
        "rejected_reward": beta * rejected,
    }
    return losses.mean(), {name: values.mean().item() for name, values in metrics.items()}


def kto_loss(model, reference, samples, labels, mismatched, beta, desirable_weight, undesirable_weight):
    ratios = torch.stack([log_ratio(model, reference, sample) for sample in samples])
    kl = torch.stack([log_ratio(model, reference, sample) for sample in mismatched]).mean().clamp(min=0).detach()
    labels = torch.tensor(labels)
    desirable = ratios[labels]
    undesirable = ratios[~labels]
    total = desirable_weight * (1 - torch.sigmoid(beta * (desirable - kl))).sum()
    total += undesirable_weight * (1 - torch.sigmoid(beta * (kl - undesirable))).sum()
    metrics = {
        "reward_margin": beta * (desirable.mean() - undesirable.mean()),
        "reward_accuracy": torch.cat([desirable > kl, undesirable < kl]).float().mean(),
        "chosen_reward": beta * desirable.mean(),
        "rejected_reward": beta * undesirable.mean(),
        "kl": kl,
    }
    return total / len(samples), {name: value.item() for name, value in metrics.items()}
