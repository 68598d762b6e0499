"""The weights of additive attention and their gradient by the CPU kernels."""

from torch import Tensor

from fastdims import native
from fastdims.ops.additive_attention_torch import Terms


def forward(terms: Terms, mask: Tensor | None) -> Tensor:
    """The attention [B, T, S]."""
    attention = terms.query.new_empty(*terms.query.shape[:2], terms.keys.shape[1])
    native.call("additive_attention_forward", **terms._asdict(), mask=mask, attention=attention)
    return attention


def backward(terms: Terms, d_scores: Tensor) -> Terms:
    """The terms' gradients, each in its term's type, from that of the scores before their softmax."""
    present = {name: term for name, term in terms._asdict().items() if term is not None}
    gradients = {f"d_{name}": terms.query.new_empty(term.shape) for name, term in present.items()}
    native.call("additive_attention_backward", **terms._asdict(), mask=None, d_scores=d_scores, **gradients)
    return terms._replace(**{name: gradients[f"d_{name}"].to(term.dtype) for name, term in present.items()})
