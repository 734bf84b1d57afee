"""The recipe keys that say how examples become tokens."""

from dataclasses import dataclass
from typing import Any

from scl_hf.data.options import option


@dataclass(kw_only=True)
class TextOptions:
    max_length: int | None = option(2048, "The most tokens in a sequence; null for no limit.")
    packing: bool = option(False, "Put several training sequences into each pack of max_length tokens.")
    packing_strategy: str = option("bfd", "bfd keeps sequences whole; wrapped cuts them to fill each pack.")
    assistant_only_loss: bool | None = option(None, "false learns every token of a chat. Unset: the answers only.")
    completion_only_loss: bool | None = option(None, "false learns the prompt too. Unset: the completion only.")
    chat_template: str | None = option(None, "A chat template, as Jinja text.")
    chat_template_path: str | None = option(
        None, "A Jinja file, a tokenizer to take the chat template from, or one of ours: instruction, plain."
    )
    chat_template_kwargs: dict[str, Any] | None = option(
        None, "Variables of the chat template, such as {enable_thinking: false}. They become its saved defaults."
    )
    eos_token: str | None = option(None, "The end token, if it is not the tokenizer's own.")
    dataset_text_field: str | None = option(None, "The column of plain text to train on. Unset: text.")
    dataset_num_proc: int | None = option(None, "Processes that prepare the examples.")
    dataset_columns: dict[str, str | None] | None = option(
        None, "Your names for the standard columns, such as {instruction: question, output: answer}."
    )
