"""A cue: something else on the machine calls gloo's loopback port first, and claims to be one of the ranks."""

import threading
from contextlib import suppress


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
