"""A request's life: the queue, keep-alives, clients that leave, and faults."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine.runtime.requests import Finished, Prefilled
from tests.server.programs import until
from tests.server.scripted import BODIES, ENDING, HELLO, events_in, scripted, tokens

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK says so of /v1/completions
STAGES = {"queued": [], "prefill": [Prefilled(2, 0, [])], "decode": tokens("ab")}


@pytest.fixture
def clients():
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


def ask(server, route, **fields):
    """Returns the open connection."""
    body = json.dumps(BODIES[route] | fields)
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    connection = socket.create_connection(server.address)
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def test_work_stops_when_the_client_leaves(server):
    server.workers.script = None
    cases = [(r, stage, s) for r in BODIES for stage in STAGES.values() for s in (False, True)]
    for number, (route, stage, stream) in enumerate(cases):
        with ask(server, route, stream=stream, max_tokens=4000):
            server.workers.job(number).deliver(stage)
            assert len(server.workers.cancelled) == number
        until(lambda count=number + 1: len(server.workers.cancelled) == count)
    until(lambda: sum(" 499 " in line for line in server.log) == len(cases))
    assert server.service.places_taken == 0


def test_a_client_that_leaves_during_a_load_starts_nothing(server):
    loaded = threading.Event()
    until(lambda: "Ready." in server.log)
    server.workers.state = "loading"
    server.workers.ready_team = lambda *_: loaded.wait() and server.workers
    with ask(server, "/v1/chat/completions"):
        until(lambda: server.service.places_taken)
        assert server.http.get("/health").status_code == 503
        assert server.post("/v1/chat/completions", top_p=2).status_code == 400
    until(lambda: not server.service.places_taken)
    loaded.set()
    assert server.post("/v1/completions").status_code == 200
    assert len(server.workers.requests) == 1


def read_chat(server):
    with server.openai.chat.completions.stream(model="m", messages=HELLO) as stream:
        return stream.get_final_completion().choices[0].message.content


def read_completion(server):
    chunks = server.openai.completions.create(model="m", prompt="hi", stream=True)
    return "".join(chunk.choices[0].text for chunk in chunks)


def read_response(server):
    with server.openai.responses.stream(model="m", input="hi") as stream:
        return stream.get_final_response().output_text


def read_message(server):
    with server.anthropic.messages.stream(model="m", messages=HELLO, max_tokens=9) as stream:
        return stream.get_final_text()


READERS = dict(zip(BODIES, (read_chat, read_completion, read_response, read_message), strict=True))
PINGS = dict(
    zip(BODIES, (b": keep-alive", b": keep-alive", b"response.in_progress", b"ping"), strict=True)
)


@pytest.mark.parametrize("route", BODIES)
def test_pings_flow_in_prefill_and_in_the_queue_and_sdks_skip_them(server, clients, route):
    server.service.keep_alive_seconds, server.workers.script = 0.01, None
    reading = clients.submit(READERS[route], server)
    first = server.workers.job(0)
    with ask(server, route, stream=True) as connection:
        for stage in ("queued", "prefill"):
            for job in (first, server.workers.job(1)):
                job.deliver(STAGES[stage])
            received = b""
            while received.count(PINGS[route]) < 8:
                received += connection.recv(4096) or pytest.fail("the stream ended")
    first.deliver(tokens("done") + ENDING)
    assert reading.result() == "done"


@pytest.mark.parametrize("route", BODIES)
def test_a_workers_fault_is_a_5xx_or_an_error_event(server, clients, route):
    import anthropic
    import openai

    server.workers.script, fault = None, [Finished("error", "The worker died.")]
    for number, stream in enumerate((False, True)):
        answer = clients.submit(server.post, route, stream=stream)
        server.workers.job(number).deliver(fault)
        assert answer.result().status_code == 500
        assert answer.result().json()["error"]["message"] == "The worker died."
    reading = clients.submit(READERS[route], server)
    server.workers.job(2).deliver(tokens("so far") + fault)
    with pytest.raises((openai.APIError, anthropic.APIError), match="The worker died"):
        reading.result()
    answer = clients.submit(server.post, route, stream=True)
    server.workers.job(3).deliver(tokens("so far") + fault)
    last = events_in(answer.result())[-1]
    assert "error" in last or last["type"] == "response.failed"
    server.workers.script = "ok"
    assert READERS[route](server) == "ok"


def test_a_full_queue_gives_429(tiny, clients):
    with scripted(tiny, max_queue=3) as server:
        server.workers.script = None
        with ask(server, "/v1/chat/completions", n=2):
            server.workers.job(1)
            assert server.post("/v1/completions", n=2).status_code == 429
            third = clients.submit(server.post, "/v1/completions")
            job = server.workers.job(2)
            refused = server.post("/v1/messages")
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert refused.json()["error"]["type"] == "rate_limit_error"
            assert server.http.get("/health").status_code == 200
        job.deliver(ENDING)
        assert third.result().status_code == 200
        until(lambda: not server.service.places_taken)
        assert server.post("/v1/completions", n=4).status_code == 400


def test_a_slow_template_holds_up_no_other_request(server, clients):
    engine, entered, released = server.service.library.resident.engine, [], threading.Event()
    prepare = engine.prepare_chat

    def slowly(*arguments, **options):
        entered.append(True)
        released.wait()
        return prepare(*arguments, **options)

    engine.prepare_chat = slowly
    slow = clients.submit(server.post, "/v1/chat/completions")
    try:
        until(lambda: entered)
        assert read_completion(server) == "ok"
    finally:
        released.set()
    assert slow.result().status_code == 200


def test_idle_connections_make_way(server, monkeypatch):
    monkeypatch.setattr("engine.server.web_server.MAX_CONNECTIONS", 3)
    server.workers.script = None
    with ask(server, "/v1/completions") as busy:
        job = server.workers.job(0)
        idle = [socket.create_connection(server.address) for _ in range(6)]
        assert server.http.get("/health").status_code == 200
        assert len(server.web.server_state.connections) <= 3
        job.deliver(ENDING)
        assert busy.recv(100).startswith(b"HTTP/1.1 200")
        for connection in idle:
            connection.close()


def test_shutting_down_ends_open_requests_with_an_error(server, clients):
    server.workers.script = None
    answer = clients.submit(server.post, "/v1/messages")
    server.workers.job(0)
    server.web.should_exit = True
    assert answer.result().status_code == 503
