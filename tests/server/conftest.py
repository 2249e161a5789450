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


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """The real engine, with a key, on weights that think, call `weather`, and answer once they have its result."""
    from tests.server.reciter import write_reciter  # torch

    flags = ["--device=cpu", "--max-model-len=4096", "--max-num-seqs=2", "--num-gpu-blocks-override=160"]
    with serving(write_reciter(tmp_path_factory.mktemp("reciter")), *flags, key="secret") as running:
        yield running
        assert "Traceback" not in running.log
