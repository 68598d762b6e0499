"""Tiny random models of the real classes, batches for them, and the mixture written out in full."""

import copy

import torch
import transformers

import fastdims

VOCABULARY, WIDTH, PAD = 40, 16, 1
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": 2, "decoder_start_token_id": 2}
_BART = {"d_model": WIDTH, "init_std": 0.3, "dropout": 0.0, "max_position_embeddings": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16), ("layerdrop", 0.0))
}
_T5 = {"d_model": WIDTH, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
KINDS = {
    "bart": ("bart", _BART),
    "mbart": ("mbart", _BART | {"scale_embedding": True}),
    "pegasus": ("pegasus", _BART),
    "t5": ("t5", _T5),
    "t5 v1.1": ("t5", _T5 | {"tie_word_embeddings": False, "feed_forward_proj": "gated-gelu"}),
    "mt5": ("mt5", _T5),
    "marian": ("marian", _BART),
    "m2m100": ("m2m_100", _BART | {"attention_dropout": 0.0}),
    "led": ("led", _BART | {"attention_window": 4, "max_encoder_position_embeddings": 32}),
}


def plain_model(kind="bart", **changes):
    torch.manual_seed(0)
    model_type, sizes = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **_IDS | sizes | changes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model.eval()


def open_gate(model):
    """Gives the head the weights of one that copies about half of the time."""
    with torch.no_grad():
        for weight in model.copy_head.parameters():
            weight.normal_(std=0.3)
    return model


def model_pair(kind="bart", dtype=torch.float32, **options):
    """A model in float64, and a copy of it with a head whose gate is open."""
    plain = plain_model(kind)
    model = open_gate(fastdims.with_copy_head(copy.deepcopy(plain), **options))
    return plain.double(), model.to(dtype)


def batch(rows=3):
    """Both sides are padded. Sources repeat tokens, and half of the labels can be copied."""
    generator = torch.Generator().manual_seed(1)
    source = torch.randint(3, VOCABULARY, (rows, 9), generator=generator)
    source[:, 4] = source[:, 1]
    labels = torch.randint(3, VOCABULARY, (rows, 6), generator=generator)
    labels[:, :3] = source[:, :3]
    source[0, 6:], labels[1, 4:] = PAD, -100
    return {"input_ids": source, "attention_mask": (source != PAD).long(), "labels": labels}


def dense_mixture(plain, head, **inputs):
    """The probabilities [B, T, V] of See et al., and the logits, from the model with no head."""
    reached = []
    with plain.lm_head.register_forward_pre_hook(lambda _, arguments: reached.extend(arguments)):
        outputs = plain(**inputs)
    [hidden] = reached
    query_weight, gate_weight, gate_bias = (weight.double() for weight in head.parameters())
    centred = hidden - hidden.mean(2, keepdim=True)
    features = centred / (centred.square().mean(2, keepdim=True) + 1e-5).sqrt()
    scores = torch.einsum("btd,ed,bse->bts", features, query_weight, outputs.encoder_last_hidden_state)
    attention = (scores / WIDTH**0.5).exp() * inputs["attention_mask"][:, None]
    copied = attention / attention.sum(2, keepdim=True) @ torch.eye(VOCABULARY).double()[inputs["input_ids"]]
    p_gen = 1 / (1 + (features @ gate_weight + gate_bias)[..., None] ** 2)
    return p_gen * outputs.logits.softmax(2) + (1 - p_gen) * copied, outputs.logits


def dense_loss(plain, head, inputs, label_smoothing=0.0):
    probabilities, logits = dense_mixture(plain, head, **inputs)
    counted = inputs["labels"] != -100
    on_label = probabilities[counted].gather(1, inputs["labels"][counted, None]).log().mean()
    return -(1 - label_smoothing) * on_label - label_smoothing * logits[counted].log_softmax(1).mean()
