from tests.pretrained.conftest import bart, clip, resnet_clip, siglip  # noqa: F401
