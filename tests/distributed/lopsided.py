from datasets import Dataset

from scl_hf.lm.task import CausalLMTask


class Lopsided(CausalLMTask):
    """Hands over rows with 64, 320, no and 5 labels as they are. Preparation would drop the third."""

    def load_data(self, options, processor, args):
        ids = [2 + index % 200 for index in range(330)]
        rows = Dataset.from_list(
            [{"input_ids": ids, "labels": [-100] * (330 - n) + ids[330 - n :]} for n in (64, 320, 0, 5)]
        )
        return rows, rows

    def prepare(self, dataset, processor, args, split):
        return dataset
