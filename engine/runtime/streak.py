"""Steps of the same replies that follow one another with no scheduling in between."""

from collections.abc import Sequence
from itertools import islice

from engine.kernels.ops import NOT_FINITE, PAGE_TOKENS
from engine.runtime.generation import Generation
from engine.runtime.step import ReplySteps, Span


class Streak:
    """Making one starts its first step.

    It ends with any reply's last token, and when one fills a page. So no step is started in vain,
    and the prefix cache, which deals in whole pages, changes nothing that a step is using.
    A step with drafts stands alone.
    """

    def __init__(
        self, steps: ReplySteps, replies: Sequence[Generation], spans: Sequence[Span]
    ) -> None:
        self.replies = replies
        self._outputs = [span.outputs for span in spans]
        self._steps = steps
        self._left = min(
            min(each.room, PAGE_TOKENS - each.lease.length % PAGE_TOKENS) for each in replies
        )
        self._ends = frozenset({NOT_FINITE}).union(*(each.request.end_tokens for each in replies))
        if any(each.draft for each in replies):
            self.end_soon()
        steps.start(spans, [draw for each in replies for draw in each.draws()])

    def end_soon(self) -> None:
        """With the step under way."""
        self._left = 1

    def finish(self) -> list[int]:
        self._left -= 1
        return self._steps.finish()

    def go_on(self, tokens: list[int]) -> bool:
        """Start the step after the one that drew these, unless the streak ends there."""
        if not (self._left and self._ends.isdisjoint(tokens)):
            return False
        self._steps.go_on([each.sampler.draw() for each in self.replies])
        return True

    def by_reply(self, tokens: list[int]) -> list[list[int]]:
        rest = iter(tokens)
        return [list(islice(rest, count)) for count in self._outputs]
