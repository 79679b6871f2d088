"""A TCP proxy on loopback that fails on cue, as an ssh tunnel might."""

import socket
import threading
from contextlib import suppress

from atoll.net.address import split
from atoll.net.wire import hang_up


class Proxy:
    def __init__(self, target):
        self.num_bytes, self.flowing, self._target, self._sockets = 0, threading.Event(), split(target, ""), []
        self.flowing.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """End the connections that there are."""
        for sock in list(self._sockets):
            hang_up(sock)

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

    def _pump(self, source, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 16)) and self.flowing.wait():
                self.num_bytes += len(data)
                target.sendall(data)
        self.flowing.wait()
        hang_up(source)
        hang_up(target)
