"""Fronts that negotiate through fake workers, each on a thread."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest

from engine import EngineError, Settings
from engine.api.opening import describe_layers, open_files
from engine.checkpoint import open_checkpoint
from engine.hosts import agreement
from engine.hosts.agreement import Agreement
from engine.hosts.identity import model_digest
from engine.hosts.messages import Gathered, Meet, Mismatch
from engine.hosts.roster import Roster
from engine.models import build_decoder
from engine.terminal.following import follow_unless_leading
from tests.placement.described import geforce, machine, model
from tests.tiny_models import tiny_model
from tests.tiny_vision import write_vision_model

TWO = "127.0.0.1,127.0.0.1"
MOE = model(experts=32)


class FakeWorker:
    def __init__(self, rank, notes, barrier):
        self._rank, self._notes, self._barrier = rank, notes, barrier

    def send(self, message):
        self._notes[self._rank] = b"" if isinstance(message, Meet) else message.note

    def receive(self):
        self._barrier.wait(60)
        notes = list(self._notes)
        self._barrier.wait(60)
        return Gathered(notes)


def side(rank, described, name="moe", version="1", **flags):
    settings = Settings(machines=TWO, machine_rank=rank, **flags)
    with (
        patch.object(agreement, "model_digest", lambda _: f"digest of {name}"),
        patch.object(agreement, "software_version", lambda: version),
    ):
        made = Agreement(name, MOE, settings, settings.placement_request(), lambda text: None)
    made.described = described
    return made


def meet(*sides):
    """Return each side's error, or None."""
    notes, barrier, own = [b""] * 2, threading.Barrier(2), threading.local()

    def reach(each):
        own.machine = each.described
        each.reach(FakeWorker(each.roster.rank, notes, barrier))

    with (
        patch.object(agreement, "survey_machine", lambda *_: own.machine),
        patch.object(agreement.Calibration, "ram", lambda *_: {}),
        ThreadPoolExecutor(2) as pool,
    ):
        return [each.exception() for each in [pool.submit(reach, each) for each in sides]]


def refusal(*sides):
    errors = meet(*sides)
    assert all(isinstance(each, Mismatch) for each in errors), errors
    assert len(set(map(str, errors))) == 1
    return str(errors[0])


def limits(each):
    plan = each.placement.plan
    return plan.context, plan.kv_pages, plan.step_tokens, plan.step_sequences, plan.step_outputs


def test_unlike_machines_plan_alike_and_hold_each_block_once():
    leader = side(0, machine(geforce("4090")), max_running=40)
    follower = side(1, machine(ram=1.5), context=100)
    assert meet(leader, follower) == [None, None]
    assert limits(leader) == limits(follower)
    assert leader.placement.plan.step_tokens > 512 and follower.placement.plan.step_sequences == 40
    last, first = (each.placement.layout.decoder for each in (leader, follower))
    assert first.blocks + last.blocks == MOE.blocks
    assert (first.vocabulary_size, last.vocabulary_size) == (0, MOE.vocabulary_size)


def test_a_machine_that_returns_must_fit_the_same_plan():
    leader = side(0, machine(), machine_blocks="40,8")
    assert meet(leader, side(1, machine())) == [None, None]
    before, returned = leader.placement, side(1, machine(geforce("4090")))
    assert meet(leader, returned) == [None, None]
    assert leader.placement is before and limits(returned) == limits(leader)
    assert "On machine 1 (127.0.0.1): Too little RAM" in refusal(leader, side(1, machine(ram=0.3)))


def test_other_models_and_versions_are_refused_by_name():
    message = refusal(side(0, machine(), "a.gguf"), side(1, machine(), "b.gguf"))
    assert "different models: machine 0 (127.0.0.1) has a.gguf" in message
    assert "machine 1 (127.0.0.1) has b.gguf" in message
    message = refusal(side(0, machine(), version="1.2"), side(1, machine(), version="1.3"))
    assert "versions of Windlass: machine 0 (127.0.0.1) has 1.2, and machine 1" in message


def test_a_models_digest_covers_weights_and_settings_but_not_places_or_dates(tmp_path):
    def digest(folder):
        return model_digest(build_decoder(open_checkpoint(str(folder))))

    original = tiny_model().write_safetensors(tmp_path / "original")
    os.utime(shutil.copytree(original, tmp_path / "copy") / "model.safetensors", (1, 1))
    assert digest(tmp_path / "copy") == digest(original)
    for name, other in {"seed": 1, "rope_theta": 5001.0, "rms_norm_eps": 1e-6}.items():
        changed = tiny_model(**{name: other}).write_safetensors(tmp_path / name)
        assert digest(changed) != digest(original)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"machines": "127.0.0.1"}, "IP addresses of 2 to 16"),
        ({"machines": "desk,attic"}, "IP addresses of 2 to 16"),
        ({"machines": "0.0.0.0,127.0.0.1"}, "not one machine's address"),
        ({"machines": "127.0.0.1,::1"}, "cannot all reach each other"),
        ({"machine_rank": None}, "Pass --machine-rank"),
        ({"machine_rank": 2}, "from 0 to 1"),
        ({"machine_port": 0}, "from 1 to 65535"),
        ({"machine_timeout": float("nan")}, "from 1 to 3600"),
        ({"machine_blocks": "48,0"}, "at least one block"),
        ({"machine_blocks": "4,x"}, "add up to this model's 48"),
    ],
)
def test_bad_flags(flags, problem):
    settings = replace(Settings(machines=TWO, machine_rank=0), **flags)
    with pytest.raises(EngineError, match=problem):
        Agreement("moe", MOE, settings, settings.placement_request(), print)


def test_images_are_refused(tmp_path):
    folder, settings = str(write_vision_model(tmp_path)), Settings(machines=TWO)
    assert describe_layers(open_files(folder, settings, None), settings).vision is None
    with pytest.raises(EngineError, match="cannot carry images"):
        open_files(folder, replace(settings, vision=True), None)


def test_torchrun_gives_the_rank(monkeypatch):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert Roster.of(Settings(machines=TWO)).rank == 1
    with pytest.raises(EngineError, match="--nnodes 3"):
        Roster.of(Settings(machines=f"{TWO},127.0.0.1"))
    with pytest.raises(EngineError, match="Under torchrun, pass --machines"):
        follow_unless_leading(None, Settings())
