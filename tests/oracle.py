"""Compares an op, and its gradients, with the textbook form run in float64."""

import torch

# The error allowed, as a share of the expected tensor's largest value: a few roundings of each type.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_near(actual, expected, dtype, name=""):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    finite = expected[expected.isfinite()]
    scale = max(finite.abs().max().item() if finite.numel() else 0.0, 1e-2)
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=TOLERANCE[dtype] * scale, msg=lambda text: f"{name}: {text}"
    )


def assert_same_function(fast, textbook, inputs, dtype, **options):
    """`inputs` maps argument names to values; both functions take them in that order."""
    ours = [_leaf(value) for value in inputs.values()]
    exact = [_leaf(value, torch.float64) for value in inputs.values()]
    actual, expected = _tuple(fast(*ours, **options)), _tuple(textbook(*exact, **options))
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert_near(got, wanted, dtype, f"output {index}")

    upstream = [torch.randn_like(output) for output in actual]
    torch.autograd.backward(actual, upstream)
    torch.autograd.backward(expected, [gradient.double() for gradient in upstream])
    for name, got, wanted in zip(inputs, ours, exact, strict=True):
        if _is_floating(got):
            assert_near(gradient_of(got), gradient_of(wanted), dtype, f"gradient of {name}")


def gradient_of(tensor):
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def _is_floating(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _leaf(value, dtype=None):
    return value.detach().to(dtype or value.dtype).requires_grad_() if _is_floating(value) else value


def _tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)
