"""Reading a weight that DeepSpeed ZeRO-3 may have spread over the ranks."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor


def gathered(weight: Tensor) -> AbstractContextManager[object]:
    """Make `weight` whole for the length of a `with` block, outside `forward`. Every rank must enter it."""
    if not hasattr(weight, "ds_id"):
        return nullcontext()
    import deepspeed

    context: AbstractContextManager[object] = deepspeed.zero.GatheredParameters([weight])
    return context
