import json
from dataclasses import replace

import pytest

from engine.diagnosis.model_checks import check_model
from engine.errors import EngineError
from engine.measurement import calibration, store, survey
from engine.placement.machine import CardSpeed, Driver
from engine.placement.plan import Speeds
from engine.placement.planner import place
from engine.placement.request import Request
from engine.settings import Settings
from tests.placement.described import card, machine, model
from tests.tiny_models import tiny_model

TWO = machine(card(), card(12, "RTX 3060"))
FIGURES = {
    "GPU-RTX 4090-24": {"vram": 9e11, "to_gpu": 2e10, "spin": 8e-6, "host": 4e-5},
    "GPU-RTX 3060-12": {"vram": 3e11, "host": 6e-5},
    None: {"ram": 6e10},
}


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "store_path", lambda: tmp_path / "cache" / "speeds.json")
    monkeypatch.delenv("WINDLASS_WAIT", raising=False)
    return store.store_path()


@pytest.fixture
def measured(monkeypatch):
    """What was measured, by a stand-in for the worker."""
    subjects = []

    def run_jobs(jobs, on_progress, patience):
        subjects.append(jobs[0].environment.get("CUDA_VISIBLE_DEVICES"))
        return [FIGURES[subjects[-1]]]

    monkeypatch.setattr(calibration, "run_jobs", run_jobs)
    return subjects


def surveyed(described=TWO, **flags):
    return survey.survey_machine(Request(**flags), lambda text: None, described)


def test_each_card_is_measured_once_for_each_driver(measured):
    first = surveyed()
    assert [each.speed for each in first.gpus.cards] == [
        CardSpeed(9e11, 8e-6, 4e-5),
        CardSpeed(3e11, 6e-5, 6e-5),
    ]
    assert first.memory.speed == 6e10
    assert surveyed() == first
    assert measured == list(FIGURES)
    surveyed(replace(TWO, gpus=replace(TWO.gpus, driver=Driver("590.1", (13, 1)))))
    assert measured[3:] == list(FIGURES)[:2]


def test_nothing_is_measured_without_a_choice(measured, path):
    assert surveyed(devices="cuda:1") == TWO
    assert not measured
    assert not path.parent.exists()


def test_a_forced_wait_method_sets_the_hand_off_time(measured, monkeypatch):
    monkeypatch.setenv("WINDLASS_WAIT", "host")
    assert surveyed().gpus.cards[0].speed.hand_off == 4e-5


@pytest.mark.parametrize(("host", "used"), [(24e-6, 34e-6), (16e-6, 16e-6)])
def test_the_host_drives_waits_only_if_it_is_twice_as_fast(measured, monkeypatch, host, used):
    monkeypatch.setitem(FIGURES, "GPU-RTX 4090-24", {"vram": 9e11, "spin": 34e-6, "host": host})
    assert surveyed().gpus.cards[0].speed.hand_off == used


def test_a_test_cut_down_for_lack_of_vram_is_not_kept(measured):
    surveyed(vram_gib=1)
    surveyed()
    assert measured.count("GPU-RTX 4090-24") == 2


def test_a_card_that_caches_experts_starts_from_what_was_measured_once(measured):
    one = machine(card())
    cached, whole = (place(model(), Request(vram_gib=gib), one).layout for gib in (8, 23))
    for _ in range(2):
        kept = calibration.Calibration(one, lambda text: None)
        assert kept.calibrated(whole) is whole.team
        speeds = kept.calibrated(cached).plans[0].gpu.speeds
        assert speeds == Speeds(6e10, 2e10, (("spin", 8e-6), ("host", 4e-5)))
    assert measured == [None, "GPU-RTX 4090-24"]


def entry(figures):
    return json.dumps({"version": 1, "figures": {"GPU-RTX 4090-24, driver 581.57": figures}})


@pytest.mark.parametrize(
    "damaged",
    [
        "",
        "\udcff",
        "[]",
        pytest.param("[" * 100_000, id="deep"),
        '{"version": 1, "figures": 3}',
        entry({"vram": 1.0, "host": 1.0}).replace('"version": 1', '"version": 2'),
        entry({"vram": 0.0, "host": 1.0}),
        entry({"vram": float("nan"), "host": 1.0}),
        entry({"vram": "fast", "host": 1.0}),
        entry({"vram": 1.0}),
    ],
)
def test_a_damaged_file_is_replaced(measured, path, damaged):
    path.parent.mkdir()
    path.write_bytes(damaged.encode("utf-8", "surrogateescape"))
    assert surveyed().gpus.cards[0].speed.vram == 9e11
    surveyed()
    assert len(measured) == 3


def test_a_file_that_cannot_be_written_does_no_harm(measured, path):
    path.mkdir(parents=True)
    assert surveyed().memory.speed == 6e10
    assert list(path.parent.iterdir()) == [path]


def test_a_failed_measurement_is_reported_and_left_to_assumption(monkeypatch, path):
    def fail(*arguments):
        raise EngineError("The worker crashed.")

    monkeypatch.setattr(calibration, "run_jobs", fail)
    said = []
    assert survey.survey_machine(Request(), said.append, TWO) == TWO
    assert "cuda:0 is assumed, since measuring it failed. The worker crashed." in said[1]
    assert not path.exists()


def test_the_doctor_marks_the_candidates_speeds_as_predictions(measured, tmp_path):
    path = tiny_model("granitemoe").write_gguf(tmp_path / "model.gguf")
    *_, finding = check_model(str(path), Settings(), TWO, lambda text: None)
    assert finding.summary.startswith("Decoding, predicted from measured")
    assert [each["split"] for each in finding.data["candidates"]] == [None, "layer", "tensor"]
    assert finding.summary.count("chosen") == 1
