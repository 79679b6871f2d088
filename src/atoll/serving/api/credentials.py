"""A server's secrets: the clients' API keys and the workers' token, from the environment or generated."""

import os
from dataclasses import dataclass

from atoll.config.serve import ServeConfig
from atoll.core.errors import UserError
from atoll.net import address as addresses
from atoll.net.transport.token import generated_secret, given_token, listener_token


@dataclass(frozen=True, repr=False)
class Credentials:
    api_keys: list[str]
    """Empty for a server on loopback that answers without a key."""
    metrics_key: str | None
    worker_token: str | None
    """None if the server accepts no workers."""
    notices: list[str]
    """For the operator's terminal. They may hold a generated token."""


def read_credentials(config: ServeConfig, address: str) -> Credentials:
    """For a server that is bound to `address`."""
    host, _ = addresses.split(address, "--listen")
    is_exposed = not addresses.is_loopback(host)
    scope = config.listen or ""
    notices = []
    api_keys = _given_api_keys()
    if is_exposed and not api_keys:
        # It is filed under port 0, since a local joiner tries the secret that is filed under the server's port.
        key, path = generated_secret(f"api-key {scope}", 0)
        api_keys = [key]
        notices.append(f"Generated an API key, which is kept in {path}. To choose your own, set ATOLL_API_KEY.")
    if is_exposed and not config.ssl_certfile:
        notices.append("Clients' keys and prompts travel unencrypted. For HTTPS, add --ssl-certfile and --ssl-keyfile.")

    metrics_key = os.environ.get("ATOLL_METRICS_KEY", "").strip() or None
    worker_token = None
    if config.joiners or config.remote_ranks or config.pool or config.relay:
        worker_token, how_to_join = listener_token("serve", scope, address, config.relay)
        notices.append(how_to_join)
        _refuse_shared_secret(worker_token.strip(), api_keys, metrics_key)
    return Credentials(api_keys, metrics_key, worker_token, notices)


def _given_api_keys() -> list[str]:
    listed = os.environ.get("ATOLL_API_KEY")
    if not listed:
        token = given_token()
        return [token.strip()] if token else []
    keys = [key.strip() for key in listed.split(",") if key.strip()]
    if not keys:
        raise UserError("ATOLL_API_KEY is set, but holds no key. Give it one, or several with commas between them.")
    return list(dict.fromkeys(keys))


def _refuse_shared_secret(worker_token: str, api_keys: list[str], metrics_key: str | None) -> None:
    for variable, keys in (("ATOLL_API_KEY", api_keys), ("ATOLL_METRICS_KEY", [metrics_key])):
        if worker_token in keys:
            raise UserError(
                "A worker is sent the weights and every client's prompts, so ATOLL_TOKEN cannot also be a client's "
                f"key. Set {variable} to a different secret, such as from `openssl rand -hex 32`."
            )
