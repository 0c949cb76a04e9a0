"""Whole programs over gloo, each machine in a network namespace of its own."""

import numpy as np
import psutil
import pytest

from engine import Engine, Settings
from tests.hosts.lab import Lab, answer, ask, has_namespaces
from tests.hosts.leader import run_together
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not has_namespaces(), reason="needs network namespaces")

BLOCKS = 6
LIMITS = {"devices": "cpu", "threads": 1, "step_tokens": 32, "context": 4096}
FLAGS = ("--devices", "cpu", "--threads", "1")
ENDLESS = {"prompt": [5, 6, 7], "temperature": 0, "ignore_end": True}
REQUESTS = [
    ENDLESS | {"prompt": list(range(3, 3 + length)), "max_tokens": 4, "logprobs": 20} | more
    for length, more in ((100, {}), (1, {}), (40, {"prompt_logprobs": 20}))
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 768, "max_position_embeddings": 4096}
    tiny = tiny_model(talkative=True, num_hidden_layers=BLOCKS, **sizes)
    return tiny.write_safetensors(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def alone(model):
    with Engine(model, Settings(**LIMITS)) as engine:
        return run_together(engine, REQUESTS)


def check_same(replies, alone):
    assert not isinstance(replies, str), replies
    for reply, expected in zip(replies, alone, strict=True):
        assert reply["tokens"] == expected["tokens"]
        np.testing.assert_allclose(reply["logprobs"], expected["logprobs"], atol=1e-3)
        assert len(reply["logprobs"]) >= 4


def worker_ram(program):
    (worker,) = psutil.Process(program.pid).children()
    return worker.memory_info().rss


def test_three_machines_act_as_one_until_one_is_killed(model, alone):
    with Lab(3) as lab:
        small, large = (lab.follower(rank, model, *FLAGS) for rank in (1, 2))
        leader = lab.leader(model, machine_blocks="1,1,4", **LIMITS)
        leader.expect("LOADED")
        check_same(ask(leader, *REQUESTS), alone)

        block = (model / "model.safetensors").stat().st_size / BLOCKS
        assert 2.5 * block < worker_ram(large) - worker_ram(small) < 4 * block
        assert 2 * block < worker_ram(large) - worker_ram(leader)
        assert [lab.listening(rank) for rank in range(3)] == [{each} for each in lab.addresses]

        leader.tell([ENDLESS])
        leader.expect("REPLYING")
        small.kill()
        assert answer(leader).startswith("Lost machine 1 (10.77.0.2): its connection closed.")


def test_two_machines_act_as_one_before_and_after_a_partition(model, alone):
    with Lab(2) as lab:
        follower = lab.follower(1, model, *FLAGS, "--devices", "cpu,cpu", "--machine-timeout", 2)
        leader = lab.leader(model, machine_blocks="3,3", machine_timeout=2, **LIMITS)
        leader.expect("LOADED")
        check_same(ask(leader, *REQUESTS), alone)
        # Part of a cached page is copied, on every machine.
        check_same(again := ask(leader, REQUESTS[0]), alone[:1])
        assert again[0]["cached"] == 99

        leader.tell([ENDLESS])
        leader.expect("REPLYING")
        lab.cut_off(1)
        assert answer(leader).startswith("Lost machine 1 (10.77.0.2): it has not answered for")
        follower.expect("Lost machine 0 (10.77.0.1)")

        lab.connect(1)
        # On a busy machine, the follower may start too slowly for so short a time-out.
        tries = (ask(leader, *REQUESTS) for _ in range(10))
        check_same(next(each for each in tries if "Still without" not in each), alone)
