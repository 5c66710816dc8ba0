"""A connection from each rank to rank 0 that works while collectives are stuck.

It is plain TCP, since then the kernel reports a dead process or machine, however busy the living ones are.
A thread on rank 0 holds the barriers and passes on news of failures.
"""

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from multiprocessing.connection import Connection, wait
from typing import Any

from strategies.collectives import Group
from trainer_ext.runtime.network import is_loopback

_CONNECT_SECONDS = 10
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}  # a silent machine counts as dead after 15 s


def send(connection: Connection, **message: Any) -> None:
    with contextlib.suppress(OSError):  # the reader of a dead connection reports it
        connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> dict[str, Any] | None:
    try:
        return json.loads(connection.recv_bytes())
    except (EOFError, OSError):
        return None


def connect(cpu_group: Group, timeout: float) -> Connection | None:
    """This rank's connection, or None on all ranks if one of them cannot reach rank 0. Collective."""
    master = os.environ.get("MASTER_ADDR", "")
    is_local = os.environ.get("LOCAL_WORLD_SIZE") == str(cpu_group.size) or is_loopback(master)
    with contextlib.ExitStack() as stack:
        endpoint = listener = None
        if cpu_group.rank == 0:
            listener = stack.enter_context(
                socket.create_server(("127.0.0.1" if is_local else "", 0), backlog=cpu_group.size)
            )
            addresses = ["127.0.0.1"] if is_local else [socket.gethostname(), master]
            endpoint = addresses, listener.getsockname()[1], secrets.token_hex(16)
        addresses, port, token = cpu_group.broadcast_object(endpoint, 0)
        own = _connect_to(addresses, port, f"{token}{cpu_group.rank:08}".encode())
        if cpu_group.any([own is None])[0]:
            return None
        connections = _accept(listener, token.encode(), cpu_group.size) if listener else {}
        if not cpu_group.any([len(connections) == cpu_group.size])[0]:
            return None
    if connections:
        threading.Thread(
            target=_Server(connections, timeout).run, name="trainer-ext-watchdog-server", daemon=True
        ).start()
    return _connection_over(own) if own else None


class _Server:
    """Answers `barrier` once every rank has sent the same one, and relays `failed`.

    A barrier either starts a call, or `ends` the call of that number.
    """

    def __init__(self, connections: dict[int, Connection], timeout: float) -> None:
        self.connections, self.timeout, self.size = connections, timeout, len(connections)
        self.waiting: dict[int, dict[str, Any]] = {}
        self.failed_calls: set[int] = set()  # nobody waits for their end
        self.deadline: float | None = None

    def run(self) -> None:
        while 0 in self.connections:
            ready = wait(self.connections.values(), self.deadline and max(self.deadline - time.monotonic(), 0))
            messages = {
                rank: receive(connection) for rank, connection in self.connections.items() if connection in ready
            }
            # A death comes first: it is the cause of the errors that arrive with it.
            for rank, message in sorted(messages.items(), key=lambda item: item[1] is not None):
                self._handle(rank, message)
            if not ready and self.deadline is not None:
                self._answer(absent=[rank for rank in range(self.size) if rank not in self.waiting])
        for connection in self.connections.values():
            connection.close()

    def _handle(self, rank: int, message: dict[str, Any] | None) -> None:
        if message is None:
            self.connections.pop(rank).close()
        if message is None or "failed" in message:
            for connection in self.connections.values():
                send(connection, **message or {"failed": None}, rank=rank)
            self._stop_waiting(rank)
            self.failed_calls |= {message["failed"]} if message else set()
        else:
            self.waiting[rank] = message
        self.waiting = {other: each for other, each in self.waiting.items() if each["ends"] not in self.failed_calls}
        # Rank 0 often has chores of its own, so it may be late. When it is alone, the script is wrong.
        if rank == 0 and rank in self.waiting and not self.waiting[0]["ends"]:
            self.deadline = time.monotonic() + self.timeout
        if len(self.waiting) == self.size:
            barriers = [each for _, each in sorted(self.waiting.items())]
            first = next((each for each in barriers if not each["ends"]), barriers[0])
            self._answer(absent=[other for other, each in enumerate(barriers) if each != first])

    def _answer(self, absent: list[int]) -> None:
        """Ranks that are ending a call go on waiting while others are refused a start."""
        for rank in sorted(self.waiting, reverse=True):  # rank 0 last, as it may exit at once
            if not (absent and self.waiting[rank]["ends"]):
                send(self.connections[rank], absent=absent)
                self._stop_waiting(rank)

    def _stop_waiting(self, rank: int) -> None:
        self.waiting.pop(rank, None)
        if rank == 0:
            self.deadline = None


def _connect_to(addresses: list[str], port: int, handshake: bytes) -> socket.socket | None:
    for address in filter(None, addresses):
        with contextlib.suppress(OSError):
            own = socket.create_connection((address, port), _CONNECT_SECONDS)
            own.sendall(handshake)
            return own
    return None


def _accept(listener: socket.socket, token: bytes, size: int) -> dict[int, Connection]:
    connections: dict[int, Connection] = {}
    listener.settimeout(_CONNECT_SECONDS)
    with contextlib.suppress(OSError):
        while len(connections) < size:
            peer, _ = listener.accept()
            peer.settimeout(_CONNECT_SECONDS)
            handshake = peer.recv(len(token) + 8, socket.MSG_WAITALL)
            if secrets.compare_digest(handshake[:-8], token):
                connections[int(handshake[-8:])] = _connection_over(peer)
            peer.close()
    return connections


def _connection_over(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(connected.detach())
