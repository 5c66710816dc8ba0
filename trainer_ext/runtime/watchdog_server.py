"""A connection from each rank to rank 0 that works while collectives are stuck.

It is plain TCP, since then the kernel reports a dead process or machine at once, however busy the living ones are. A
heartbeat, which is all that torch's store could carry, cannot tell death from a long call that holds the GIL, and so
serves only to find a frozen rank within `ddp_timeout`. A thread on rank 0 holds the barriers and passes on the news.
"""

import contextlib
import json
import os
import secrets
import selectors
import socket
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from strategies.mesh.collectives import Group
from trainer_ext.runtime.logs import logger
from trainer_ext.runtime.network import is_loopback

# Silence is counted in beats, not by the clock, so that a job may be suspended as a whole.
BEATS_IN_TIMEOUT = 10
MISSED_BEATS = 8
WAITING = "waiting for the others"  # as a rank's place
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


def connect(cpu_group: Group, beat_seconds: float) -> Connection | None:
    """This rank's connection, or None on all ranks if one of them cannot reach rank 0. Collective."""
    master = os.environ.get("MASTER_ADDR", "")
    is_local = os.environ.get("LOCAL_WORLD_SIZE") == str(cpu_group.size) or is_loopback(master)
    with contextlib.ExitStack() as stack:
        endpoint = listener = None
        if cpu_group.rank == 0:
            is_dual = not is_local and socket.has_dualstack_ipv6()
            address = ("127.0.0.1" if is_local else "", 0)
            family = socket.AF_INET6 if is_dual else socket.AF_INET
            listener = socket.create_server(address, family=family, backlog=cpu_group.size, dualstack_ipv6=is_dual)
            addresses = ["127.0.0.1"] if is_local else [socket.gethostname(), master]
            endpoint = addresses, stack.enter_context(listener).getsockname()[1], secrets.token_hex(16)
        addresses, port, token = cpu_group.broadcast_object(endpoint, 0)
        # While the others dial, since the kernel queues only so many.
        pool = stack.enter_context(ThreadPoolExecutor(1))
        accepting = listener and pool.submit(_accept, listener, token.encode(), cpu_group.size)
        own = _connect_to(addresses, port, f"{token}{cpu_group.rank:08}".encode())
        connections = accepting.result() if accepting else {}
    if cpu_group.any([own is None or (cpu_group.rank == 0 and len(connections) < cpu_group.size)])[0]:
        return None
    if connections:
        server = _Server(connections, beat_seconds)
        threading.Thread(target=server.run, name="trainer-ext-watchdog-server", daemon=True).start()
    return _connection_over(own) if own else None


@dataclass
class _Pulse:
    place: str | None = None  # of the rank's main thread, within a call
    progress: float = 0  # the same for as long as one wait lasts
    num_missed: int = 0
    num_unmoved: int = 0


