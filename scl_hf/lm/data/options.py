"""The recipe keys that say how rows become tokens."""

from dataclasses import dataclass

from scl_hf.data.options import option


@dataclass(kw_only=True)
class TextOptions:
    max_length: int | None = option(2048, "Tokens kept from the start of a row; null keeps them all.")
    packing: bool = option(False, "Fill training rows of max_length tokens with whole documents.")
    assistant_only_loss: bool | None = option(None, "false learns every token of a chat. Unset: the answers only.")
    completion_only_loss: bool | None = option(None, "false learns the prompt too. Unset: the completion only.")
    chat_template_path: str | None = option(
        None, "A Jinja file, a tokenizer to take the chat template from, or one of ours: instruction, plain."
    )
    eos_token: str | None = option(None, "The end token, if it is not the tokenizer's own.")
    dataset_text_field: str | None = option(None, "The column of plain text to train on. Unset: text.")
    dataset_num_proc: int | None = option(None, "Processes that prepare the rows.")
    dataset_columns: dict[str, str] | None = option(
        None, "Your names for the standard columns, such as {instruction: question, output: answer}."
    )
