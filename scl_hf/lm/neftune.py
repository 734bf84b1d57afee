"""NEFTune (Jain et al., 2023): uniform noise on the input embeddings, in training only."""

from torch import Tensor

from scl_hf.core import fold
from scl_hf.core.randomness import uniform
from scl_hf.lm.fast.packing import PackedBatch


def with_neftune_noise(embeddings: Tensor, batch: PackedBatch, keys: Tensor, alpha: float) -> Tensor:
    """Add noise of at most alpha / sqrt(L d) to `embeddings` [batch, length, d], where L is a document's own length.

    `keys` [batch] fix each sequence's noise, so it does not depend on the other sequences or on the padding.
    """
    (_, length, width), sizes = embeddings.shape, batch.offsets.diff()
    bounds = alpha * (width * sizes.repeat_interleave(sizes, output_size=len(batch.index))).rsqrt()
    token_keys = fold(fold(keys, -1)[batch.index // length], batch.index % length)  # hints fold in numbers from 1
    noise = (2 * uniform(token_keys, (width,)) - 1) * bounds[:, None]
    return embeddings + batch.unpack(noise.to(embeddings.device, embeddings.dtype))
