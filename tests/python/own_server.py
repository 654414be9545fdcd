"""A server of a test's own, which it may stop, hang or cut off from NATS."""

import contextlib
import os
import socket
import subprocess
import threading
from urllib.parse import urlsplit

import httpx


class OwnServer:
    def __init__(self) -> None:
        self.nats = urlsplit(os.environ["SLIPWAY_NATS_URL"])
        self.relay = socket.create_server(("127.0.0.1", 0))
        self.links: list[socket.socket] = []
        self.has_nats = True
        threading.Thread(target=self._accept, daemon=True).start()
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        self.url = f"http://{address}"
        relayed = self.nats.geturl().replace(
            f":{self.nats.port}", f":{self.relay.getsockname()[1]}"
        )
        command = [os.environ["SLIPWAY"], "serve", "server", f"--listen={address}"]
        command += [f"--nats-url={relayed}", "--log-url-template=https://logs.example/{pod}"]
        self.process = subprocess.Popen(command)
        with httpx.Client(transport=httpx.HTTPTransport(retries=9), timeout=60) as http:
            while not http.get(f"{self.url}/readyz").is_success:
                assert self.process.poll() is None

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while near := self.relay.accept()[0]:
                if not self.has_nats:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self.nats.port or 4222))
                self.links += [near, far]
                for ends in [(near, far), (far, near)]:
                    threading.Thread(target=_copy, args=ends, daemon=True).start()

    def cut_off_from_nats(self) -> None:
        self.has_nats = False
        while self.links:
            with self.links.pop() as link, contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.cut_off_from_nats()
        self.relay.close()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
