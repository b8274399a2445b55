import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytest_plugins = ["tests.support.fixtures"]


def pytest_configure():
    """Every test uses Triton's own assembler, whichever tests came before it.

    Inductor's first compile points an unset TRITON_PTXAS_PATH at any `ptxas` that came with PyTorch. Triton
    reads the version for its cache keys only once, so a test's process and its workers could then disagree.
    """
    if (triton := find_spec("triton")) and triton.origin:
        ptxas = Path(triton.origin).parent / "backends" / "nvidia" / "bin" / "ptxas"
        os.environ.setdefault("TRITON_PTXAS_PATH", str(ptxas))


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if not needing:
        return
    import torch

    if not torch.cuda.is_available():
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def private_settings(request, tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own database, cache folder and runtime state; compiled kernels are shared."""
    for name in ("TUNER_URL", "TUNER_TOKEN", "TUNER_PUBLISH_TOKEN", "TUNER_REVISION", "TUNER_REFRESH"):
        monkeypatch.delenv(name, raising=False)
    base = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput") and request.node.get_closest_marker("gpu"):
        base = base.parent  # Compiling is most of a GPU test's time, so parallel workers share their kernels.
    kernels, cache = base / "kernels", tmp_path_factory.mktemp("cache")
    kernels.mkdir(exist_ok=True)
    (cache / "kernels").symlink_to(kernels)
    monkeypatch.setenv("TUNER_DB", f"sqlite:///{tmp_path}/tuner.db")
    monkeypatch.setenv("TUNER_CACHE_DIR", str(cache))
    monkeypatch.setenv("TUNER_SHIPPED", "0")
    monkeypatch.setenv("TUNER_BACKGROUND", "0")
    yield
    for name in ("session", "dispatch", "preload", "misses", "notices", "shipped"):
        if module := sys.modules.get(f"tuner.runtime.{name}"):
            module.reset()
    for name in ("known", "report"):
        if module := sys.modules.get(f"tuner.live.{name}"):
            module.reset()


@pytest.fixture(autouse=True)
def no_silent_fallback(request, caplog):
    """Dispatch replaces a kernel that fails with another config, on which a GPU test would still pass."""
    yield
    if request.node.get_closest_marker("gpu"):
        messages = [record.getMessage() for record in caplog.get_records("call") if record.name == "tuner"]
        assert not [one for one in messages if "does not build" in one or "does not launch" in one]
