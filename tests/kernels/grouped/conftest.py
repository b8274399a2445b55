import pytest
import torch

from tuner.runtime.devices import describe


@pytest.fixture
def hopper():
    device = describe(torch.device("cuda:0"))
    if device.arch != "sm_90a":
        pytest.skip("needs a Hopper GPU")
    return device
