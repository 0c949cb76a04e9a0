"""Add to a machine's description the speeds that the planner needs to choose, or to predict."""

import os
from dataclasses import replace

from engine.errors import EngineError
from engine.kernels.gpu.wait_choice import preferred_wait
from engine.measurement.calibration import Calibration, hand_offs
from engine.measurement.disk import measure_disk
from engine.measurement.jobs import Progress
from engine.measurement.speeds import Figures
from engine.placement.card_choice import cards_to_measure
from engine.placement.decode_time import bytes_on_disk
from engine.placement.machine import CardSpeed, Machine
from engine.placement.placement import Placement
from engine.placement.probe import probe_machine
from engine.placement.request import Request
from engine.placement.threads import plan_threads


def survey_machine(
    request: Request, on_status: Progress, machine: Machine | None = None
) -> Machine:
    """Probe this machine, unless it is given. What cannot be measured is left to assumption."""
    machine = machine or probe_machine(with_gpus=request.allows_gpu)
    to_measure = cards_to_measure(machine, request)
    if not to_measure:
        return machine
    threads = plan_threads(machine.cpu, request.threads)
    calibration, cards = Calibration(machine, on_status), list(machine.gpus.cards)
    for chosen in to_measure:
        speed = _card_speed(calibration.card(chosen, threads))
        cards[chosen.index] = replace(chosen.card, speed=speed)
    return replace(
        machine,
        gpus=replace(machine.gpus, cards=tuple(cards)),
        memory=replace(machine.memory, speed=calibration.ram(threads).get("ram")),
    )


def with_disk_speed(placement: Placement, machine: Machine, on_status: Progress) -> Placement:
    """If it reads experts from disk, add the speeds from which its table predicts."""
    if not bytes_on_disk(placement.layout):
        return placement
    ram = Calibration(machine, on_status).ram(
        plan_threads(machine.cpu, placement.layout.cpu_threads)
    )
    experts = next(block.experts for block in placement.layout.decoder.blocks if block.experts)
    try:
        disk = measure_disk(experts.gate[0].path)
    except OSError as error:
        raise EngineError(str(error)) from None
    memory = replace(placement.memory, speed=ram.get("ram"), disk_speed=disk)
    return replace(placement, memory=memory)


def _card_speed(figures: Figures) -> CardSpeed | None:
    if not (times := hand_offs(figures)):
        return None
    in_use = times.get(os.environ.get("WINDLASS_WAIT", ""), times[preferred_wait(times)])
    return CardSpeed(figures["vram"], in_use, times.get("host", in_use))
