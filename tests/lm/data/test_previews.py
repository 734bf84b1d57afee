import re

from scl_hf.lm.data import TextOptions, preview
from tests.lm.data.reading import chat


def test_a_dry_run_shows_the_shapes_the_learned_text_the_lengths_and_the_losses(tokenizer):
    rows = [chat("Q", "A")] * 4 + [{"instruction": "Q", "output": "x" * 99}, chat("Q", "")]
    text = preview(rows, [chat("Q", "A")], tokenizer, TextOptions(max_length=40), color=False)
    shortest, longest = (
        len(tokenizer.encode(f"### Instruction:\nQ\n\n### Response:\n{a}</s>")) for a in ("A", "x" * 99)
    )
    for expected in (
        "template: instruction\nstop tokens: </s>",
        "train: 6 examples (messages, Alpaca)",
        "eval: 1 examples (messages)",
        f"least {shortest}, median {shortest},",
        f"most {longest}\n",
        "1 cut at max_length (the train data, row 5)",
        "1 dropped as empty (the train data, row 6)",
        "  | ### Response:\n  | ⟦A</s>⟧",
        "row 5 (Alpaca, 40 tokens)",
    ):
        assert expected in text
    assert "\x1b" not in text


def test_no_control_character_from_the_data_reaches_the_terminal(tokenizer):
    rows = [{"prompt": "\x1b[2J\r", "completion": "\x9b31m\x07\u202e", "\x1b]0;title": 1}]
    text = preview(rows, None, tokenizer, TextOptions(), color=True)
    assert re.findall(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e].{0,3}", text) == ["\x1b[32", "\x1b[0m"]
    assert r"\x1b[2J\r" in text


def test_every_answer_of_a_long_chat_is_shown_and_each_token_decoded_three_times_at_most(tokenizer, monkeypatch):
    decoded, decode = [], type(tokenizer).decode

    def counting(self, ids, **options):
        decoded.append(len(ids))
        return decode(self, ids, **options)

    monkeypatch.setattr(type(tokenizer), "decode", counting)
    turns = [text for number in range(20) for text in ("Q", f"é{number}")]
    text = preview([chat(*turns)], None, tokenizer, TextOptions(), color=False)
    assert re.findall("⟦(.*)</s>⟧", text) == turns[1::2]
    assert sum(decoded) <= 3 * int(re.search(r"\(messages, (\d+) tokens", text)[1])
