"""Selects the address on which this rank listens for the others, and creates the communicator's gloo groups.

By default, gloo uses the address of the host name, which in a container is often loopback. That does not
affect training over NCCL, so the first checkpoint would be the first failure. If all host names resolve to
one network, the default is kept, since the master's network may allow only the master's port.

The groups do not come from `new_group`, whose groups are matched with any that the script creates on other
ranks, are never freed, and are destroyed by `destroy_process_group` while the last save is still in flight.
"""

import ipaddress
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from cloudckpt._device import torch_compat
from cloudckpt._errors import CheckpointError, ConfigError

# Warn after this fraction of rank_timeout, since NCCL's watchdog may end the job before the timeout.
WARNING_TIMEOUT_FRACTION = 0.1

_log = logging.getLogger("cloudckpt")
_c10d: Any = dist  # its stores are not exported to type checkers
_GROUP_NAMES = ("saves", "flags")  # saves and flag reductions run on different threads
_POLL_SECONDS = 0.05
_PROBE_PORT = 9  # nothing is sent to it


@dataclass(frozen=True)
class Endpoint:
    """An address of this machine, and why it was chosen."""

    address: str
    reason: str

    def format_advice(self) -> str:
        name = _find_interface(self.address) or ("loopback" if _is_loopback(self.address) else "unknown")
        return (
            f"It uses the interface {name} ({self.address}), {self.reason}. On every machine, set "
            "GLOO_SOCKET_IFNAME to an interface that the others can reach, and let TCP connections between "
            "the machines through on all ports."
        )


class Rendezvous:
    """One attempt to negotiate through the job's store and then connect, each within `timeout`."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self._rank, self._size, self._timeout = rank, size, timeout
        self._store = _c10d.PrefixStore(f"cloudckpt/{size}", _c10d.group.WORLD.get_group_store())
        # Each attempt has a new id, since torchrun's store keeps the old keys across a restart.
        self._attempt_id = ""

    def negotiate_endpoint(self) -> Endpoint:
        """Wait for all ranks, and return this rank's endpoint. Raise RuntimeError if a rank is missing."""
        configured = _get_configured_endpoint()
        default = configured or _get_hostname_endpoint()  # gloo's default
        routable = configured or _find_endpoint_to_master(self._store)

        def create_answer(offer: str) -> str:
            """Encode whether the default address reaches rank 0's, and the alternative address, if known."""
            is_reachable = _is_reachable(default.address, *json.loads(offer))
            return json.dumps([is_reachable, routable and routable.address])

        if self._rank == 0:
            offer = json.dumps([socket.gethostname(), default.address])
            peer = self._collect_answers(offer, create_answer(offer))
        else:
            peer = self._answer_offer(create_answer)
        if peer and routable:
            return routable
        route = peer and _find_route(peer)
        return Endpoint(route[0], f"which reaches another rank at {peer}") if route else default

    def _collect_answers(self, offer: str, own_answer: str) -> str:
        """Publish and return the decision: "" if all ranks keep their default, else the first alternative."""
        store, self._attempt_id = self._store, secrets.token_hex(8)
        store.set(f"{self._attempt_id}/offer", offer)
        store.set("meeting", self._attempt_id)
        keys = [f"{self._attempt_id}/answer/{rank}" for rank in range(1, self._size)]
        store.wait(keys, timedelta(seconds=self._timeout))
        is_reachable, addresses = zip(*map(json.loads, [own_answer, *store.multi_get(keys)]), strict=True)
        decision = "" if all(is_reachable) else next(filter(None, addresses), "")
        store.set(f"{self._attempt_id}/decision", json.dumps(decision))
        return decision

    def _answer_offer(self, create_answer: Callable[[str], str]) -> str:
        """Answer rank 0's offer, and return its decision."""
        store, deadline = self._store, time.monotonic() + self._timeout
        while not (self._attempt_id and store.check([f"{self._attempt_id}/decision"])):
            if time.monotonic() > deadline:
                raise RuntimeError("not every rank came" if self._attempt_id else "rank 0 did not come")
            attempt_id = store.get("meeting").decode() if store.check(["meeting"]) else self._attempt_id
            # If this rank's counter is set already, the attempt predates a restart.
            if attempt_id != self._attempt_id and store.add(f"{attempt_id}/{self._rank}", 1) == 1:
                self._attempt_id = attempt_id
                answer = create_answer(store.get(f"{attempt_id}/offer").decode())
                store.set(f"{attempt_id}/answer/{self._rank}", answer)
            time.sleep(_POLL_SECONDS)
        decision: str = json.loads(store.get(f"{self._attempt_id}/decision"))
        return decision

    def connect_groups(self, endpoint: Endpoint) -> dict[str, Any]:
        """Return the groups by name. A thread creates them, since gloo blocks long past its timeout."""
        future: Future[dict[str, Any]] = Future()

        def create_groups() -> None:
            try:
                future.set_result({name: self._create_group(name, endpoint) for name in _GROUP_NAMES})
            except Exception as error:
                future.set_exception(error)

        try:
            threading.Thread(target=create_groups, name="cloudckpt-connect", daemon=True).start()
        except RuntimeError:  # the interpreter is exiting
            create_groups()
        if not wait([future], WARNING_TIMEOUT_FRACTION * self._timeout).done:
            advice = endpoint.format_advice()
            _log.warning("Rank %d is still connecting to the other ranks. %s", self._rank, advice)
        if not wait([future], (1 - WARNING_TIMEOUT_FRACTION) * self._timeout).done:
            cause = f"no connection within rank_timeout, {self._timeout:g} s"
        elif isinstance(future.exception(), RuntimeError):
            cause = str(future.exception()).partition("\n")[0]
        else:
            return future.result()
        raise CheckpointError(
            f"Rank {self._rank} could not connect to the other ranks, although all have started. "
            f"{endpoint.format_advice()} ({cause})"
        )

    def _create_group(self, name: str, endpoint: Endpoint) -> Any:
        group_store = _c10d.PrefixStore(f"{self._attempt_id}/{name}", self._store)
        options = torch_compat.make_gloo_options(endpoint.address, timedelta(seconds=self._timeout))
        group: Any = dist.ProcessGroupGloo(group_store, self._rank, self._size, options)
        # A rank whose own connections work must also detect here that another rank's do not.
        group.allreduce(torch.zeros(1, device="cpu"), dist.ReduceOp.MAX).wait()
        return group


