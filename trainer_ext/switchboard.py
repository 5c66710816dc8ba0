"""A line from each rank to rank 0 that works while collectives are stuck.

It is plain TCP, since then the kernel reports a dead process or machine, however busy the living ones are.
A thread on rank 0 holds the meetings and passes on news of failures.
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
from trainer_ext.network import is_loopback

_CONNECT_SECONDS = 10
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}  # a silent machine counts as dead after 15 s


def send(line: Connection, **message: Any) -> None:
    with contextlib.suppress(OSError):  # the reader of a dead line reports it
        line.send_bytes(json.dumps(message).encode())


def receive(line: Connection) -> dict[str, Any] | None:
    try:
        return json.loads(line.recv_bytes())
    except (EOFError, OSError):
        return None


def connect(host: Group, patience: float) -> Connection | None:
    """This rank's line, or None on all ranks if one of them cannot reach rank 0. Collective."""
    master = os.environ.get("MASTER_ADDR", "")
    is_local = os.environ.get("LOCAL_WORLD_SIZE") == str(host.size) or is_loopback(master)
    with contextlib.ExitStack() as stack:
        invitation = listener = None
        if host.rank == 0:
            listener = stack.enter_context(
                socket.create_server(("127.0.0.1" if is_local else "", 0), backlog=host.size)
            )
            addresses = ["127.0.0.1"] if is_local else [socket.gethostname(), master]
            invitation = addresses, listener.getsockname()[1], secrets.token_hex(16)
        addresses, port, token = host.broadcast_object(invitation, 0)
        own = _dial(addresses, port, f"{token}{host.rank:08}".encode())
        if host.any([own is None])[0]:
            return None
        lines = _accept(listener, token.encode(), host.size) if listener else {}
        if not host.any([len(lines) == host.size])[0]:
            return None
    if lines:
        threading.Thread(target=_Switchboard(lines, patience).run, name="trainer-ext-switchboard", daemon=True).start()
    return _line(own) if own else None


class _Switchboard:
    """Answers `meet` once every rank has sent the same one, and relays `failed`.

    A meeting either starts a call, or `ends` the call of that number.
    """

    def __init__(self, lines: dict[int, Connection], patience: float) -> None:
        self.lines, self.patience, self.size = lines, patience, len(lines)
        self.waiting: dict[int, dict[str, Any]] = {}
        self.failed_calls: set[int] = set()  # nobody waits for their end
        self.deadline: float | None = None

    def run(self) -> None:
        while 0 in self.lines:
            ready = wait(self.lines.values(), self.deadline and max(self.deadline - time.monotonic(), 0))
            messages = {rank: receive(line) for rank, line in self.lines.items() if line in ready}
            # A death comes first: it is the cause of the errors that arrive with it.
            for rank, message in sorted(messages.items(), key=lambda item: item[1] is not None):
                self._handle(rank, message)
            if not ready and self.deadline is not None:
                self._answer(absent=[rank for rank in range(self.size) if rank not in self.waiting])
        for line in self.lines.values():
            line.close()

    def _handle(self, rank: int, message: dict[str, Any] | None) -> None:
        if message is None:
            self.lines.pop(rank).close()
        if message is None or "failed" in message:
            for line in self.lines.values():
                send(line, **message or {"failed": None}, rank=rank)
            self._stop_waiting(rank)
            self.failed_calls |= {message["failed"]} if message else set()
        else:
            self.waiting[rank] = message
        self.waiting = {other: each for other, each in self.waiting.items() if each["ends"] not in self.failed_calls}
        # Rank 0 often has chores of its own, so it may be late. When it is alone, the script is wrong.
        if rank == 0 and rank in self.waiting and not self.waiting[0]["ends"]:
            self.deadline = time.monotonic() + self.patience
        if len(self.waiting) == self.size:
            meetings = [each for _, each in sorted(self.waiting.items())]
            first = next((each for each in meetings if not each["ends"]), meetings[0])
            self._answer(absent=[other for other, each in enumerate(meetings) if each != first])

    def _answer(self, absent: list[int]) -> None:
        """Ranks that are ending a call go on waiting while others are refused a start."""
        for rank in sorted(self.waiting, reverse=True):  # rank 0 last, as it may exit at once
            if not (absent and self.waiting[rank]["ends"]):
                send(self.lines[rank], absent=absent)
                self._stop_waiting(rank)

    def _stop_waiting(self, rank: int) -> None:
        self.waiting.pop(rank, None)
        if rank == 0:
            self.deadline = None


def _dial(addresses: list[str], port: int, greeting: bytes) -> socket.socket | None:
    for address in filter(None, addresses):
        with contextlib.suppress(OSError):
            own = socket.create_connection((address, port), _CONNECT_SECONDS)
            own.sendall(greeting)
            return own
    return None


def _accept(listener: socket.socket, token: bytes, size: int) -> dict[int, Connection]:
    lines: dict[int, Connection] = {}
    listener.settimeout(_CONNECT_SECONDS)
    with contextlib.suppress(OSError):
        while len(lines) < size:
            caller, _ = listener.accept()
            caller.settimeout(_CONNECT_SECONDS)
            greeting = caller.recv(len(token) + 8, socket.MSG_WAITALL)
            if secrets.compare_digest(greeting[:-8], token):
                lines[int(greeting[-8:])] = _line(caller)
            caller.close()
    return lines


def _line(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(connected.detach())
