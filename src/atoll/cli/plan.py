from atoll.api import plan
from atoll.cli.common import parse, report
from atoll.config.plan import PlanConfig
from atoll.planning.text import in_words


def main(arguments: list[str]) -> None:
    config = parse(PlanConfig, "plan", arguments)
    report(config.json, lambda: plan(config), in_words)
