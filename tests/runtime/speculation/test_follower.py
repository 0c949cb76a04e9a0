"""Fake drafters, which check that their KV and their inputs are those of the true sequence."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.kernels.ops import PAGE_TOKENS, SMALL_STEP
from engine.runtime.prefix_tree import pack
from engine.runtime.requests import Request, Sampling
from engine.runtime.scheduler import Scheduler
from engine.runtime.speculation.drafter import Guesses
from tests.runtime import test_recurrent_cache
from tests.runtime.fake_runner import logits_after
from tests.runtime.harness import GREEDY, Harness, alone, text


class FakeDrafter:
    """It has the model's logits, but for a share of its rows. Its KV is the tokens that it took.

    A hidden state is a number for the sequence that led to it.
    """

    step_tokens, state_slots, window = 24, 0, 0

    def __init__(self, runner, reads_hidden, wrong_share=0.3, seconds=1e-5):
        self.reads_hidden, self.wrong_share, self.seconds = reads_hidden, wrong_share, seconds
        self.runner, self.rows, self.sequences = runner, 0, []
        self.kv = np.full_like(runner.kv, -1)
        step, read_page, write_page = runner.step, runner.read_page, runner.write_page

        def step_model(spans):
            logits = step(spans)
            self.hidden = self._states(
                (held, span.start + row + 1)
                for span in spans
                for held in [runner.kv[list(span.pages)].ravel().tolist()]
                for row in range(len(span.tokens))
            )
            return logits

        def read_both(page):
            return np.concatenate([read_page(page), self.kv[page].view(np.uint8)])

        def write_both(page, contents):
            own, self.kv[page] = np.split(contents.view(np.int32), 2)
            write_page(page, own)

        runner.step, runner.read_page, runner.write_page = step_model, read_both, write_both

    def model_hidden(self):
        return self.hidden

    def step(self, spans, hidden):
        rows = sum(len(span.tokens) for span in spans)
        assert rows <= (SMALL_STEP if spans[0].outputs else self.step_tokens)
        assert len(hidden) == rows if self.reads_hidden else hidden is None
        self.runner._enter(self.seconds)
        self.rows += rows
        states, ends = iter(hidden if self.reads_hidden else ()), []
        for span in spans:
            for index, token in enumerate(span.tokens, span.start):
                self.kv[span.pages[index // PAGE_TOKENS], index % PAGE_TOKENS] = token
                if self.reads_hidden:
                    held, length = self.sequences[int(next(states)[0])]
                    assert length == index + 1
            own = self.kv[list(span.pages)].ravel()[: index + 1].tolist()
            assert -1 not in own
            if self.reads_hidden:
                # The last row that a request found in the cache may have another next token.
                assert np.sum(np.not_equal(own[:-1], held[1:length])) <= 4
                own = [*held[:length], token]
            ends += [own] * span.outputs
        errs = [zlib.crc32(pack(each)) % 100 < 100 * self.wrong_share for each in ends]
        logits = [logits_after(each) * (1 - 2 * err) for each, err in zip(ends, errs, strict=True)]
        states = self._states((each, len(each)) for each in ends)
        return Guesses(logits, states if self.reads_hidden else None)

    def _states(self, sequences):
        first = len(self.sequences)
        self.sequences += sequences
        return np.arange(first, len(self.sequences), dtype=np.float32)[:, None]


def following(reads_hidden, recurrent=False, samples=False, drafter=None, **limits):
    limits |= {"draft_tokens": 7}
    if recurrent:
        h = test_recurrent_cache.harness(samples=samples, **limits)
    else:
        h = Harness(ram_pages=4, runner={"samples": samples}, **limits)
    h.drafter = FakeDrafter(h.runner, reads_hidden, **drafter or {})
    h.scheduler = Scheduler(h.runner, h.plan, h.cache, lambda: h.runner.now, h.drafter)
    return h


REQUESTS = st.builds(
    Request,
    st.builds(text, st.integers(0, 1), st.integers(1, 140)),
    st.sampled_from([GREEDY, Sampling(seed=1), Sampling(presence_penalty=1, seed=2)]),
    st.integers(1, 80),
)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(REQUESTS, st.integers(0, 12), st.booleans()), min_size=1, max_size=4),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([0.0, 0.3, 1.0]),
)
def test_any_requests_get_their_own_replies(arrivals, kinds, wrong_share):
    h = following(*kinds, {"wrong_share": wrong_share}, context=256, step_tokens=48)
    for request, steps, cancels in arrivals:
        key = h.add(request)
        h.run(steps)
        if cancels:
            h.scheduler.cancel(key)
    h.run()
    for key, (request, _, cancels) in enumerate(arrivals):
        reply, (expected, _) = h.reply(key), alone(request, 256)
        assert reply == (expected[: len(reply)] if cancels else expected)


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("reads_hidden", [False, True])
def test_a_faultless_drafter_is_always_right_even_in_sampled_text(reads_hidden, recurrent, samples):
    h = following(reads_hidden, recurrent, samples, {"wrong_share": 0})
    for length in (100, 150):  # the second finds the start of its prompt in the cache
        h.add(Request(text(0, length), Sampling(seed=length), 120))
        h.run()
    h.check_replies()
    totals = h.scheduler.statistics().totals
    assert totals.accepted_tokens == totals.drafted_tokens > 180
    if not reads_hidden:  # it has read each token about once
        assert h.drafter.rows < 1.05 * h.runner.processed


@pytest.mark.parametrize("drafter", [{"wrong_share": 1.0, "seconds": 1e-4}, {"seconds": 1e-3}])
def test_a_drafter_that_is_wrong_or_slow_is_soon_left_idle(drafter):
    h = following(True, samples=True, drafter=drafter)
    h.runner.cost = lambda tokens: 1e-3 * (0.6 + 0.4 * tokens)
    h.add(Request(text(0, 4), GREEDY, 1000))
    h.run()
    assert h.runner.now < 1.07  # reading each page takes the slow one 6%
    assert h.runner.replies.starts < 100


def test_trials_notice_that_a_drafter_has_become_good():
    h = following(True, drafter={"wrong_share": 1.0})
    h.runner.cost = lambda tokens: 1e-3 * (0.7 + 0.3 * tokens)
    h.add(Request(text(0, 4), GREEDY, 900))
    h.run(200)
    assert max(map(sum, h.runner.steps[-50:])) == 1
    h.drafter.wrong_share = 0
    h.run()
    assert max(map(sum, h.runner.steps[-10:])) == 8
