"""A classifier's head, which is its last linear layer, and the features that the backbone hands to it."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm.auto import tqdm

from scl_hf.data.cache import kept
from scl_hf.data.hashing import hash_bytes, hash_values
from scl_hf.errors import InputError
from scl_hf.tasks.tcssl.examples import Examples
from scl_hf.tasks.tcssl.pixels import Scale, image_hashes

SHARD_IMAGES = 512  # an interruption loses at most so many
BATCH_PIXELS = {"cpu": 2**18}  # a batch that stays in the processor's cache is the fastest
DEVICE_BATCH_PIXELS = 2**22
_FILE = "features.safetensors"


class Backbone:
    """All of `classifier` that comes before its head, in evaluation mode."""

    def __init__(self, classifier: Any, processor: Any, args: Any) -> None:
        self.classifier, self.scale, self.args = classifier, Scale(processor), args
        self.head_name = self._find_head()
        self.head: nn.Linear = classifier.get_submodule(self.head_name)

    def _find_head(self) -> str:
        """The layer whose output is the logits. Its name differs from one architecture to the next."""
        outputs: dict[nn.Module, Tensor] = {}
        layers = {name: layer for name, layer in self.classifier.named_modules() if isinstance(layer, nn.Linear)}
        with ExitStack() as hooks:
            for layer in layers.values():
                hooks.enter_context(layer.register_forward_hook(lambda layer, _, out: outputs.update({layer: out})))
            logits = self._logits(torch.full((1, *self.scale.shape), 128))
        for name, layer in reversed(layers.items()):
            if layer in outputs and layer.bias is not None and torch.equal(outputs[layer].to(logits), logits):
                return name
        raise InputError(
            f"{type(self.classifier).__name__} does not end in one linear layer with a bias. Choose another model, or "
            "train it whole, without linear_probe, freeze_backbone, use_peft and head_learning_rate."
        )

    @torch.no_grad()
    def _logits(self, pixels: Tensor) -> Tensor:
        model, training = self.classifier, self.classifier.training
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bool(self.args.bf16)):
            logits: Tensor = model.eval()(
                pixel_values=self.scale.for_model(pixels).to(model.device, model.dtype)
            ).logits
        model.train(training)
        return logits

    def hash(self) -> str:
        """Of all that the features depend on, besides the image. The head and its classes are no part of it."""
        state = self.classifier.state_dict()
        weights = (state[name] for name in sorted(state) if not name.startswith(f"{self.head_name}."))
        content = hash_bytes(weight.cpu().flatten().view(torch.uint8).numpy() for weight in weights)
        config = self.classifier.config.to_dict()
        settings = {key: value for key, value in sorted(config.items()) if not _is_incidental(key)}
        return hash_values(content, settings, self.scale.shape, self.scale.mean_and_deviation())

    def features(self, images: Sequence[np.ndarray]) -> Tensor:
        """[images, width], on the CPU. Each image's are kept on disk, whatever its file, label or split."""
        with self.args.main_process_first():
            folder = kept(f"features-{hash_values(self.hash(), bool(self.args.bf16))}", lambda draft: None)
            hashes = image_hashes(images).tolist()
            missing, found = dict(zip(hashes, images, strict=True)), dict[int, Tensor]()

            def take(shard: dict[str, Tensor]) -> None:
                for key, row in zip(shard["hashes"].tolist(), shard["features"], strict=True):
                    if missing.pop(key, None) is not None:
                        found[key] = row

            for path in sorted(folder.glob(f"*/{_FILE}")):
                with safe_open(path, "pt") as file:
                    wanted = not missing.keys().isdisjoint(file.get_tensor("hashes").tolist())
                if wanted:
                    take(load_file(path))
            keys = list(missing)
            with tqdm(
                desc="Features", total=len(keys), unit="image", disable=self.args.disable_tqdm or not keys
            ) as bar:
                for start in range(0, len(keys), SHARD_IMAGES):
                    part = keys[start : start + SHARD_IMAGES]
                    shard = {"hashes": torch.tensor(part), "features": self._compute([missing[x] for x in part], bar)}
                    kept(f"{folder.name}/{hash_values(part)}", lambda draft: save_file(shard, draft / _FILE))  # noqa: B023
                    take(shard)
        return torch.stack([found[key] for key in hashes])

    def labelled(self, examples: Examples) -> tuple[Tensor, Tensor]:
        """The features and the labels of the examples that have one."""
        return self.features(examples.images(examples.labelled)), torch.tensor(examples.labels[: examples.labelled])

    def _compute(self, images: list[np.ndarray], bar: Any) -> Tensor:
        pixels = BATCH_PIXELS.get(self.classifier.device.type, DEVICE_BATCH_PIXELS)
        size, parts = max(1, pixels // self.scale.shape[1:].numel()), []
        with self.head.register_forward_pre_hook(lambda _, inputs: parts.append(inputs[0].float().cpu())):
            for start in range(0, len(images), size):
                bar.update(len(self._logits(torch.from_numpy(np.stack(images[start : start + size])))))
        return torch.cat(parts)


def _is_incidental(key: str) -> bool:
    """Whether training, saving or loading sets this key of a config."""
    others = ("architectures", "dtype", "num_classes", "problem_type", "transformers_version", "use_cache")
    return key.startswith("_") or "label" in key or key in others
