import json
import shutil

import pytest
import torch

from fastdims.backbones import backbone
from fastdims.backbones.description import BackboneDescription
from fastdims.errors import InputError
from fastdims.settings import FrameSettings
from tests.corpora import save_timm_backbone


@pytest.mark.parametrize("model_args", [{}, {"global_pool": "max"}, {"act_layer": "gelu"}])
def test_timm_features_are_those_of_timm_itself_and_survive_saving(tmp_path, device, model_args):
    import timm

    name = save_timm_backbone(tmp_path, **model_args)
    pixels = torch.randint(256, (3, 3, 32, 48), dtype=torch.uint8)
    network = timm.create_model(name, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    expected = network((pixels / 255 - mean) / std)
    loaded = BackboneDescription.of(name).load(FrameSettings(), device)
    (copy := tmp_path / "copy").write_bytes(loaded.serialised())
    features = loaded.features(pixels.to(device))
    assert (features - expected).norm() < 0.02 * expected.norm()  # bf16 keeps 8 bits
    assert torch.equal(backbone.TimmBackbone.restore(copy, device).features(pixels.to(device)), features)


def test_the_kind_comes_from_the_files_and_not_from_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configs = {
        "clips/net/config.json": {"architecture": "resnet18"},
        "resnet/config.json": {"model_type": "siglip", "vision_config": {}},
        "net/open_clip_config.json": {"model_cfg": {}},
        "resnet152/config.json": {"format_version": 2, "model": {}},
        "pixels/notes.json": {},
    }
    for name, config in configs.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(json.dumps(config))
    expected = {
        "local-dir:clips/net": ("timm", "local-dir:clips/net"),
        "clips/net": ("timm", "local-dir:clips/net"),
        "resnet": ("image-text", str(tmp_path / "resnet")),
        "net": ("image-text", f"local-dir:{tmp_path / 'net'}"),
        "resnet152": ("timm", "resnet152"),
        "pixels": ("pixels", "pixels"),
    }
    described = {name: BackboneDescription.of(name) for name in expected}
    assert {name: (own.kind, own.source) for name, own in described.items()} == expected
    for name in ("resnet152", "pixels"):
        assert (described[name].folder, described[name].weights) == (None, None)
    for name, cause in (("./pixels", "its files are not"), ("./missing", "no such folder")):
        with pytest.raises(InputError, match=cause):
            BackboneDescription.of(name)


def test_a_copied_folder_is_the_same_backbone_and_one_with_new_weights_is_not(tmp_path):
    described = BackboneDescription.of(name := save_timm_backbone(tmp_path / "net"))
    assert described.matches(
        BackboneDescription.of(str(shutil.copytree(tmp_path / "net", tmp_path / "copy"))).stored()
    )
    save_timm_backbone(tmp_path / "net")
    assert not described.matches(BackboneDescription.of(name).stored())
    with pytest.raises(InputError, match="have changed"):
        described.load(FrameSettings(), torch.device("cpu"))


def test_one_class_adds_a_backbone(monkeypatch):
    monkeypatch.setitem(backbone.KINDS, "brightness", None)

    class Brightness(backbone.Backbone, kind="brightness"):
        def forward(self, frames):
            return frames.float().mean((2, 3))

    loaded = BackboneDescription.of("brightness").load(FrameSettings(), torch.device("cpu"))
    assert loaded.features(torch.full((1, 3, 8, 8), 7, dtype=torch.uint8)).tolist() == [[7, 7, 7]]
