"""What a machine's workers do. The first talks to the other machines, and leads its own team."""

import os
from typing import TYPE_CHECKING

from engine.errors import EngineError
from engine.hosts.messages import Gather, Gathered, Meet
from engine.hosts.orders import one_token_bytes
from engine.hosts.pipeline import PipelinedScheduler
from engine.hosts.ring import RingRunner, obey_order
from engine.parallel.messages import Load, Loaded, Loading, Lost, Waiting
from engine.parallel.process import Parent
from engine.parallel.serving import Loop, reporting_failure
from engine.runtime.cache_setup import prepare_cache
from engine.runtime.fingerprint import fingerprint
from engine.runtime.runner import ModelRunner

if TYPE_CHECKING:
    from engine.hosts.network import Network


def serve_machine(parent: Parent) -> None:
    with reporting_failure(parent):
        first = parent.receive()
        if isinstance(first, Load):
            runner = _load(parent, first)
            parent.send(Loaded())
            runner.follow()
        network = _meet(parent, first)
        while isinstance(message := parent.receive(), Gather):
            parent.send(Gathered(network.gather(message.note)))
        network.open_ring(one_token_bytes(message.decoder, message.team.plans[0]))
        (_follow if network.roster.rank else _lead)(parent, network, message)


def _meet(parent: Parent, meet: Meet) -> "Network":
    from engine.hosts.network import Network

    try:
        network = Network(
            *meet, lambda cause: parent.send(Lost(cause)), lambda: parent.send(Waiting())
        )
    except EngineError as error:
        parent.send(error)  # with its class, which tells the front whether to try again
        raise
    parent.send(Gathered([]))
    return network


def _load(parent: Parent, load: Load) -> ModelRunner:
    decoder, team, rank, memory, _ = load
    os.environ.update(team.plans[rank].environment)
    return ModelRunner(
        decoder, team, lambda done: parent.send(Loading(done)), rank, memory, whole=False
    )


def _lead(parent: Parent, network: "Network", load: Load) -> None:
    make_cache = prepare_cache(load.decoder, load.team, load.cache, lambda: ring.fingerprints)
    ring: RingRunner = RingRunner(network, _load(parent, load))
    parent.send(Loaded())
    plan, machines = load.team.plans[0], network.roster.count
    Loop(parent, PipelinedScheduler(ring, plan, make_cache(ring), machines)).run()


def _follow(parent: Parent, network: "Network", load: Load) -> None:
    runner, own = _load(parent, load), fingerprint(load.decoder, load.team)
    parent.send(Loaded())
    while True:
        obey_order(network, runner, own)
