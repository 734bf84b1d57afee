from dataclasses import replace

from datasets import Dataset

from scl_hf.lm.task import CausalLMTask


class Lopsided(CausalLMTask):
    """Hands over rows with 64, 320, no and 5 labels as they are. Preparation would drop the third."""

    def build(self, options, args):
        ids = [2 + index % 200 for index in range(330)]
        rows = Dataset.from_list(
            [{"input_ids": ids, "labels": [-100] * (330 - n) + ids[330 - n :]} for n in (64, 320, 0, 5)]
        )
        return replace(super().build(options, args), train_dataset=rows, eval_dataset=rows)

    def prepare(self, dataset, model, processor, args, split):
        return super().prepare(dataset, model, processor, args, split) if model is None else dataset
