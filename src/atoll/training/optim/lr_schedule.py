"""The learning rate of each step: a linear warm-up, and then a decay."""

import math

from atoll.config.sections import ScheduleOptions

_FINAL_SHARE = 0.1


def learning_rate(config: ScheduleOptions, step: int, num_steps: int) -> float:
    assert config.lr is not None
    warmup_steps = round(config.warmup * num_steps if config.warmup < 1 else config.warmup)
    if step <= warmup_steps:
        return config.lr * step / warmup_steps
    # A federated site numbers its local steps beyond the run's last round, where a warm-up may end.
    progress = (step - warmup_steps) / max(num_steps - warmup_steps, 1)
    decays = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
    final_share = config.min_lr / config.lr if config.lr and config.min_lr is not None else _FINAL_SHARE
    return config.lr * (final_share + (1 - final_share) * decays[config.schedule])
