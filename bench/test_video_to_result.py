"""A video and its article to a result, through `Summarizer`, beside the paper's route."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from bench.baseline import search
from bench.video.clips import CLIPS, Clip
from bench.workloads import filled, twins
from fastdims import Summarizer
from fastdims.backbones.backbone import TimmBackbone
from fastdims.backbones.description import BackboneDescription
from fastdims.data.vocabulary import SPECIAL, Texts, Vocabulary
from fastdims.model.batch import Batch
from fastdims.settings import Settings
from fastdims.store.folder import ModelFolder
from fastdims.store.layout import BACKBONE, WEIGHTS
from fastdims.text.words import split_words
from fastdims.video import Evenly, EveryNth, read_frames

cv2 = pytest.importorskip("cv2")


def by_opencv(path, indices, size):
    """Reads every frame up to the last that is wanted, as the paper's code does."""
    capture, frames = (
        cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, torch.get_num_threads()]),
        [],
    )
    for index in range(indices[-1] + 1):
        frame = capture.read()[1]
        if index in indices:
            frames.append(frame)
    small = np.stack(
        [cv2.resize(frame, size[::-1], interpolation=cv2.INTER_AREA)[..., ::-1] for frame in frames]
    )
    return frames, torch.from_numpy(small).permute(0, 3, 1, 2)


@pytest.mark.parametrize("contender", ["fastdims", "eager"])
@pytest.mark.parametrize("preset", ["paper", "default"])
@pytest.mark.parametrize("gop", [250, 50], ids=["GOP 250", "GOP 50"])
def test_video_to_result(preset, gop, contender, measure, clip_file, device, dtype, tiny, tmp_path):
    """A minute of 720p H.264 to a summary of 12 words and a cover at full size, with the models loaded.

    Both sides run the same ResNet-50 in the same precision. The weights are random: they do not affect the
    time.
    """
    architecture = "test_resnet" if tiny else "resnet50"
    recipe = {
        "architecture": architecture,
        "options": {"num_classes": 0},
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
    }
    backbone = TimmBackbone(timm.create_model(architecture, num_classes=0), recipe, device)
    sizes = {"vocab_size": 200 if tiny else 50_000, "frame_feature_size": backbone.network.num_features}
    settings = Settings.preset(preset).change(sizes | {"min_length": 12, "max_length": 12})
    vocabulary = Vocabulary(filled(list(SPECIAL.values()), settings.model.vocab_size))
    (model, textbook), path = (
        twins(settings.model, device),
        clip_file(CLIPS[0] if tiny else Clip("h264", 720, gop)),
    )
    article = " ".join(vocabulary.words[-97:])

    if contender == "fastdims":
        folder = ModelFolder(tmp_path, settings, vocabulary, BackboneDescription("timm", architecture))
        for name, content in (folder.text_files() | {BACKBONE: backbone.serialised()}).items():
            (tmp_path / name).write_bytes(content)
        safetensors.torch.save_file(model.state_dict(), tmp_path / WEIGHTS)
        summarizer = Summarizer.from_pretrained(tmp_path, device)

        def job():
            path.touch()  # so that nothing about the file is remembered
            return summarizer(article, path).covers[0].image()

        return measure(job)

    indices = read_frames(path, EveryNth() if preset == "paper" else Evenly(), size=(8, 8)).indices
    textbook = textbook.to(dtype).eval()

    def job():
        frames, small = by_opencv(path, indices, (settings.frames.height, settings.frames.width))
        source = torch.from_numpy(vocabulary.encode(Texts.of([split_words(article)], [[]]), 97, 0)[0]).long()
        features = backbone.features(small.to(device)).to(dtype)[None]
        batch = Batch(source, torch.tensor([97]), None, features, torch.tensor([len(frames)])).to(device)
        words, _, covers = search.predict(textbook, batch, settings.search)
        return words.tolist(), frames[covers.argmax()]

    return measure(job)
