import pytest

from tests.server.harness import TINY_FLAGS, serving, write_model


def pytest_configure(config):
    # The client warns of /v1/completions.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="session")
def glm_folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("glm"), "glm")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The real engine with random weights. Its chat format has no tool calls of its own."""
    with serving(write_model(tmp_path_factory.mktemp("plain")), *TINY_FLAGS) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def scripted(glm_folder):
    """A core that follows scripts, behind a chat format that reasons and calls tools."""
    flags = ["--max-model-len=1m", "--max-num-seqs=2", "--max-num-queued-reqs=2", "--enable-expert-metrics"]
    with serving(glm_folder, *flags, scripted=True) as running:
        yield running
        assert "Traceback" not in running.log
