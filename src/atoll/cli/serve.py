"""`atoll serve`."""

from atoll.api import serve
from atoll.cli.config import parse
from atoll.config.serve import ServeConfig
from atoll.core.imports import preload


def main(arguments: list[str]) -> None:
    config = parse(ServeConfig, "serve", arguments)
    preload("atoll.serving.api.server")
    serve(config)
