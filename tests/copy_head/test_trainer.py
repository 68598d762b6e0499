"""Under the real `Trainer` and `Seq2SeqTrainer`."""

import copy
import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import fastdims
from tests.copy_head.tiny import batch, dense_loss, dense_mixture, model_pair
from tests.pretrained.tiny import prose, save_bart

pytest.importorskip("accelerate")

EXAMPLE = Path(__file__).parents[2] / "examples" / "copy_head_with_trainer.py"
RATE = 0.1


def rows_of(inputs):
    return [
        dict(zip(inputs, row, strict=True), unused="column") for row in zip(*inputs.values(), strict=True)
    ]


@pytest.fixture
def make_trainer(tmp_path):
    def make(model, inputs, trainer_class=transformers.Trainer, **options):
        one_plain_step = {"max_steps": 1, "optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0}
        arguments = transformers.Seq2SeqTrainingArguments(
            tmp_path, use_cpu=True, disable_tqdm=True, **one_plain_step | options
        )
        return trainer_class(model, arguments, train_dataset=rows_of(inputs))

    return make


def assert_took_a_step(model, plain, head, loss):
    loss.backward()
    torch.optim.SGD([*plain.parameters(), *head.parameters()], RATE).step()
    expected = plain.state_dict() | head.state_dict(prefix="copy_head.")
    assert_close(model.state_dict(), expected, check_dtype=False, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bart", "t5"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3},
        {"gradient_checkpointing": True},
    ],
    ids=["whole", "accumulated", "checkpointed"],
)
def test_a_step_follows_the_dense_gradient(kind, options, make_trainer):
    plain, model = model_pair(kind, label_smoothing=0.1)
    head = copy.deepcopy(model.copy_head)
    expected = dense_loss(plain, head, batch(), label_smoothing=0.1)
    assert make_trainer(model, batch(), **options).train().training_loss == pytest.approx(
        expected.item(), 1e-5
    )
    assert_took_a_step(model, plain, head, expected)


def test_the_trainers_own_label_smoothing_smooths_the_mixture(make_trainer):
    plain, model = model_pair()
    head, inputs = copy.deepcopy(model.copy_head), batch()
    inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(inputs["labels"])
    make_trainer(model, inputs, label_smoothing_factor=0.1).train()
    probabilities, _ = dense_mixture(plain, head, **inputs)
    loss = torch.nn.functional.cross_entropy(probabilities.log().mT, inputs["labels"], label_smoothing=0.1)
    assert_took_a_step(model, plain, head, loss)


@pytest.mark.parametrize("kind", ["bart", "mbart", "pegasus", "t5"])
def test_predictions_are_the_models_own(kind, make_trainer):
    plain, model = model_pair(kind)
    inputs = batch()
    search = {"num_beams": 2, "min_length": 8, "max_length": 8}
    model.generation_config.update(**search)
    expected = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"])
    trainer = make_trainer(model, inputs, transformers.Seq2SeqTrainer, predict_with_generate=True)
    generated = trainer.predict(rows_of(inputs))
    assert generated.predictions.tolist() == expected.tolist()
    loss = dense_loss(plain, model.copy_head, inputs).item()
    assert generated.metrics["test_loss"] == pytest.approx(loss, 1e-5)
    logits, *_ = make_trainer(model, inputs).predict(rows_of(inputs)).predictions
    assert_close(torch.from_numpy(logits), model(**inputs).logits)


def test_a_run_resumes_from_its_checkpoint(make_trainer, tmp_path):
    options = {"max_steps": 2, "save_steps": 1, "optim": "adamw_torch", "learning_rate": 1e-3, "bf16": True}
    _, whole = model_pair()
    _, resumed = model_pair()
    make_trainer(whole, batch(), **options).train()
    make_trainer(resumed, batch(), **options).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_close(resumed.state_dict(), whole.state_dict())


def test_the_example_learns_to_copy_its_headlines(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fastdims.memory.tune_memory", lambda: None)  # it would outlast the test
    for name, seeds in {"train": range(320), "test": range(320, 336)}.items():
        articles = [prose(1, seed) for seed in seeds]
        Path(name).write_text("\n".join(json.dumps({"title": text, "content": text}) for text in articles))
    model = save_bart(tmp_path / "bart")

    def rouge_1(out, *flags):
        arguments = ["train", "test", out, "--model", model, "--learning-rate", "0.01", "--epochs", "2"]
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *arguments, *flags])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return float(capsys.readouterr().out.rpartition("ROUGE-1 ")[2].partition(",")[0])

    assert rouge_1("head") > rouge_1("plain", "--no-copy-head") + 10
    assert fastdims.with_copy_head("head").copy_head.query_weight.any()
