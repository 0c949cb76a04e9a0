"""All the findings, in order, as they are made."""

from collections.abc import Callable, Iterator
from functools import partial

from engine.diagnosis.gpu_checks import check_gpus
from engine.diagnosis.host_checks import check_host
from engine.diagnosis.isolation import run_isolated
from engine.diagnosis.model_checks import check_model
from engine.diagnosis.report import Finding, failure
from engine.diagnosis.self_test import self_test_checks
from engine.errors import EngineError
from engine.measurement import store
from engine.placement.card_choice import usable_cards
from engine.placement.probe import probe_machine
from engine.settings import Settings


def examine(
    model: str | None, settings: Settings, self_test: bool, on_status: Callable[[str], None]
) -> Iterator[Finding]:
    request, machine = settings.placement_request(), probe_machine()
    yield from check_host(machine)
    yield from check_gpus(machine)
    if self_test and machine.gpus.cards:
        store.forget()
    if model is not None:
        yield from check_model(model, settings, machine, on_status)
    else:
        try:
            usable_cards(machine, request)
        except EngineError as error:
            yield failure("Devices", str(error))
    if self_test:
        for check in self_test_checks(machine, request):
            report = partial(_report, on_status, check.subject)
            report("starting")
            yield run_isolated(check, report)


def _report(on_status: Callable[[str], None], subject: str, stage: str) -> None:
    on_status(f"Testing {subject}: {stage}")
