"""A TCP proxy on loopback that fails on cue, as an ssh tunnel might."""

import socket
import threading
from contextlib import suppress

from atoll.net.address import split
from atoll.net.transport.sockets import hang_up


class Proxy:
    def __init__(self, target, records=False):
        self._records = records
        self.num_bytes, self.flowing, self._target, self._sockets = 0, threading.Event(), split(target, ""), []
        self.flowing.set()
        self.recordings = []
        """What has passed, for each direction of each connection."""
        self.flipped = threading.Event()
        self._flip = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """End the connections that there are."""
        for sock in list(self._sockets):
            hang_up(sock)

    def flip_a_bit(self, min_bytes=1, at=-1):
        """Change the byte `at` of the next piece of data that has at least `min_bytes`."""
        self.flipped.clear()
        self._flip = min_bytes, at

    def close(self):
        hang_up(self._listener)
        self.cut()
        self.flowing.set()
        for sock in self._listener, *self._sockets:
            sock.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                self._sockets.append(far := socket.create_connection(self._target))
                for way in (near, far), (far, near):
                    threading.Thread(target=self._pump, args=way, daemon=True).start()

    def _tamper(self, data):
        flip = self._flip
        if not flip or len(data) < flip[0]:
            return data
        self._flip = None
        changed = bytearray(data)
        changed[flip[1]] ^= 0x10
        self.flipped.set()
        return changed

    def _pump(self, source, target):
        recording = bytearray()
        self.recordings.append(recording)
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and self.flowing.wait():
                self.num_bytes += len(data)
                if self._records:
                    recording += data
                target.sendall(self._tamper(data))
        self.flowing.wait()
        hang_up(source)
        hang_up(target)
