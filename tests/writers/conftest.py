import pytest

from tests.pretrained.conftest import bart, clip, resnet_clip, siglip  # noqa: F401
from tests.writers.tiny import save_instruction_model


@pytest.fixture(scope="session")
def instructed(tmp_path_factory):
    return save_instruction_model(tmp_path_factory.mktemp("instructed"))
