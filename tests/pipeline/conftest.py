import pytest
from helpers import Sandbox

from lehr.train.loop import Loop


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("trained") / "project")
    sandbox.build("models/small")
    return sandbox


@pytest.fixture
def trained(trained_once, tmp_path):
    """The tiny project, with `models/small` built."""
    return trained_once.copy(tmp_path / "trained")


@pytest.fixture
def half_trained(sandbox, monkeypatch):
    def fail(loop):
        raise RuntimeError("the power went")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="power"):
        patch.setattr(Loop, "_finish", fail)
        sandbox.build("models/small")
    return sandbox
