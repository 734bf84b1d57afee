"""Time-consistent self-supervision (Zhou, Wang and Bilmes, 2020): semi-supervised training of image classifiers."""

from scl_hf.tcssl.networks import ConvNetConfig, ConvNetForImageClassification

__all__ = ["ConvNetConfig", "ConvNetForImageClassification"]
