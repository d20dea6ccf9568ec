"""Access control: the server's API keys, the host names that it answers to, and the web pages that may call it.

Listening on loopback does not keep strangers out. A web page can point its own name at 127.0.0.1 (DNS rebinding), and a
reverse proxy connects from loopback on behalf of anyone. Only a request's headers tell these from a local program.
"""

from hmac import compare_digest
from inspect import signature
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tritium.server.options import ServerOptions, split_commas
from tritium.server.service import Service
from tritium.server.wire import Refusal

_OPEN_PATHS = ("/health", "/health_generate", "/metrics")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_PROXY_HEADER_PREFIXES = ("forwarded", "x-forwarded-", "x-real-ip", "via")


def access_refusal(service: Service, path: str, headers: Headers) -> Refusal | None:
    """Return the refusal that a request gets on any route, or None if it may go on."""
    options = service.options
    host = headers.get("host")
    origin = headers.get("origin")

    # A page does not know the key, so a server with a key answers to any name unless it was given a list.
    checks_host = options.allowed_hosts or (service.is_local and not options.api_key)
    if checks_host and host is not None and not _is_allowed_host(_host_name(host), options):
        return Refusal(403, f"this server does not answer to the Host {host[:200]!r}; add the name to --allowed-hosts")

    checks_origin = options.allowed_origins or not options.api_key
    if checks_origin and origin is not None and not _is_allowed_origin(origin, options):
        message = f"web pages of the Origin {origin[:200]!r} may not use this server; add it to --allowed-origins"
        return Refusal(403, message)

    needs_key = options.api_key and path not in _OPEN_PATHS
    if needs_key and not (_has_key(headers, options.api_key) or _has_key(headers, options.admin_api_key)):
        return Refusal(401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`")
    return None


def check_admin(service: Service, request: Request) -> None:
    """Refuse a caller who may not use the admin routes, which affect every other client."""
    options = service.options
    if options.admin_api_key:
        if not _has_key(request.headers, options.admin_api_key):
            raise HTTPException(401, "this route needs the admin API key; send it as `Authorization: Bearer KEY`")
        return
    if options.api_key:  # it was checked for every route
        return

    remedy = "this route needs a server with --admin-api-key or --api-key"
    if not service.may_administer:
        raise HTTPException(403, f"on an address that others can reach, {remedy}")
    if "origin" in request.headers or request.headers.get("sec-fetch-site", "none") != "none":
        raise HTTPException(403, f"for a web page, {remedy}")
    if _may_be_proxied(request, options):
        raise HTTPException(403, f"behind a proxy, {remedy}")


def allowed_origins(options: ServerOptions) -> list[str]:
    """Return the allowed origins as browsers spell them."""
    origins = []
    for entry in split_commas(options.allowed_origins):
        scheme = entry.partition("://")[0]
        origins.append(entry.rstrip("/").removesuffix(_DEFAULT_PORTS.get(scheme, "")))
    return origins


def with_cors(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    """Return the application with the headers that let pages of the allowed origins read its answers.

    This goes around everything else: a browser's preflight carries no key, and a page must be able to read any error.
    """
    origins = allowed_origins(options)
    if not origins:
        return app
    settings: dict[str, Any] = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
    if "allow_private_network" in signature(CORSMiddleware).parameters:  # older releases of Starlette lack it
        settings["allow_private_network"] = True  # Chrome asks before a public page calls a local address
    return CORSMiddleware(app, allow_origins=origins, **settings)


def _may_be_proxied(request: Request, options: ServerOptions) -> bool:
    """Return whether a request from loopback may have been forwarded for someone else."""
    # A proxy's client can choose its own Host, so once a proxy is declared no request counts as local.
    if options.allowed_hosts:
        return True
    # Left at its defaults, nginx adds no header and rewrites the Host, but speaks HTTP/1.0.
    if request.scope["http_version"] == "1.0":
        return True
    return any(name.startswith(_PROXY_HEADER_PREFIXES) for name in request.headers)


def _has_key(headers: Headers, key: str | None) -> bool:
    """Return whether the request carries this key, as a bearer token or in `x-api-key`."""
    if not key:
        return False
    bearer_token = headers.get("authorization", "").partition(" ")[2]
    sent_keys = (bearer_token, headers.get("x-api-key", ""))
    return any(compare_digest(sent_key.encode("latin-1"), key.encode()) for sent_key in sent_keys)


def _is_allowed_host(name: str, options: ServerOptions) -> bool:
    return "*" in split_commas(options.allowed_hosts) or _is_own_name(name, options)


def _is_allowed_origin(origin: str, options: ServerOptions) -> bool:
    """Return whether a web page's origin is listed, or has one of the server's own host names."""
    listed = allowed_origins(options)
    if "*" in listed or origin.lower() in listed:
        return True
    authority = origin.partition("://")[2]
    return _is_own_name(_host_name(authority), options)


def _is_own_name(name: str, options: ServerOptions) -> bool:
    """Return whether the name means this machine, or is one that the operator gave to the server."""
    if not name:
        return False
    configured_names = [_host_name(host) for host in split_commas((options.host, *options.allowed_hosts))]
    if name in configured_names or name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        address = ip_address(name)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified  # clients often dial 0.0.0.0 for this machine


def _host_name(authority: str) -> str:
    """Return the lower-case name in `name:port` or in a URL, or an empty string if it has none."""
    try:
        name = urlsplit(authority if "://" in authority else f"//{authority}").hostname
    except ValueError:
        return ""
    return (name or "").removesuffix(".")
