"""Using the Hub's GPU kernels where they can be had, and PyTorch's own layers where they cannot.

transformers fetches them when a model loads onto a GPU and whenever its mode changes there, and raises if that fails.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import PreTrainedModel
from transformers.utils import is_env_variable_true

from scl_hf.compat.modules import keeping_replaced_forwards

logger = logging.getLogger(__name__)


def enable_kernels(backbone: PreTrainedModel) -> None:
    """What `from_pretrained` does by default, for a model that was loaded with `use_kernels=False`."""
    if is_env_variable_true("USE_HUB_KERNELS", default="YES"):
        with _or_plain_layers(backbone):
            backbone.set_use_kernels(True, device_map=getattr(backbone, "hf_device_map", None))


def set_mode(backbone: PreTrainedModel, training: bool) -> None:
    """`backbone.train(training)`, which picks the kernels for that mode. Those for inference may have no gradient."""
    if backbone.use_kernels:
        with keeping_replaced_forwards(), _or_plain_layers(backbone):
            backbone.train(training)
    else:
        backbone.train(training)


@contextmanager
def _or_plain_layers(backbone: PreTrainedModel) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from the network, the cache, or the import of a kernel's own code
        backbone.reset_kernels()  # so that no later change of mode asks again
        logger.warning("Going on without the Hub's kernels: %s", str(error).strip().partition("\n")[0])
