"""Holds one model at a time, and switches when no request needs it any more."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple

from engine.api.engine import Engine
from engine.api.opening import describe_layers, open_files
from engine.checkpoint.shards import listing
from engine.errors import EngineError
from engine.server.catalog import Catalog, Entry
from engine.server.errors import HttpError
from engine.settings import Settings


class Resident(NamedTuple):
    entry: Entry
    engine: Engine


class Library:
    """Requests get their model in the order of their arrival, so a switch is never starved."""

    def __init__(self, catalog: Catalog, open_engine: Callable[[Entry], Engine]) -> None:
        """The first model is opened here, which checks it. Its weights load later."""
        self.catalog = catalog
        self._open_engine = open_engine
        self._default = catalog.first  # for requests that name none of the catalog's
        self.resident = catalog.first and Resident(catalog.first, open_engine(catalog.first))
        self._turn = asyncio.Lock()
        self._users = 0
        self._unused = asyncio.Event()
        self._loader = ThreadPoolExecutor(2)  # so that a switch can end a load that nobody awaits
        self._switching: asyncio.Future[None] | None = None
        self._loading: asyncio.Future[None] | None = None
        self.closed = False

    @property
    def state(self) -> str:
        if self._switching and not self._switching.done():
            return "loading"
        return resident.engine.state if (resident := self.resident) else "empty"

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[Resident]:
        named = await self._find(name)
        async with self._turn:
            if self._switching:  # its own client may have left
                await asyncio.wait([self._switching])
            if (wanted := named or self._default) is None:
                raise HttpError(400, "model is required, since none is loaded yet.", "model")
            if self.resident is None or self.resident.entry != wanted:
                while self._users:
                    self._unused.clear()
                    await self._unused.wait()
                self._switching = self._in_background(lambda: self._switch(wanted))
                await _outcome(self._switching)
            assert self.resident
            resident = self.resident
            self._users += 1
        try:
            yield resident
        finally:
            self._users -= 1
            self._unused.set()

    async def load(self, engine: Engine) -> None:
        """Wait for the weights. Any number of callers share one thread, and one outcome."""
        if engine.state != "ready":
            if self._loading is None or self._loading.done():
                self._loading = self._in_background(engine.load)
            await _outcome(self._loading)

    def close(self) -> None:
        self.closed = True
        if resident := self.resident:
            resident.engine.close()

    async def _find(self, name: str) -> Entry | None:
        """Agents send names of their own, so with only one model to offer any name will do."""
        if self._default and name == self._default.name:
            return self._default
        if not name or self.catalog.folder is None:
            return None
        entries = await asyncio.to_thread(self.catalog.entries)
        entry = entries.get(name)
        if self.catalog.switches and entry is None:
            problem = f"names none of this server's models: {listing([*entries], 30)}."
        elif not self.catalog.switches and entry not in (None, self._default):
            problem = "names one that is not loaded. Start the server with --inline-model-loading."
        else:
            return entry
        raise HttpError(404, f"model {problem}", "model", "model_not_found")

    def _switch(self, entry: Entry) -> None:
        if entry != self.catalog.first:  # a damaged file should not cost the model that is loaded
            describe_layers(open_files(entry.source, Settings(vision=False), None), Settings())
        leaving, self.resident, self._loading = self.resident, None, None
        if leaving:  # first, since the planner counts free memory
            leaving.engine.close()
        self.resident, self._default = Resident(entry, self._open_engine(entry)), entry
        if self.closed:  # meanwhile
            self.close()

    def _in_background(self, work: Callable[[], None]) -> asyncio.Future[None]:
        future = asyncio.wrap_future(self._loader.submit(work))
        # Nobody may be left to hear of a failure.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future


async def _outcome(work: asyncio.Future[None]) -> None:
    await asyncio.wait([work])  # which does not cancel the work if the client leaves
    if isinstance(error := work.exception(), EngineError):
        raise HttpError(503, str(error), code="model_not_loaded")
    work.result()
