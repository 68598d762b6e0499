"""Keeps the links of a data file away from this machine and from private networks."""

import ipaddress
import socket
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit


class Refused(Exception):
    pass


class Guard(urllib.request.BaseHandler):
    """Sees every request before it is sent, those of redirects too."""

    handler_order = 0

    def __init__(self, allow_private: bool):
        self.allow_private = allow_private

    def default_open(self, request: Any) -> None:
        if request.type not in ("http", "https") or not (host := urlsplit(request.full_url).hostname):
            raise Refused("not an http or https link")
        request.checked = {} if self.allow_private else {request.host: _public_addresses(host)}


class _ToCheckedAddresses(urllib.request.AbstractHTTPHandler):
    """A second lookup could give another address than the one that was checked."""

    def do_open(self, http_class: Any, req: Any, **options: Any) -> Any:
        addresses = req.checked.get(req.host)  # None if the host is now a proxy, which looks names up itself

        def connect(target: tuple[str, int], *arguments: Any) -> socket.socket:
            *earlier, last = addresses or [target[0]]
            for address in earlier:
                with suppress(OSError):
                    return socket.create_connection((address, target[1]), *arguments)
            return socket.create_connection((last, target[1]), *arguments)

        def connection(*arguments: Any, **keywords: Any) -> Any:
            made = http_class(*arguments, **keywords)
            made._create_connection = connect
            return made

        return super().do_open(connection, req, **options)


class GuardedHTTP(_ToCheckedAddresses, urllib.request.HTTPHandler):
    pass


class GuardedHTTPS(_ToCheckedAddresses, urllib.request.HTTPSHandler):
    pass


def _public_addresses(host: str) -> list[str]:
    addresses = list(dict.fromkeys(str(found[4][0]) for found in socket.getaddrinfo(host, None)))
    if not all(ipaddress.ip_address(address).is_global for address in addresses):
        raise Refused(f"{host} is a private address; pass --allow-private if the server is yours")
    return addresses
