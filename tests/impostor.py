"""A cue: something else on the machine calls gloo's loopback port first, and claims to be one of the ranks."""

import socket
import struct
import threading
from contextlib import suppress

import psutil


class Impostor:
    """It reads all that gloo sends it. A `talkative` one sends that back, so that gloo goes on to its data."""

    def __init__(self, sock, talkative=False):
        self.heard = bytearray()
        threading.Thread(target=self._listen, args=(sock, talkative), daemon=True).start()

    def _listen(self, sock, talkative):
        with suppress(OSError), sock:
            sock.settimeout(None)
            while data := sock.recv(1 << 16):
                self.heard += data
                if talkative:
                    sock.sendall(data)


def listening_ports():
    """Of this process."""
    return {each.laddr.port for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN}


def call_as(port, rank):
    sock = socket.create_connection(("127.0.0.1", port))
    sock.sendall(struct.pack("n", rank))
    return sock
