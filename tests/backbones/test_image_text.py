import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from fastdims.backbones.image_text import ImageTextModel
from fastdims.errors import InputError
from fastdims.io.images import to_image
from tests.pretrained.tiny import as_frames, scene

FRAMES = as_frames([scene(seed) for seed in range(11)])
TEXTS = ["the red boat", "a green door opens slowly in the morning", "salt"]


@pytest.mark.parametrize("kind", ["siglip", "clip"])
def test_embeddings_are_those_of_transformers(kind, request):
    import transformers

    name = request.getfixturevalue(kind)
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(
        [*map(to_image, FRAMES)], return_tensors="pt"
    )
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding="max_length", max_length=16)
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(torch.tensor(tokens.input_ids), **pixels)
    model = ImageTextModel(name, "cpu", torch.float32)
    torch.testing.assert_close(model.embed_images(FRAMES), expected.image_embeds)
    torch.testing.assert_close(model.embed_texts(TEXTS), expected.text_embeds)
    assert model.size == expected.text_embeds.shape[1]
    assert model.encode_images(FRAMES[:2]).tokens.shape == (2, 49, 32)  # from 8 x 8


def test_siglip_reads_capitals_as_the_lower_case_that_it_was_trained_on(siglip):
    model = ImageTextModel(siglip, "cpu")
    model.reader.check("The Red Boat")
    assert model.embed_texts(["The Red Boat"]).equal(model.embed_texts(["the red boat"]))


def test_embeddings_are_those_of_open_clip_though_the_padding_is_left_out(resnet_clip):
    import open_clip

    reference, _, transform = open_clip.create_model_and_transforms(resnet_clip)
    pixels = torch.stack([transform(to_image(frame)) for frame in FRAMES])
    with torch.no_grad():
        images, texts, _ = reference.eval()(pixels, open_clip.get_tokenizer(resnet_clip)(TEXTS))
    model = ImageTextModel(resnet_clip, "cpu", torch.float32)
    torch.testing.assert_close(model.embed_images(FRAMES), images)
    torch.testing.assert_close(model.embed_texts(TEXTS), texts)


def test_the_default_precision_stays_near_float32(siglip, device):
    fast, exact = ImageTextModel(siglip, device), ImageTextModel(siglip, device, torch.float32)
    assert (fast.embed_images(FRAMES) * exact.embed_images(FRAMES)).sum(1).min() > 0.999


def test_a_long_text_is_the_mean_of_its_passages(siglip):
    model = ImageTextModel(siglip, "cpu", torch.float32)
    parts = ["The red boat crosses the river in the morning.", "Then a green door opens slowly in the town."]
    expected = F.normalize(model.embed_texts(parts).mean(0), dim=0)
    torch.testing.assert_close(model.embed_texts(["salt", " ".join(parts)])[1], expected)
    with pytest.raises(InputError, match=r"reads 14 tokens at once.*has 20"):
        model.encode_texts([" ".join(parts)])


def test_a_model_that_cannot_be_used_is_one_line(bart, tmp_path):
    with pytest.raises(InputError, match="not an image-text model"):
        ImageTextModel(bart)
    for name in (str(tmp_path), f"local-dir:{tmp_path}"):
        with pytest.raises(InputError, match=r"^cannot load [^\n]*$"):
            ImageTextModel(name)


def test_no_model_runs_on_random_weights(siglip, resnet_clip, tmp_path):
    partial = shutil.copytree(siglip, tmp_path / "partial")
    save_file({"logit_scale": torch.ones(1)}, partial / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks \d+ weights"):
        ImageTextModel(str(partial))
    shutil.copy(resnet_clip.removeprefix("local-dir:") + "/open_clip_config.json", tmp_path)
    with pytest.raises(InputError, match="cannot load"):
        ImageTextModel(f"local-dir:{tmp_path}")


def test_a_missing_extra_says_how_to_install_it(monkeypatch, siglip):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(
        InputError, match=r"^this needs transformers: install fastdims with its \[concepts\] extra$"
    ):
        ImageTextModel(siglip)


def test_leaving_the_vocabulary_uncast_changes_no_embedding(siglip):
    model = ImageTextModel(siglip, "cpu", torch.bfloat16)
    assert model.towers.model.text_model.embeddings.token_embedding.weight.dtype == torch.float32
    cast = ImageTextModel(siglip, "cpu", torch.float32).bfloat16()
    assert torch.equal(model.embed_texts(["the red boat"]), cast.embed_texts(["the red boat"]))
