import pytest

from tests.speculation.scripts import Scripts


@pytest.fixture
def scripts(monkeypatch):
    return Scripts(monkeypatch)
