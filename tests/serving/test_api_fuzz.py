"""A short, seeded run of what `benchmarks/api_fuzz.py` does."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fuzzed_requests import generate_requests, send


def test_generated_requests_cause_no_crash_and_no_500(serve):
    server = serve(context=256, max_tokens=8).ready()
    expected = server.complete("Hello")["choices"]
    requests = generate_requests(server.http.get("/openapi.json").json(), 60, seed_value=0, large=False)
    with ThreadPoolExecutor(3) as pool:
        statuses = list(pool.map(partial(send, server.http), requests))
    assert [request for request, status in zip(requests, statuses, strict=True) if status >= 500] == []
    answered = Counter(request.has_schema for request, status in zip(requests, statuses, strict=True) if status == 200)
    assert answered[True] >= 3 and answered[False] >= 3 and 400 in statuses
    server.until_idle()
    assert server.complete("Hello")["choices"] == expected
    assert "Traceback" not in server.errors
