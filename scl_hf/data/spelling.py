"""Names and numbers as people type them into cells."""

import re
import unicodedata
from collections.abc import Iterable

from scl_hf.errors import InputError

# How R, Python, SQL and spreadsheets write a missing value. In lower case, `none` is often a real name.
MISSING = re.compile(r"NA|<NA>|None|NULL|null|NaN|nan|[nN]/[aA]|\\N|#N/A|#[A-Z/0]+[!?]|-+")
_SIGNS = str.maketrans("\u2212\u2013", "--")


def clean_name(value: object) -> str:
    """An accent is the same whether it is stored in its letter or after it."""
    return unicodedata.normalize("NFC", str(value).strip())


def clean_number(text: str) -> str:
    """With ASCII's signs, digits and marks."""
    return text.strip() if text.isascii() else re.sub("[\uff01-\uff5e]", _narrow, text).translate(_SIGNS).strip()


def _narrow(wide: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", wide[0])


def plain_integer(text: str) -> str:
    """A column of floats makes 7.0 or 7.00E+00 of 7. Other text stays as it is."""
    number = clean_number(text)
    if re.fullmatch(r"-?\d(\.\d+)?[eE]\+\d\d", number) and float(number).is_integer():
        return str(int(float(number)))
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)([.,]00?)?", number)) else text


def check_spellings(names: Iterable[str], kind: str, *, cased_letters: bool = True) -> None:
    """Refuse names that differ only in case, width, spacing or a full stop: they may be one, or two.

    With `cased_letters`, the single letters `a` and `A` are two names.
    """
    seen: dict[str, str] = {}
    for name in (name for name in names if not (cased_letters and len(name) == 1 and name.isalpha())):
        words = unicodedata.normalize("NFKC", name).casefold().rstrip(".").split()
        if (other := seen.setdefault(plain_integer(" ".join(words)), name)) != name:
            raise InputError(f"{kind} {other!r} and {name!r} look like one. Spell it in one way, or rename one.")
