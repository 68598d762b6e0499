"""A stand-in for CUDA graphs on the CPU.

Like a real graph, it replays the recorded ops on the very tensors and Python numbers that they had at
capture, and it refuses to record a read-back.
"""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
READS_BACK = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.is_nonzero,
    aten.lift_fresh,
    aten.equal,
)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.overloadpacket not in READS_BACK, f"{op} cannot be captured"
        values = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | (
            kwargs or {}
        )
        for argument in op._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                written = [t for t in tree_leaves(values.get(argument.name)) if t is not None]
                self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = op(*args, **(kwargs or {}))
        if not op.is_view and op.overloadpacket is not aten._unsafe_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def undo(self):
        """Capturing runs nothing."""
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.calls:
            for recorded, fresh in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(recorded, torch.Tensor):
                    recorded.copy_(fresh)


def stand_in_for_graphs(monkeypatch):
    """Returns the list to which each captured graph is added."""
    captured = []

    @contextmanager
    def capture(tape, *_, **__):
        with tape:
            yield
        tape.undo()
        captured.append(tape)

    stand_ins = {"CUDAGraph": Tape, "graph": capture, "stream": lambda _: nullcontext()}
    stand_ins |= {name: Mock() for name in ("Stream", "current_stream", "graph_pool_handle")}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return captured
