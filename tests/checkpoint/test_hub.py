"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants

from engine.checkpoint import open_checkpoint, quantisations, transfer
from engine.checkpoint.gguf_header import PEEK_BYTES
from engine.errors import EngineError
from engine.models import build_decoder, check_architecture
from engine.text import load_chat_template, load_tokenizer
from tests.tiny_models import tiny_model

REPO = "maker/tiny"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.commit = folder, "a" * 40
        self.requests, self.sent = [], {}
        self.allowance = None  # bytes of files to send before the connection fails
        self.refusal, self.honours_ranges, self.corrupts = None, True, False
        self.extra_entries = []

    def files(self):
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.refusal:
            self.reply(hub.refusal[0], b"", {"X-Error-Code": hub.refusal[1]})
        elif self.path.partition("?")[0] == f"/api/models/{REPO}":
            self.reply(200, json.dumps({"id": REPO, "sha": hub.commit}).encode())
        elif self.path.startswith(f"/api/models/{REPO}/tree/{hub.commit}?"):
            entries = [self.entry(name, data) for name, data in hub.files().items()]
            self.reply(200, json.dumps(entries + hub.extra_entries).encode())
        elif self.path.startswith(prefix := f"/{REPO}/resolve/{hub.commit}/"):
            self.reply(302, b"", {"Location": f"/cdn/{self.path.removeprefix(prefix)}"})
        elif self.path.startswith("/cdn/"):
            self.send_file(unquote(self.path.removeprefix("/cdn/")))
        else:
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})

    def entry(self, name, data):
        lfs = {"size": len(data), "oid": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
        entry = {"type": "file", "path": name, "oid": "0" * 40, "size": len(data)}
        return entry if "json" in name else entry | {"lfs": lfs}

    def send_file(self, name):
        hub = self.server
        data = hub.files()[name][:: -1 if hub.corrupts else 1]
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if hub.honours_ranges:
            data = data[first : last + 1]
        if (first, last) == (0, PEEK_BYTES - 1):  # A look at the architecture is no download.
            self.reply(206, data[:PEEK_BYTES])
            return
        part = data[: hub.allowance]
        if hub.allowance is not None:
            hub.allowance -= len(part)
        hub.sent[name] = hub.sent.get(name, 0) + len(part)
        self.reply(206 if hub.honours_ranges else 200, part, {"Content-Length": len(data)})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "repo").mkdir()
    with Hub(tmp_path / "repo") as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(transfer, "RETRY_PAUSES", (0.0, 0.0))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def ggufs(hub):
    """The names of the Q8_0 shards, in a repository that has more."""
    (hub.folder / "Q8_0").mkdir()
    tiny_model().write_gguf(hub.folder / "Q8_0" / "tiny-Q8_0.gguf", "Q8_0", shards=2)
    for kind in ("F16", "BF16"):
        tiny_model().write_gguf(hub.folder / f"tiny.{kind}.gguf", kind)
    for name in ("mmproj-Q8_0.gguf", "imatrix.gguf", "README.md", "config.json"):
        (hub.folder / name).write_text("{}")
    return [f"Q8_0/tiny-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)]


def test_a_vision_model_comes_with_its_best_projector(hub):
    tiny_model().write_gguf(
        hub.folder / "vl-Q8_0.gguf", metadata={"general.architecture": "qwen3vl"}
    )
    for name in ("mmproj-Q8_0.gguf", "mmproj-F16.gguf"):
        (hub.folder / name).write_text("{}")
    folder = open_checkpoint(f"{REPO}:Q8_0").path.parent
    assert {path.name for path in folder.iterdir()} == {"vl-Q8_0.gguf", "mmproj-F16.gguf"}


def test_one_quantisation_is_downloaded_then_used_offline(hub, ggufs, monkeypatch):
    monkeypatch.setattr(transfer, "RANGE_BYTES", 100_000)
    lines = []
    checkpoint = open_checkpoint(f"{REPO}:q8_0", lines.append)
    assert hub.sent == {name: len(hub.files()[name]) for name in ggufs}
    assert len(build_decoder(checkpoint).blocks) == 2
    assert any("Downloading 0.4 MB of 0.4 MB" in line for line in lines)
    assert checkpoint.path.samefile(huggingface_hub.try_to_load_from_cache(REPO, ggufs[0]))

    hub.commit = "b" * 40
    assert open_checkpoint(f"hf.co/{REPO}:F16").path.name == "tiny.F16.gguf"
    hub.requests.clear()
    assert open_checkpoint(f"{REPO}:Q8_0").path == checkpoint.path
    assert hub.requests == []


@pytest.mark.skipif(os.name != "nt", reason="only Windows limits paths so")
@pytest.mark.parametrize("length", [130, 230])
def test_long_paths_in_the_cache_are_spelled_as_windows_needs(hub, tmp_path, monkeypatch, length):
    """Wine would open them in any spelling."""
    cache = str(tmp_path / "c").ljust(length, "c")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
    tiny_model().write_gguf(hub.folder / f"{'m' * 60}.gguf")
    for _ in ("downloaded", "cached"):
        assert str(open_checkpoint(REPO).path).startswith(f"\\\\?\\{cache}")


def test_safetensors_take_only_the_needed_files(hub):
    tiny_model().write_safetensors(hub.folder, shards=2)
    needed = set(hub.files())
    for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling.py", "tokenizer.model"):
        (hub.folder / name).write_text("unneeded")
    checkpoint = open_checkpoint(REPO)
    assert set(hub.sent) == needed
    assert (
        load_chat_template(checkpoint, load_tokenizer(checkpoint)).source == tiny_model().template
    )
    with pytest.raises(EngineError, match=r"no GGUF files\. Leave out :Q4_0"):
        open_checkpoint(f"{REPO}:Q4_0")

    hub.sent.clear()
    (checkpoint.path / "model-00002-of-00002.safetensors").unlink()
    assert open_checkpoint(REPO).tensors == checkpoint.tensors
    assert list(hub.sent) == ["model-00002-of-00002.safetensors"]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_failed_download_resumes(hub, ggufs, honours_ranges):
    hub.allowance = len(hub.files()[ggufs[0]]) + 12_345
    with pytest.raises(EngineError, match="resumes where it stopped"):
        open_checkpoint(f"{REPO}:Q8_0")
    hub.allowance, hub.honours_ranges = None, honours_ranges
    folder = open_checkpoint(f"{REPO}:Q8_0").path.parents[1]
    for name in ggufs:
        assert (folder / name).read_bytes() == hub.files()[name]
    assert hub.sent[ggufs[1]] == len(hub.files()[ggufs[1]]) + (0 if honours_ranges else 12_345)


def test_ctrl_c_keeps_what_has_arrived(hub, ggufs, monkeypatch):
    def interrupt(line):
        if line.startswith("Downloading"):
            raise KeyboardInterrupt

    monkeypatch.setattr(transfer, "RANGE_BYTES", 500)
    with pytest.raises(KeyboardInterrupt):
        open_checkpoint(f"{REPO}:F16", interrupt)
    monkeypatch.setattr(transfer, "RANGE_BYTES", 1 << 30)
    path = open_checkpoint(f"{REPO}:F16").path
    assert hub.sent == {path.name: path.stat().st_size}


def test_a_corrupt_download_is_not_kept(hub, ggufs):
    hub.corrupts = True
    with pytest.raises(EngineError, match="arrived damaged"):
        open_checkpoint(f"{REPO}:F16")
    hub.corrupts = False
    assert open_checkpoint(f"{REPO}:F16").architecture == "granitemoe"


def test_disk_space_is_checked_first(hub, ggufs, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=300_000))
    with pytest.raises(EngineError, match=r"needs 0\.4 MB, but .* has 0\.3 MB free"):
        open_checkpoint(f"{REPO}:Q8_0")
    assert hub.sent == {}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (REPO, "several quantisations.* from Q8_0, BF16, F16.$"),
        (f"{REPO}:Q8", "no quantisation Q8.* from Q8_0, BF16, F16.$"),
        ("maker/typo", "neither a local path nor a model"),
    ],
)
def test_wrong_names(hub, ggufs, name, message):
    with pytest.raises(EngineError, match=message):
        open_checkpoint(name)
    assert hub.sent == {}


