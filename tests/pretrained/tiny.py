"""Tiny random models of the real classes, saved as the hub would hold them, and small videos."""

import json
from fractions import Fraction

import av
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = """the a of and to in is it . , red green blue yellow wall door light boat river bridge town morning
evening opens closes shows crosses slowly quickly we now then here add pan salt""".split()  # noqa: SIM905
SPECIAL = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "vocab_size": len(SPECIAL) + len(WORDS)}
LAYER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
BART_CONTEXT = 64


def prose(sentences, seed=0):
    """Seven tokens a sentence."""
    random = np.random.default_rng(seed)
    return " ".join(f"The {' '.join(random.choice(WORDS[10:], 5))}." for _ in range(sentences))


def _save_tokenizer(folder, cased=False):
    vocabulary = {word: index for index, word in enumerate([*SPECIAL.values(), *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.normalizer = None if cased else normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    marks = [("<s>", 0), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL).save_pretrained(folder)


def save_bart(folder):
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    config = transformers.BartConfig(
        d_model=32, max_position_embeddings=BART_CONTEXT, init_std=0.3, **sizes, **IDS
    )
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.update(num_beams=2, min_length=8, max_length=21, suppress_tokens=[0, 1, 3])
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    return str(folder)


def save_image_text(folder, kind="Siglip"):
    """`kind` is Siglip or CLIP."""
    torch.manual_seed(0)
    text = LAYER | IDS | {"max_position_embeddings": 16}
    vision = LAYER | {"image_size": 32, "patch_size": 4}
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=vision)
    if kind == "CLIP":
        config.text_config.eos_token_id, config.projection_dim = 2, 24
    getattr(transformers, f"{kind}Model")(config).save_pretrained(folder)
    square = {"height": 32, "width": 32}
    sizes = {"size": square} if kind == "Siglip" else {"size": {"shortest_edge": 32}, "crop_size": square}
    getattr(transformers, f"{kind}ImageProcessor")(**sizes).save_pretrained(folder)
    _save_tokenizer(folder, cased=kind == "Siglip")  # as SigLIP 2's is
    return str(folder)


def save_open_clip(folder):
    """A CLIP ResNet."""
    import open_clip
    from safetensors.torch import save_file

    torch.manual_seed(0)
    config = {
        "embed_dim": 24,
        "vision_cfg": {"image_size": 64, "layers": [1, 1, 1, 1], "width": 4, "patch_size": None},
        "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1},
    }
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"local-dir:{folder}"


def scene(seed, height=72, width=128):
    """Coloured blocks with sharp edges, float [H, W, 3]."""
    blocks = np.random.default_rng(seed).uniform(30, 240, (4, 7, 3))
    return blocks[np.arange(height) * 4 // height][:, np.arange(width) * 7 // width]


def as_frames(pictures):
    return torch.from_numpy(np.stack(pictures).round().astype(np.uint8)).permute(0, 3, 1, 2)


def write_video(path, pictures, rate=10, subtitles=None):
    """`subtitles` is an SRT file, for a Matroska `path`."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, {"crf": "10", "preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        if subtitles:
            with av.open(str(subtitles)) as source:
                track = container.add_stream_from_template(source.streams.subtitles[0])
                for packet in source.demux():
                    if packet.size:
                        packet.stream = track
                        container.mux(packet)
        for index, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture.round().astype(np.uint8), "rgb24")
            frame.pts, frame.time_base = index, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def cut_short(path):
    """As a recording that was stopped in the middle of a packet."""
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    return path
