"""A TCP proxy on loopback that fails on demand, to put between a client and any server."""

import socket
import threading
from contextlib import suppress

from tests.support.gateway import free_port

HOST = "127.0.0.1"


class FaultProxy:
    """`with FaultProxy(server_port) as proxy`, and connect to `proxy.port`."""

    def __init__(self, server_port):
        self.server_port = server_port
        self.port = free_port()
        self.sent = []  # the chunks that clients sent
        self._links = []  # for each connection: its two sockets, and the two threads between them
        self._listener = None
        self._flowing = threading.Event()
        self._cut = None
        self.heal()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._listener = socket.create_server((HOST, self.port))
        self._acceptor = threading.Thread(target=self._accept, args=(self._listener,), daemon=True)
        self._acceptor.start()
        return self

    def stop(self):
        """Hang up, and refuse connections until `start`."""
        if self._listener:
            _shut(self._listener)
            self._acceptor.join()
            self._listener.close()
            self._listener = None
        self.hang_up()
        self.heal()
        for _, threads in self._links:
            for thread in threads:
                thread.join()
        self._close_ended()

    @property
    def sockets(self):
        return [end for ends, _ in self._links for end in ends]

    def hang_up(self):
        for end in self.sockets:
            _shut(end)

    def hold_replies(self):
        """Requests still arrive. Their replies wait for `heal`."""
        self._flowing.clear()

    def cut_next_reply(self, hang_up):
        """Pass half of the next reply, then close that connection or leave it silent for good."""
        self._cut = "hang up" if hang_up else "silence"

    def heal(self):
        self._cut = None
        self._flowing.set()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                try:
                    server = socket.create_connection((HOST, self.server_port))
                except OSError:
                    client.close()
                    continue
                self._close_ended()
                ends, pumps = (client, server), (self._pass_requests, self._pass_replies)
                threads = [threading.Thread(target=pump, args=ends, daemon=True) for pump in pumps]
                self._links = [*self._links, (ends, threads)]
                for end, thread in zip(ends, threads, strict=True):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    thread.start()

    def _close_ended(self):
        """Past 1,024 descriptors in this process, a client that uses `select`, as paho does, cannot connect."""
        ended = [link for link in self._links if not any(thread.is_alive() for thread in link[1])]
        self._links = [link for link in self._links if link not in ended]
        for ends, _ in ended:
            for end in ends:
                end.close()

    def _pass_requests(self, client, server):
        with suppress(OSError):
            while data := client.recv(65536):
                self.sent.append(data)
                server.sendall(data)
        _shut(server)

    def _pass_replies(self, client, server):
        with suppress(OSError):
            while data := server.recv(65536):
                self._flowing.wait()
                if cut := self._cut:
                    self._cut = None
                    client.sendall(data[: len(data) // 2])
                    if cut == "silence":
                        return
                    break
                client.sendall(data)
        _shut(client)


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
