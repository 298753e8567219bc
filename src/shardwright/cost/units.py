"""Quantities as people write them: a number in SI units, or text such as "80 GiB"."""

import math
import numbers
import re
from collections.abc import Mapping
from decimal import Decimal

from shardwright.errors import ShardwrightError
from shardwright.limits import MAX_QUANTITY, shown

Units = Mapping[str, float]

_DECIMAL = {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "P": 10**15}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}

BYTES: Units = {f"{prefix}B": scale for prefix, scale in ({"": 1} | _DECIMAL | _BINARY).items()}
BYTES_PER_SECOND: Units = {f"{unit}/s": scale for unit, scale in BYTES.items()} | {
    f"{prefix}{bits}": _DECIMAL[prefix] / 8 for prefix in "MG" for bits in ("b/s", "bit/s", "bps")
}
FLOPS: Units = {f"{prefix}{flops}": _DECIMAL[prefix] for prefix in "GTP" for flops in ("FLOPS", "FLOP/s")}
SECONDS: Units = {"s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9}

_QUANTITY = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*([^\W\d][\w/]*)?\s*")


def parse_quantity(value: object, what: str, units: Units, *, may_be_zero: bool = False) -> float:
    """A finite, positive number. `what` names it in errors."""
    if isinstance(value, str) and (match := len(value) < 200 and _QUANTITY.fullmatch(value)):
        scale = _scale(match[2], units, f"{what} is {shown(value)}") if match[2] else 1
        number = float(Decimal(match[1]) * Decimal(str(scale)))  # so that "5 us" is exactly 5e-6
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = math.inf if isinstance(value, int) and value.bit_length() > 1023 else float(value)
    else:
        with_unit = f", or text with a number and one of the units {', '.join(units)}" if units else ""
        raise ShardwrightError(f"{what} is {shown(value)}. Give a number{with_unit}.")
    if not math.isfinite(number) or number < 0 or (number == 0 and not may_be_zero):
        least = "of at least 0" if may_be_zero else "above 0"
        raise ShardwrightError(f"{what} is {shown(value)}. Give a finite number {least}.")
    if number and not 1 / MAX_QUANTITY <= number <= MAX_QUANTITY:
        raise ShardwrightError(
            f"{what} is {shown(value)}. Give a number from {1 / MAX_QUANTITY:g} to {MAX_QUANTITY:g}."
        )
    return number


def parse_bytes(value: object, what: str) -> int:
    """An amount of memory: bytes, or text such as "70GiB" or "80 GB"."""
    count = int(parse_quantity(value, what, BYTES))
    if count < 1:
        raise ShardwrightError(f'{what} is {shown(value)}, less than one byte. Give bytes, or text such as "70GiB".')
    return count


def _scale(unit: str, units: Units, context: str) -> float:
    # Case is forgiven unless it matters, as it does between GB/s and Gb/s.
    near = [unit] if unit in units else [known for known in units if known.lower() == unit.lower()]
    if len(near) != 1:
        fix = f"Use one of {', '.join(near or units)}" if units else "Leave it out"
        raise ShardwrightError(f"{context}, with the {'ambiguous' if near else 'unknown'} unit {shown(unit)}. {fix}.")
    return units[near[0]]
