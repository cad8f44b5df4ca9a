"""Splits a transformers model between its embeddings and its last layer's output.

Embeddings, positions, masks and heads still see the whole input, so they need no change.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from transformers import PreTrainedModel

from ..._errors import InvalidInputError
from .split import Arguments, Forward, Split, keep_in_step, wrap_forward
from .transformers_attention import NAME, Settings

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# In these, nothing but attention mixes tokens, or counts them. A convolution or a recurrence would
# be wrong on a part of the sequence with nothing to show it, so only tested models are split.
_ENCODERS = ("bert", "distilbert", "modernbert", "roberta", "xlm-roberta")
MODEL_TYPES = (
    *_ENCODERS,
    *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "granite", "llama"),
    *("mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe"),
)


def _find_layers(model: PreTrainedModel) -> torch.nn.ModuleList:
    config = model.config
    if config.model_type not in MODEL_TYPES:
        raise InvalidInputError(
            f"a model of type {config.model_type} cannot be split over a group. "
            f"These can: {', '.join(MODEL_TYPES)}"
        )
    for name in ("add_cross_attention", "chunk_size_feed_forward"):
        if getattr(config, name, False):
            raise InvalidInputError(f"a model with {name} cannot be split over a group")
    for module in model.base_model.modules():
        if (
            isinstance(module, torch.nn.ModuleList)
            and len(module) == config.num_hidden_layers
            and all(type(layer).__module__.startswith("transformers.models.") for layer in module)
        ):
            return module
    raise InvalidInputError(
        f"{type(model).__name__} does not have transformers' own {config.num_hidden_layers} layers"
    )


class _Pass:
    """Wraps the base model, and each of its layers."""

    def __init__(self, model: PreTrainedModel, group: "ProcessGroup", settings: Settings) -> None:
        self._config, self._group, self._settings = model.config, group, settings
        causal = any(getattr(module, "is_causal", False) for module in model.modules())
        self._layout = "zigzag" if causal else "contiguous"
        self._gathers_all = False
        self._model = model
        self._can_cache = model.config.model_type not in _ENCODERS or causal

    def _wants(self, given: Arguments, name: str) -> bool:
        return bool(getattr(self._config, name, False) if given[name] is None else given[name])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, given: Arguments) -> Split:
        if self._config._attn_implementation != NAME:
            raise InvalidInputError("the attention implementation has changed since parallelize")
        if given["use_cache"] or given["cache"] is not None or given["past_key_values"] is not None:
            raise InvalidInputError("a split model keeps no cache of keys. Pass use_cache=False")
        for name in ("output_attentions", "output_router_logits"):
            if self._wants(given, name):
                raise InvalidInputError(f"{name} is set, but a split model cannot give them")
        for adapter in getattr(self._model, "peft_config", {}).values():
            if getattr(adapter, "alora_invocation_tokens", None):
                raise InvalidInputError("an adapter with alora_invocation_tokens cannot be split")
        tokens = given["inputs_embeds"] if given["input_ids"] is None else given["input_ids"]
        if tokens is None or tokens.dim() < 2:
            raise InvalidInputError("a split model needs input_ids or inputs_embeds, as a batch")
        if self._can_cache and self._wants(given, "use_cache"):
            given["use_cache"] = False
            # Only without both a cache and a mask do position_ids mark packed sequences.
            if given["attention_mask"] is None and given["position_ids"] is not None:
                given["attention_mask"] = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        self._gathers_all = self._wants(given, "output_hidden_states")
        self._settings.split = Split(self._group, tokens.shape[1], self._layout)
        return self._settings.split

    def around_model(self, forward: Forward, given: Arguments) -> Any:
        split = self._begin(given)
        try:
            output = forward(*given.args, **given.kwargs)
        finally:
            self._settings.split = None
        if output[0].shape[1] != split.length:
            raise InvalidInputError("the model's last layer has changed since parallelize")
        return output

    def around_layer(self, first: bool, last: bool, forward: Forward, given: Arguments) -> Any:
        split = self._settings.split
        if split is None:
            raise InvalidInputError("a split model must be called as a whole")
        if first or self._gathers_all:
            given["hidden_states"] = split.take(given["hidden_states"], 1)
        if given["position_embeddings"] is not None:
            given["position_embeddings"] = tuple(
                split.take(x, 1) for x in given["position_embeddings"]
            )
        if given["position_ids"] is not None:
            given["position_ids"] = split.take(given["position_ids"], -1)
        output = forward(*given.args, **given.kwargs)
        if not (last or self._gathers_all):
            return output
        if isinstance(output, tuple):
            return (split.gather(output[0], 1), *output[1:])
        return split.gather(output, 1)


def parallelize(
    model: torch.nn.Module, group: "ProcessGroup | None", sage: bool, strategy: str
) -> None:
    layers = [] if group is None else _find_layers(model)
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and not part._can_set_attn_implementation():
            raise InvalidInputError(
                f"{type(part).__name__} does not call attention through AttentionInterface"
            )
    model.set_attn_implementation(NAME)
    settings = Settings(sage, strategy, group is not None)
    for module in model.modules():
        module._ringattn = settings
    if group is None:
        return
    one_pass = _Pass(model, group, settings)
    for index, layer in enumerate(layers):
        around = functools.partial(one_pass.around_layer, index == 0, index == len(layers) - 1)
        wrap_forward(layer, around)
    wrap_forward(model.base_model, one_pass.around_model)
    keep_in_step(model.base_model, group)
