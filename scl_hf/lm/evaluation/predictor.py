"""What `scl predict` does with a language model."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from scl_hf.data import Row
from scl_hf.data.outputs import Predictions
from scl_hf.lm.evaluation.answering import Answerer, Reply, read_examples
from scl_hf.lm.evaluation.options import AnswerOptions
from scl_hf.lm.inference import load_for_inference
from scl_hf.training.task import Predictor, Task

UNFINISHED = ".unfinished-answers"


class AnswerPredictor(Predictor):
    options: type = AnswerOptions

    def open_model(self, task: Task, name: str, settings: AnswerOptions) -> tuple[Any, Any]:
        return load_for_inference(name, settings.dtype)

    def predict_files(
        self, model: Any, processor: Any, inputs: Sequence[str], output_dir: Predictions, settings: AnswerOptions
    ) -> Iterator[str]:
        tokenizer, name = processor, processor.name_or_path
        paths = output_dir.paths(inputs, [".answers.jsonl"])
        files, texts = zip(*(read_examples(source, name, settings) for source in inputs), strict=True)
        examples = [row for rows in files for row in rows]
        answerer = Answerer(model, tokenizer, settings, examples, texts[0])
        prompts = [turns[-1] for turns in answerer.prompts]
        for prompt, row in zip(prompts, examples, strict=True):
            answerer.check_length(prompt, row)

        cache = answerer.cache(output_dir.folder / UNFINISHED)
        replies = iter(answerer.replies(prompts, cache))
        for (path,), rows in zip(paths, files, strict=True):
            answered = [(row, next(replies)) for row in rows]
            with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(_line(row, reply) for row, reply in answered)
            cut = sum(not reply.stopped for _, reply in answered)
            warning = f" {cut:,} of them did not end within {settings.new_tokens} tokens (--max_new_tokens)." * bool(
                cut
            )
            yield f"Saved {len(rows):,} answers in {path}.{warning}"
        cache.delete()


def _line(row: Row, reply: Reply) -> str:
    message = reply.message
    record = {"example": row.values, "answer": message["content"]}
    record |= {key: message[key] for key in ("reasoning_content", "tool_calls") if message.get(key)}
    record["finish_reason"] = "stop" if reply.stopped else "length"
    return json.dumps(record, ensure_ascii=False, default=str) + "\n"
