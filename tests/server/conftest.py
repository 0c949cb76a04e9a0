from contextlib import ExitStack

import pytest

from tests.server.scripted import scripted, write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture
def server(tiny):
    with scripted(tiny) as server:
        yield server


@pytest.fixture
def server_with(tmp_path):
    """Starts a server whose model has a real chat template."""
    with ExitStack() as stack:

        def start(template, script="ok", **options):
            model = write_model(tmp_path / f"{template}.gguf", template)
            server = stack.enter_context(scripted(model, **options))
            server.workers.script = script
            return server

        yield start
