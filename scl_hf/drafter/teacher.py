"""The frozen backbone's view of training examples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from scl_hf.drafter.backbone import embedder, input_device, run_tapped
from scl_hf.drafter.config import DrafterConfig
from scl_hf.drafter.loss import Lesson
from scl_hf.training.collation import content_key
from scl_hf.training.model import IGNORE

Example = dict[str, list[int]]
"""`input_ids`, and unshifted `labels` that are -100 outside the answers."""

TOP_TOKENS = 8
SHARPENING = 2.0  # greedy decoding accepts only the best token, and the runners-up keep a small drafter general
MAX_KEPT_BYTES = 2 * 2**30


class Teacher:
    """Runs the backbone over each example. Up to 2 GB of the results stay in main memory for later epochs."""

    def __init__(self, backbone: Any) -> None:
        self.backbone, self.embed, self.device = backbone.eval(), embedder(backbone), input_device(backbone)
        self.layers = DrafterConfig.for_backbone(backbone.config).target_layer_ids
        self.kept: dict[int, Lesson] = {}
        self.kept_bytes = 0

    def lesson(self, examples: Sequence[Example]) -> Lesson:
        parts = zip(*map(self.recall, examples), strict=True)
        return Lesson(*(pad_sequence([x.to(self.device) for x in part], batch_first=True) for part in parts))

    def recall(self, example: Example) -> Lesson:
        if (key := content_key(example)) in self.kept:
            return self.kept[key]
        lesson = self._read(example)
        self.kept_bytes += sum(part.nbytes for part in lesson)
        if self.kept_bytes <= MAX_KEPT_BYTES:
            self.kept[key] = Lesson(*(part.cpu() for part in lesson))
        return lesson

    @torch.no_grad()
    def _read(self, example: Example) -> Lesson:
        """One example a pass, so that its states do not depend on its batch, or on whether they were kept."""
        tokens, learned = torch.tensor(example["input_ids"]), torch.tensor(example["labels"]) != IGNORE
        learned[0] = False
        positions = learned.nonzero()[:, 0].to(self.device)
        tokens = tokens.to(self.device)
        with torch.autocast(self.device.type, enabled=False):  # in the type in which the backbone generates
            logits, states = run_tapped(
                self.backbone, self.layers, input_ids=tokens[None], use_cache=False, logits_to_keep=positions - 1
            )
        logits = logits[0] if logits.shape[1] == len(positions) else logits[0, positions - 1]  # some models keep all
        top, choices = (x.to(self.device) for x in logits.topk(min(TOP_TOKENS, logits.shape[-1])))
        chances = (SHARPENING * top.float()).softmax(-1)
        spread = [x.new_zeros(len(tokens), x.shape[1]).index_copy(0, positions, x) for x in (choices, chances)]
        return Lesson(tokens, learned, states[0].bfloat16(), *spread)
