import gc
import os
import tempfile
from functools import cache

import pytest
from helpers import SOURCE, Sandbox
from hypothesis import HealthCheck, settings

# Tests run side by side on few cores, where threads that spin while they wait slow everything down.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SOURCE), os.environ.get("PYTHONPATH")]))
os.environ.pop("DVC_ROOT", None)
# A machine's speed is measured once for all tests, and the user's own measurement is left alone.
os.environ["LEHR_CACHE"] = os.path.join(tempfile.gettempdir(), f"lehr-test-cache-{os.getuid()}")
# Waiting for the disk guards against a power cut, which no test makes, and takes a tenth of a tiny project's time.
os.fsync = lambda descriptor: None

untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, max_examples=50, database=None, **untimed)
settings.load_profile("seeded")


@cache
def _hub_is_reachable():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("openai-community/gpt2", "config.json")
    except Exception:
        return False
    return True


def pytest_addoption(parser):
    parser.addoption("--other-library", action="store_true", help="multiply with the library that this CPU would not")


def pytest_configure(config):
    if config.getoption("--other-library"):
        import torch

        from lehr.model.kernels import matmul

        matmul.ONEDNN = torch.backends.mkldnn.is_available() and not matmul.ONEDNN


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that share a module's fixture on one worker, or each worker would build that fixture."""
    for item in items:
        scopes = {each.scope for definitions in item._fixtureinfo.name2fixturedefs.values() for each in definitions}
        if "module" in scopes and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


def pytest_collection_finish():
    """Spare the garbage collector from searching torch's and transformers' modules again and again."""
    gc.freeze()


def pytest_runtest_setup(item):
    import torch

    torch.manual_seed(0)  # Or a test's random numbers would depend on which tests its worker happened to run before.
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = False  # A stage on a GPU switches it on.
    torch.set_flush_denormal(False)  # A stage that ran in this process switched it on, and hypothesis refuses that.
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("hub") and not _hub_is_reachable():
        pytest.skip("needs the Hugging Face Hub")


@pytest.fixture
def sandbox(tmp_path):
    """A project with a tiny corpus and one tiny run, not yet built."""
    return Sandbox(tmp_path / "project")


@pytest.fixture(params=["mkl", "onednn"])
def each_library(request, monkeypatch):
    """Runs a test with each library for matrix products, whichever of them this CPU would take."""
    import torch

    from lehr.model.kernels import matmul

    monkeypatch.setattr(matmul, "ONEDNN", request.param == "onednn" and torch.backends.mkldnn.is_available())
