"""A model, ready to answer."""

import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Self, Unpack

from engine.api.options import ChatOptions, Options
from engine.api.prepared import Prepared
from engine.api.stream import Stream
from engine.parallel.handle import Assignment, TeamHandle
from engine.parallel.supervisor import MACHINE_WORKER, WORKER, Supervisor
from engine.runtime.statistics import Statistics
from engine.settings import DEFAULT_MODEL, Settings

if TYPE_CHECKING:
    from engine.api.preparer import Messages
    from engine.placement.placement import Placement


class Engine:
    """The model runs in worker processes. Any number of threads may share an engine."""

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        settings: Settings | None = None,
        *,
        preload: bool = True,
        restart_at_once: bool = False,
        on_status: Callable[[str], None] = lambda text: None,
        on_progress: Callable[[str, float | None], None] = lambda task, fraction: None,
    ) -> None:
        """Without `preload`, the weights load at the first request that passes its checks.

        With `restart_at_once`, workers that fail are replaced without waiting for a request.
        """
        settings = settings or Settings()
        self._on_status = on_status
        self._on_progress = on_progress
        self._placement_shown = False
        module = WORKER if settings.machines is None else MACHINE_WORKER
        self._supervisor = Supervisor(on_status, module, restart_at_once=restart_at_once)
        self._close = weakref.finalize(self, self._supervisor.close)
        try:
            # Only now, so that the worker starts while these imports and the tokenizer take time.
            from engine.api.model import Model
            from engine.api.preparer import Preparer

            self._model = Model(
                os.fspath(model),
                settings,
                on_status,
                lambda line: on_progress(line, None),
                self._supervisor.first_worker,
            )
            self._preparer = Preparer(self._model)
            self._cache_limits = settings.cache_limits()
            if preload:
                self.load()
        except BaseException:
            self.close()
            raise

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._model.placement.plan.context

    @property
    def vocabulary_size(self) -> int:
        return self._model.decoder.vocabulary_size

    @property
    def reads_images(self) -> bool:
        return self._model.decoder.vision is not None

    @property
    def placement(self) -> "Placement":
        return self._model.placement

    @property
    def state(self) -> str:
        """Of the workers: loading, ready, failed or closed."""
        return self._supervisor.state

    @property
    def failure(self) -> str | None:
        return self._supervisor.failure

    @property
    def pids(self) -> list[int]:
        return self._supervisor.pids

    def statistics(self) -> Statistics:
        """As of the last step. It never waits."""
        return self._supervisor.statistics()

    def chat(
        self, messages: "Messages", *, history: Sequence[int] = (), **options: Unpack[ChatOptions]
    ) -> Stream:
        """Answer a conversation, or a string as its one user message.

        With the last reply's `Stream.history`, earlier turns keep the ids that they were run with.
        """
        return self.start(self._preparer.chat(messages, history, options))

    def generate(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Stream:
        """Continue raw text or token ids, with no chat template."""
        return self.start(self._preparer.text(prompt, options))

    def prepare_chat(
        self, messages: "Messages", *, history: Sequence[int] = (), **options: Unpack[ChatOptions]
    ) -> Prepared:
        """The first half of `chat`. It runs nothing, and any error is the request's fault."""
        return self._preparer.chat(messages, history, options)

    def prepare_text(self, prompt: str | Sequence[int], **options: Unpack[Options]) -> Prepared:
        """The first half of `generate`."""
        return self._preparer.text(prompt, options)

    def start(self, prepared: Prepared) -> Stream:
        """The second half. It waits while the weights load, and any error is the engine's fault."""
        job = self._ready_team().submit(prepared.request)
        # Through the bound method, a stream also keeps its engine from being collected.
        return Stream(job, prepared, self._report_prefill)

    def tokenize(self, text: str) -> list[int]:
        return self._model.text_tokens(text)

    def chat_tokens(
        self, messages: "Messages", history: Sequence[int] = (), **options: Unpack[ChatOptions]
    ) -> list[int]:
        """The prompt that `chat` would run, even if the context could not hold it."""
        return self._preparer.chat_tokens(messages, history, options)

    def chat_text(self, messages: "Messages", **options: Unpack[ChatOptions]) -> str:
        """That prompt as the template writes it."""
        return self._preparer.chat_text(messages, options)

    def token_bytes(self, token: int) -> bytes:
        self._model.check_ids((token,))
        return self._model.tokenizer.token_bytes(token)

    def detokenize(self, tokens: Sequence[int]) -> str:
        self._model.check_ids(tokens)
        return self._model.tokenizer.decode(tokens, controls=True)

    def load(self) -> None:
        """Wait until the weights are loaded."""
        self._ready_team()

    def close(self) -> None:
        """End the workers. Unfinished streams raise EngineError."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _report_prefill(self, fraction: float) -> None:
        self._on_progress("Reading the prompt", fraction)

    def _ready_team(self) -> TeamHandle:
        placement = self._model.placement
        if not self._placement_shown:
            self._placement_shown = True
            self._on_status(placement.table())
        model = Assignment(
            placement.layout.decoder,
            self._model.team(),
            placement.devices,
            self._cache_limits,
            self._preparer.vocabulary,
            self._model.introduce,
        )
        return self._supervisor.ready_team(model, partial(self._on_progress, "Loading"))
