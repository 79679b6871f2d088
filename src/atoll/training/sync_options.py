"""From the options of synchronization to a `SyncSettings`, or to the reason why they cannot work."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from atoll.codecs.sparse import UNQUANTIZED
from atoll.config.options import flag
from atoll.config.sections import SyncOptions
from atoll.config.train import TrainConfig
from atoll.core.errors import UserError
from atoll.sync.presets import CODED, FEDERATED, PRESETS, SyncSettings


class _Override(NamedTuple):
    field: str
    """The field of `SyncSettings` that the option sets."""
    applies_to: Callable[[SyncSettings], bool]


_OUTER_STEP = ("streaming", "eager", "co2")
_SEQUENTIAL_CODES = ("sr-sgc", "m-sgc")
OPTIONS = {
    "sync_codec": _Override("codec", lambda sync: sync.steps_alone or sync.kind in ("compressed", *FEDERATED)),
    "sync_every": _Override("every", lambda sync: sync.steps_alone or sync.kind in FEDERATED),
    "sync_delay": _Override("delay", lambda sync: sync.kind in ("delta", "streaming")),
    "sync_rank": _Override("rank", lambda sync: sync.codec == "lowrank" or sync.kind == "powersgd"),
    "sync_bits": _Override("bits", lambda sync: sync.codec in ("lowrank", "topk")),
    "sync_density": _Override("density", lambda sync: sync.codec in ("topk", "mask")),
    "sync_feedback": _Override("feedback", lambda sync: sync.kind in ("compressed", *_OUTER_STEP, *FEDERATED)),
    "sync_fragments": _Override("fragments", lambda sync: sync.kind == "streaming"),
    "outer_lr": _Override("outer_lr", lambda sync: sync.kind in (*_OUTER_STEP, "gossip", *FEDERATED)),
    "outer_momentum": _Override("outer_momentum", lambda sync: sync.kind in (*_OUTER_STEP, "gossip", "compressed")),
    "stragglers": _Override("stragglers", lambda sync: sync.kind in CODED),
    "burst": _Override("burst", lambda sync: sync.kind in _SEQUENTIAL_CODES),
    "window": _Override("window", lambda sync: sync.kind in _SEQUENTIAL_CODES),
    "grace": _Override("grace", lambda sync: sync.kind in _SEQUENTIAL_CODES),
    "round_seconds": _Override("round_s", lambda sync: sync.kind == "fedfix"),
}
"""The options that override a preset. `Job.key` hashes their values in this order."""
_CODEC_DEFAULTS: dict[str, dict[str, Any]] = {
    "lowrank": {"rank": 8, "bits": 4},
    "topk": {"density": 1 / 64, "bits": 2},
    "mask": {"density": 1 / 4},
}


def may_exchange(config: TrainConfig) -> bool:
    has_peers = config.islands > 1 or bool(config.listen or config.join)
    return has_peers or config.pool or config.sync not in ("auto", "exact")


def preset_overrides(options: SyncOptions) -> dict[str, Any]:
    """The fields of a `SyncSettings` that the options set."""
    values = {override.field: getattr(options, option) for option, override in OPTIONS.items()}
    return {field: value for field, value in values.items() if value is not None}


def wanted_sync(options: SyncOptions) -> SyncSettings | None:
    """The preset that `--sync` names, with its overrides. None stands for auto."""
    preset = PRESETS.get(options.sync)
    overrides = preset_overrides(options)
    if preset and options.sync_codec not in (None, preset.codec):
        overrides = _CODEC_DEFAULTS.get(overrides["codec"], {}) | overrides
    settings = dataclasses.replace(preset, **overrides) if preset else None
    _check_overrides_apply(options, settings)
    if options.site_weight != 1 and not options.is_federated:
        raise UserError(f"--site-weight needs a federated run, such as --sync fedcompass, not {options.sync}.")
    if not settings:
        return None
    settings = _with_dependent_defaults(settings, overrides)
    _check_values(settings)
    return settings


def check_fleet(config: TrainConfig, num_runs: int) -> None:
    """On the island that starts a run, which alone knows how many islands it waits for."""
    settings = wanted_sync(config)
    if not settings:
        return
    if settings.kind in ("fedfix", "fedcompass") and not config.steps:
        raise UserError(
            f"--sync {config.sync} ends rounds by the clock, so epochs give it no length. "
            "Give the number of rounds as --steps."
        )
    if settings.spare_islands >= config.first_islands:
        raise UserError(
            f"--sync {config.sync} with --stragglers {settings.stragglers} needs at least {settings.spare_islands + 1} "
            f"islands, and this run has {config.first_islands}. "
            "Raise --islands or --min-islands, or lower --stragglers."
        )
    if settings.steps_in_flight > num_runs:
        raise UserError(
            f"--sync {config.sync} with --burst {settings.burst} and --window {settings.window} has "
            f"{settings.steps_in_flight} steps in flight, which must belong to different runs, and this command trains "
            f"{num_runs}. Add runs with --sweep, as in --sweep lr=1e-4,3e-4, or use --sync coded."
        )


def _check_overrides_apply(options: SyncOptions, settings: SyncSettings | None) -> None:
    for option, override in OPTIONS.items():
        if getattr(options, option) is None or (settings and override.applies_to(settings)):
            continue
        suitable = " or ".join(name for name, preset in PRESETS.items() if override.applies_to(preset))
        if option in ("sync_rank", "sync_bits", "sync_density"):
            suitable += ", or a --sync-codec that has it"
        raise UserError(f"{flag(option)} needs --sync {suitable}, not {options.sync}.")


def _with_dependent_defaults(settings: SyncSettings, overrides: dict[str, Any]) -> SyncSettings:
    if settings.kind == "streaming" and "delay" not in overrides:
        return dataclasses.replace(settings, delay=min(settings.delay, settings.every - 1))
    if settings.kind in ("eager", "co2"):
        return dataclasses.replace(settings, delay=settings.every)
    if settings.kind in _SEQUENTIAL_CODES and "window" not in overrides:
        return dataclasses.replace(settings, window=settings.burst + 1)
    return settings


def _check_values(settings: SyncSettings) -> None:
    if settings.kind == "streaming" and settings.delay >= settings.every:
        raise UserError(f"--sync-delay {settings.delay} must be less than --sync-every {settings.every}.")
    if settings.kind in _SEQUENTIAL_CODES and settings.burst >= settings.window:
        raise UserError(f"--burst {settings.burst} must be less than --window {settings.window}.")
    if settings.kind in FEDERATED and settings.feedback not in ("none", "plain"):
        raise UserError(
            f"Federated sites take --sync-feedback plain. {settings.feedback} needs every site in every round."
        )
    if settings.codec == "lowrank" and settings.bits == UNQUANTIZED:
        raise UserError("Low-rank factors take --sync-bits 1, 2, 4 or 8.")
