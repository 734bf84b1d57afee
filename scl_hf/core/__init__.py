"""Supervised consistency learning in plain PyTorch: noise, the objective and multistep prediction."""

from scl_hf.core.noise import CategoricalNoise, GaussianNoise, GuessNoise, Hint, Noise, T
from scl_hf.core.objective import Objective, Terms
from scl_hf.core.prediction import ALL_TIMES, check_denoising_steps, denoising_times, multistep
from scl_hf.core.randomness import fold, fresh_keys
from scl_hf.core.time_embedding import time_embedding

__all__ = [
    "ALL_TIMES",
    "CategoricalNoise",
    "GaussianNoise",
    "GuessNoise",
    "Hint",
    "Noise",
    "Objective",
    "T",
    "Terms",
    "check_denoising_steps",
    "denoising_times",
    "fold",
    "fresh_keys",
    "multistep",
    "time_embedding",
]
