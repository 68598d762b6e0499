"""Keeps the links of a data file away from this machine and from private networks."""

import ipaddress
import socket
import ssl
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from urllib3.exceptions import LocationParseError
from urllib3.util import parse_url


class Refused(Exception):
    """A link that will not be opened."""


def guarded_opener(allow_private: bool) -> urllib.request.OpenerDirector:
    """Builds an opener of http and https links that checks every request, those of redirects too.

    A name is looked up once, and only the addresses that were checked are dialled.

    Args:
        allow_private: Whether links may lead to loopback and private addresses.

    Returns:
        The opener. Its `open` raises `Refused` for any other link.

    Example:
        >>> opener = guarded_opener(allow_private=False)
    """
    # Built by hand, since the standard opener also reads file: and ftp: links.
    opener = urllib.request.OpenerDirector()
    for handler in (
        _Guard(allow_private),
        urllib.request.ProxyHandler(),
        _GuardedHTTP(),
        _GuardedHTTPS(context=ssl.create_default_context()),
        _Redirects(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.HTTPErrorProcessor(),
    ):
        opener.add_handler(handler)
    return opener


def ascii_url(url: str) -> str:
    """Spells a link as it is sent: an international host name by IDNA, and the rest with percent signs.

    Args:
        url: An http or https link. Any other raises `Refused`.

    Returns:
        The link in ASCII.

    Example:
        >>> ascii_url("http://bücher.example/a b")
        'http://xn--bcher-kva.example/a%20b'
    """
    with suppress(LocationParseError, ValueError):
        host = urlsplit(url).netloc
        parts = parse_url(url.replace(host, unquote(host), 1))
        if parts.scheme in ("http", "https") and parts.host:
            return parts.url
    raise Refused("not an http or https link")


class _Guard(urllib.request.BaseHandler):
    handler_order = 0

    def __init__(self, allow_private: bool):
        self.allow_private = allow_private

    def default_open(self, request: Any) -> None:
        if request.type not in ("http", "https") or not (host := urlsplit(request.full_url).hostname):
            raise Refused("not an http or https link")
        request.checked = {} if self.allow_private else {request.host: _public_addresses(host)}


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        fp.close()  # or urllib reads the redirect's whole body, however large
        return super().redirect_request(req, fp, code, msg, headers, ascii_url(newurl))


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


class _GuardedHTTP(_ToCheckedAddresses, urllib.request.HTTPHandler):
    pass


class _GuardedHTTPS(_ToCheckedAddresses, urllib.request.HTTPSHandler):
    pass


def _public_addresses(host: str) -> list[str]:
    addresses = list(dict.fromkeys(str(found[4][0]) for found in socket.getaddrinfo(host, None)))
    if not all(ipaddress.ip_address(address).is_global for address in addresses):
        raise Refused(f"{host} is a private address; pass --allow-private if the server is yours")
    return addresses
