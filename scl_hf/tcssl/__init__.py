"""Time-consistent self-supervision (Zhou, Wang and Bilmes, 2020): semi-supervised training of image classifiers."""

from scl_hf.tcssl.wide_resnet import WideResNetConfig, WideResNetForImageClassification

__all__ = ["WideResNetConfig", "WideResNetForImageClassification"]
