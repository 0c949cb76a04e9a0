"""Images in the APIs, the page and chat, and the files and flags that bring the tower."""

import json
import pickle
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import numpy as np
import pytest

from engine import EngineError, Settings
from engine.api.model import Model
from engine.api.opening import describe_layers, open_files
from engine.api.preparer import Preparer
from engine.placement.planner import Request, place
from engine.server.image_links import ImageFetcher, is_public
from engine.terminal import saved_chat
from engine.terminal.chat_session import ChatSession
from engine.terminal.status import Status
from tests.placement import described
from tests.server.scripted import CHAT_ROUTES, scripted, write_model
from tests.server.test_page import page as page
from tests.tiny_models import tiny_model
from tests.tiny_vision import PAD, data_url, picture, saved, showing

IMAGE = picture(24, 16)
URL = data_url(saved(IMAGE))
SPELLED = f"<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>"


def asking(route, url):
    """A body with an image between two texts."""
    before, after = ({"type": "text", "text": text} for text in ("a", "b"))
    image = {"type": "image_url", "image_url": {"url": url}}
    if route == "/v1/responses":
        image = {"type": "input_image", "image_url": url}
    elif route == "/v1/messages":
        inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        source = inline if url.startswith("data:") else {"type": "url", "url": url}
        image = {"type": "image", "source": source}
    key = "input" if route == "/v1/responses" else "messages"
    return {key: [{"role": "user", "content": [before, image, after]}]}


@pytest.fixture(scope="module")
def server(dense):
    with scripted(dense, context=512) as server:
        yield server


@pytest.fixture(scope="module")
def preparer(dense):
    return Preparer(Model(str(dense), Settings(devices="cpu", context=512), print, print))


