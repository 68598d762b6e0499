"""pointer_summarizer's `Train`, whose `train_one_batch` computes the loss and takes the step."""

import inspect
import warnings
from copy import deepcopy
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from fastdims.nn.patching import pointer_summarizer
from fastdims.nn.patching.fast_form import Mismatch, with_form
from fastdims.nn.patching.matching import (
    all_close,
    named_modules,
    swap_modules,
    trial_conditions,
    with_random_weights,
)


class Train:
    """Their script makes its model only when training starts, so `setup_train` swaps the modules then."""

    replaces = "Train"
    description = "pointer_summarizer Train; it takes the fused loss, and patches the model that it makes"
    model: Any
    optimizer: torch.optim.Optimizer

    def setup_train(self, *args: Any, **kwargs: Any) -> Any:
        result = super().setup_train(*args, **kwargs)  # type: ignore[misc]
        for path, reason in _swap_model(self.model).items():
            warnings.warn(f"fastdims left model.{path}: {reason}", stacklevel=2)
        return result

    def train_one_batch(self, batch: Any) -> float:
        original, model = super().train_one_batch, self.model  # type: ignore[misc]
        if not isinstance(model.decoder, pointer_summarizer.Decoder):
            return original(batch)
        script = SimpleNamespace(**original.__globals__)
        config = script.config
        source, source_mask, source_lengths, source_ids, _, context, coverage = script.get_input_from_batch(
            batch, script.use_cuda
        )
        words, mask, longest, lengths, target = script.get_output_from_batch(batch, script.use_cuda)
        steps = min(longest, config.max_dec_steps)

        self.optimizer.zero_grad()
        outputs, keys, last_state = model.encoder(source, source_lengths)
        word_losses, coverage_losses = model.decoder.losses(
            dec_batch=words[:, :steps],
            s_t_1=model.reduce_state(last_state),
            encoder_outputs=outputs,
            encoder_feature=keys,
            enc_padding_mask=source_mask,
            c_t_1=context,
            enc_batch_extend_vocab=source_ids,
            coverage=coverage,
            target_batch=target[:, :steps],
            dec_padding_mask=mask[:, :steps],
            eps=config.eps,
        )
        loss = ((word_losses + config.cov_loss_wt * coverage_losses).sum(1) / lengths).mean()
        loss.backward()
        self.norm = clip_grad_norm_(model.encoder.parameters(), config.max_grad_norm)
        for part in (model.decoder, model.reduce_state):
            clip_grad_norm_(part.parameters(), config.max_grad_norm)
        self.optimizer.step()
        return loss.item()


def swap_trainer(trainer: Any) -> None:
    """Swaps its class if a trial step gives the same loss and weights both ways, or raises `Mismatch`."""
    if isinstance(trainer, Train):
        raise Mismatch("it is already patched")
    if "train_one_batch" in vars(trainer):
        raise Mismatch("something else has replaced its train_one_batch")
    if len(names := list(inspect.signature(trainer.train_one_batch).parameters)) != 1:
        raise Mismatch(f"its train_one_batch takes ({', '.join(names)}), as no known version does")

    fast_class = with_form(type(trainer), Train)
    with trial_conditions():
        script = trainer.train_one_batch.__globals__
        model = with_random_weights(script["Model"]())
        fast_model = deepcopy(model)
        if reason := _swap_model(fast_model).get("decoder"):
            raise Mismatch(f"its decoder cannot be swapped: {reason}")
        # So small a norm is sure to be clipped.
        with (
            mock.patch.dict(script, use_cuda=False),
            mock.patch.object(script["config"], "max_grad_norm", 1e-2),
        ):
            batch = _trial_batch(model.decoder.out2.out_features)
            expected = _trial_step(type(trainer), model, batch)
            actual = _trial_step(fast_class, fast_model, batch)
    if actual.keys() != expected.keys() or not all_close(
        [actual[name] for name in expected], [*expected.values()]
    ):
        raise Mismatch("on a trial batch, its step differs from that of the known version")
    trainer.__class__ = fast_class


def _swap_model(model: Any) -> dict[str, str]:
    """Returns why modules were left."""
    _, left = swap_modules(named_modules(model), pointer_summarizer.FORMS)
    return left


def _trial_batch(vocab_size: int) -> SimpleNamespace:
    """Its targets are a word to generate, one that may also be copied, and one that only the source has."""
    source_ids = torch.tensor([[4, vocab_size, 5, 4], [6, 7, 1, 1]])
    target = torch.tensor([[4, vocab_size, 8], [7, 3, 1]])
    source_mask, mask = source_ids != 1, target != 1
    fields = {
        "enc_batch": source_ids % vocab_size,
        "enc_batch_extend_vocab": source_ids,
        "enc_padding_mask": source_mask.float(),
        "enc_lens": source_mask.sum(1),
        "dec_batch": target.roll(1, 1) % vocab_size,
        "dec_padding_mask": mask.float(),
        "dec_lens": mask.sum(1),
        "target_batch": target,
    }
    return SimpleNamespace(**{name: field.numpy() for name, field in fields.items()}, max_art_oovs=1)


def _trial_step(kind: type, model: Any, batch: SimpleNamespace) -> dict[str, Tensor]:
    """The loss, the attributes that the step sets, and how far it moves each weight.

    The trainer has nothing but a model and an optimizer, so a fork that also logs or schedules here raises.
    """
    modules = named_modules(model).values()
    weights = list(dict.fromkeys(weight for module in modules for weight in module.parameters()))
    before = [weight.detach().clone() for weight in weights]
    trainer: Any = object.__new__(kind)
    # So large a rate keeps the moves clear of the weights' rounding.
    trainer.model, trainer.optimizer = model, torch.optim.SGD(weights, lr=1e6)
    results = {"returned": torch.as_tensor(trainer.train_one_batch(batch))}
    results |= {
        name: torch.as_tensor(v) for name, v in vars(trainer).items() if name not in ("model", "optimizer")
    }
    moves = (weight.detach() - start for weight, start in zip(weights, before, strict=True))
    return results | {f"move {index}": move for index, move in enumerate(moves)}
