"""Makes Triton's interpreter a faithful stand-in for a GPU. Uses private APIs of triton 3.6 to 3.9."""

from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def install():
    _allow_run_time_loop_bounds()
    _keep_comparisons_boolean()
    _multiply_alike_on_every_cpu()
    _compute_bfloat16_as_numbers()
    _drop_nan_as_a_gpu_does()
    _emulate_inline_assembly()
    _refuse_access_outside_tensors()


def _wrap(owner, name):
    """Replace `owner.name` by a function that gets the original as its first argument."""
    original = getattr(owner, name)
    return lambda wrapper: setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _allow_run_time_loop_bounds():
    @_wrap(interpreter, "_patch_lang_tensor")
    def _(original, tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _keep_comparisons_boolean():
    """A comparison gets the type of its operands, which makes a mask of integers once it is broadcast."""

    @_wrap(InterpreterBuilder, "binary_op")
    def _(original, builder, left, right, operation):
        result = original(builder, left, right, operation)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _multiply_alike_on_every_cpu():
    """numpy's fp32 products sum in an order that depends on the CPU, and so would the tests' results."""

    @_wrap(InterpreterBuilder, "create_dot")
    def _(original, builder, left, right, total, *_):
        exact = left.data.astype(np.float64) @ right.data.astype(np.float64) + total.data
        return TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)


def _compute_bfloat16_as_numbers():
    """The interpreter keeps bf16 as its 16 bits, and would do integer arithmetic on them."""

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle(np.left_shift(handle.data, 16, dtype=np.uint32).view(np.float32), tl.float32)

    def narrow(handle):
        rounded = torch.tensor(handle.data.astype(np.float32)).to(torch.bfloat16)
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    @_wrap(InterpreterBuilder, "create_dot")
    def _(original, builder, left, right, *rest):
        return original(builder, widen(left), widen(right), *rest)

    @_wrap(InterpreterBuilder, "binary_op")
    def _(original, builder, left, right, operation):
        result = original(builder, widen(left), widen(right), operation)
        return narrow(result) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    @_wrap(InterpreterBuilder, "cast_impl")
    def _(original, builder, value, to):
        return narrow(widen(value)) if to.scalar == tl.bfloat16 else original(builder, widen(value), to)


def _drop_nan_as_a_gpu_does():
    """`tl.minimum` and `tl.maximum` return the other operand, unless they are told to propagate a NaN."""
    InterpreterBuilder.create_minnumf = lambda builder, left, right: builder.binary_op(left, right, np.fmin)
    InterpreterBuilder.create_maxnumf = lambda builder, left, right: builder.binary_op(left, right, np.fmax)


def approximate_tanh(values):
    """tanh with the largest relative error that PTX allows `tanh.approx.f32`, 2^-11.

    The error swings with the argument, as that of a table does, and the result stays within [-1, 1]. It is
    exactly 1 in size where float32's own tanh is.
    """
    assert values.dtype == np.float32
    exact = np.tanh(values)
    error = np.where(np.abs(exact) < 1, 2.0**-11 * np.cos(64 * values), 0)
    return np.clip(exact * (1 + error), -1, 1).astype(np.float32)


def _emulate_inline_assembly():
    instructions = {"tanh.approx.f32 $0, $1;": approximate_tanh, "mov.b32 $0, $1;": np.copy}

    def create_inline_asm(builder, assembly, constraints, arguments, *_):
        [argument] = arguments
        result = TensorHandle(instructions[assembly](argument.data), argument.dtype.scalar)
        return SimpleNamespace(get_result=lambda index: result)

    InterpreterBuilder.create_inline_asm = create_inline_asm


def _refuse_access_outside_tensors():
    extents = []

    @_wrap(GridExecutor, "__call__")
    def _(original, executor, *args, **kwargs):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.numel()]
        extents[:] = [(t.data_ptr(), t[(-1,) * t.dim()].data_ptr()) for t in tensors]
        # A GPU computes infinities and NaNs in masked lanes without complaint.
        with np.errstate(all="ignore"):
            return original(executor, *args, **kwargs)

    def check(pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if used.size:
            low, high = used.min(), used.max()
            if not any(first <= low and high <= last for first, last in extents):
                raise IndexError("a kernel reached outside the tensors that it was given")

    @_wrap(InterpreterBuilder, "create_masked_load")
    def _(original, builder, pointers, mask, *rest):
        check(pointers, mask)
        return original(builder, pointers, mask, *rest)

    @_wrap(InterpreterBuilder, "create_masked_store")
    def _(original, builder, pointers, value, mask, *rest):
        check(pointers, mask)
        return original(builder, pointers, value, mask, *rest)

    @_wrap(InterpreterBuilder, "create_atomic_rmw")
    def _(original, builder, operation, pointers, value, mask, *rest):
        check(pointers, mask)
        return original(builder, operation, pointers, value, mask, *rest)
