"""How the numbers in a program follow from a few sizes, found from its samples at several of them.

Each number is a multiple of a product of sizes. Samples may leave open which product, and so a number is known at
other sizes only where all the products that fit the samples agree.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

DEGREE = 3


@dataclass(frozen=True)
class Number:
    """One integer of a program, with its value in each sample."""

    samples: tuple[int, ...]


class Undetermined(Exception):
    """The samples don't tell what the program is at these sizes."""


class Laws:
    def __init__(self, samples: Sequence[Sequence[int]]) -> None:
        """Each sample has the same sizes in the same order."""
        self._sizes = list(zip(*samples, strict=True))
        self._constant = Number((1,) * len(samples))
        self._alike: dict[tuple[int, ...], list[int]] = {}
        for index, size in enumerate(self._sizes):
            self._alike.setdefault(_direction(size), []).append(index)
        self._zeros = self._alike.pop((0,) * len(samples), [])
        self._products: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        for degree in range(DEGREE + 1):
            for factors in itertools.combinations_with_replacement([same[0] for same in self._alike.values()], degree):
                self._products.setdefault(_direction(self._product(factors)), []).append(factors)

    def explains(self, number: Number) -> bool:
        return _direction(number.samples) in self._products

    def at(self, sizes: Sequence[int]) -> Callable[[Number], int]:
        """The value of any number at these sizes."""

        def value(number: Number, products: Sequence[tuple[int, ...]] | None = None) -> int:
            sample = next(index for index, n in enumerate(number.samples) if n)
            values = {
                Fraction(number.samples[sample] * math.prod(sizes[i] for i in factors), self._product(factors)[sample])
                for factors in products or self._products.get(_direction(number.samples), ())
            }
            if len(values) != 1 or (only := values.pop()).denominator != 1:
                raise Undetermined
            return int(only)

        # What the samples can't tell apart must stay in proportion, and what was constant must stay so.
        if any(sizes[index] for index in self._zeros):
            raise Undetermined
        for same in self._alike.values():
            value(Number(self._sizes[same[0]]), [(index,) for index in same])
        value(self._constant)
        return value

    def _product(self, factors: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(math.prod, zip(self._constant.samples, *(self._sizes[i] for i in factors), strict=True)))


def _direction(samples: tuple[int, ...]) -> tuple[int, ...]:
    """Equal for numbers that are multiples of each other."""
    unit = math.gcd(*samples) * (-1 if next((n for n in samples if n), 0) < 0 else 1)
    return tuple(n // unit for n in samples) if unit else samples
