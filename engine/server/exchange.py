"""One request to a model, from its body to the end of its answer or its client's leaving."""

import asyncio
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.api.events import Event, Finish, Reasoning, Text
from engine.api.stream import Stream
from engine.errors import EngineError
from engine.server.body import Field, parse_body, read_body
from engine.server.dialects.tokens import Question
from engine.server.errors import HttpError, bad_field, error_response, needs_event, refusal
from engine.server.event_stream import EventStream, encode_json
from engine.server.generation import Reply
from engine.server.service import Service

T = TypeVar("T")
Dialect: TypeAlias = Callable[[Field], Reply | Question]
CLIENT_LEFT = 499  # nginx's code for it


class Exchange(Response):
    """Work that grows with a request's size runs on a thread, so that other streams flow on."""

    def __init__(self, service: Service, dialect: Dialect) -> None:
        super().__init__()
        self._service = service
        self._dialect = dialect
        self._arrival = time.monotonic()
        self._reply: Reply | None = None
        self._streams: list[Stream] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, self._events = Request(scope, receive), EventStream(send)
        status, detail, response = 200, "", None
        try:
            with self._service.places(1):
                body = await read_body(request)
                whole = await _unless(_disconnect(receive), self._answer(body))
            response = Response(whole, media_type="application/json")
        except ClientDisconnect:
            status, detail = CLIENT_LEFT, "The client left."
        except Exception as cause:
            error = self._explain(cause)
            # A 4xx's message may quote the request.
            status, detail = error.status, error.message if error.status >= 500 else ""
            response = error_response(request, error)
            reply = self._reply
            in_stream = self._events.begun or needs_event(request, error)
            if reply and reply.generation.stream and in_stream:
                await self._events.write(reply.fail(error))
        self._record(scope["path"], status, detail)
        if self._events.begun:
            await self._events.end()
        elif response is not None:
            await response(scope, receive, send)

    async def _answer(self, body: bytearray) -> str | None:
        """The whole body of the response, unless it has been streamed."""
        asked = await asyncio.to_thread(lambda: self._dialect(parse_body(body)))
        body.clear()
        if isinstance(asked, Question):
            async with self._service.library.use(asked.model) as (_, engine):
                await self._service.images.fill(asked.links if engine.reads_images else ())
                answer = partial(asked.answer, engine, self._service.defaults)
                return await _check(lambda: encode_json(answer()), asked.spellings)
        self._reply = reply = asked
        if not reply.generation.stream:
            await self._generate(reply)
            return await asyncio.to_thread(self._whole, reply)
        reply.model = reply.generation.model  # until it is known, for the keep-alives
        beat = self._events.keep_alive(self._service.keep_alive_seconds, reply.keep_alive)
        await _unless(beat, self._generate(reply))
        await self._events.write(reply.conclude(self._streams))
        return None

    async def _generate(self, reply: Reply) -> None:
        service, generation = self._service, reply.generation
        if generation.choices > service.max_queue:
            raise bad_field("n", f"asks for more choices than --max-queue, {service.max_queue}.")
        with service.places(generation.choices - 1):
            async with service.library.use(generation.model) as (entry, engine):
                reply.model, reply.engine = entry.name, engine
                await service.images.fill(generation.links if engine.reads_images else ())
                reply.prepared = await _check(
                    lambda: generation.prepare(engine, service.defaults), generation.spellings
                )
                await service.library.load(engine)
                await self._run(reply)

    async def _run(self, reply: Reply) -> None:
        with ExitStack() as running:
            for prepared in reply.prepared:
                # If this wait is cancelled, the stream is dropped, which stops it too.
                stream = await asyncio.to_thread(reply.engine.start, prepared)
                self._streams.append(running.enter_context(stream))
            relays = [
                asyncio.create_task(self._relay(reply, *each)) for each in enumerate(self._streams)
            ]
            try:
                await asyncio.gather(*relays)
            finally:
                for relay in relays:
                    relay.cancel()

    async def _relay(self, reply: Reply, choice: int, stream: Stream) -> None:
        answering = False
        while True:
            events = await stream.next_events()
            if stream.tokens and not answering:
                answering = True
                self._service.metrics.first_token.observe(time.monotonic() - self._arrival)
            frames = [frame for event in _joined(events) for frame in reply.take(choice, event)]
            if reply.generation.stream:
                await self._events.write(frames)
            if isinstance(events[-1], Finish):
                return

    def _whole(self, reply: Reply) -> str:
        for _ in reply.conclude(self._streams):
            pass
        return encode_json(reply.whole(self._streams))

    def _explain(self, cause: Exception) -> HttpError:
        if self._service.library.closed:
            return HttpError(503, "The server is shutting down.")
        if isinstance(cause, HttpError):
            return cause
        if isinstance(cause, EngineError):
            return HttpError(500, str(cause), code="server_error")
        # Without the exception's own text, which may quote the request.
        self._service.note("".join(traceback.format_tb(cause.__traceback__)).rstrip())
        return HttpError(500, f"The server met an unexpected {type(cause).__name__}. See its log.")

    def _record(self, route: str, status: int, detail: str) -> None:
        service, seconds = self._service, time.monotonic() - self._arrival
        service.metrics.requests.labels(route, status).inc()
        if status == 200 and self._streams:
            service.metrics.duration.observe(seconds)
            service.last_usage = self._streams[0].usage
            detail = service.describe_usage(service.last_usage)
        service.note(f"{route} {status} in {seconds:.2f} s. {detail}".rstrip())


async def _check(work: Callable[[], T], spellings: Mapping[str, str]) -> T:
    """For work in which any EngineError is the request's fault."""
    try:
        return await asyncio.to_thread(work)
    except EngineError as error:
        raise refusal(error, spellings) from None


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect


async def _unless(watch: Coroutine[Any, Any, None], work: Coroutine[Any, Any, T]) -> T:
    """Do `work`, unless `watch` raises first. Both have ended when this does."""
    working, watching = asyncio.create_task(work), asyncio.create_task(watch)
    try:
        await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            watching.result()
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)


def _joined(events: list[Event]) -> Iterator[Event]:
    """The tokens that a worker reports together go out as one piece."""
    for kind, run in groupby(events, type):
        if kind is Text or kind is Reasoning:
            yield kind("".join(each.text for each in run if isinstance(each, Text | Reasoning)))
        else:
            yield from run
