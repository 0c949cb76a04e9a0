"""From an image's bytes to the model's distribution, against transformers."""

import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from engine import Engine, Settings
from engine.api.model import Model
from engine.api.preparer import Preparer
from engine.placement.plan import GpuPlan, Plan, ThreadPlan
from engine.placement.team import Team
from engine.runtime.cache_limits import CacheLimits
from engine.runtime.cache_setup import prepare_cache
from engine.runtime.requests import Prefilled, Sampled
from engine.runtime.runner import ModelRunner
from engine.runtime.scheduler import Scheduler
from tests.models.oracle import PLACEMENTS, torch, transformers
from tests.peer_files import peer_converter_folder
from tests.tiny_models import VOCABULARY_SIZE
from tests.tiny_vision import PAD, PREPROCESSING, picture, saved, showing

# One is enlarged, one shrunk, and one crosses a page of KV and several steps.
FILES = [saved(picture(9, 13)), saved(picture(300, 61, 1), "JPEG"), saved(picture(50, 77, 2))]
CHAT = [
    showing(FILES[0], "What is this?"),
    {"role": "assistant", "content": "noise"},
    showing("And these?", FILES[1], FILES[2], "Compare them."),
]
SCORED = {"temperature": 0, "max_tokens": 4, "ignore_end": True, "logprobs": VOCABULARY_SIZE}
PLAN = Plan(512, ThreadPlan(1), step_tokens=48, step_outputs=48)


def reference(folder, tokens, files=FILES):
    """The log-probabilities after each token."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    images = [Image.open(io.BytesIO(data)) for data in files]
    pixels = Qwen2VLImageProcessorPil(**PREPROCESSING)(images, return_tensors="pt")
    ids = torch.tensor([tokens])
    with torch.no_grad():
        logits = model(ids, mm_token_type_ids=(ids == PAD).int(), **pixels).logits[0]
    return logits.log_softmax(-1).numpy()


def table(logprobs):
    return np.array([[each.alternatives[id] for id in range(VOCABULARY_SIZE)] for each in logprobs])


class Local:
    """The front and a scheduler in this process."""

    def __init__(self, path, plan=PLAN, limits=None, **settings):
        settings = Settings(devices="cpu", context=512, **settings)
        model = Model(str(path), settings, print, print)
        self.preparer = Preparer(model)
        cache = prepare_cache(model.decoder, Team((plan,)), limits or CacheLimits(None, None, None))
        self.runner = ModelRunner(model.decoder, plan)
        self.scheduler = Scheduler(self.runner, plan, cache(self.runner))

    def run(self, *chats, **options):
        """For each chat, its request and its events."""
        requests = [self.preparer.chat(chat, (), SCORED | options).request for chat in chats]
        results = [(request, []) for request in requests]
        for key, request in enumerate(requests):
            self.scheduler.add(key, request)
        while self.scheduler.busy:
            for key, event in self.scheduler.step():
                results[key][1].append(event)
        return results

    def reply(self, chat):
        """Its log-probabilities, and how many of the prompt's tokens were cached."""
        ((_, events),) = self.run(chat)
        return table(e.logprob for e in events if isinstance(e, Sampled)), events[0].cached


def assert_matches(local, folder, tolerance=0.01):
    ((request, events),) = local.run(CHAT, prompt_logprobs=VOCABULARY_SIZE)
    read = [each for event in events if isinstance(event, Prefilled) for each in event.logprobs]
    written = [event.logprob for event in events if isinstance(event, Sampled)]
    wanted = reference(folder, [*request.prompt, *(each.token for each in written[:-1])])
    np.testing.assert_allclose(table(read + written), wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("model", ["dense", "sparse"])
def test_several_images_over_several_turns(request, model, placement):
    folder, first = request.getfixturevalue(model), int(placement == "split")
    resident = (0,) * first + (2 * (model == "sparse"),) * (4 - first)
    gpu = None if placement == "cpu" else GpuPlan(0, first, resident)
    local = Local(folder, replace(PLAN, gpu=gpu))
    assert_matches(local, folder, 0.15 if gpu else 0.01)
    # Replies that a GPU draws by itself count their positions on from the images too.
    scored, drawn = (local.run(CHAT, max_tokens=8, logprobs=n)[0][1] for n in (1, None))
    assert [e.token for e in scored[-9:-1]] == [e.token for e in drawn[-9:-1]]


def test_qwen3_5_with_a_snapshot_after_its_images(hybrid):
    local = Local(hybrid)
    assert_matches(local, hybrid)
    (first, _), (again, cached) = Local(hybrid).reply(CHAT), local.reply(CHAT)
    assert cached > 100
    np.testing.assert_allclose(again, first, rtol=0, atol=5e-3)


@pytest.mark.parametrize("placement", PLACEMENTS[:2])
def test_images_in_steps_that_are_otherwise_recorded(dense, placement):
    gpu = None if placement == "cpu" else GpuPlan(0, 0, (0,) * 4)
    local = Local(dense, replace(PLAN, step_tokens=7, gpu=gpu))
    assert_matches(local, dense, 0.15 if gpu else 0.01)


def test_chats_in_one_step_keep_their_own_images(dense):
    chats = [showing(FILES[0], "a")], [showing("b", saved(picture(17, 9, 5)))], "only text"
    together = Local(dense).run(*chats)
    for chat, (_, events) in zip(chats, together, strict=True):
        batched = table(e.logprob for e in events if isinstance(e, Sampled))
        np.testing.assert_allclose(batched, Local(dense).reply(chat)[0], rtol=0, atol=2e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=PLACEMENTS[1].marks)])
