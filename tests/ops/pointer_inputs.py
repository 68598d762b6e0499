import torch


def pointer_inputs(device, dtype=torch.float32, rows=2, steps=3, width=24, vocabulary=150, length=7):
    """The loss's arguments. The source repeats words, has source-only ones, and masks some in one row."""
    source = torch.randint(vocabulary, (rows, length))
    source[:, -1] = vocabulary
    source[:, length // 2] = source[:, 0]
    scores = torch.randn(rows, steps, length)
    scores[-1, :, 1 : length // 2] = -torch.inf
    copied = source[:, [0, -1]].repeat(1, steps)[:, :steps]
    floating = {
        "hidden": torch.randn(rows, steps, width),
        "weight": torch.randn(vocabulary, width) * 2 / width**0.5,
        "bias": torch.randn(vocabulary),
        "gate_logit": torch.randn(rows, steps),
        "attention": scores.softmax(2),
    }
    target = copied.where(torch.rand(rows, steps) < 0.5, torch.randint(vocabulary, (rows, steps)))
    integer = {"source_ids": source.to(device), "target": target.to(device)}
    return {name: tensor.to(device, dtype) for name, tensor in floating.items()} | integer


def scattered(tensor):
    """The same values, not contiguous in any dimension."""
    holder = tensor.new_zeros(*[2 * size + 1 for size in reversed(tensor.shape)])
    view = holder[(slice(1, None, 2),) * tensor.dim()].permute(*reversed(range(tensor.dim())))
    return view.copy_(tensor)


def in_float64(inputs):
    return [
        value.double() if value is not None and value.is_floating_point() else value
        for value in inputs.values()
    ]
