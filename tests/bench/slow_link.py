"""A TCP relay on loopback that carries no more than a network link would, in each direction."""

import contextlib
import socket
import threading
import time

BURST_S = 0.005


class SlowLink(contextlib.AbstractContextManager):
    def __init__(self, port, bits_per_s):
        self._port, self._bytes_per_s = port, bits_per_s / 8
        self._lock, self._free_at = threading.Lock(), {"up": 0.0, "down": 0.0}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self._port))
                for ends in (near, far, "up"), (far, near, "down"):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, direction):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        buffer = memoryview(bytearray(256 << 10))
        with contextlib.suppress(OSError):
            while size := source.recv_into(buffer):
                with self._lock:
                    start = max(self._free_at[direction], time.monotonic() - BURST_S)
                    self._free_at[direction] = due = start + size / self._bytes_per_s
                time.sleep(max(0, due - time.monotonic()))
                target.sendall(buffer[:size])
            target.shutdown(socket.SHUT_WR)