@pytest.mark.parametrize(("split", "ranks"), [("tensor", 2), ("layer", 3)])
def test_on_several_ranks(sparse, device, split, ranks):
    """Three ranks cut the blocks that take deep features."""
    devices, vram = ",".join([device] * ranks), None if device == "cpu" else 6
    settings = Settings(devices, ranks, vram, context=512, split=split, step_tokens=64)
    with Engine(sparse, settings) as engine:
        first = engine.chat(CHAT[:1], **SCORED)
        first.read()
        stream = engine.chat(CHAT, history=first.history, **SCORED)
        stream.read()
    assert stream.usage.cached_tokens > 20
    wanted = reference(sparse, stream.history[:-1])[-4:]
    tolerance = 0.01 if device == "cpu" else 0.15
    np.testing.assert_allclose(table(stream.logprobs), wanted, rtol=0, atol=tolerance)


def test_the_caches_tell_images_apart_and_spare_the_tower(dense, tmp_path, monkeypatch):
    from engine.vision import tower

    encoded, encode = [], tower.encode
    monkeypatch.setattr(tower, "encode", lambda *given: encoded.append(1) or encode(*given))
    monkeypatch.setattr("engine.runtime.disk_cache._LEFT_FREE_BYTES", 0)
    image = picture(80, 72)
    one = [showing(saved(image), "?")]
    limits = CacheLimits(None, tmp_path, None)
    local = Local(dense, limits=limits)
    before_image = local.preparer.chat_tokens(one, (), {}).index(PAD)

    cold, _ = local.reply(one)
    warm, cached = local.reply(one)
    assert (len(encoded), cached > before_image + 90) == (1, True)
    np.testing.assert_allclose(warm, cold, rtol=0, atol=2e-3)
    local.reply([showing("After other words: ", one[0]["content"][0]["image"])])
    assert len(encoded) == 1
    local.scheduler.cache.save_all()

    restarted = Local(dense, limits=limits)
    from_disk, cached = restarted.reply(one)
    assert (len(encoded), cached > before_image + 90) == (1, True)
    np.testing.assert_allclose(from_disk, cold, rtol=0, atol=2e-3)
    for shade, each in enumerate((local, Local(dense, limits=limits))):
        image.putpixel((79, 71), (shade, 0, 0))
        assert each.reply([showing(saved(image), "?")])[1] == before_image
    assert len(encoded) == 3


def test_a_gguf_pair_from_the_peers_converter(dense, sparse, hybrid, tmp_path):
    script = Path(__file__).with_name("peer_converter.py")
    folders = dense, sparse, hybrid
    command = [sys.executable, script, peer_converter_folder(), tmp_path, *folders]
    subprocess.run(command, check=True, capture_output=True)
    for folder in folders:
        local = Local(tmp_path / folder.name / "model.gguf", tokenizer=str(folder))
        assert_matches(local, folder)
    # Its mergers are in Q8_0, and the rows that do not divide into blocks in F16.
    tower = str(tmp_path / dense.name / "mmproj-q8_0.gguf")
    path = tmp_path / dense.name / "model.gguf"
    assert_matches(Local(path, tokenizer=str(dense), mmproj=tower), dense, 0.15)