@pytest.fixture(scope="module")
def host():
    """A web server on loopback, with the paths that it was asked for."""
    asked, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            moves = {"/moved": "/image?a=1", "/loop": "/loop"}
            moves["/away"] = f"http://localhost:{self.server.server_port}/image"
            self.send_response(404 if self.path == "/none" else 302 if self.path in moves else 200)
            self.send_header("Location", moves.get(self.path, ""))
            if self.path == "/huge":
                self.send_header("Content-Length", str(1 << 30))
            self.end_headers()
            while self.path == "/slow" and not over.wait(0.02):
                self.wfile.write(b"x")
            self.wfile.write(saved(IMAGE))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        web.handle_error = lambda *_: None
        threading.Thread(target=web.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{web.server_port}", asked
        over.set()
        web.shutdown()


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_an_inline_image_reaches_the_model(server, route):
    assert server.post(route, **asking(route, URL)).status_code == 200
    assert f"user\na{SPELLED}b<|im_end|>" in server.prompt
    request = server.workers.requests[-1]
    (image,) = request.images
    assert (image.start, image.rows, image.columns) == (request.prompt.index(PAD), 2, 3)
    assert (image.pixels == np.asarray(IMAGE)).all()


def test_a_tools_image_is_read_and_counted(server):
    route = "/v1/messages"
    content = asking(route, URL)["messages"][0]["content"][1:]
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": content, "is_error": True}
    roles = {"assistant": [call], "user": [result]}
    messages = [showing("hi"), *({"role": role, "content": c} for role, c in roles.items())]
    server.post(route, messages=messages)
    assert f"Error: {SPELLED}b" in server.prompt
    counted = server.post(f"{route}/count_tokens", messages=messages).json()
    assert counted == {"input_tokens": len(server.workers.requests[-1].prompt)}


@pytest.mark.parametrize("route", CHAT_ROUTES)
def test_bad_images_get_a_400_that_names_them(server, route, tmp_path):
    (path := tmp_path / "own.png").write_bytes(saved(IMAGE))
    for url, words in (
        (data_url(b"hello"), "not a JPEG"),
        (data_url(saved(IMAGE, "TIFF")), "not a JPEG"),
        (data_url(saved(IMAGE)[:200]), "damaged"),
        (data_url(saved(picture(402, 2))), "200 times"),
        ("data:image/png;base64,a", "base64"),
        (str(path), "files are not read"),
        (path.as_uri(), "files are not read"),
    ):
        response = server.post(route, **asking(route, url))
        message = response.json()["error"]["message"]
        assert (response.status_code, "[0].content[1]" in message) == (400, True)
        assert words in message


def test_urls_are_fetched_only_from_allowed_hosts_and_within_limits(server, host, monkeypatch):
    (base, asked), route = host, "/v1/chat/completions"

    def outcome(path, *hosts, seconds=60):
        monkeypatch.setattr(server.service, "images", ImageFetcher(hosts, seconds))
        answer = server.post(route, **asking(route, base + path)).json()
        return answer["error"]["message"] if "error" in answer else server.prompt

    assert "--allow-image-host" in outcome("/image")
    assert "private network" in outcome("/image", "*")
    assert asked == []
    assert SPELLED in outcome("/moved", "127.0.0.1")
    assert "may not fetch" in outcome("/away", "127.0.0.1")
    assert asked == ["/moved", "/image?a=1", "/away"]
    assert "redirected more than 3" in outcome("/loop", "127.0.0.1")
    assert "status 404" in outcome("/none", "127.0.0.1")
    assert "past 32 MiB" in outcome("/huge", "127.0.0.1")
    assert "within 0.2 s" in outcome("/slow", "127.0.0.1", seconds=0.2)


def test_which_addresses_are_public():
    """Nothing is contacted."""
    private = ("10.0.0.1", "::1", "::ffff:127.0.0.1", "64:ff9b::7f00:1", "2002:7f00:1::", "ff0e::1")
    assert not any(map(is_public, private))
    assert is_public("1.2.3.4")


def test_a_model_without_a_tower_refuses_images_and_fetches_nothing(tmp_path):
    with scripted(write_model(tmp_path / "tiny.gguf")) as server:
        for route in CHAT_ROUTES:
            error = server.post(route, **asking(route, "http://127.0.0.1/")).json()["error"]
            assert "reads only text" in error["message"]


def test_the_python_api_takes_every_kind_of_source_but_a_path_as_text(preparer, tmp_path):
    (path := tmp_path / "own.png").write_bytes(saved(IMAGE))
    chat = [showing(IMAGE, path, saved(IMAGE), "<|image_pad|>")]
    chat[0]["content"].append({"type": "image_url", "image_url": {"url": URL.rstrip("=")}})
    request = preparer.chat(chat, (), {}).request
    assert len({image.digest for image in request.images}) == 1
    assert (len(request.images), request.prompt.count(PAD)) == (4, 24)
    one, other = (pickle.loads(pickle.dumps(request)) for _ in range(2))
    assert one.images[0].pixels is other.images[1].pixels
    with pytest.raises(EngineError, match="must be a data: URL"):
        preparer.chat(
            [{"role": "user", "content": [{"type": "image", "image": str(path)}]}], (), {}
        )


def test_images_that_cannot_fit_are_not_decoded(preparer):
    undecodable = saved(picture(80, 72))[:200]
    with pytest.raises(EngineError, match="the context holds 512"):
        preparer.chat([showing(*[undecodable] * 6)], (), {})


def test_the_page_sends_and_shows_an_image(server, page):
    from playwright.sync_api import expect

    page.goto(server.url)
    expect(page.locator("#attach")).to_be_visible()
    files = {"small.png": saved(IMAGE), "large.png": saved(picture(1000, 800)), "no.png": b"text"}
    page.locator("#files").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    expect(page.locator(".error")).to_contain_text("no.png is not an image")
    page.get_by_label("Message", exact=True).fill("look")
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).to_have_text("ok")
    small, large = server.workers.requests[-1].images
    assert (small.pixels == np.asarray(IMAGE)).all()
    assert (large.rows, large.columns) == (8, 10)
    assert (page.locator(".user img").count(), page.locator("#attached img").count()) == (2, 0)


