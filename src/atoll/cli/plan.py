"""`atoll plan`."""

from atoll.api import plan
from atoll.cli.config import parse
from atoll.cli.results import print_result
from atoll.config.plan import PlanConfig
from atoll.planning.text import format_plan


def main(arguments: list[str]) -> None:
    config = parse(PlanConfig, "plan", arguments)
    print_result(config.json, lambda: plan(config), format_plan)
