"""Runs the routes on uvicorn, with the same event loop on every system."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from engine.errors import EngineError
from engine.server.access import Access
from engine.server.app import create_app
from engine.server.errors import HttpError
from engine.server.limits import IDLE_SECONDS, MAX_CONNECTIONS
from engine.server.service import Service

# They parse and tokenize. More would only keep the interpreter from the streams.
_THREADS = 4
_GOODBYE_SECONDS = 3


class WebServer(uvicorn.Server):
    def __init__(self, service: Service, access: Access) -> None:
        config = uvicorn.Config(
            create_app(service, access),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=int(IDLE_SECONDS),
            timeout_graceful_shutdown=_GOODBYE_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._failure: str | None = None

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Until a signal, or until the first model turns out not to load."""
        # Windows's default loop stops listening for good if a client leaves while it is accepted.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.get_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
            runner.run(self.serve(sockets))
        if self._failure is not None:
            raise EngineError(self._failure)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._first_load = asyncio.create_task(self._load_first_model())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The engine goes first, which ends every open request with an error that says so."""
        self._first_load.cancel()
        self._service.library.close()  # not on the pool, whose threads may be waiting for it
        await super().shutdown(sockets)

    async def _load_first_model(self) -> None:
        library = self._service.library
        try:
            if library.resident:
                async with library.use("") as (_, engine):
                    await library.load(engine)
            self._service.note("Ready.")
        except HttpError as error:
            self._failure, self.should_exit = error.message, True


class _Connection(H11Protocol):
    """Connections that never make a request must not use up those that `select` can watch."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > MAX_CONNECTIONS:
            idle = (each for each in self.connections if each is not self and _is_idle(each))
            victim = next(idle, self)
            self.connections.discard(victim)
            victim.transport.abort()


def _is_idle(connection: object) -> bool:
    return isinstance(connection, _Connection) and connection.conn.our_state in (h11.IDLE, h11.DONE)
