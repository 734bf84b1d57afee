"""Semantic segmentation (section 5.1 of the paper). Using it needs the vision extra; importing it does not."""

from scl_hf.tasks.segmentation.config import SegmentationConfig
from scl_hf.tasks.segmentation.model import SCLForSemanticSegmentation
from scl_hf.training.registry import register_task

__all__ = ["SCLForSemanticSegmentation", "SegmentationConfig"]

register_task("segmentation", "scl_hf.tasks.segmentation.task:SegmentationTask")
