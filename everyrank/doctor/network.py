"""Addresses, interfaces, and plain TCP between nodes, which can name a link that is blocked."""

import ipaddress
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil

#: Each node calls this many of the nodes after it, so all of them in a job of up to 65.
PEERS = 64
# Many full packets, which a link with the wrong MTU drops although it lets a connection through.
_BLOCK = bytes(2**16)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def probe_port(host: str, port: int | None) -> str | None:
    """What keeps this process from resolving the host and connecting to the port, if anything."""
    try:
        addresses = [str(info[4][0]) for info in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError) as error:
        return f"the name does not resolve ({error})"
    try:
        if port:
            socket.create_connection((host, port), timeout=2).close()
    except OSError as error:
        local = f"{host} is this machine's loopback. " if all(map(is_loopback, addresses)) else ""
        return local + _describe(error)
    return None


def _describe(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "no reply, as when a firewall drops the packets"
    return error.strerror or str(error)


def survey(master: str, env: Mapping[str, str]) -> dict[str, Any]:
    """The interface and address that gloo will use, and the interface that leads to rank 0."""
    stats = psutil.net_if_stats()
    interfaces = {
        name: found
        for name, entries in psutil.net_if_addrs().items()
        if (found := [e.address for e in entries if e.family in (socket.AF_INET, socket.AF_INET6)])
    }

    def owner(address: str | None) -> str | None:
        if address and is_loopback(address):  # 127.0.1.1 is on no interface's list
            address = "127.0.0.1"
        return next((name for name, found in interfaces.items() if address in found), None)

    asked = env.get("GLOO_SOCKET_IFNAME", "").split(",") if env.get("GLOO_SOCKET_IFNAME") else []
    unknown = [name for name in asked if name not in interfaces]
    address = _own_address() if unknown or not asked else interfaces[asked[0]][0]
    interface = owner(address)
    outward = [name for name, found in interfaces.items() if not is_loopback(found[0])]
    route = owner(_source_address(master))
    nccl = env.get("NCCL_SOCKET_IFNAME", "")
    return {
        "address": address,
        "interface": interface,
        "mtu": stats[interface].mtu if interface in stats else None,
        "interfaces": list(interfaces),
        "unknown_interfaces": unknown,
        "route": route if route in outward else next(iter(outward), None),
        "nccl_interfaces": nccl_matches(nccl, list(interfaces)) if nccl else None,
    }


def nccl_matches(setting: str, names: list[str]) -> list[str]:
    """``NCCL_SOCKET_IFNAME`` lists prefixes. A leading ``^`` excludes, and ``=`` means exact."""
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    exact, patterns = setting.startswith("="), tuple(setting.removeprefix("=").split(","))
    return [n for n in names if (n in patterns if exact else n.startswith(patterns)) != excludes]


def _own_address() -> str:
    """As gloo finds it: the first address of the host name that is ours, or else loopback."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(
            socket.gethostname(), None, type=socket.SOCK_STREAM
        ):
            with suppress(OSError), socket.socket(family, kind) as trial:
                trial.bind(address)
                return str(address[0])
    return "127.0.0.1"


def _source_address(host: str) -> str | None:
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as trial:
            trial.connect(address)  # it only looks up the route, and sends nothing
            return trial.getsockname()[0]
    return None


def listen(address: str) -> int:
    """Take calls until this process ends, on a port that the system picks, as gloo and NCCL do."""
    family, _, _, _, where = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    server = socket.create_server(where, family=family, backlog=2 * PEERS)

    def drain(caller: socket.socket) -> None:
        with suppress(OSError), caller:
            while caller.recv(2**20):
                pass
            caller.sendall(b"!")

    def serve() -> None:
        while True:
            threading.Thread(target=drain, args=(server.accept()[0],), daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return server.getsockname()[1]


def blocked_peers(rank: int, listeners: list[list[Any]], timeout: float) -> list[list[Any]]:
    """Send to the other nodes' ``[rank, address, port]``. Returns each ``[rank, problem]``."""
    at = [listener[0] for listener in listeners].index(rank)
    peers = (listeners[at + 1 :] + listeners[:at])[:PEERS]

    def problem(peer: list[Any]) -> str | None:
        try:
            _send(peer, 1, timeout)
        except OSError as error:
            return _describe(error)
        return None

    with ThreadPoolExecutor(len(peers)) as pool:
        problems = list(pool.map(problem, peers))
    return [[peer[0], text] for peer, text in zip(peers, problems, strict=True) if text]


def turns(nodes: int) -> list[list[int]]:
    """In each turn, the nodes that time their link to the next node of the ring.

    No node both sends and receives in a turn: if it sends slowly, its acknowledgements would queue
    behind its data, and slow the sound link into it. Two turns do, or three for an odd number.
    """
    even, odd = list(range(0, nodes - 1, 2)), list(range(1, nodes, 2))
    return [even, odd, [nodes - 1]] if nodes % 2 else [even, odd]


def link_gbit(peer: list[Any], timeout: float) -> float:
    """The speed of TCP to ``[rank, address, port]``. The data grows until it takes a while."""
    gbit = 0.0
    for blocks in (4, 16, 64, 256):
        seconds = _send(peer, blocks, timeout)
        gbit = max(gbit, blocks * len(_BLOCK) * 8e-9 / seconds)
        if seconds > 0.1:
            break
    return gbit


def _send(peer: list[Any], blocks: int, timeout: float) -> float:
    with socket.create_connection((peer[1], peer[2]), timeout=timeout) as link:
        began = time.perf_counter()
        try:
            for _ in range(blocks):
                link.sendall(_BLOCK)
            link.shutdown(socket.SHUT_WR)
            if link.recv(1) != b"!":
                raise ConnectionError("the connection was closed")
        except TimeoutError:
            raise ConnectionError("it connects, but full packets are lost: check the MTU") from None
        return time.perf_counter() - began
