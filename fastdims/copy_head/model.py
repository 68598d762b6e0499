"""The subclass of a transformers model that has a copy head."""

import inspect
import sys
from functools import cache
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fastdims.copy_head.head import IGNORED_LABEL, CopyHead

if TYPE_CHECKING:
    from transformers import PreTrainedModel as _Model
else:
    _Model = object


class CopyHeadMixin(_Model):
    """Goes before the model's own class, whose weights keep their names."""

    plain_class: Any
    """The model's own class."""
    accepts_loss_kwargs = True  # so `Trainer` passes `num_items_in_batch`

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.add_copy_head()

    def add_copy_head(self) -> None:
        weight = self._output_layer().weight
        self.copy_head = CopyHead(width=weight.shape[1], device=weight.device, dtype=weight.dtype)
        self.copy_head.train(self.training)
        self.config.copy_head = {"label_smoothing": 0.0} | getattr(self.config, "copy_head", {})

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own `generate`, whose steps would otherwise see only the encoder's states."""
        if kwargs.get("source_ids") is None:
            given = *args[:1], kwargs.get("inputs"), kwargs.get("input_ids")
            kwargs["source_ids"] = next((ids for ids in given if ids is not None), None)
        return self.plain_class.generate(self, *args, **kwargs)

    def _forward(
        self,
        *,
        labels: Tensor | None = None,
        source_ids: Tensor | None = None,
        skip_logits: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
        **inputs: Any,
    ) -> Any:
        source_ids = inputs.get("input_ids") if source_ids is None else source_ids
        if source_ids is None:
            raise ValueError(
                "a copy head needs the source's tokens: pass source_ids with encoder_outputs or inputs_embeds"
            )
        if labels is not None:
            inputs["use_cache"] = False
            if inputs.get("decoder_input_ids") is None and inputs.get("decoder_inputs_embeds") is None:
                inputs["decoder_input_ids"] = self.prepare_decoder_input_ids_from_labels(labels)
        if skip_logits is None:
            skip_logits = self.training and labels is not None

        outputs = self.plain_class.forward(self._without_output_layer(), **inputs, return_dict=True)
        hidden, encoder_states = outputs.logits, outputs.encoder_last_hidden_state
        pointer = self.copy_head(hidden, encoder_states, source_ids, inputs.get("attention_mask"))
        layer, bias = self._output_layer(), getattr(self, "final_logits_bias", None)

        loss = logits = None
        if labels is not None:
            if num_items_in_batch is None:
                num_items_in_batch = (labels != IGNORED_LABEL).sum().clamp(min=1)
            total = pointer.loss(
                hidden,
                weight=layer.weight,
                bias=None if bias is None else bias[0],
                labels=labels,
                label_smoothing=self.config.copy_head["label_smoothing"],
            )
            loss = total / num_items_in_batch
        if not skip_logits:
            hidden = hidden.to(layer.weight.dtype)
            logits = pointer.mix(layer(hidden) if bias is None else layer(hidden) + bias)

        outputs = type(outputs)(**{**outputs, "loss": loss, "logits": logits})
        return_dict = self.config.return_dict if return_dict is None else return_dict
        return outputs if return_dict else outputs.to_tuple()

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        """Some classes, such as M2M100's, shift their labels only inside `forward`."""
        if hasattr(self.plain_class, "prepare_decoder_input_ids_from_labels"):
            return self.plain_class.prepare_decoder_input_ids_from_labels(self, labels)
        shift = sys.modules[self.plain_class.__module__].shift_tokens_right
        return shift(labels, self.config.pad_token_id, self.config.decoder_start_token_id)

    def _output_layer(self) -> nn.Linear:
        layer = self._modules.get("lm_head")
        # The fused loss reads the weight, and would miss what an adapter or a quantized layer does with it.
        if type(layer) is not nn.Linear or layer.bias is not None:
            raise ValueError("a copy head needs the model's lm_head to be a plain nn.Linear with no bias")
        return layer

    def _without_output_layer(self) -> Any:
        """A view of the model whose "logits" are what its output layer would get, after any scaling.

        Unlike a hook, it changes nothing that another thread could see.
        """
        view = object.__new__(self.plain_class)
        vars(view).update(vars(self), _modules=self._modules | {"lm_head": nn.Identity()})
        if (bias := self._buffers.get("final_logits_bias")) is not None:
            view._buffers = self._buffers | {"final_logits_bias": bias.new_zeros(())}
        return view

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, CopyHead):
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that was made at run time by its name."""
        return _empty_model, (self.plain_class,), self.__getstate__()


@cache
def class_with_copy_head(plain_class: Any) -> Any:
    """The subclass of a model's class. `Trainer` and `generate` read the signature of its `forward`."""
    signature = inspect.signature(plain_class.forward)
    named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    positional_names = [parameter.name for parameter in named[1:]]

    def forward(self: CopyHeadMixin, *args: Any, **kwargs: Any) -> Any:
        return self._forward(**dict(zip(positional_names, args, strict=False)), **kwargs)

    added = [
        inspect.Parameter("source_ids", inspect.Parameter.KEYWORD_ONLY, default=None),
        inspect.Parameter("skip_logits", inspect.Parameter.KEYWORD_ONLY, default=None),
        inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD),
    ]
    vars(forward)["__signature__"] = signature.replace(parameters=named + added)
    # transformers reads a class's module to learn what the model supports.
    members = {"forward": forward, "plain_class": plain_class, "__module__": plain_class.__module__}
    return type(f"{plain_class.__name__}WithCopyHead", (CopyHeadMixin, plain_class), members)


def _empty_model(plain_class: Any) -> Any:
    return object.__new__(class_with_copy_head(plain_class))
