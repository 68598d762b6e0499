import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler

import pytest
import torch
import transformers

from fastdims.backbones.image_text import ImageTextModel
from fastdims.backbones.loading import load_whole, loading
from fastdims.errors import InputError
from fastdims.writers.pretrained import TextSummarizer
from tests.pretrained.tiny import prose


def edited(model, folder, file="config.json", **changes):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return str(folder)


@pytest.mark.parametrize("kind", ["bart", "siglip"])
def test_the_weights_are_those_that_transformers_loads_in_that_type(kind, request, monkeypatch):
    name, defaults, set_default = request.getfixturevalue(kind), [], torch.set_default_dtype
    expected = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16).state_dict()
    monkeypatch.setattr(
        torch, "set_default_dtype", lambda dtype: defaults.append(dtype) or set_default(dtype)
    )
    loaded = load_whole(transformers.AutoModel, name, torch.bfloat16).state_dict()
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert set(defaults) <= {torch.float32}


def test_only_the_loading_thread_is_quiet():
    chatter, heard = transformers.utils.logging, BufferingHandler(10)
    logger, before = chatter.get_logger(), (chatter.get_verbosity(), chatter.is_progress_bar_enabled())
    logger.addHandler(heard)
    try:
        with loading("a name", "a model"), ThreadPoolExecutor(1) as other:
            logger.log(logging.WARNING, "loading")
            other.submit(logger.log, logging.WARNING, "another thread").result()
            assert (chatter.get_verbosity(), chatter.is_progress_bar_enabled()) == before
        logger.log(logging.WARNING, "afterwards")
    finally:
        logger.removeHandler(heard)
    assert [record.msg for record in heard.buffer] == ["another thread", "afterwards"]
    assert chatter.set_tqdm_hook(None) is None


def test_no_model_takes_kernels_from_the_hub(bart, siglip):
    assert not TextSummarizer(bart).model.use_kernels
    assert not ImageTextModel(siglip).towers.model.use_kernels


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_config_cannot_name_a_kernel_to_fetch(bart, siglip, tmp_path, monkeypatch, key):
    def fetch(name, *_, **__):
        pytest.fail(f"fetched {name}")

    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", fetch)
    kernel = {key: "someone/kernel"}
    assert TextSummarizer(edited(bart, tmp_path / "bart", **kernel))([prose(8)]) == TextSummarizer(bart)(
        [prose(8)]
    )
    text_config = transformers.AutoConfig.from_pretrained(siglip).text_config.to_dict() | kernel
    assert ImageTextModel(edited(siglip, tmp_path / "siglip", text_config=text_config, **kernel)).size == 32


def test_a_model_that_needs_its_own_code_is_refused_without_asking(bart, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    name = edited(bart, tmp_path, model_type="own", auto_map={"AutoConfig": "own.Config"})
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(InputError, match="custom code"):
        TextSummarizer(name)


def test_a_quantized_model_is_refused(bart, tmp_path):
    with pytest.raises(InputError, match="is quantized"):
        TextSummarizer(edited(bart, tmp_path, quantization_config={"quant_method": "fp8"}))([prose(8)])


def test_open_clip_is_not_left_to_load_a_tokenizer_of_transformers(resnet_clip, bart, tmp_path, monkeypatch):
    monkeypatch.setattr("open_clip.get_tokenizer", lambda name: pytest.fail("loaded"))
    config = {"text_cfg": {"hf_tokenizer_name": bart, "tokenizer_kwargs": {"trust_remote_code": True}}}
    name = edited(resnet_clip.removeprefix("local-dir:"), tmp_path, "open_clip_config.json", model_cfg=config)
    with pytest.raises(InputError, match="does not have CLIP's text encoder"):
        ImageTextModel(f"local-dir:{name}")
