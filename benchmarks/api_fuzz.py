"""Requests generated from the server's OpenAPI schema, with generated JSON schemas, beside a steady client.

    python benchmarks/api_fuzz.py --seconds 600

It starts its own server on loopback, with a tiny random model unless --model names one. It exits with 1 after a crash,
a status of 500 or above, or if the steady client fails or waits 1 s longer than its median when alone.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

BATCH = 40
ALLOWED_DELAY_S = 1.0


def steady_client(url: str, stop: Any, results: Any) -> None:
    """In a process of its own, so that generating requests does not delay it."""
    body = {"prompt": "Once upon a time", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        while not stop.wait(0.05):
            began = time.monotonic()
            try:
                status = client.post("/v1/completions", json=body).status_code
            except httpx.TransportError:
                status = 0
            results.put((time.monotonic() - began, status, began))
    results.put(None)


def fuzz(
    server: Any, args: argparse.Namespace, spans: list[tuple[float, float, str]]
) -> tuple[Counter[str], list[str]]:
    """The count of each outcome, and the requests that went wrong. `spans` gets when each request ran."""
    from fuzzed_requests import FuzzedRequest, client_of, generate_requests, send

    document = server.http.get("/openapi.json").json()
    deadline = time.monotonic() + args.seconds
    client = client_of(server, args.patience)

    def outcome_of(request: FuzzedRequest) -> str | None:
        began = time.monotonic()
        if began > deadline:
            return None
        try:
            return str(send(client, request))
        except httpx.TimeoutException:
            return "abandoned"
        except httpx.TransportError:
            return "broken"
        finally:
            spans.append((began, time.monotonic(), f"{len(request.content):,} bytes: {str(request)[:300]}"))

    counts: Counter[str] = Counter()
    failures = []
    with client, ThreadPoolExecutor(args.clients) as pool:
        seeds = itertools.count(args.seed * 1_000_000)
        batch = generate_requests(document, BATCH, next(seeds))
        while time.monotonic() < deadline and server.process.is_alive():
            outcomes = zip(batch, pool.map(outcome_of, batch), strict=True)
            batch = generate_requests(document, BATCH, next(seeds))
            for request, outcome in outcomes:
                if outcome:
                    counts[outcome] += 1
                    counts["200 with a generated schema"] += outcome == "200" and request.has_schema
                    if outcome == "broken" or outcome.startswith("5"):
                        failures.append(f"{outcome}: {request}")
    return counts, failures


def measure(server: Any, args: argparse.Namespace) -> bool:
    context = multiprocessing.get_context("spawn")
    stop = context.Event()
    results = context.Queue()
    steady = context.Process(target=steady_client, args=(f"http://{server.address}", stop, results), daemon=True)
    steady.start()
    usual_s = statistics.median(results.get()[0] for _ in range(30))
    spans: list[tuple[float, float, str]] = []
    counts, failures = fuzz(server, args, spans)
    stop.set()
    waits_s, statuses, starts = zip(*iter(results.get, None), strict=True)
    num_failed = sum(status != 200 for status in statuses)
    has_crashed = not server.process.is_alive() or "Traceback" in server.errors

    with_schema = counts.pop("200 with a generated schema", 0)
    print(*failures, sep="\n", end="\n" if failures else "")
    print(f"requests: {counts.total():,} in {args.seconds:g} s")
    print("statuses:", ", ".join(f"{outcome}: {count:,}" for outcome, count in sorted(counts.items())))
    print(f"answered with a generated schema: {with_schema:,}")
    print(f"steady client: {len(waits_s):,} requests, {num_failed} failed")
    print(f"its wait: median {usual_s:.3f} s alone; {statistics.median(waits_s):.3f} s, worst {max(waits_s):.3f} s")
    worst_s, worst_began = max(zip(waits_s, starts, strict=True))
    for began, ended, request in spans:
        if began < worst_began + worst_s / 2 < ended:
            print(f"  beside the worst: {request}")
    print(f"server: {'crashed' if has_crashed else 'no crash'}")
    if has_crashed:
        print(server.errors[-4000:])
    return not (failures or num_failed or has_crashed) and max(waits_s) < usual_s + ALLOWED_DELAY_S


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--model")
    parser.add_argument("--clients", type=int, default=2, help="how many generated requests run at once")
    parser.add_argument("--patience", type=float, default=10, help="seconds of silence before one is abandoned")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    # Late, so that the steady client's process does not import torch.
    from families import save_model
    from served import Server

    with tempfile.TemporaryDirectory() as work:
        model = args.model or save_model(Path(work, "model"))
        server = Server(Path(work, "log"), model=model, context=args.context)
        try:
            has_passed = measure(server.ready(), args)
        finally:
            server.end()
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
