"""Cues that change what a process finds on its machine. Each gives something for a `Process` to `prepare`."""

import ipaddress
import socket
import time
from functools import partial

from atoll.data.writer import CorpusWriter

HOST_NAME = "laptop"


def fake_resolver(address, patch=setattr):
    """The machine's own name resolves to `address`, or with None not at all. No real resolver is asked."""
    getaddrinfo = socket.getaddrinfo

    def resolve(host):
        try:
            return str(ipaddress.ip_address(host))
        except ValueError:
            if host == HOST_NAME and address:
                return address
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known") from None

    patch(socket, "gethostname", lambda: HOST_NAME)
    patch(socket, "getfqdn", lambda *_: HOST_NAME)
    patch(socket, "gethostbyname", resolve)
    patch(socket, "getaddrinfo", lambda host, *rest, **options: getaddrinfo(resolve(host), *rest, **options))


def host_name_resolves_to(address):
    return partial(fake_resolver, address)


def _tokenize_slowly(seconds, marker):
    finish = CorpusWriter.finish

    def finish_later(*arguments, **options):
        time.sleep(seconds)
        marker.touch()
        return finish(*arguments, **options)

    CorpusWriter.finish = finish_later


def slow_tokenizing(seconds, marker):
    """`marker` appears if the data was tokenized, and did not come from the cache."""
    return partial(_tokenize_slowly, seconds, marker)
