from atoll.api import serve
from atoll.cli.common import parse
from atoll.core.imports import preload
from atoll.serving.config import ServeConfig


def main(arguments: list[str]) -> None:
    config = parse(ServeConfig, "serve", arguments)
    preload("atoll.serving.http.server")
    serve(config)