@pytest.mark.parametrize("name", [REPO, f"{REPO}:F32"])
def test_unknown_architecture_is_refused_before_the_weights_are_fetched(hub, name):
    tiny_model().write_gguf(hub.folder / "m-F32.gguf", metadata={"general.architecture": "mamba"})
    tiny_model().write_safetensors(hub.folder)
    (hub.folder / "config.json").write_text('{"model_type": "mamba"}')
    with pytest.raises(EngineError, match=f"{REPO} has the architecture 'mamba'"):
        open_checkpoint(name, check_architecture=check_architecture)
    assert all(name.endswith(".json") for name in hub.sent)


def test_an_unsupported_type_in_any_shard_is_refused_from_the_headers(hub, ggufs, monkeypatch):
    monkeypatch.setattr("engine.checkpoint.hub.WORTH_A_LOOK", 0)
    monkeypatch.setattr("engine.checkpoint.hub._FIRST_LOOK", 200)
    model = tiny_model()
    tensors = model.gguf_tensors()
    tensors[list(tensors)[-1]] = np.ones((16, 256), np.float32), "TQ2_0"
    model.write_gguf(hub.folder / "tiny-Q4_K_M.gguf", shards=2, tensors=tensors)
    with pytest.raises(EngineError, match=f"00002.gguf of {REPO} holds .* not supported: TQ2_0"):
        open_checkpoint(f"{REPO}:Q4_K_M")
    assert all(sent < len(hub.files()[name]) / 4 for name, sent in hub.sent.items())
    assert len(build_decoder(open_checkpoint(f"{REPO}:Q8_0")).blocks) == 2


