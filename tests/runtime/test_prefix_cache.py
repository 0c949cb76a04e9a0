import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.runtime.pages import PageAllocator
from engine.runtime.requests import Request
from tests.runtime.harness import GREEDY, Harness, text

LENDING = {"lends_pages": True}


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.none() | st.integers(0, 7), max_size=40))
def test_the_lowest_free_page_goes_first_and_the_extent_is_exact(moves):
    allocator, taken = PageAllocator(8), set()
    for page in moves:
        if page in taken:
            allocator.release(page)
            taken.remove(page)
        elif allocator.free:
            page = allocator.take()
            assert page == min(set(range(8)) - taken)
            taken.add(page)
        assert allocator.extent == max(taken, default=-1) + 1
        assert allocator.has_gap == (len(taken) < allocator.extent)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 250), st.integers(1, 70)), max_size=12))
def test_with_ram_enough_no_token_is_read_twice(prompts):
    harness, earlier = Harness(320, ram_pages=99), [()]
    for seed, (follows, kept, new) in enumerate(prompts):
        prompt = (earlier[follows % len(earlier)][:kept] + text(seed % 3, new))[:319]
        known = max(n for one in earlier for n in range(len(prompt)) if one[:n] == prompt[:n])
        assert harness.prompt_cost(prompt) == len(prompt) - known
        earlier.append(prompt)


@pytest.mark.parametrize("length", [5, 63, 64, 65, 300])
def test_a_later_turn_and_a_retry_process_only_their_new_tokens(length):
    harness = Harness()
    first = text(0, length)
    assert harness.prompt_cost(first, 100) == length
    assert harness.prompt_cost(first, 100) == 1
    second = first + harness.reply(1) + text(1, 200)
    # The last token of a reply was sampled, but never fed to the model.
    assert harness.prompt_cost(second, 30) == 201
    assert harness.prompt_cost(second, 30) == 1
    assert harness.cache.idle_pages == -(-(len(second) + 29) // 64)


def test_a_prompt_that_fills_every_page_can_be_repeated():
    harness = Harness(256)
    assert [harness.prompt_cost(text(0, 255)) for _ in range(3)] == [255, 1, 1]


def test_a_cancelled_prefill_keeps_its_work():
    harness = Harness(step_tokens=50)
    prompt = text(0, 400)
    key = harness.add(Request(prompt, GREEDY))
    harness.run(3)
    harness.scheduler.cancel(key)
    assert not harness.scheduler.busy
    assert harness.prompt_cost(prompt) == 250


def test_ram_is_bounded_and_loses_the_end_of_the_oldest_conversation_first():
    harness = Harness(256, ram_pages=6)
    for seed in range(3):
        harness.prompt_cost(text(seed, 250))
    assert harness.cache.ram_bytes == 6 * harness.runner.page_bytes
    assert harness.prompt_cost(text(1, 250)) == 1
    assert harness.prompt_cost(text(0, 250)) == 250 - 64


def test_replies_go_on_while_a_conversation_comes_back_from_ram():
    harness = Harness(1024, ram_pages=99, runner={"move_seconds": 0.03})
    for seed in range(2):
        harness.prompt_cost(text(seed, 900))
    reply = harness.add(Request(text(2, 5), GREEDY, 50))
    harness.run(1)
    back = harness.add(Request(text(0, 900), GREEDY, 1))
    while not harness.events[back]:
        harness.turn()
    assert len(harness.reply(reply)) > 5
    assert harness.events[back][0].cached == 899


@pytest.mark.parametrize("options", [{}, {"runner": LENDING, "slack_pages": 16}])
def test_idle_pages_stay_put_where_nothing_borrows_them_or_they_are_few(options):
    harness = Harness(4096, ram_pages=99, **options)
    harness.prompt_cost(text(0, 1000))
    harness.prompt_cost(text(1, 10), 200)
    assert (harness.cache.ram_bytes, harness.runner.kv_extent) == (0, 20)


def test_a_long_reply_clears_idle_conversations_out_of_pages_that_can_be_lent():
    harness = Harness(4096, ram_pages=99, runner=LENDING | {"move_seconds": 1e-4})
    harness.prompt_cost(text(0, 1000))
    harness.prompt_cost(text(1, 10), 5)
    assert harness.cache.idle_pages > 12
    harness.prompt_cost(text(2, 10), 200)
    assert harness.runner.kv_extent == 4
    assert harness.prompt_cost(text(0, 1000)) == 1


def test_lending_costs_no_conversation_that_ram_cannot_take():
    harness = Harness(4096, ram_pages=4, runner=LENDING)
    harness.prompt_cost(text(0, 1000))
    harness.prompt_cost(text(1, 10), 200)
    assert harness.prompt_cost(text(0, 1000)) == 1


def test_a_running_reply_moves_down_when_those_below_it_have_gone():
    harness = Harness(4096, ram_pages=99, runner=LENDING)
    harness.add(Request(text(0, 1000), GREEDY, 20))
    harness.run(5)
    harness.add(Request(text(1, 100), GREEDY, 80))
    harness.run(5)
    assert harness.runner.kv_extent == 18
    harness.run()
    assert harness.runner.kv_extent == 3
    harness.check_replies()
