import pytest


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if not needing:
        return
    import torch

    if not torch.cuda.is_available():
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(autouse=True)
def private_settings(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own database; compiled kernels are shared by the run."""
    for name in ("TUNER_URL", "TUNER_TOKEN", "TUNER_PUBLISH_TOKEN", "TUNER_REVISION"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TUNER_DB", f"sqlite:///{tmp_path}/tuner.db")
    monkeypatch.setenv("TUNER_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
