"""`atoll relay`."""

from atoll.api import relay
from atoll.cli.config import parse
from atoll.config.relay import RelayConfig


def main(arguments: list[str]) -> None:
    relay(parse(RelayConfig, "relay", arguments))
