"""Semantic segmentation (section 5.1 of the paper). Using it needs the vision extra; importing it does not."""

from scl_hf.segmentation.config import SegmentationConfig
from scl_hf.segmentation.model import SCLForSemanticSegmentation

__all__ = ["SCLForSemanticSegmentation", "SegmentationConfig"]
