"""Fetching the images that a request names by URL, from the hosts that are allowed."""

import asyncio
import http.client
import ipaddress
import socket
import ssl
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from string import punctuation
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

from engine.server.body import Json
from engine.server.errors import bad_field
from engine.server.limits import FETCH_SECONDS, MAX_FETCHED_BYTES, MAX_REDIRECTS

ANY_PUBLIC_HOST = "*"
_PORTS = {"http": 80, "https": 443}
_INLINE = "Send the image inline, in base64."
_THREADS = 16
# IPv6 addresses that a gateway turns into IPv4 ones.
_TRANSLATED = ipaddress.ip_network("64:ff9b::/96")


class ImageLink(NamedTuple):
    field: str
    part: Json  # of the engine's message. Its "image" is the URL, until it has been fetched.


class _Refusal(Exception):
    """Its message goes on from the field's name."""


class ImageFetcher:
    """A host that is named may have any address. ANY_PUBLIC_HOST keeps out of private networks."""

    def __init__(self, hosts: Collection[str] = (), seconds: float = FETCH_SECONDS) -> None:
        self._hosts = frozenset(host.lower().strip("[]") for host in hosts)
        self._seconds = seconds
        # Its own, so that a slow host holds up no other work.
        self._threads = ThreadPoolExecutor(_THREADS)

    async def fill(self, links: Sequence[ImageLink]) -> None:
        """The limits of size and time are for all of them together."""
        room, deadline = MAX_FETCHED_BYTES, time.monotonic() + self._seconds
        for field, part in links:
            fetching = self._threads.submit(self._fetch, part["image"], room, deadline)
            try:
                left = deadline - time.monotonic()
                part["image"] = await asyncio.wait_for(asyncio.wrap_future(fetching), left)
            except _Refusal as refusal:
                raise bad_field(field, str(refusal)) from None
            except (OSError, ValueError, http.client.HTTPException) as error:
                # Without the error's own text, which may quote what the host said.
                late = time.monotonic() >= deadline or isinstance(error, TimeoutError)
                why = f"within {self._seconds:g} s" if late else f"({type(error).__name__})"
                raise bad_field(field, f"could not be fetched {why}. {_INLINE}") from None
            room -= len(part["image"])

    def _fetch(self, url: str, room: int, deadline: float) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            answer = self._get(url, room, deadline)
            if time.monotonic() >= deadline:  # the body may have been cut short
                raise TimeoutError
            if isinstance(answer, bytes):
                return answer
            url = urljoin(url, answer)
        raise _Refusal(f"is redirected more than {MAX_REDIRECTS} times. {_INLINE}")

    def _get(self, url: str, room: int, deadline: float) -> bytes | str:
        """The body, or where a redirection points."""
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not (host := parts.hostname):
            raise _Refusal(f"is neither inline nor an HTTP URL, and files are not read. {_INLINE}")
        port, secure = parts.port or _PORTS[parts.scheme], parts.scheme == "https"
        target = quote((parts.path or "/") + f"?{parts.query}" * bool(parts.query), punctuation)
        # A time-out alone would let a host send a byte now and then for ever.
        with self._connect(host, port, deadline) as plain, plain.dup() as handle:
            timer = threading.Timer(deadline - time.monotonic(), _hang_up, [handle])
            connection = http.client.HTTPConnection(host, port)
            connection.default_port = _PORTS[parts.scheme]
            try:
                timer.daemon = True
                timer.start()
                connection.sock = _secured(plain, host) if secure else plain
                connection.request("GET", target, headers={"User-Agent": "Windlass"})
                with connection.getresponse() as response:
                    return _read(response, room)
            finally:
                timer.cancel()
                connection.close()

    def _connect(self, host: str, port: int, deadline: float) -> socket.socket:
        """To an address that has been checked, since the name could give another next time."""
        if not self._hosts & {host, ANY_PUBLIC_HOST}:
            raise _Refusal(
                f"is on a host that this server may not fetch from. {_INLINE} Or start the server "
                "with --allow-image-host HOST."
            )
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [str(address[0]) for *_, address in found]
        if host not in self._hosts and not all(map(is_public, addresses)):
            raise _Refusal(f"is on a private network, which needs its own flag. {_INLINE}")
        for address in addresses[:-1]:
            with suppress(OSError):
                return socket.create_connection((address, port), (deadline - time.monotonic()) / 2)
        return socket.create_connection((addresses[-1], port), deadline - time.monotonic())


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _TRANSLATED else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return address.is_global and not address.is_multicast


def _secured(plain: socket.socket, host: str) -> socket.socket:
    return ssl.create_default_context().wrap_socket(plain, server_hostname=host)


def _hang_up(handle: socket.socket) -> None:
    with suppress(OSError):
        handle.shutdown(socket.SHUT_RDWR)


def _read(response: http.client.HTTPResponse, room: int) -> bytes | str:
    if response.status in (301, 302, 303, 307, 308) and (place := response.getheader("Location")):
        return place
    if response.status != 200:
        raise _Refusal(f"was answered with status {response.status}. {_INLINE}")
    if (response.length or 0) > room or len(data := response.read(room + 1)) > room:
        limit = MAX_FETCHED_BYTES >> 20
        raise _Refusal(f"takes the request's fetched images past {limit} MiB. Send smaller ones.")
    return data
