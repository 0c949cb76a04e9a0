"""The lookup, the costs of steps and the choice of lengths, each against a plain search."""

from itertools import accumulate, product
from operator import mul

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.runtime.speculation import lookup
from engine.runtime.speculation.costs import FORGET_EVERY, PLAIN_EVERY, StepCosts
from engine.runtime.speculation.lengths import LEAST_GAIN, choose_lengths
from engine.runtime.speculation.lookup import Lookup

quick = settings(max_examples=60, derandomize=True, deadline=None)
# Two are halves of a surrogate pair as characters, which must stay two tokens.
TOKENS = st.sampled_from([0, 7, 0xD800, 0xDC00, 200_000])


def slow_draft(tokens, most):
    for length in range(len(tokens) - 1, 0, -1):
        for end in range(len(tokens) - 1, length - 1, -1):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * most)[:most]
    return []


@quick
@given(st.lists(TOKENS, min_size=1, max_size=30), st.integers(1, 30), st.integers(1, 4))
def test_a_draft_follows_the_latest_of_the_longest_matches(tokens, first, stride):
    found = Lookup(tokens[:first])
    found._resume = lambda *_: None
    for stop in range(first, len(tokens) + 1, stride):
        found.follow(tokens[:stop])
        draft, chances = found.draft(7), found.chances(7)
        assert draft == slow_draft(tokens[:stop], 7)
        assert len(chances) == len(draft)
        assert [1, *chances, 0] == sorted([1, *chances, 0], reverse=True)


def test_a_quotation_is_taken_up_again_after_an_edit():
    prompt = [1, 2, 3, 4, 5, 6, 7, 8, 9, 6, 30, 31]
    found = Lookup(prompt)
    found.follow([*prompt, 1, 2, 3, 4, 50, 51, 6])
    assert found.draft(3) == [7, 8, 9]


def test_a_draft_stops_before_an_image():
    assert Lookup([1, 2, 3, -5, -9, 4, 1]).draft(7) == [2, 3]


def test_only_the_window_is_searched_however_long_a_reply_grows(monkeypatch):
    monkeypatch.setattr(lookup, "WINDOW", 8)
    tokens = [1, 2]
    found = Lookup(tokens)
    for token in (*range(10, 40), 1):
        tokens.append(token)
        found.follow(tokens)
    assert found.draft(2) == []
    found.follow([*tokens, 38])
    assert found.draft(2) == [39, 1]


def test_chances_follow_how_guesses_fared():
    def chance_after(tokens):
        found = Lookup(tokens[:1])
        for stop in range(len(tokens)):
            found.follow(tokens[: stop + 1])
        return found.chances(1)[0]

    misleading = [token for other in range(1, 40) for token in (0, other)]
    reliable = [token for other in range(1, 40) for token in (0, 100, other)]
    assert chance_after([*misleading, 0]) < 0.05 < 0.5 < chance_after([*reliable, 0]) + 0.1


CHANCES = st.lists(st.floats(0.01, 0.99), max_size=4).map(lambda each: list(accumulate(each, mul)))
COSTS = st.lists(st.floats(0, 1), max_size=6).map(lambda each: list(accumulate([1.0, *each])))


@quick
@given(st.lists(CHANCES, min_size=1, max_size=3), COSTS)
def test_no_other_lengths_give_more_tokens_for_their_time(chances, costs):
    def speedup(lengths):
        gained = sum(sum(own[:length]) for own, length in zip(chances, lengths, strict=True))
        return (1 + gained / len(chances)) / costs[sum(lengths)]

    options = product(*(range(len(own) + 1) for own in chances))
    best = max(speedup(each) for each in options if sum(each) < len(costs))
    choice = choose_lengths(chances, costs)
    assert speedup(choice.lengths) == pytest.approx(best if best > LEAST_GAIN else 1)


def test_drafting_time_and_reading_again_shorten_a_draft():
    chances, costs = [[0.8**n for n in range(1, 8)]], [1 + 0.15 * n for n in range(8)]
    assert choose_lengths(chances, costs).lengths == [5]
    assert choose_lengths(chances, costs, round_cost=0.15).lengths == [3]
    assert choose_lengths(chances, costs, rereads=True).lengths == [4]
    assert choose_lengths(chances, costs, round_cost=0.7).lengths == [0]


def test_costs_outlast_a_change_of_pace_but_not_their_time():
    costs = StepCosts()
    untimed = costs.table(1)
    for key, pace in enumerate((0.01, 0.5)):
        assert costs.needs_plain_step([key])
        costs.note([key], 1, pace)
        costs.note([key], 5, pace * (3 if key else 300))  # the first is recorded meanwhile
    assert costs.table(1)[:5] == pytest.approx([1, 1.5, 2, 2.5, 3])
    for _ in range(FORGET_EVERY + PLAIN_EVERY):
        costs.note([1], 1, 0.5)
    assert costs.table(1) == untimed
