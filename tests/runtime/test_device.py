from types import SimpleNamespace

import pytest
import torch

from fastdims import InputError
from fastdims.runtime import device
from fastdims.runtime.verdicts import switch

CUDA_13_WHEEL = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def install_card(monkeypatch):
    def install(name, major, minor):
        card = SimpleNamespace(name=name, major=major, minor=minor)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13_WHEEL)
        monkeypatch.setattr(device, "triton_fault", lambda: None)

    return install


@pytest.mark.parametrize("card", [("T4", 7, 5), ("L4", 8, 9), ("H100", 9, 0), ("next card", 13, 0)])
def test_a_supported_gpu_is_picked(install_card, card):
    install_card(*card)
    assert device.pick_device() == torch.device("cuda", 0)


@pytest.mark.parametrize("card", [("P100", 6, 0), ("V100", 7, 0)])
def test_an_unsupported_gpu_gives_way_to_the_cpu_unless_it_is_asked_for(install_card, caplog, card):
    install_card(*card)
    assert device.pick_device() == device.pick_device() == torch.device("cpu")
    [note] = caplog.messages
    assert f"does not support the {card[0]}" in note
    with pytest.raises(InputError, match=card[0]):
        device.pick_device("cuda")


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("FASTDIMS_KERNELS", "of")
    with pytest.raises(InputError, match="FASTDIMS_KERNELS must be auto, on or off"):
        switch("FASTDIMS_KERNELS")
