"""One request in the worker: it turns rows of logits into events."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from engine.kernels.ops import NOT_FINITE, Draw
from engine.runtime.images import ImageLayout
from engine.runtime.prefix_cache import Lease
from engine.runtime.prefix_tree import TOKEN_BYTES, pack
from engine.runtime.requests import (
    Constraint,
    Event,
    Finished,
    FinishReason,
    Logprob,
    Prefilled,
    Request,
    Sampled,
)
from engine.runtime.sampler import NonFiniteLogitsError, Sampler, score


class Generation:
    lease: Lease  # while it runs

    def __init__(
        self, key: int, request: Request, context: int, constraint: Future[Constraint] | None
    ) -> None:
        self.key = key
        self.request = request
        self.constraint = constraint
        self.images = ImageLayout(request.images)
        self.tokens = self.images.keyed(request.prompt)
        self.draft: list[int] = []  # the guesses at its next tokens that the step under way checks
        self.packed_prompt = pack(self.tokens)
        self.cached: int | None = None  # how many tokens it first started with
        # The first position whose logits are still wanted.
        self.next_output = len(self.tokens) - 1 if request.prompt_logprobs is None else 0
        self.turn = 0  # those that had a share in a step more lately have a higher one
        self.most_reused = context  # less while it looks again, for KV that fell short
        self._context = context
        self.sampler = Sampler(request.sampling, request.prompt)
        self._added = time.perf_counter()

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.lease.length

    @property
    def reusable(self) -> int:
        """How many of its first tokens may come from the cache."""
        return min(self.next_output, self.most_reused) if self.request.reuse_prefix else 0

    @property
    def room(self) -> int:
        """The most tokens that its reply may yet gain."""
        most, end = self.request.max_tokens, self._context
        return (end if most is None else min(end, len(self.request.prompt) + most)) - len(
            self.tokens
        )

    @property
    def needs_logits(self) -> bool:
        """Whether its next step takes more than a Draw."""
        replying = self.pending == 1 and len(self.tokens) > len(self.request.prompt)
        scored = self.constraint is not None or self.request.logprobs is not None
        return scored or not (replying and self.sampler.is_plain)

    def wanted(self) -> bytes:
        reply = pack(self.tokens[len(self.request.prompt) :])
        return (self.packed_prompt + reply)[: self.reusable * TOKEN_BYTES]

    def advance(self, rows: np.ndarray) -> Iterator[Event]:
        """Take the logits of a step, once the lease has been advanced."""
        request, first = self.request, self.next_output
        self.next_output += len(rows)
        if first < len(request.prompt):
            following = request.prompt[first + 1 : first + 1 + len(rows)]
            scores = [
                score(row, token, request.prompt_logprobs or 0)
                for row, token in zip(rows, following, strict=False)
            ]
            yield Prefilled(self.lease.length, self.cached or 0, scores)
        if self.pending:
            return
        if request.max_tokens == 0:
            yield Finished("max_tokens")
            return
        yield from self.sample(rows[-1:])

    def sample(self, rows: np.ndarray) -> Iterator[Event]:
        """Take the logits after its last token, and after each of its draft."""
        return self._append(map(self._choose_and_score, rows))

    def draws(self) -> list[Draw]:
        """For a step that draws the tokens itself."""
        return [self.sampler.draw(), *self.sampler.foresee(len(self.draft))]

    def accept(self, tokens: Sequence[int]) -> Iterator[Event]:
        """Take what a step made of `draws`."""
        return self._append(map(self._use_drawn, range(len(tokens)), tokens))

    def _append(self, drawn: Iterable[tuple[int, Logprob | None]]) -> Iterator[Event]:
        """The verifier. Every token is drawn as it would be without a draft, so none is biased.

        A row counts only if the guesses before it were the tokens drawn, and `drawn` must be lazy.
        """
        for (token, logprob), guess in zip(drawn, (*self.draft, None), strict=True):
            self.next_output = len(self.tokens)
            self.tokens.append(token)
            yield Sampled(token, logprob, time.perf_counter() - self._added)
            if reason := self._finish_reason():
                yield Finished(reason)
            if reason or token != guess:
                return

    def _use_drawn(self, row: int, token: int) -> tuple[int, None]:
        if token == NOT_FINITE:
            raise NonFiniteLogitsError
        if row:
            self.sampler.draw()  # it was only foreseen
        return token, None

    def _choose_and_score(self, logits: np.ndarray) -> tuple[int, Logprob | None]:
        token, alternatives = self._choose(logits), self.request.logprobs
        return token, None if alternatives is None else score(logits, token, alternatives)

    def _choose(self, logits: np.ndarray) -> int:
        if self.constraint is None:
            return self.sampler.sample(logits)
        constraint, allowed = self.constraint.result(), logits.copy()
        constraint.mask(allowed)
        token = self.sampler.sample(allowed)
        constraint.accept(token)
        return token

    def _finish_reason(self) -> FinishReason | None:
        request, tokens = self.request, self.tokens
        if tokens[-1] in request.end_tokens:
            return "end"
        if len(tokens) - len(request.prompt) == request.max_tokens:
            return "max_tokens"
        return "context" if len(tokens) >= self._context else None
