"""Keys, Host headers and origins. Every request goes to a server of the test's own, on loopback."""

import os

import pytest

from engine.errors import EngineError
from engine.serve import make_parser
from engine.server.access import Access
from engine.server.address import is_loopback, listen
from engine.server.flags import KEY_VARIABLE
from engine.server.keys import choose_key
from tests.server.scripted import BODIES, HELLO, anthropic_client, openai_client, scripted

CHAT = "/v1/chat/completions"


def status_with(server, **headers):
    return server.http.post(CHAT, json=BODIES[CHAT], headers=headers).status_code


def test_without_a_key_only_local_host_names_pass(server):
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8000"):
        assert status_with(server, host=host) == 200
    for host in ("a.example", "localhost.a.example", "127.0.0.1.example", "a@localhost", "[", ""):
        assert status_with(server, host=host) == 403
    assert server.http.get("/", headers={"host": "a.example"}).status_code == 403


def test_other_origins_are_refused_before_any_work(server):
    for origin in ("https://a.example", "null", "http://127.0.0.1:1", "http://localhost"):
        assert status_with(server, origin=origin) == 403
    assert not server.workers.requests
    assert status_with(server, origin=server.url) == 200


def test_an_allowed_origin_gets_cors_headers(tiny):
    flags = make_parser().parse_args(["--allow-origin", "HTTPS://Chat.example:443/"])
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    with scripted(tiny, Access("k", tuple(flags.allow_origin))) as server:
        for origin, allowed in (("https://chat.example", True), ("https://a.example", False)):
            preflight = server.http.options(CHAT, headers={"origin": origin, **asking})
            answer = server.http.get("/v1/models", headers={"origin": origin, "x-api-key": "k"})
            for response in (preflight, answer):
                assert response.is_success == allowed
                assert ("access-control-allow-origin" in response.headers) == allowed


def test_a_key_guards_every_route_but_the_page_and_health(tiny):
    import anthropic
    import openai

    with scripted(tiny, Access("sesame")) as server:
        answered = {
            route.path
            for route in server.web.config.app.routes
            for method in route.methods
            if server.http.request(method, route.path).status_code != 401
        }
        assert answered == {"/", "/page.js", "/page.css", "/health"}
        assert status_with(server, authorization="bearer sesame", host="pc.example") == 200
        assert status_with(server, authorization="Bearer sésame".encode()) == 401

        request = {"model": "m", "messages": HELLO, "max_tokens": 9}
        assert openai_client(server.url, "sesame").chat.completions.create(**request).choices
        assert anthropic_client(server.url, "sesame").messages.create(**request).content
        with pytest.raises(openai.AuthenticationError, match="API key"):
            openai_client(server.url, "sesam").chat.completions.create(**request)
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic_client(server.url, "sesam").models.list()


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setattr("platformdirs.user_config_path", lambda *_, **__: tmp_path / "windlass")
    return tmp_path / "windlass" / "api-key.json"


def test_a_key_is_made_printed_and_kept_only_off_loopback(key_file):
    notes = []
    assert choose_key(None, True, notes.append) is None and not key_file.exists()
    key = choose_key(None, False, notes.append)
    assert len(key) > 30 and key in notes[-1]
    assert choose_key(None, False, notes.append) == key
    assert os.name == "nt" or key_file.stat().st_mode & 0o077 == 0


def test_a_given_key_comes_first_and_is_not_printed(key_file, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "from-variable")
    assert choose_key(None, True, pytest.fail) == "from-variable"
    assert choose_key("from-flag", False, pytest.fail) == "from-flag"
    with pytest.raises(EngineError, match="--api-key"):
        choose_key("", False, pytest.fail)


@pytest.mark.parametrize("text", ["", '{"version": 1, "key": ""}', '{"version": 2, "key": "k"}'])
def test_an_unreadable_key_file_stops_the_start(key_file, text):
    key_file.parent.mkdir()
    key_file.write_text(text)
    with pytest.raises(EngineError, match="Delete it"):
        choose_key(None, False, pytest.fail)
    assert key_file.read_text() == text


def test_the_default_address_is_loopback_and_a_taken_port_is_named():
    host = make_parser().parse_args([]).host
    assert host == "127.0.0.1"
    with listen(host, 0) as first:
        assert is_loopback(first)
        port = first.getsockname()[1]
        with pytest.raises(EngineError, match=f"port {port}: .*--port"):
            listen(host, port)
