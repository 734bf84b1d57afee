"""A drafter's shape, and the stock DFlash config that describes its body."""

from collections.abc import Sequence
from typing import Any

from transformers import MuseGlimmerAssistantConfig, PreTrainedConfig

from scl_hf.training.config import SCLModelConfig

HEAD_DIM = 64


class DrafterConfig(SCLModelConfig):
    """
    Args:
        vocab_size, hidden_size: the backbone's.
        target_layer_ids: the backbone's layers whose outputs the drafter reads.
        block_size: the anchor, which is the last token chosen, and the slots that follow it.
        mask_token_id: the token whose embedding fills the slots.
        draft_vocab_size: how many tokens the drafter can propose without copying them.
        sliding_window: how far back the body attends. The head copies from the whole text.
        backbone_signature: a sample of the weights that the drafter was trained for.
    """

    model_type = "scl_drafter"

    vocab_size: int = 0
    hidden_size: int = 0
    target_layer_ids: Sequence[int] = ()
    block_size: int = 8
    mask_token_id: int = 0
    draft_vocab_size: int = 0
    sliding_window: int = 256
    backbone_signature: list[float] | None = None

    consistency_weight: float = 0.1
    noise_schedule: str = "cosine"
    denoising_steps: int = 3

    @classmethod
    def for_backbone(cls, backbone: PreTrainedConfig, **settings: Any) -> "DrafterConfig":
        text = backbone.get_text_config(decoder=True)
        layers = text.num_hidden_layers
        # Never the last layer: engines disagree on whether its output comes before or after the final norm.
        taps = sorted({max(0, min(layer, layers - 2)) for layer in (layers // 3, 2 * layers // 3, layers)})
        settings = {"mask_token_id": text.vocab_size - 1} | settings  # the first is often the stop token
        return cls(vocab_size=text.vocab_size, hidden_size=text.hidden_size, target_layer_ids=taps, **settings)

    @property
    def head_width(self) -> int:
        return min(self.hidden_size, max(256, self.hidden_size // 4))

    def body_config(self) -> MuseGlimmerAssistantConfig:
        heads = max(1, self.hidden_size // (2 * HEAD_DIM))
        return MuseGlimmerAssistantConfig(
            architectures=["MuseGlimmerAssistantModel"],
            vocab_size=self.vocab_size,  # vLLM would assume that of another model
            hidden_size=self.hidden_size,
            intermediate_size=max(1, self.hidden_size // 96) * 64,
            num_hidden_layers=1,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            head_dim=HEAD_DIM,
            rope_parameters={"rope_type": "default", "rope_theta": 10_000.0},
            layer_types=["sliding_attention"],
            sliding_window=self.sliding_window,
            block_size=self.block_size,
            mask_token_id=self.mask_token_id,
            target_layer_ids=list(self.target_layer_ids),
            bos_token_id=None,
            eos_token_id=None,
            pad_token_id=None,
        )