def _is_reachable(local_address: str, host: str, address: str) -> bool:
    """Whether gloo, bound to `local_address`, reaches `address` on the machine named `host`."""
    route = _find_route(address)
    if not route or _is_loopback(local_address) or _is_loopback(address):
        return False
    if ipaddress.ip_address(local_address).version != ipaddress.ip_address(address).version:
        return False  # gloo cannot mix IPv4 and IPv6
    if _find_interface(address):  # machines may share a private address, such as Docker's bridge
        return host == socket.gethostname()
    return _find_interface(route[0]) == _find_interface(local_address)


def _get_configured_endpoint() -> Endpoint | None:
    if not (names := os.environ.get("GLOO_SOCKET_IFNAME")):
        return None
    name, interfaces = names.split(",")[0], _list_interfaces()  # one is enough for our short messages
    if name not in interfaces:
        raise ConfigError(
            f"GLOO_SOCKET_IFNAME names {name!r}, but {socket.gethostname()} has no such interface with "
            f"an IP address. Unset it, or name one of these: {', '.join(interfaces)}."
        )
    return Endpoint(interfaces[name][0], "which GLOO_SOCKET_IFNAME names")


def _get_hostname_endpoint() -> Endpoint:
    host = socket.gethostname()
    for family, target in _resolve_host(host, 0):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind(target)
            return Endpoint(target[0], f"to which the host name {host} leads")
    return Endpoint("127.0.0.1", f"because the host name {host} leads to no address of this machine")


def _find_endpoint_to_master(store: Any) -> Endpoint | None:
    """Return None for a store in a file, and on the master's own machine, whose route is uninformative."""
    while isinstance(store, _c10d.PrefixStore):
        store = store.underlying_store
    master = store.host if isinstance(store, _c10d.TCPStore) else None
    if master and (route := _find_route(master)):
        source, target = route
        if not _find_interface(target) and not _is_loopback(source):
            return Endpoint(source, f"which reaches the master at {master}")
    return None


def _find_route(host: str) -> tuple[str, str] | None:
    """The source and the target address of a packet to `host`. Connecting a UDP socket sends nothing."""
    for family, target in _resolve_host(host, _PROBE_PORT):
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            if not _has_scope(source := probe.getsockname()):
                return source[0], probe.getpeername()[0]
    return None


def _resolve_host(host: str, port: int) -> Iterator[tuple[socket.AddressFamily, Any]]:
    try:  # as bytes, since Python rejects some names that the system allows
        results = socket.getaddrinfo(os.fsencode(host), port, type=socket.SOCK_DGRAM)
    except OSError:
        return
    yield from ((family, target) for family, _, _, _, target in results if not _has_scope(target))


def _has_scope(socket_address: tuple[Any, ...]) -> bool:
    """A scoped IPv6 address is not valid on another machine."""
    return any(socket_address[3:])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _find_interface(address: str) -> str | None:
    return next((name for name, addresses in _list_interfaces().items() if address in addresses), None)


def _list_interfaces() -> dict[str, list[str]]:
    """The IP addresses of each interface that has any, IPv4 first."""
    results = {
        name: [entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)]
        for name, entries in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in results.items() if addresses}
