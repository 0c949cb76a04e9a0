from concurrent.futures import ThreadPoolExecutor

from engine.placement.plan import Plan, ThreadPlan
from engine.placement.team import Team
from engine.runtime.relay import FINISHED, HANDED_ON, Relay, TeamMemory
from tests.runtime.fake_runner import BARE_DECODER as DECODER


def relays(**split):
    team = Team((Plan(64, ThreadPlan(1)),) * 3, **split)
    memory = TeamMemory.allocate(DECODER, team)
    ranks = [Relay(memory, DECODER, team, rank) for rank in range(3)]
    for relay in ranks:
        relay.begin_step()
    return ranks


def post(relay, round):
    exchange = relay.exchange
    exchange.mailbox.memory.store_and_wake(exchange.channels[exchange.rank].counter, round)


def test_a_layer_split_waits_for_each_rank_in_turn():
    first, second, third = relays(cuts=(1, 2))
    assert first.awaited_ranks() == [0]
    first.announce(HANDED_ON)
    assert first.awaited_ranks() == [1]
    second.announce(HANDED_ON)
    second.announce(FINISHED)
    assert first.awaited_ranks() == [2]
    third.announce(FINISHED)
    assert first.awaited_ranks() == [0]


def test_a_tensor_split_waits_for_those_behind_and_not_for_one_at_a_meeting():
    first, second, third = relays(shares=(1, 1, 1))
    assert first.awaited_ranks() == [0]
    first.announce(HANDED_ON)
    assert first.awaited_ranks() == [1, 2, 0]
    post(first, 1)
    post(second, 1)
    assert first.awaited_ranks() == [2]
    with ThreadPoolExecutor(2) as pool:
        pool.submit(third.exchange.agree)
        while not first.exchange.meetings(2):
            pass
        awaited = first.awaited_ranks()
        pool.submit(second.exchange.agree)
        first.exchange.agree()
    assert awaited == [1, 0]
