import os

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ATOLL_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    for secret in ("ATOLL_TOKEN", "ATOLL_API_KEY", "ATOLL_METRICS_KEY"):
        os.environ.pop(secret, None)
