"""Names and numbers as people type them into cells."""

import re
import unicodedata
from collections.abc import Iterable

from scl_hf.errors import InputError

_SIGNS = str.maketrans("\u2212\u2013", "--")


def clean_name(value: object) -> str:
    """An accent is the same whether it is stored in its letter or after it."""
    return unicodedata.normalize("NFC", str(value).strip())


def clean_number(text: str) -> str:
    """With ASCII's signs, digits and marks."""
    return text.strip() if text.isascii() else re.sub("[\uff01-\uff5e]", _narrow, text).translate(_SIGNS).strip()


def _narrow(wide: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", wide[0])


def without_zero_fraction(text: str) -> str:
    """A column of floats makes 7.0 of 7."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)


def check_spellings(names: Iterable[str], kind: str) -> None:
    """Refuse names that differ only in case, width, spacing or a full stop: they may be one, or two."""
    seen: dict[str, str] = {}
    for name in names:
        words = unicodedata.normalize("NFKC", name).casefold().rstrip(".").split()
        if (other := seen.setdefault(without_zero_fraction(" ".join(words)), name)) != name:
            raise InputError(f"{kind} {other!r} and {name!r} look like one. Spell it in one way, or rename one.")
