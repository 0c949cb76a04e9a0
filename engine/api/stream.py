"""A reply as it is being generated."""

from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from engine.api.events import (
    Event,
    Finish,
    FinishReason,
    Logprobs,
    Progress,
    Reasoning,
    Text,
    ToolArguments,
    ToolCall,
    ToolCallStart,
)
from engine.api.events import Usage as Usage
from engine.api.prepared import Prepared
from engine.errors import EngineError
from engine.parallel.handle import Job
from engine.replies.pieces import Piece
from engine.runtime import requests
from engine.runtime.requests import Finished, Logprob, Prefilled, Sampled

if TYPE_CHECKING:
    import asyncio


class Stream:
    """An iterator over pieces of the answer's text. Its attributes cover what has been read.

    One thread or task at a time reads it, and any may close it. Closing or dropping it stops the
    work.
    """

    def __init__(
        self,
        job: Job,
        prepared: Prepared,
        on_prefill: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self._job = job
        self._request = prepared.request
        self._reader = prepared.new_reader()
        self._on_prefill = on_prefill
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[ToolCallStart, list[str]]] = []
        self._cached = 0
        self._first_seconds = self._last_seconds = 0.0
        self._error: str | None = None
        self._arrived: asyncio.Event | None = None
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.prompt_logprobs: list[Logprob] = []

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(start.id, start.name, "".join(parts)) for start, parts in self._calls]

    @property
    def message(self) -> dict[str, Any]:
        """The reply, to be added to the chat's messages."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self._reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": call.arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message

    @property
    def history(self) -> list[int]:
        """The ids of the prompt and the reply, for the next turn of a chat."""
        return [*self._request.prompt, *self.tokens]

    @property
    def usage(self) -> Usage:
        first, last = self._first_seconds, self._last_seconds
        counts = (len(self._request.prompt), self._cached, len(self.tokens))
        return Usage(*counts, first, last - first, self._reader.reasoning_tokens)

    def read(self) -> str:
        """Wait for the end, and return the whole text."""
        for _ in self:
            pass
        return self.text

    def events(self) -> Iterator[Event]:
        while self.finish_reason is None:
            yield from self._wait_for_events()
        yield from self._ending()

    async def next_events(self, timeout: float | None = None) -> list[Event]:
        """All that has happened since the last call, or nothing after `timeout` seconds.

        It needs no thread, and loses nothing if it is cancelled.
        """
        import asyncio  # only here, since a chat would start later for it

        loop = asyncio.get_running_loop()
        if self._arrived is None:
            self._arrived = asyncio.Event()
            self._job.watch(partial(loop.call_soon_threadsafe, self._arrived.set))
        arrived, deadline = self._arrived, None if timeout is None else loop.time() + timeout
        events: list[Event] = []
        while True:
            arrived.clear()
            while self.finish_reason is None and (report := self._job.poll()) is not None:
                events += self._translate(report)
            if self.finish_reason is not None:
                # What came before a fault is given first, and the next call raises.
                return events if events and self._error else events + self._ending()
            if events:
                return events
            try:
                async with asyncio.timeout_at(deadline):
                    await arrived.wait()
            except TimeoutError:
                return []

    async def async_events(self) -> AsyncIterator[Event]:
        with self:
            while True:
                for event in await self.next_events():
                    yield event
                    if isinstance(event, Finish):
                        return

    def close(self) -> None:
        self._finish("cancelled")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self.finish_reason is None:
            events = self._wait_for_events()
            if piece := "".join(event.text for event in events if isinstance(event, Text)):
                return piece
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _wait_for_events(self) -> list[Event]:
        try:
            events = self._translate(self._job.next_event())
        except BaseException:  # Ctrl-C may have cost it an event, so it cannot go on
            self.close()
            raise
        if self._error is not None:
            raise EngineError(self._error)
        return events

    def _ending(self) -> list[Event]:
        if self._error is not None:
            raise EngineError(self._error)
        assert self.finish_reason
        return [Finish(self.finish_reason, self._reader.stop, self.usage)]

    def _translate(self, report: requests.Event) -> list[Event]:
        match report:
            case Sampled():
                return self._take_token(report)
            case Prefilled():
                self._cached, total = report.cached, len(self._request.prompt)
                self.prompt_logprobs += report.logprobs
                self._on_prefill(report.done / total)
                progress = Progress(total, report.cached, report.done)
                return (
                    [progress, Logprobs(report.logprobs, True)] if report.logprobs else [progress]
                )
            case Finished("error", cause):
                self._error = cause
                self._finish("error")
            case Finished(reason) if reason != "cancelled":
                events = self._keep(self._reader.finish(cut_short=reason != "end"))
                self._finish("tool_calls" if reason == "end" and self._calls else reason)
                return events
            case Finished():
                self.close()
        return []

    def _take_token(self, sampled: Sampled) -> list[Event]:
        if not self.tokens:
            self._first_seconds = sampled.seconds
        self._last_seconds = sampled.seconds
        self.tokens.append(sampled.token)
        events: list[Event] = []
        if sampled.logprob:
            self.logprobs.append(sampled.logprob)
            events.append(Logprobs([sampled.logprob], False))
        if sampled.token not in self._request.end_tokens:
            events += self._keep(self._reader.push(sampled.token))
        return events

    def _keep(self, pieces: list[Piece]) -> list[Event]:
        for piece in pieces:
            match piece:
                case Text(text):
                    self._text.append(text)
                case Reasoning(text):
                    self._reasoning.append(text)
                case ToolCallStart():
                    self._calls.append((piece, []))
                case ToolArguments(index, text):
                    self._calls[index][1].append(text)
        if self._reader.has_enough:
            self._finish("tool_calls" if self._reader.stop is None else "stop")
        return list(pieces)

    def _finish(self, reason: FinishReason) -> None:
        if self.finish_reason is None:
            self.finish_reason = reason
            self._job.cancel()
