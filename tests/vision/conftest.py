import pytest

from tests.tiny_vision import write_vision_model


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="session")
def sparse(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("sparse"), experts=True)
