"""Counts of the rows that were read, and of each thing that happened to some of them."""

from dataclasses import dataclass, field

from recipes.common.printing import printable


@dataclass
class Tally:
    num_rows: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    first_places: dict[str, str] = field(default_factory=dict)

    def add(self, event: str, place: str) -> None:
        self.counts[event] = self.counts.get(event, 0) + 1
        self.first_places.setdefault(event, place)

    def lines(self) -> list[str]:
        return [printable(f"{count:,} {event} ({self.first_places[event]})") for event, count in self.counts.items()]
