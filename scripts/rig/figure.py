"""A measured figure beside its target, and the list of cases that give them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .rig import Rig


@dataclass
class Figure:
    """With neither bound, it is there to explain the others."""

    label: str
    value: float
    # A format, such as "{:.1%}".
    form: str
    least: float | None = None
    most: float | None = None

    @property
    def missed(self) -> bool:
        too_low = self.least is not None and self.value < self.least
        return too_low or (self.most is not None and self.value > self.most)

    def __str__(self) -> str:
        bounds = (("at least", self.least), ("at most", self.most))
        target = ", ".join(
            f"{word} {self.form.format(at)}" for word, at in bounds if at is not None
        )
        verdict = "MISS" if self.missed else "ok" if target else ""
        return (
            f"  {verdict:4} {self.label:54} {self.form.format(self.value):>14}  {target}".rstrip()
        )


SHARE, RATIO, SECONDS, COUNT = "{:.1%}", "{:.3f}", "{:.2f} s", "{:,.0f}"

Figures = Iterator[Figure]
Case = Callable[[Rig], Figures]
