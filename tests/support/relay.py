"""A relay on loopback that can cut an upload, and then drop connections as a load balancer without a backend does."""

import contextlib
import socket
import threading


class Relay(contextlib.AbstractContextManager):
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._doomed_name = None
        self._is_down = False
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.dropped = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def cut_upload_of(self, name):
        self._doomed_name = name

    def mend(self):
        self._doomed_name = None
        self._is_down = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                if self._is_down:
                    self.dropped += 1
                    client.close()
                    continue
                server = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink):
        is_doomed = False
        with contextlib.suppress(OSError):
            while (data := source.recv(2048)) and not self._is_down:
                if is_doomed:
                    self._is_down = True
                    break
                is_doomed = self._doomed_name and data.startswith(b"PUT") and self._doomed_name in data[:200]
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