def test_downloading_can_be_ruled_out(hub, ggufs):
    with pytest.raises(EngineError, match="To download it, run"):
        open_checkpoint(f"{REPO}:F16", download=False)
    assert hub.requests == []
    assert open_checkpoint(f"{REPO}:F16") == open_checkpoint(f"{REPO}:F16", download=False)


def test_repository_that_lacks_a_shard(hub, ggufs):
    (hub.folder / ggufs[1]).unlink()
    with pytest.raises(EngineError, match=f"lacks {ggufs[1]}"):
        open_checkpoint(f"{REPO}:Q8_0")


def test_names_that_leave_the_cache_are_ignored(hub, ggufs):
    hub.extra_entries = [{"type": "file", "path": "../../tiny-Q4_0.gguf", "oid": "0", "size": 1}]
    with pytest.raises(EngineError, match="no quantisation Q4_0"):
        open_checkpoint(f"{REPO}:Q4_0")


@pytest.mark.parametrize(
    ("refusal", "message"), [((403, "GatedRepo"), "Accept its terms"), ((503, ""), "HTTP 503")]
)
def test_refusals(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(EngineError, match=message):
        open_checkpoint(REPO)


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(EngineError, match="HF_HUB_OFFLINE"):
        open_checkpoint(REPO)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ("Q4_K", []),
        ("q4_k_m", ["Qwen3-30B-A3B-Q4_K_M.gguf"]),
        ("IQ1_S", ["m.i1-IQ1_S-imatrix.gguf"]),
        ("UD-IQ1_S", ["UD-IQ1_S/R1-UD-IQ1_S-00001-of-00003.gguf"]),
        ("Q2_K_XL", ["R1-UD-Q2_K_XL.gguf"]),
        ("F16", ["ggml-model-f16.gguf"]),
        ("Q5_0", ["m-bf16-q5_0.gguf"]),
        ("Q6_K", ["llama_3_q6_k.gguf"]),
        ("plain.gguf", ["plain.gguf"]),
    ],
)
def test_labels_as_publishers_write_them(wanted, expected):
    names = (
        "Qwen3-30B-A3B-Q4_K_M.gguf m.i1-IQ1_S-imatrix.gguf "
        "UD-IQ1_S/R1-UD-IQ1_S-00002-of-00003.gguf "
        "R1-UD-Q2_K_XL.gguf ggml-model-f16.gguf mmproj-model-f16.gguf m-bf16-q5_0.gguf "
        "llama_3_q6_k.gguf plain.gguf"
    )
    assert quantisations.select(quantisations.gguf_models(names.split()), wanted) == expected


def test_a_configuration_by_name_comes_without_the_weights(hub, tmp_path):
    tiny_model().write_safetensors(hub.folder, shards=2)
    path = str(tiny_model().write_gguf(tmp_path / "m.gguf"))
    with pytest.raises(EngineError, match="nor complete in the Hugging Face cache"):
        open_checkpoint(path, download=False, config=REPO)
    checkpoint = open_checkpoint(path, config=REPO, tokenizer=REPO)
    assert set(hub.sent) == {"config.json", "tokenizer.json", "tokenizer_config.json"}
    assert checkpoint.config.get("model_type") == "granitemoe"
    hub.requests.clear()
    assert open_checkpoint(path, config=REPO).text_folders == checkpoint.text_folders[:1]
    assert hub.requests == []
