"""`/mcp`: the assistant's tools over HTTP, with a token's roles. The SDK is slow to import, so it waits for the first call."""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from backtrail.console.access import authenticate, require_own_page
from backtrail.deployment.base import Deployment
from backtrail.errors import MissingExtraError
from backtrail.producers.log.spool import Spool
from backtrail.reading.asker import Asker


class McpRoute:
    """It keeps nothing between requests, so any replica can answer, and a withdrawn token stops at once."""

    def __init__(self, deployment: Deployment, spool: Spool) -> None:
        self._deployment, self._spool = deployment, spool
        self._app: ASGIApp | None = None
        self._starting = asyncio.Lock()

    def _asker(self, headers: Mapping[str, str] | None) -> Asker:
        return authenticate(self._deployment.settings, (headers or {}).get("authorization", ""))

    def _made(self) -> tuple[Any, ASGIApp]:
        try:
            from mcp.server.transport_security import TransportSecuritySettings

            from backtrail.assistant.server import make_server
        except ImportError:
            raise MissingExtraError("mcp", "the MCP server") from None
        server = make_server(self._deployment, lambda call: self._asker(call.headers), self._spool)
        unchecked = TransportSecuritySettings(enable_dns_rebinding_protection=False)  # the console checks the host
        return server, server.streamable_http_app(json_response=True, stateless_http=True, transport_security=unchecked)

    async def _start(self) -> ASGIApp:
        server, app = await run_in_threadpool(self._made)
        running = asyncio.Event()

        async def keep_running() -> None:
            async with server.session_manager.run():
                running.set()
                await asyncio.Event().wait()

        self._task = asyncio.create_task(keep_running())
        await running.wait()
        return app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Request(scope).headers
        if "origin" in headers:
            require_own_page(headers)
        try:
            self._asker(headers)
        except HTTPException as refusal:
            raise HTTPException(401, refusal.detail, {"WWW-Authenticate": 'Bearer realm="Backtrail"'}) from None
        async with self._starting:
            self._app = self._app or await self._start()
        await self._app(scope, receive, send)
