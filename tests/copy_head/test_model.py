"""The loss, the gradients and the search, against the model as it was and against the dense mixture."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fastdims
from tests.copy_head.tiny import KINDS, VOCABULARY, batch, dense_loss, dense_mixture, model_pair, plain_model

every_kind = pytest.mark.parametrize("kind", KINDS)
main_kinds = pytest.mark.parametrize("kind", ["bart", "mbart", "pegasus", "t5"])
SEARCHES = {
    "greedy": {},
    "penalised": {"repetition_penalty": 1.5},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "no_repeat_ngram_size": 2},
    "sampled": {"do_sample": True, "top_k": 5},
}


def generate(model, **search):
    inputs = batch()
    torch.manual_seed(0)
    return model.generate(
        inputs["input_ids"], attention_mask=inputs["attention_mask"], max_length=8, **search
    )


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


@every_kind
def test_it_starts_as_the_model_that_it_was_given(kind):
    plain = plain_model(kind, **{"initializer_factor": 0.3} if "t5" in kind else {})
    model = fastdims.with_copy_head(copy.deepcopy(plain))
    ours, theirs = model(**batch()), plain(**batch())
    assert list(ours)[:2] == ["loss", "logits"]
    assert_close(ours.loss, theirs.loss)
    assert_close(ours.logits, theirs.logits)
    for search in SEARCHES.values():
        assert torch.equal(generate(model, **search), generate(plain, **search))


# In float64, LED's own gradients are NaN wherever there is padding.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "led"])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_loss_and_gradients_are_the_dense_mixtures(kind, label_smoothing):
    plain, model = model_pair(kind, torch.float64, label_smoothing=label_smoothing)
    head = copy.deepcopy(model.copy_head)
    expected = dense_loss(plain, head, batch(), label_smoothing)
    loss = model.train()(**batch()).loss
    (loss + expected).backward()
    assert_close(loss, expected)
    head_gradients = {f"copy_head.{name}": gradient for name, gradient in gradients(head).items()}
    assert_close(gradients(model), gradients(plain) | head_gradients)


@main_kinds
def test_logits_are_the_dense_mixtures(kind):
    plain, model = model_pair(kind)
    expected, _ = dense_mixture(plain, model.copy_head, **batch())
    assert_close(model(**batch()).logits.log_softmax(2), expected.log().float(), atol=1e-4, rtol=1e-4)


def test_a_shut_gate_has_an_accurate_gradient_in_float32():
    plain, model = plain_model().double(), fastdims.with_copy_head(plain_model())
    head = copy.deepcopy(model.copy_head).double()
    (model(**batch()).loss + dense_loss(plain, head, batch())).backward()
    assert_close(model.copy_head.gate_weight.grad.double(), head.gate_weight.grad, atol=0, rtol=1e-3)
    assert head.gate_weight.grad.all()


@pytest.mark.parametrize("optimizer, rate", [(torch.optim.AdamW, 1e-2), (torch.optim.SGD, 0.1)])
def test_the_head_alone_learns_to_copy(optimizer, rate):
    """The rest is frozen, and cannot tell which of the tokens are in the source."""
    model = fastdims.with_copy_head(plain_model().requires_grad_(False)).train()
    optimizer = optimizer(model.copy_head.parameters(), rate)
    losses = []
    for _ in range(40):
        source = torch.randint(3, VOCABULARY, (16, 2))
        loss = model(source, labels=source).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] > 3.5  # chance is log 40, and copying either token is log 2
    assert losses[-1] < 1


@main_kinds
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("use_cache", [True, False])
def test_each_step_of_a_search_scores_by_the_dense_mixture(kind, beams, use_cache):
    plain, model = model_pair(kind, torch.float64)
    reporting = {"return_dict_in_generate": True, "output_logits": True}
    found = generate(model, num_beams=beams, use_cache=use_cache, min_length=8, **reporting)
    inputs = batch()
    del inputs["labels"]
    expected, _ = dense_mixture(plain, model.copy_head, **inputs, decoder_input_ids=found.sequences[:, :-1])
    scores = torch.stack(found.logits, 1).log_softmax(2)
    if beams > 1:
        scores = scores[found.beam_indices.long(), torch.arange(7)]
    assert_close(scores, expected.log().float(), atol=1e-4, rtol=1e-4)


@main_kinds
def test_padding_changes_nothing(kind):
    _, model = model_pair(kind)
    inputs = batch()
    padded = model(**{name: rows[:1] for name, rows in inputs.items()})
    alone = model(inputs["input_ids"][:1, :6], labels=inputs["labels"][:1])
    assert_close(padded.loss, alone.loss)
    assert_close(padded.logits, alone.logits)


def test_a_training_step_makes_no_tensor_of_logits():
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            seen.add(getattr(result, "shape", None))
            return result

    _, model = model_pair()
    of_logits = {(3, 6, VOCABULARY), (18, VOCABULARY)}
    for skip_logits, expected in (None, set()), (False, of_logits):
        seen = set()
        with Shapes():
            model.train()(**batch(), skip_logits=skip_logits).loss.backward()
        assert seen & of_logits == expected


@main_kinds
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(kind, reentrant):
    _, model = model_pair(kind)
    checkpointed = copy.deepcopy(model)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in model, checkpointed:
        each.train()(**batch()).loss.backward()
    assert_close(gradients(checkpointed), gradients(model))


@main_kinds
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision(kind, half, autocast):
    plain, model = model_pair(kind, torch.float32 if autocast else half)
    head = copy.deepcopy(model.copy_head).double()
    expected = dense_loss(plain, head, batch())
    with torch.autocast("cpu", half, enabled=autocast):
        assert generate(model, num_beams=2, min_length=8).shape == (3, 8)
        loss = model.train()(**batch()).loss
    (loss + expected).backward()
    assert_close(loss, expected.float(), atol=0, rtol=0.02)
    for ours, exact in (
        (model.lm_head.weight, plain.lm_head.weight),
        (model.copy_head.gate_weight, head.gate_weight),
    ):
        assert torch.cosine_similarity(ours.grad.flatten().double(), exact.grad.flatten(), 0) > 0.98


def test_states_or_embeddings_need_the_sources_ids():
    _, model = model_pair()
    inputs = batch()
    source = inputs.pop("input_ids")
    states = model.get_encoder()(source, inputs["attention_mask"])
    for given in {"encoder_outputs": states}, {"inputs_embeds": model.get_input_embeddings()(source)}:
        assert_close(model(**inputs, **given, source_ids=source).loss, model(source, **inputs).loss)
        search = {"attention_mask": inputs["attention_mask"], "max_length": 8, **given}
        assert torch.equal(model.generate(**search, source_ids=source), generate(model))
        with pytest.raises(ValueError, match="pass source_ids"):
            model.generate(**search)


def test_tuples_and_batches_with_no_labels_to_count():
    _, model = model_pair()
    loss, logits, *_ = model(**batch(), return_dict=False)
    assert_close((loss, logits), model(**batch()).to_tuple()[:2])
    assert model(**batch() | {"labels": torch.full((3, 6), -100)}).loss == 0


@every_kind
def test_a_saved_model_loads_whole_and_tied(kind, tmp_path):
    _, model = model_pair(kind, label_smoothing=0.1)
    model.save_pretrained(tmp_path)
    loaded = fastdims.with_copy_head(tmp_path)
    assert type(loaded) is type(model)
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    assert_close(loaded(**batch()).loss, model(**batch()).loss)
    assert torch.equal(generate(loaded, num_beams=2), generate(model, num_beams=2))
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}


def test_a_folder_with_no_head_gets_a_new_one(tmp_path):
    plain_model().save_pretrained(tmp_path)
    new = fastdims.with_copy_head(plain_model()).double()
    for load in fastdims.with_copy_head, type(new).from_pretrained:
        assert_close(load(tmp_path, dtype=torch.float64).state_dict(), new.state_dict())


def test_a_trained_head_is_never_replaced_by_a_new_one(tmp_path):
    _, model = model_pair()
    head = model.copy_head
    assert fastdims.with_copy_head(model).copy_head is head
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="its loader left out"):
        fastdims.with_copy_head(transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path))


def test_it_pickles_compiles_and_takes_new_tokens():
    _, model = model_pair()
    expected = model.train()(**batch()).loss
    assert_close(pickle.loads(pickle.dumps(model))(**batch()).loss, expected)
    assert_close(torch.compile(model, backend="eager")(**batch()).loss, expected)
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    new_token = torch.tensor([[VOCABULARY]])
    assert model.eval()(new_token, labels=new_token).logits.shape == (1, 1, VOCABULARY + 1)


@pytest.mark.parametrize(
    "make, reason",
    [
        (lambda: torch.nn.Linear(1, 1), "not an encoder-decoder"),
        (lambda: plain_model().model, "no lm_head"),
        (lambda: plain_model("marian", share_encoder_decoder_embeddings=False), "different vocabularies"),
        (lambda: plain_model("t5", num_experts=2), "other terms"),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused_unchanged(make, reason):
    model = make()
    before = type(model)
    with pytest.raises(ValueError, match=reason):
        fastdims.with_copy_head(model)
    assert type(model) is before


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="from 0 to 1"):
        fastdims.with_copy_head(plain_model(), label_smoothing=2)
    with pytest.raises(TypeError, match="dtype: only for"):
        fastdims.with_copy_head(plain_model(), dtype=torch.float16)
