"""Second views of a module that share its weights, for which PyTorch and transformers have no public way."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils.output_capturing import maybe_install_capturing_hooks

# What Trainer, accelerate and PEFT look for on the outermost model.
MODEL_ATTRIBUTES = (
    "_keys_to_ignore_on_save",
    "_no_split_modules",
    "_skip_keys_device_placement",
    "all_tied_weights_keys",
    "base_model_prefix",
    "hf_device_map",
    "hf_quantizer",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "is_quantized",
    "quantization_method",
    "supports_gradient_checkpointing",
)
_REPLACED: dict[nn.Module, Callable[..., Any]] = {}


def view(module: nn.Module, replacements: Mapping[str, nn.Module], kind: type[nn.Module] | None = None) -> Any:
    """`module` with other submodules under these dotted names, and of another class if `kind` is given.

    `module` stays as it is, so its owner and other threads can go on using it.
    """
    kind = kind or type(module)
    result = kind.__new__(kind)
    vars(result).update(vars(module), _modules=dict(module._modules))
    for bound_to_the_original in ("forward", "_compiled_call", "_compiled_call_impl"):
        vars(result).pop(bound_to_the_original, None)
    for name, replacement in replacements.items():
        first, _, rest = name.partition(".")
        child = result.get_submodule(first)
        if rest and isinstance(child, PreTrainedModel):
            maybe_install_capturing_hooks(child)  # or each view would install them again on the layers that it shares
        result.register_module(first, view(child, {rest: replacement}) if rest else replacement)
    return result


def share_contents(outer: PreTrainedModel, inner: PreTrainedModel) -> None:
    """Give `outer` the submodules and weights of `inner` under the same names, and what loading recorded on it."""
    outer._modules.update(inner._modules)
    for name in MODEL_ATTRIBUTES:
        vars(outer).pop(name, None)
    vars(outer).update(
        {name: vars(inner)[name] for name in ("_parameters", "_buffers", "_non_persistent_buffers_set")},
        **{name: getattr(inner, name) for name in MODEL_ATTRIBUTES if hasattr(inner, name)},
    )


def is_watched(module: nn.Module) -> bool:
    """Whether a call does more than its class's `forward`. Those hooks that collect hidden states do not count."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    foreign = any(getattr(hook, "__module__", None) != maybe_install_capturing_hooks.__module__ for hook in hooks)
    return foreign or "forward" in vars(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a call would only multiply by its weight. ZeRO-3, FSDP and offloading fetch the weight in that call."""
    watched = module._forward_pre_hooks or module._forward_hooks or module._backward_hooks or "forward" in vars(module)
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and not watched


@contextmanager
def replaced_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """A hook cannot skip a module's own work, and a new module would lose the hooks of ZeRO-3 and FSDP."""
    vars(module)["forward"] = _REPLACED[module] = forward
    try:
        yield
    finally:
        _REPLACED.pop(module, None)  # another thread may have come and gone meanwhile
        if vars(module).get("forward") is forward:
            vars(module).pop("forward", None)


@contextmanager
def keeping_replaced_forwards() -> Iterator[None]:
    """Choosing kernels also takes a replaced `forward` from each module for which there is no kernel."""
    yield
    for module, forward in list(_REPLACED.items()):
        vars(module).setdefault("forward", forward)
