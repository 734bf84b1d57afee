"""From examples to a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from scl_hf.lm.data.examples import IGNORE

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Collator:
    """Pads on the right. Padding is known by position, so an EOS keeps its label even if it is the pad token.

    >>> Collator(0)([{"input_ids": [5, 6, 0], "labels": [-100, 6, 0]}, {"input_ids": [7, 0], "labels": [-100, 0]}])
    {'input_ids': tensor([[5, 6, 0], [7, 0, 0]]),
     'attention_mask': tensor([[1, 1, 1], [1, 1, 0]]),
     'labels': tensor([[-100, 6, 0], [-100, 0, -100]])}
    """

    pad_token_id: int

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> "dict[str, Tensor]":
        import torch

        def padded(name: str, value: int) -> "Tensor":
            rows = [torch.as_tensor(example[name], dtype=torch.long) for example in examples]
            return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

        input_ids = padded("input_ids", self.pad_token_id)
        lengths = torch.tensor([len(example["input_ids"]) for example in examples])
        mask = (torch.arange(input_ids.shape[1]) < lengths[:, None]).long()
        batch = {"input_ids": input_ids, "attention_mask": mask, "labels": padded("labels", IGNORE)}
        if "position_ids" in examples[0]:
            batch["position_ids"] = padded("position_ids", 0)
        return batch
