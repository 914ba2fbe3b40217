"""Takes connections, and leads each request through the guard, the login and its checks to an endpoint."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, get_origin

from aiohttp import web
from aiohttp.http import HttpProcessingError
from cryptography import x509
from pydantic_core import from_json, to_json

from pipeline.commands.base import audit_refused_change, holding, parse_arguments
from pipeline.commands.refusal import Refusal, malformed
from pipeline.model.access import Identity, Role
from pipeline.model.errors import UserError
from pipeline.publisher.hub import Hub
from pipeline.runtime.tasks import Tasks
from pipeline.runtime.turns import aside_if
from pipeline.web import repeats
from pipeline.web.catalog import Catalog
from pipeline.web.connection import Connection
from pipeline.web.endpoints.table import all_routes
from pipeline.web.guard import Guard
from pipeline.web.live import Live
from pipeline.web.login_file import Session
from pipeline.web.logins import VIA, Logins
from pipeline.web.overview import Overviews
from pipeline.web.routes import JSON, Call, Parameters, Reply, Route, status_of
from pipeline.web.static import page_routes

log = logging.getLogger(__name__)

MAX_BODY = 2**20
_MAX_PUBLIC_BODY = 2**12
_LARGE_BODY = 2**16
_BODY_GROWTH = 10  # as objects
_HANDSHAKE_WITHIN, _BODY_WITHIN, _KEEP_ALIVE = 10.0, 30.0, 75.0  # seconds
_FINISH_WITHIN = 3.0  # seconds of the publisher's 28
_PROBES = ("/metrics", "/healthz", "/readyz")
_OF_TAGS = ("/api/tags/", "/api/history/", "/api/trend/")  # whose names may hold bare slashes
_MAX_URL = 2**16
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; object-src 'none'; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Server": "Ringway",
}
_NOBODY = Session(Identity("", Role.NONE, VIA), 0.0)

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class WebServer:
    def __init__(self, hub: Hub) -> None:
        assert hub.plan.settings.http
        self._hub, self._settings = hub, hub.plan.settings.http
        self._connections: dict[web.RequestHandler, Connection] = {}
        self._changes = Tasks()
        self._repeats = repeats.Repeats()
        self._logins = Logins(hub.accounts, self._settings.port, hub.plan.settings.state_dir)
        self._catalog = Catalog(hub)
        overviews = Overviews(hub, self._catalog)
        self._live = Live(hub, overviews)
        self._routes = all_routes(hub, self._logins, self._catalog, overviews, self._live)
        box = socket.gethostname()
        own_names = box, f"{box}.local", self._settings.host, *_names_in(self._settings.cert_file)
        self._guard = Guard(own_names, self._settings.names)

    async def start(self) -> None:
        await self._logins.start()
        app = web.Application(middlewares=[self._front], client_max_size=MAX_BODY)
        for route in self._routes:
            name = "{name:(?s:.+)}" if route.path.startswith(_OF_TAGS) else "{name:[^/]+}"
            app.router.add_route(route.method, route.path.replace("{name}", name), self._handler(route))
        app.add_routes([*page_routes(), *(web.get(path, self._probe) for path in _PROBES)])
        app.on_response_prepare.append(_add_headers)
        log.addFilter(_is_our_fault)
        self._runner = web.AppRunner(
            app,
            logger=log,
            access_log=None,
            handler_cancellation=True,
            auto_decompress=False,
            max_line_size=_MAX_URL,
            keepalive_timeout=_KEEP_ALIVE,
            shutdown_timeout=1.0,
        )
        await self._runner.setup()

    def reload(self) -> None:
        self._catalog.forget()

    async def stop(self) -> None:
        """A write that has left is not undone, so its client is given the time to hear of it."""
        await self._live.stop()
        await self._changes.finish(_FINISH_WITHIN)
        await self._runner.cleanup()
        await self._logins.stop(1.0)

    async def adopt(self, accepted: socket.socket, since: float, tls: ssl.SSLContext | None) -> None:
        if not self._make_room():
            return accepted.close()
        assert self._runner.server
        handler = self._runner.server()
        connection = Connection(self._hub, handler, since, partial(self._connections.pop, handler))
        self._connections[handler] = connection
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection, accepted, ssl=tls, ssl_handshake_timeout=_HANDSHAKE_WITHIN if tls else None
            )
        except OSError:  # such as a browser that does not trust the certificate
            connection.abort()
        return None

    def _make_room(self) -> bool:
        """Parked sockets keep nobody out: the one that has been idle longest gives way."""
        if len(self._connections) < self._settings.max_connections:
            return True
        if spare := [each for each in self._connections.values() if not each.in_use]:
            min(spare, key=lambda each: each.heard).abort()
        else:
            log.warning("http: a client was turned away, since %d are being served", self._settings.max_connections)
        return bool(spare)

    @web.middleware
    async def _front(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection = self._connections.get(request.protocol)
        if connection is None:  # it has hung up
            raise asyncio.CancelledError
        try:
            response = await self._guarded(request, handler)
            if not (response.prepared or connection.end_request(request)):
                response.force_close()
            if isinstance(response, web.Response):
                with holding(connection.share, response.content_length or 0):
                    await response.prepare(request)
                    await response.write_eof()
            return response
        except Refusal:  # to say so now could deny a change that has been made
            connection.abort()
            raise asyncio.CancelledError from None
        finally:
            connection.in_use = False

    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _PROBES:
                self._guard.check(request.scheme, request.headers, is_page=request.path == "/")
            return await handler(request)
        except UserError as error:
            return _refuse(request, Refusal("unavailable", str(error)))
        except Refusal as refusal:
            return _refuse(request, refusal)
        except web.HTTPNotFound:
            return _refuse(request, Refusal("not_found", "there is no such path; /api/openapi.json lists them"))
        except web.HTTPMethodNotAllowed as wrong:
            content = Refusal("wrong_method", f"this path takes {wrong.headers['Allow']}").as_json()
            return web.json_response(content, status=wrong.status, headers={"Allow": wrong.headers["Allow"]})

    async def _probe(self, request: web.Request) -> web.Response:
        """For those who ask over TLS, or on a connection that began with something else."""
        status, kind, body = await self._hub.ask_supervisor("probe", request.path)
        return web.Response(status=status, body=body, headers={"Content-Type": kind})

    def _handler(self, route: Route) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            connection = self._connections[request.protocol]
            session = _NOBODY if route.public else await self._logins.identify(request, connection.address)
            connection.in_use = not route.public
            try:
                outcome = await self._check_and_run(route, request, connection, session)
            except Refusal as refusal:
                if route.changes:  # it never reached the write router or a service, which audit the others
                    audit_refused_change(session.identity.name, VIA, refusal, path=request.path[:300])
                raise
            if isinstance(outcome, web.StreamResponse):
                return outcome
            return web.Response(status=outcome[0], body=outcome[1], content_type=JSON)

        return handle

    async def _check_and_run(self, route: Route, request: web.Request, connection: Connection, session: Session) -> Any:
        if route.changes:
            self._logins.need_this_run(request)
        query = _parse_query(route.query, request)
        data = await _read_body(request, _MAX_PUBLIC_BODY if route.public else MAX_BODY)
        with holding(connection.share, _BODY_GROWTH * len(data)):
            body = await aside_if(len(data) > _LARGE_BODY, partial(_parse_body, route, data))
            call = Call(request, connection, session, query, body)
            return await (self._change(route, call, data) if route.changes else _run(route, call))

    async def _change(self, route: Route, call: Call, data: bytes) -> tuple[int, bytes]:
        """It outlives a client that hangs up, so that what became of it is audited, and kept for a repeat."""

        def begin() -> repeats.Outcome:
            return self._changes.spawn(_run(route, call))

        if key := call.http.headers.get(repeats.HEADER):
            asked = repr((route.method, call.http.path, data)).encode()
            return await asyncio.shield(self._repeats.once(call.identity.name, key, asked, begin))
        return await asyncio.shield(begin())


async def _run(route: Route, call: Call) -> Any:
    """A response, or a status and its JSON."""
    try:
        outcome = await route.run(call)
    except Refusal as refusal:
        if not route.changes:
            raise
        outcome = Reply(status_of(refusal.code), refusal.as_json())
    if isinstance(outcome, web.StreamResponse):
        return outcome
    return (outcome.status, to_json(outcome.content)) if isinstance(outcome, Reply) else (200, to_json(outcome))


def _parse_query(model: type[Parameters], request: web.Request) -> Any:
    given: dict[str, object] = {}
    for key in set(request.query):
        values, field = request.query.getall(key), model.model_fields.get(key)
        given[key] = values if len(values) > 1 or (field and get_origin(field.annotation) is list) else values[0]
    return parse_arguments(model, given)


async def _read_body(request: web.Request, most: int) -> bytes:
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_WITHIN):
            while max(len(data), request.content_length or 0) <= most:
                if not (piece := await request.content.readany()):
                    return bytes(data)
                data += piece
    except (TimeoutError, HttpProcessingError, web.RequestPayloadError):
        raise malformed("the body did not arrive whole") from None
    raise Refusal("too_large", f"the body is longer than {most:,} bytes")


def _parse_body(route: Route, data: bytes) -> Any:
    if route.body is None:
        return None
    try:
        content = from_json(data, allow_inf_nan=False) if data else {}
    except ValueError as error:
        raise malformed(f"the body is not JSON: {error}") from None
    return parse_arguments(route.body, [] if content is None else content)


def _refuse(request: web.Request, refusal: Refusal) -> web.Response:
    response = web.Response(status=status_of(refusal.code), body=to_json(refusal.as_json()), content_type=JSON)
    if response.status == 401:
        # To a script on the page, Basic would make the browser put up a login box of its own.
        scripted = request.headers.get("Sec-Fetch-Mode", "navigate") != "navigate" or "Origin" in request.headers
        scheme = "Cookie" if scripted else "Basic"
        response.headers["WWW-Authenticate"] = f'{scheme} realm="Ringway", charset="UTF-8"'
    return response


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")


def _is_our_fault(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError))


def _names_in(cert_file: Path | None) -> list[str]:
    extensions = x509.load_pem_x509_certificates(cert_file.read_bytes())[0].extensions if cert_file else ()
    lists = [each.value for each in extensions if isinstance(each.value, x509.SubjectAlternativeName)]
    return [name for names in lists for name in names.get_values_for_type(x509.DNSName)]
