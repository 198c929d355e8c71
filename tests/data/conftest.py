import pytest
from data_helpers import serving

from lehr.data.extraction import extract


@pytest.fixture
def server(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as running:
        yield running


@pytest.fixture
def own_worker():
    """The test starts a process of its own to read documents."""
    extract._stop(extract._worker())
    yield
    extract._stop(extract._worker())
