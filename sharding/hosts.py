"""Several processes that run one model: how they meet, how the leader's orders travel, and how they end together."""

import atexit
import contextlib
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from pallasite.sharding import private_apis
from pallasite.sharding.link import Link

MEETING_SECONDS = 300
EXIT_STATUS = 3


class MeetingError(ConnectionError):
    """The processes could not form one cluster; the message says why."""


class Hosts:
    """The leader, of rank 0, has a link to each follower. A process that runs alone is a leader with none."""

    def __init__(self, rank: int = 0) -> None:
        self.leads, self._name = rank == 0, f"process {rank}" if rank else "the leader"
        self._links: list[Link] = []
        self._stopping = threading.Lock()

    @classmethod
    def meet(cls, address: str, count: int, rank: int) -> "Hosts":
        """Waits for every process, then starts JAX on all their devices."""
        if private_apis.jax_has_started():
            raise MeetingError("JAX has already started in this process; make the LLM before any other use of JAX")
        host, port = address.rsplit(":", 1)
        place = host.strip("[]"), int(port)
        hosts, links = cls(rank), dict[int, Link]()

        def connect(peer: int, connection: socket.socket) -> None:
            links[peer] = Link(connection, f"process {peer}" if peer else "the leader", hosts._stop_all)
            hosts._links = [links[each] for each in sorted(links)]

        try:
            if hosts.leads:
                _wait_for_followers(place, count, connect)
            else:
                connect(0, _reach_leader(place, count, rank))
            own_address = hosts._links[0].own_address
            coordinator = f"{host}:{hosts.gather(_free_port(own_address) if rank == 0 else None)[0]}"
            _start_jax(coordinator, own_address, count, rank)
        except BaseException as error:
            hosts.fail(str(error) or repr(error))
            raise
        atexit.register(hosts.close)
        return hosts

    @property
    def alone(self) -> bool:
        return not self._links

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, by rank. All must call it."""
        if self.leads:
            values = [value, *(self._receive(link) for link in self._links)]
            self.order(values)
            return values
        self._links[0].send(value)
        return self._receive(self._links[0])

    def order(self, words: Any, arrays: Sequence[Any] = ()) -> None:
        for link in self._links:
            link.send(words, arrays)

    def orders(self) -> Iterator[tuple[Any, list[np.ndarray]]]:
        """What the leader orders, until it closes."""
        while message := self._links[0].receive():
            yield message
        self.close()

    def fail(self, reason: str) -> None:
        """After a failure the processes may wait in different collectives, and only ending them gets them out."""
        if self._links:
            self._stop_all(f"on {self._name}, {reason}")

    def close(self) -> None:
        links, self._links = self._links, []
        for link in links:
            link.part()
        if links:
            jax.distributed.shutdown()

    def _receive(self, link: Link) -> Any:
        return (link.receive() or self._stop_all("a process ended before the model was ready"))[0]

    def _stop_all(self, cause: str) -> NoReturn:
        """The main thread may be waiting in a collective that will never finish, where no exception reaches it."""
        self._stopping.acquire()  # never released: the first cause is the one to tell
        try:
            for link in self._links:
                link.report(cause)
            print(f"error: {cause}\nAll processes stop; start them all again.", file=sys.stderr, flush=True)
            sys.stdout.flush()
            time.sleep(1 if self.leads else 0)  # JAX aborts a follower that outlives the leader, before it can say why
        finally:
            os._exit(EXIT_STATUS)


def _wait_for_followers(place: tuple[str, int], count: int, connect: Callable[[int, socket.socket], None]) -> None:
    joined: list[int] = []
    deadline = time.monotonic() + MEETING_SECONDS
    try:
        with socket.create_server(place, family=socket.AF_INET6 if ":" in place[0] else socket.AF_INET) as server:
            while len(joined) < count - 1:
                server.settimeout(max(deadline - time.monotonic(), 0.01))
                connection, _ = server.accept()
                if (rank := _greet(connection, count, taken=joined)) is None:
                    connection.close()
                else:
                    joined.append(rank)
                    connect(rank, connection)
    except TimeoutError:
        missing = ", ".join(str(rank) for rank in range(1, count) if rank not in joined)
        raise MeetingError(f"process {missing} did not join within {MEETING_SECONDS} s; start it too") from None
    except OSError as error:
        raise MeetingError(
            f"process 0 cannot listen on {place[0]}:{place[1]} ({error.strerror}); give its own address and a free port"
        ) from None


def _greet(connection: socket.socket, count: int, taken: list[int]) -> int | None:
    """The caller's rank, unless it is refused or is no follower at all, such as a port scan."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        connection.settimeout(5)
        their_count, rank = json.loads(_read_line(connection))
        refusal = ""
        if their_count != count:
            refusal = f"num_processes is {their_count} here, but {count} on the leader; give every process the same"
        elif rank in taken or rank not in range(1, count):
            refusal = f"another process already has the process_id {rank}; give each its own"
        connection.sendall(f"{refusal}\n".encode())
        return None if refusal else int(rank)
    return None


def _reach_leader(place: tuple[str, int], count: int, rank: int) -> socket.socket:
    deadline = time.monotonic() + MEETING_SECONDS
    while True:
        try:
            connection = socket.create_connection(place, timeout=30)
            connection.sendall(f"[{count}, {rank}]\n".encode())
            refusal = _read_line(connection)
            break
        except OSError as error:
            if isinstance(error, socket.gaierror) or time.monotonic() > deadline:
                raise MeetingError(
                    f"no leader answers at {place[0]}:{place[1]} ({error}); check the address, and start process 0"
                ) from None
            time.sleep(0.2)
    if refusal:
        raise MeetingError(refusal)
    return connection


def _read_line(connection: socket.socket) -> str:
    with connection.makefile("rb", buffering=0) as file:  # a buffer would swallow the start of the next message
        line = file.readline(256)
    if not line.endswith(b"\n"):
        raise ConnectionError("the other end is not a Pallasite process")
    return line.decode(errors="replace").strip()


def _free_port(address: str) -> int:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return probe.getsockname()[1]


def _start_jax(coordinator: str, own_address: str, count: int, rank: int) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # Collectives pair up by a digest of the program, call stack included, and a follower's stack is not the leader's.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jax.distributed.initialize(
        coordinator, count, rank, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
    )
    private_apis.bind_cpu_collectives(own_address)
