"""The values of `--sync`, each with the fields of the `SyncSettings` that it stands for.

They are plain data, so that options can be checked before torch loads. A preset's `kind` names the method that carries
it out, which `sync/presets.py` imports on first use.
"""

from typing import Any

FEDERATED_KINDS = ("fedavg", "fedfix", "fedcompass")

_SPARSE_GRADIENTS = {"kind": "compressed", "codec": "topk", "density": 0.1, "bits": 2}
SYNC_PRESETS: dict[str, dict[str, Any]] = {
    "exact": {"kind": "exact"},
    "delta": {"kind": "delta", "codec": "int8", "delay": 1},
    "lowrank": {"kind": "delta", "codec": "lowrank", "delay": 1, "rank": 8, "bits": 4},
    "streaming": {
        "kind": "streaming",
        "codec": "e3m0",
        "every": 30,
        "delay": 5,
        "outer_lr": 0.4,
        "outer_momentum": 0.9,
        "keep_local": 0.5,
    },
    "diloco": {"kind": "streaming", "every": 50, "fragments": 1, "outer_lr": 0.7, "outer_momentum": 0.9},
    "sparseloco": {
        "kind": "streaming",
        "codec": "topk",
        "every": 30,
        "bits": 2,
        "fragments": 1,
        "density": 1 / 64,
        "feedback": "plain",
        "error_decay": 0.95,
    },
    "eager": {"kind": "eager", "codec": "e3m0", "every": 30, "delay": 30, "outer_lr": 0.4, "outer_momentum": 0.9},
    "co2": {"kind": "co2", "codec": "bf16", "every": 48, "delay": 48, "outer_momentum": 0.5},
    "noloco": {"kind": "gossip", "codec": "bf16", "every": 50, "outer_lr": 0.7, "outer_momentum": 0.5},
    "powersgd": {"kind": "powersgd", "rank": 8},
    "ef": _SPARSE_GRADIENTS | {"feedback": "plain"},
    "ef21": _SPARSE_GRADIENTS | {"feedback": "ef21"},
    "econtrol": _SPARSE_GRADIENTS | {"feedback": "econtrol"},
    "byte": {"kind": "compressed", "codec": "byte"},
    "coded": {"kind": "coded", "stragglers": 1},
    "sr-sgc": {"kind": "sr-sgc", "stragglers": 2, "burst": 1, "window": 2, "grace": 0.3},
    "m-sgc": {"kind": "m-sgc", "stragglers": 1, "burst": 1, "window": 2, "grace": 0.3},
    "fedavg": {"kind": "fedavg", "every": 20},
    "fedfix": {"kind": "fedfix", "every": 20},
    "fedcompass": {"kind": "fedcompass", "every": 20, "outer_lr": 0.9},
    "cellm": {
        "kind": "fedavg",
        "codec": "mask",
        "every": 20,
        "density": 1 / 4,
        "outer_lr": 1e-3,
        "outer_optimizer": "adamw",
    },
}
