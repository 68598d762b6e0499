import pytest
import torch

from fastdims.errors import InputError
from fastdims.writers.instructed.tree import Tree, TreeModel
from tests.writers.tiny import causal_model

PREFIX, PROMPT, VOCABULARY = [5, 9, 7, 8, 30], [11, 12, 13], [2, 40, 41, 42, 300]


def plain_log_probs(model, path):
    with torch.no_grad():
        logits = model(torch.tensor([[*PREFIX, *PROMPT, *path]]), use_cache=False).logits
    return logits[0, -1, VOCABULARY].float().log_softmax(-1)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("granitemoehybrid", {}),
        ("qwen2", {}),
        ("gemma2", {"head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": 0.5}),
    ],
)
def test_every_path_is_scored_as_if_it_were_the_only_sequence(kind, changes):
    plain, model = causal_model(kind, **changes), TreeModel(causal_model(kind, **changes), kind)
    prefix = model.read(PREFIX)
    Tree(model, prefix, [99, 98], VOCABULARY).grow([(41,)])  # it must leave the prefix as it was
    tree, long = Tree(model, prefix, PROMPT, VOCABULARY), [(300,) * length for length in range(1, 220)]
    tree.grow([(40,), (41,), (40, 42), (40,)])
    tree.grow(long)  # more than the cache has room for
    tree.grow([(41, 42), (40, 42), (40, 42, 40)])
    for path in [(), (40,), (41,), (40, 42), (41, 42), (40, 42, 40), long[-1]]:
        assert tree.log_probs[path] == pytest.approx(plain_log_probs(plain, path).numpy(), abs=1e-4)


def test_bfloat16_is_as_exact_as_the_librarys():
    paths = [(40,) * length for length in range(1, 12)]
    exact, rounded = (
        torch.stack([plain_log_probs(model, path) for path in paths])
        for model in (causal_model(), causal_model().bfloat16())
    )
    model = TreeModel(causal_model().bfloat16(), "tiny")
    tree = Tree(model, model.read(PREFIX), PROMPT, VOCABULARY)
    tree.grow(paths)
    ours = torch.stack([torch.from_numpy(tree.log_probs[path]) for path in paths])
    assert (ours - exact).norm() < 2 * (rounded - exact).norm()


def test_a_model_with_recurrent_layers_is_refused():
    with pytest.raises(InputError, match="hybrid has layers without attention"):
        TreeModel(
            causal_model(layer_types=["mamba", "attention"], mamba_d_state=4, mamba_chunk_size=4), "hybrid"
        )
