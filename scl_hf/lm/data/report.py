"""What became of the examples: their formats, their lengths, and which were cut or dropped."""

import json
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

CUT = "cut at max_length"
EMPTY = "dropped as empty"
NOTHING = "dropped with nothing to learn"
PROMPT_TOO_LONG = "dropped with nothing to learn within max_length"
BAD = "left out, because the data marks them as bad or not for training"
LOSSES = (CUT, EMPTY, NOTHING, PROMPT_TOO_LONG, BAD)

SKIPPED_TURNS = "with flagged answers, which are seen but not learned"
REJECTED = "with a rejected answer, which is left out"
SPLIT = "split into several sequences, because earlier turns have other tokens once they are history"
LONG_TEXT = "split into several sequences of max_length"
THINKING = "given the prompt for thinking, which is not the saved default, because they have reasoning"
REMARKS = (SKIPPED_TURNS, REJECTED, SPLIT, LONG_TEXT, THINKING)

_PLACES_KEPT = 3


def _by_source(places: list[str]) -> str:
    """Name each source once: "a.csv, rows 2, 7; b.csv, row 3"."""
    named = []
    for source, group in groupby((place.rpartition(", row ") for place in places), lambda parts: parts[0]):
        numbers = [number for _, _, number in group]
        named.append(f"{source}, {'rows' if len(numbers) > 1 else 'row'} {', '.join(numbers)}")
    return "; ".join(named)


@dataclass
class Report:
    # Of examples, sequences, tokens and learned tokens.
    totals: Counter[str] = field(default_factory=Counter)
    formats: Counter[str] = field(default_factory=Counter)
    unused_columns: Counter[str] = field(default_factory=Counter)
    # The special tokens in messages that are no control tokens.
    taught_tokens: Counter[str] = field(default_factory=Counter)
    # How many sequences had each length, before cutting.
    lengths: Counter[int] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)

    def note(self, event: str, place: str) -> None:
        self.events[event] += 1
        self._remember(event, [place])

    def _remember(self, event: str, places: list[str]) -> None:
        self.places[event] = (self.places.get(event, []) + places)[:_PLACES_KEPT]

    def add(self, other: Self) -> None:
        for name in ("totals", "formats", "unused_columns", "taught_tokens", "lengths", "events"):
            getattr(self, name).update(getattr(other, name))
        for event, places in other.places.items():
            self._remember(event, places)

    @property
    def has_losses(self) -> bool:
        return any(self.events[event] for event in LOSSES)

    def summary(self) -> str:
        totals = self.totals
        formats = ", ".join(self.formats)
        return (
            f"{totals['examples']:,} examples ({formats}), {totals['tokens']:,} tokens, {totals['learned']:,} learned"
        )

    def findings(self) -> list[str]:
        lines = []
        for event in (*LOSSES, *REMARKS):
            if count := self.events[event]:
                more = ", ..." if count > _PLACES_KEPT else ""
                lines.append(f"{count:,} {event} ({_by_source(self.places[event])}{more})")
        if self.unused_columns:
            lines.append(f"columns not used: {', '.join(map(repr, list(self.unused_columns)[:12]))}")
        return lines

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        saved = json.loads(text)
        places, lengths = saved.pop("places"), Counter({int(k): v for k, v in saved.pop("lengths").items()})
        return cls(places=places, lengths=lengths, **{name: Counter(counts) for name, counts in saved.items()})
