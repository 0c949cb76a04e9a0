import pytest

from tests.tiny_vision import write_hybrid_vision_model, write_vision_model


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="session")
def sparse(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("sparse"), experts=True)


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return write_hybrid_vision_model(tmp_path_factory.mktemp("hybrid"))
