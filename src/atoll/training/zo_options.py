"""What `--optimizer zo` can and cannot go with."""

from atoll.config.options import flag
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.training import sync_options

OPTIONS = ("zo_epsilon", "zo_directions", "zo_parallel")


def check_zo(config: TrainConfig) -> None:
    defaults = TrainConfig()
    if config.optimizer != "zo":
        given = [flag(name) for name in OPTIONS if getattr(config, name) != getattr(defaults, name)]
        if given := given + ["--sync byte"] * (config.sync == "byte"):
            raise UserError(f"{given[0]} has no meaning without --optimizer zo.")
        return
    if config.sync not in ("auto", "exact", "byte") or sync_options.given(config):
        raise UserError("--optimizer zo exchanges a few numbers a step. It takes --sync exact or byte, as they are.")
    if config.zeropp:
        raise UserError(
            "--optimizer zo cannot go with --zeropp, whose 8-bit weights would round a perturbation away. Leave it out."
        )
    if config.clip not in (0, defaults.clip):
        raise UserError("--optimizer zo has no gradient to --clip. Leave it out, and lower --lr if the loss jumps.")
    if config.zo_directions > config.batch:
        raise UserError(f"Each of the {config.zo_directions} --zo-directions needs a row. Raise --batch to that.")
    if config.sync == "byte" and (config.zo_parallel != "auto" or config.zo_directions < config.first_islands):
        raise UserError(
            "With --sync byte each island tries whole directions. Leave out --zo-parallel, "
            f"and give at least --zo-directions {config.first_islands}."
        )