def test_chat_attaches_saves_and_loads(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my photo.png").write_bytes(saved(IMAGE))
    (tmp_path / "notes.txt").write_text("text")
    server.post("/v1/chat/completions")
    engine = server.service.library.resident.engine

    def converse(*lines):
        ChatSession(engine, [], {}, Status()).run(iter([*lines, "/exit"]).__next__)

    converse("hi", "/save 1", "/image notes.txt", '/image "my photo.png"', "look", "/save 2")
    assert "not a JPEG" in capsys.readouterr().err
    assert [json.loads((tmp_path / n).read_text())["version"] for n in "12"] == [1, 2]
    (tmp_path / "my photo.png").unlink()
    converse("/load 2", "more")
    assert f"user\n{SPELLED}look<|im_end|>" in server.prompt
    assert len(server.workers.requests[-1].images) == 1
    assert len(saved_chat.load(tmp_path / "1")) == 2


def test_text_needs_no_torch(dense):
    code = f"""if True:
        import sys
        from engine.api.opening import Settings, describe_layers, open_files
        from engine.placement.plan import Plan, ThreadPlan
        from engine.runtime.runner import ModelRunner, Span
        decoder = describe_layers(open_files({str(dense)!r}, Settings(), None), Settings())
        ModelRunner(decoder, Plan(64, ThreadPlan(1))).step([Span([1], 0, [0], 1)])
        assert decoder.vision and not {{"torch", "PIL"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


def layers_of(path, **flags):
    return describe_layers(open_files(str(path), Settings(**flags), None), Settings(**flags))


def test_the_flags(dense, tmp_path):
    assert layers_of(dense, vision=False).vision is None
    assert layers_of(dense, vision=True, image_tokens=10).vision.most_tokens == 10
    text = tiny_model().write_gguf(tmp_path / "text.gguf")
    with pytest.raises(EngineError, match="--vision True asks for images"):
        layers_of(text, vision=True)
    with pytest.raises(EngineError, match="--mmproj goes with a GGUF of Qwen3-VL"):
        layers_of(text, mmproj=str(text))


def test_the_models_own_projector_is_found_among_others(tmp_path):
    def write(name, architecture, title, **keys):
        writer = gguf.GGUFWriter(tmp_path / name, architecture)
        for key, value in ({"general.name": title} | keys).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.add_tensor("weight", np.zeros(32, np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def found(title):
        write("Q8_0/m-Q8_0.gguf", "qwen3vl", title, **{"qwen3vl.embedding_length": 64})
        return open_files(str(tmp_path / "Q8_0"), Settings(), None).projector.path.name

    (tmp_path / "Q8_0").mkdir()
    for name, title, width in (("Q8_0", "A", 64), ("F16", "A", 64), ("b", "B", 64), ("c", "C", 32)):
        keys = {"clip.projector_type": "qwen3vl_merger", "clip.vision.projection_dim": width}
        write(f"mmproj-{name}.gguf", "clip", title, **keys)
    assert (found("A"), found("B")) == ("mmproj-F16.gguf", "mmproj-b.gguf")
    with pytest.raises(EngineError, match="Choose one with --mmproj"):
        found("C")


def test_the_first_card_keeps_room_for_the_tower_outside_its_arena(dense):
    text = described.model()
    cards = described.machine(*(described.geforce("5070 Ti", n) for n in range(2)))
    request = Request(context=8192, tensor_parallel_size=2, split="tensor")
    plain, seeing = (
        place(each, request, cards)
        for each in (text, replace(text, vision=layers_of(dense).vision))
    )
    first, second = (a.overhead - b.overhead for a, b in zip(seeing.vram, plain.vram, strict=True))
    assert (first > 100 << 20, second) == (True, 0)
    assert seeing.plan.gpu.arena_bytes + seeing.vram[0].overhead <= seeing.layout.cards[0].budget
