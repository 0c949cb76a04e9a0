"""The real server, tokenizer, template and parsers, with a script in place of the workers."""

import json
import threading
from contextlib import contextmanager
from functools import cached_property
from unittest import mock

from engine.api.engine import Engine
from engine.parallel.handle import Job
from engine.runtime.requests import Finished, Prefilled, Sampled
from engine.runtime.statistics import Statistics
from engine.server.access import Access
from engine.server.address import listen, url_of
from engine.server.catalog import Catalog, Entry
from engine.server.library import Library
from engine.server.service import Service
from engine.server.web_server import WebServer
from engine.settings import Settings
from engine.terminal.reply import describe_usage
from tests.peer_files import peer_models_folder
from tests.server.programs import client_for, until
from tests.tiny_models import END_ID, tiny_model

CONTEXT = 8192
HELLO = [{"role": "user", "content": "hi"}]
# The least that each route takes.
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": "hi"},
    "/v1/responses": {"input": "hi"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 100},
}
CHAT_ROUTES = [route for route in BODIES if route != "/v1/completions"]


class Workers:
    """Answers every request with `script`, a byte to a token. With None, the test answers."""

    state, failure, pids, first_worker = "ready", None, (), None

    def __init__(self):
        self.script = "ok"
        self.requests, self.jobs, self.cancelled = [], [], set()

    def submit(self, request):
        job = Job(lambda: self.cancelled.add(job))
        self.requests.append(request)
        self.jobs.append(job)
        if self.script is not None:
            job.deliver([Prefilled(0, 0, []), *tokens(self.script)[: request.max_tokens]])
            cut = request.max_tokens is not None and request.max_tokens <= len(self.script.encode())
            job.deliver([Finished("max_tokens")] if cut else ENDING)
        return job

    def job(self, index):
        until(lambda: len(self.jobs) > index)
        return self.jobs[index]

    def ready_team(self, *_):
        return self

    def statistics(self):
        return Statistics()

    def close(self):
        self.state = "closed"
        for job in self.jobs:
            job.deliver([Finished("error", "The engine is closed.")])


ENDING = [Sampled(END_ID, None, 1.0), Finished("end")]


def tokens(text):
    return [Sampled(byte, None, 0.5) for byte in text.encode()]


def write_model(path, template=None):
    """`template` names one of the peer's."""
    model = tiny_model("llama", max_position_embeddings=CONTEXT)
    if template:
        model.template = (peer_models_folder() / f"{template}.jinja").read_text("utf-8")
    path.parent.mkdir(parents=True, exist_ok=True)
    model.write_gguf(path)
    return path


class Scripted:
    def __init__(self, catalog, access, context, options):
        self.opened, self.log, self._context = [], [], context
        self.service = Service(
            Library(catalog, self._open), self.log.append, describe_usage, **options
        )
        self.web = WebServer(self.service, access)
        self.listener = listen("127.0.0.1", 0)
        self.url, self.address = url_of(self.listener), self.listener.getsockname()
        self.http = client_for(self.url)

    @property
    def prompt(self):
        """The last one that was run."""
        engine = self.service.library.resident.engine
        return engine.detokenize(self.workers.requests[-1].prompt)

    @cached_property
    def openai(self):
        return openai_client(self.url)

    @cached_property
    def anthropic(self):
        return anthropic_client(self.url)

    def post(self, route, **fields):
        return self.http.post(route, json=BODIES.get(route, {}) | fields)

    def _open(self, entry):
        self.workers = Workers()
        self.opened.append(entry.name)
        settings = Settings(devices="cpu", threads=1, context=self._context)
        with mock.patch("engine.api.engine.Supervisor", return_value=self.workers):
            return Engine(entry.source, settings, preload=False)


@contextmanager
def scripted(model, access=None, context=CONTEXT, **options):
    """`model` is a path or a `Catalog`."""
    catalog = model if isinstance(model, Catalog) else Catalog(Entry("tiny", str(model)))
    server = Scripted(catalog, access or Access(), context, options)
    thread = threading.Thread(target=server.web.run, args=([server.listener],), daemon=True)
    thread.start()
    try:
        with server.http:
            yield server
    finally:
        server.web.should_exit = True
        thread.join()


def openai_client(url, key="unused"):
    import openai

    http = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)


def anthropic_client(url, key="unused"):
    import anthropic

    # The SDK's own transport sets keep-alive options that Wine 8 lacks.
    http = client_for(url)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=http)


def events_in(response):
    assert response.status_code == 200, response.text
    lines = response.content.decode().splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
