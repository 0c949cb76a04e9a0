"""--model-dir and --inline-model-loading."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.api.model import Model
from engine.errors import EngineError
from engine.serve import for_another_model
from engine.server.catalog import Catalog
from engine.settings import Settings
from tests.server.programs import until
from tests.server.scripted import ENDING, scripted, write_model

CHAT = "/v1/chat/completions"


@pytest.fixture
def folder(tmp_path):
    for name in ("models/a.gguf", "models/b/weights.gguf", "outside.gguf"):
        write_model(tmp_path / name)
    (tmp_path / "models/damaged.gguf").write_bytes(b"GGUF")
    return tmp_path / "models"


def catalog(folder, first=None, switches=True, served_name=None):
    return Catalog.from_flags(None, served_name, str(folder), first, switches)


def test_names_in_a_folder(tmp_path):
    for name in (
        *("one.gguf", "big-00001-of-00002.gguf", "big-00002-of-00002.gguf", "mmproj-one.gguf"),
        *("plain/config.json", "plain/model.safetensors", "only-config/config.json"),
        *("owner/repo/x.gguf", "both/x-Q4_0.gguf", "both/x-Q8_0.gguf", ".hidden/x.gguf"),
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    entries = catalog(tmp_path).entries()
    assert entries.keys() == {"one", "big", "plain", "owner/repo", "both/x-Q4_0", "both/x-Q8_0"}
    assert entries["big"].source.endswith("00001-of-00002.gguf")
    for first in (None, "none"):
        with pytest.raises(EngineError, match="--model-name with one of: big, one"):
            catalog(tmp_path, first, switches=False)


def test_a_name_switches_among_the_folders_models_only(folder):
    with scripted(catalog(folder)) as server:
        assert server.http.get("/health").status_code == 200
        assert server.post(CHAT).json()["error"]["param"] == "model"
        for name in ("a", "a", "b"):
            assert server.post(CHAT, model=name).json()["model"] == name
        outside = folder.parent / "outside.gguf"
        for name in ("../outside", "../outside.gguf", str(outside), "b/../a", "owner/repo", "."):
            assert server.post(CHAT, model=name).status_code == 404
        damaged = server.post(CHAT, model="damaged")
        assert damaged.status_code == 503 and "damaged.gguf" in damaged.text
        assert server.post(CHAT).json()["model"] == "b"
        assert server.opened == ["a", "b"]
        listed = [(each.id, each.loaded) for each in server.openai.models.list()]
        assert listed == [("b", True), ("a", False), ("damaged", False)]


def test_without_inline_loading_nothing_switches(folder):
    with scripted(catalog(folder, "a", switches=False, served_name="main")) as server:
        for name in ("main", "a", "whatever-an-agent-says"):
            assert server.post(CHAT, model=name).json()["model"] == "main"
        assert "--inline-model-loading" in server.post(CHAT, model="b").json()["error"]["message"]


def test_a_switch_waits_for_running_requests_and_later_ones_wait_for_it(folder):
    with ThreadPoolExecutor() as clients, scripted(catalog(folder, "a")) as server:
        first = server.workers
        first.script = None
        answers = [clients.submit(server.post, CHAT, model="a")]
        job = first.job(0)
        answers.append(clients.submit(server.post, CHAT, model="b"))
        until(server.service.library._turn.locked)
        answers.append(clients.submit(server.post, CHAT, model="a"))
        until(lambda: server.service.places_taken == 3)
        assert (first.state, server.opened) == ("ready", ["a"])
        job.deliver(ENDING)
        assert [answer.result().json()["model"] for answer in answers] == ["a", "b", "a"]
        assert (first.state, server.opened) == ("closed", ["a", "b", "a"])


@pytest.mark.parametrize("drafter", [{"draft_model": "the-first's.gguf"}, {"draft_head": True}])
def test_another_model_opens_without_the_first_ones_drafter(folder, drafter):
    settings = for_another_model(Settings(devices="cpu", **drafter))
    assert Model(str(folder / "a.gguf"), settings, print, print).decoder.draft is None
