from types import SimpleNamespace

import pynvml
import pytest

from tuner.runtime import devices
from tuner.spec.device import H100
from tuner.spec.errors import InputError
from tuner.spec.gpus import KNOWN, model_name, named


def card(name, sm_count):
    sizes = {"shared_memory_per_block_optin": H100.smem_bytes, "L2_cache_size": H100.l2_bytes}
    return devices.from_properties(
        SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=sm_count, **sizes)
    )


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("NVIDIA H100 80GB HBM3", H100.name),
        ("nvidia_h100-sxm5-80gb", H100.name),
        ("NVIDIA H100 PCIe", "H100 PCIE"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "H100 80GB HBM3 MIG 1g.10gb"),
        ("NVIDIA A100-SXM4-40GB", "A100 SXM4 40GB"),
        ("NVIDIA GeForce RTX 4090", "RTX 4090"),
        ("Intel(R) Xeon(R) Platinum 8275CL CPU @ 3.00GHz", "INTEL XEON PLATINUM 8275CL"),
    ],
)
def test_a_model_has_one_name(given, stored):
    assert model_name(given) == model_name(stored) == stored


def test_known_gpus_are_listed_under_their_stored_names():
    assert all(model_name(name) == name for name in KNOWN)


def test_a_slice_is_never_taken_for_its_card():
    assert card("NVIDIA H100 80GB HBM3", 132) == H100
    for sliced in (card("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 60), card("NVIDIA H100 80GB HBM3", 60)):
        assert "MIG" in sliced.name and (sliced.sm_count, sliced.bandwidth) == (60, 0)
        assert abs(named(None, sliced.name).sm_count - 60) <= 4


def test_an_unknown_gpu_borrows_sizes_but_no_rates():
    assert (named("sm_90", "H999").sm_count, named("sm_90", "H999").bandwidth) == (132, 0)
    with pytest.raises(InputError, match="give its architecture"):
        named(None, "H999")
    with pytest.raises(InputError, match="is sm_90a, not sm_80"):
        named("sm_80", "H100")


@pytest.mark.parametrize(
    ("names", "visible", "sliced", "found", "exact"),
    [
        (["NVIDIA H200"] * 2, "1,0", 0, "H200", True),
        (["NVIDIA H200"], "0", 1, "H200", False),
        (["NVIDIA H200", "NVIDIA H20"], "1", 0, "H20", False),
        (["NVIDIA H999"], "0", 0, "H999", False),
        (["NVIDIA H200"], "", 0, None, True),
        (["NVIDIA H200"], "3", 0, None, True),
    ],
)
def test_nvml_answers_only_where_it_is_certain(monkeypatch, names, visible, sliced, found, exact):
    calls = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(names),
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetName": names.__getitem__,
        "nvmlDeviceGetCudaComputeCapability": lambda card: (9, 0),
        "nvmlDeviceGetMigMode": lambda card: [sliced, sliced],
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.setattr(devices, "version", lambda name: "2.11.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    device, certain = devices._first_visible.__wrapped__()
    assert (None if device.is_cpu else device.name, certain) == (found, exact)


@pytest.mark.gpu
def test_nvml_and_the_table_agree_with_cuda():
    import torch

    assert devices.find_device() == devices.describe(torch.device("cuda:0"))
