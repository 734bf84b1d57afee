"""The language-model task."""

from scl_hf.lm.config import SCLConfig
from scl_hf.lm.model import SCLForCausalLM
from scl_hf.training.registry import register_task

__all__ = ["SCLConfig", "SCLForCausalLM"]

register_task("causal_lm", "scl_hf.lm.task:CausalLMTask", default=True)
register_task("drafter", "scl_hf.lm.drafting.task:DrafterTask")
