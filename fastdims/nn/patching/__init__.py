"""`patch` makes other repositories' models and trainers faster, without importing those repositories."""

from dataclasses import dataclass, field

from fastdims.nn.patching import opennmt, opennmt_loss, pointer_summarizer
from fastdims.nn.patching.fast_form import Mismatch
from fastdims.nn.patching.matching import class_names, named_modules, swap_modules
from fastdims.nn.patching.packed_lstm import PackedLSTM
from fastdims.nn.patching.pointer_summarizer_train import Train, swap_trainer

__all__ = ["PatchReport", "patch"]

_FORMS = (*opennmt.FORMS, *opennmt_loss.FORMS, PackedLSTM, *pointer_summarizer.FORMS)
_OTHER_ROUTES = (
    "For a transformers encoder-decoder, use fastdims.with_copy_head (docs/copy-head.md). "
    "For a model of your own, call fastdims.ops.pointer_generator_loss and the other ops (docs/ops.md)."
)


@dataclass
class PatchReport:
    """What `patch` did. Printed, it has a line for each module or trainer that it knows by name.

    Attributes:
        swapped: From the path of each that was swapped to what it was taken for.
        left: From the path of each that was not to the reason.

    Example:
        >>> assert "train_loss" in fastdims.patch(trainer).swapped
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"swapped {path}: {text}" for path, text in self.swapped.items()]
        lines += [f"left {path}: {text}" for path, text in self.left.items()]
        if not lines:
            return f"found no module that fastdims knows\n{_OTHER_ROUTES}"
        # Other libraries also call their classes Encoder, Decoder and Attention.
        if not self.swapped and "it is already patched" not in self.left.values():
            lines.append(_OTHER_ROUTES)
        return "\n".join(lines)


def patch(model: object) -> PatchReport:
    """Gives a trainer or a model of OpenNMT-py or pointer_summarizer the fused ops, in place.

    Each keeps its identity, parameters, hooks and state-dict keys: only its class changes, to a subclass.
    It is swapped only if a copy of it gives the same results and gradients both ways on a trial input.

    Args:
        model: OpenNMT-py's `Trainer` or pointer_summarizer's `Train`, which gain the most. Or a module, or
            an object with modules as attributes.

    Returns:
        What was swapped, and what was left and why.

    Example:
        >>> print(fastdims.patch(trainer))
        swapped train_loss: OpenNMT-py 3 LossCompute; it takes the fused loss
    """
    modules = named_modules(model)
    is_trainer = Train.replaces in class_names(model) and hasattr(model, "train_one_batch")
    if not modules and not is_trainer:
        raise TypeError(
            f"model must be a torch.nn.Module, a trainer or a holder of modules, not {type(model).__name__}"
        )
    swapped, left = swap_modules(modules, _FORMS)
    if is_trainer:
        try:
            swap_trainer(model)
            swapped[Train.replaces] = Train.description
        except Mismatch as reason:
            left[Train.replaces] = str(reason)
    return PatchReport(swapped=swapped, left=left)