class _Server:
    """Answers `barrier` once every rank has sent the same one, echoes `place`, and relays `failed`.

    A barrier either starts a call, or `ends` the call of that number. `meets` is a barrier `among` some ranks. A rank
    that has waited long `polls` the others, and may then say that it `gives_up`.
    """

    def __init__(self, connections: dict[int, Connection], beat_seconds: float) -> None:
        self.connections = connections
        self.size = len(connections)
        self.waiting: dict[int, dict[str, Any]] = {}
        self.first_to_fail: dict[int | None, int] = {}  # by call, whose end nobody waits for; None for a death
        self.meetings: dict[tuple[int, ...], dict[int, str]] = defaultdict(dict)  # who has come, and for what
        self.pollers: list[int] = []
        self.are_stuck: dict[int, bool] = {}  # the answers to the running poll
        self.pulses = {rank: _Pulse() for rank in connections}
        self.beat_seconds = beat_seconds
        self.selector = selectors.DefaultSelector()
        for rank, connection in connections.items():
            self.selector.register(connection, selectors.EVENT_READ, rank)

    def run(self) -> None:
        next_beat = time.monotonic() + self.beat_seconds
        while 0 in self.connections:
            ready = self.selector.select(next_beat - time.monotonic())
            messages = {key.data: receive(self.connections[key.data]) for key, _ in ready}
            # A death comes first: it is the cause of the errors that arrive with it.
            for rank, message in sorted(messages.items(), key=lambda item: item[1] is not None):
                self._handle(rank, message)
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + self.beat_seconds
                self._look_for_frozen_ranks()
        self.selector.close()
        for connection in self.connections.values():
            connection.close()

    def _handle(self, rank: int, message: dict[str, Any] | None) -> None:
        if message is None:
            self.selector.unregister(self.connections[rank])
            self.connections.pop(rank).close()
            self._relay(rank, failed=None)
        elif "place" in message:
            now = _Pulse(**message)
            last = self.pulses[rank]
            is_unmoved = now.place and (now.place, now.progress) == (last.place, last.progress)
            self.pulses[rank] = now
            now.num_unmoved = last.num_unmoved + 1 if is_unmoved else 0
            send(self.connections[rank], place=None)
        elif "failed" in message:
            self._relay(rank, **message)
        elif "meets" in message:
            among = tuple(message["among"])
            self.meetings[among][rank] = message["meets"]
            if len(self.meetings[among]) == len(among):
                self._end_meeting(among)
        elif "gives_up" in message:
            self._give_up(rank)
        elif "polls" in message:
            for connection in () if self.pollers else self.connections.values():
                send(connection, asks=message["polls"])
            self.pollers.append(rank)
        elif "is_stuck" in message:
            self.are_stuck[rank] = message["is_stuck"]
        elif not (message["ends"] and message["ends"] in self.first_to_fail):
            self.waiting[rank] = message
        if self.pollers and self.are_stuck.keys() >= self.connections.keys():
            self._end_poll()
        if len(self.waiting) == self.size:
            barriers = [each for _, each in sorted(self.waiting.items())]
            first = next((each for each in barriers if not each["ends"]), barriers[0])
            self._answer(absent=[other for other, each in enumerate(barriers) if each != first])

    def _end_meeting(self, among: tuple[int, ...]) -> None:
        came = self.meetings.pop(among)
        for rank in sorted(came.keys() & self.connections.keys(), reverse=True):  # rank 0 last, as it may exit at once
            send(self.connections[rank], absent=[other for other in among if came.get(other) != came[rank]])

    def _give_up(self, rank: int) -> None:
        """Does nothing if the answer is on its way already."""
        if rank in self.waiting:
            self._answer(absent=[other for other in range(self.size) if other not in self.waiting])
        for among in [among for among, came in self.meetings.items() if rank in came]:
            self._end_meeting(among)

    def _end_poll(self) -> None:
        for rank in self.connections.keys() & set(self.pollers):
            send(self.connections[rank], all_stuck=all(self.are_stuck.values()))
        self.pollers = []
        self.are_stuck = {}

    def _relay(self, rank: int, failed: int | None, **news: Any) -> None:
        """Only first failures and their ranks' exits, or all ranks would hear of all."""
        self.waiting.pop(rank, None)
        for came in self.meetings.values():
            came.pop(rank, None)
        if failed not in self.first_to_fail or (failed is None and rank in self.first_to_fail.values()):
            self.first_to_fail.setdefault(failed, rank)
            self.waiting = {other: each for other, each in self.waiting.items() if not failed or each["ends"] != failed}
            for other in sorted(self.connections, reverse=True):  # rank 0 last, as it may exit at once
                send(self.connections[other], rank=rank, failed=failed, **news)

    def _look_for_frozen_ranks(self) -> None:
        """One that is silent, or one that beats while the others wait for it. Gloo's sends have no limit that holds."""
        pulses = {rank: self.pulses[rank] for rank in self.connections}
        if None in self.first_to_fail or not any(pulse.place for pulse in pulses.values()):
            return
        by_place = defaultdict(list)
        for rank, pulse in pulses.items():
            pulse.num_missed += 1
            by_place[pulse.place or "outside the trainer"].append(rank)
        places = sorted(by_place, key=lambda place: (place == WAITING, len(by_place[place])))  # the odd one out first
        quietest = max(pulses, key=lambda rank: pulses[rank].num_missed)
        if pulses[quietest].num_missed > MISSED_BEATS:
            self._relay(quietest, failed=None, is_frozen=True)
        elif any(pulses[rank].num_unmoved >= MISSED_BEATS for rank in by_place.get(WAITING, ())):
            self._relay(by_place[places[0]][0], failed=None, is_frozen=True, cause=places[0])
        elif any(pulse.num_unmoved == MISSED_BEATS - 2 for pulse in pulses.values()) and len(places) > 1:
            # A wait for the GPU looks like work from here. NCCL will end it, without saying whose fault it is.
            lines = [f"{len(by_place[place])} {place}, from rank {by_place[place][0]} on" for place in places[:8]]
            logger.warning("\n".join(["A rank has not moved for half of ddp_timeout. The ranks are:", *lines]))

    def _answer(self, absent: list[int]) -> None:
        """Ranks that are ending a call go on waiting while others are refused a start."""
        for rank in sorted(self.waiting, reverse=True):  # rank 0 last, as it may exit at once
            if not (absent and self.waiting[rank]["ends"]):
                send(self.connections[rank], absent=absent)
                del self.waiting[rank]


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
