import pytest

from fastdims.training import selfcheck

pytest.importorskip("triton")


def test_every_kernel_passes(device):
    assert dict(selfcheck.check_kernels(device)) == dict.fromkeys(selfcheck._CASES)


def test_a_broken_kernel_is_named(device, monkeypatch):
    monkeypatch.setattr(
        selfcheck, "_CASES", {name: selfcheck._CASES[name] for name in ("pointer loss", "BiLSTM")}
    )
    monkeypatch.setattr(
        "fastdims_kernels.pointer_loss.forward", lambda *args: [t.fill_(1) for t in args[7:12]]
    )
    monkeypatch.setattr("fastdims_kernels.bilstm.forward", lambda *_: 1 / 0)
    faults = dict(selfcheck.check_kernels(device))
    assert faults["pointer loss"].startswith("differs")
    assert faults["BiLSTM"].startswith("ZeroDivisionError")
