"""Time-consistent self-supervision (Zhou, Wang and Bilmes, 2020): semi-supervised training of image classifiers."""

from transformers import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

from scl_hf.tasks.tcssl.networks import ConvNetConfig, ConvNetForImageClassification
from scl_hf.training.registry import register_task

__all__ = ["ConvNetConfig", "ConvNetForImageClassification"]

register_task("tcssl", "scl_hf.tasks.tcssl.task:TCSSLTask", MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING)
