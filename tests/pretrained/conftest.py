import pytest

from tests.pretrained import tiny


@pytest.fixture(scope="session")
def bart(tmp_path_factory):
    return tiny.save_bart(tmp_path_factory.mktemp("bart"))


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return tiny.save_image_text(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return tiny.save_image_text(tmp_path_factory.mktemp("clip"), "CLIP")


@pytest.fixture(scope="session")
def resnet_clip(tmp_path_factory):
    return tiny.save_open_clip(tmp_path_factory.mktemp("resnet"))
