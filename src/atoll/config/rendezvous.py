"""What `--relay` and the keywords of `--join` mean, in every verb that has them."""

from typing import Any

LAN = "lan"
RELAY = "relay"
"""The values of `--join` that stand for an address."""
ANY_LOCAL_PORT = "127.0.0.1:0"

_FIRST_MACHINE_OPTIONS = ("listen", "model", "data", "min_islands")


def fill_in_relay_role(config: Any, listen: str | None = ANY_LOCAL_PORT) -> None:
    """With `--relay`, a machine needs neither `--listen` nor `--join`. This sets the one that it has left out.

    A machine that says what to run is the first, and listens at `listen`. Any other joins.
    """
    if not config.relay or config.join or config.listen:
        return
    if any(getattr(config, option, None) for option in _FIRST_MACHINE_OPTIONS):
        object.__setattr__(config, "listen", listen)
    else:
        object.__setattr__(config, "join", RELAY)
