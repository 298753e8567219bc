"""Sizes well above any real one. Past them a typo would take hours or all memory, so it is refused at once."""

import re

from shardwright.errors import ShardwrightError

MAX_RANKS, MAX_MESH_AXES = 1 << 20, 16
MAX_ROWS = MAX_TOKENS = 1 << 24
MAX_STEP_TOKENS = 1 << 28  # capture checks a mask's positions, in about 40 bytes a token
MAX_MICRO_BATCHES, MAX_LORA_RANK = 4096, 1 << 16
MAX_LAYERS, MAX_EXPERTS, MAX_LABELS, MAX_MODULES = 4096, 1 << 16, 1 << 20, 200_000
MAX_NESTING = 32
MAX_QUANTITY = 1e30  # of any rate, size or time, so that no price overflows

# Of JSON and TOML. No part can fail after it has begun, so that the scan stays linear.
_TOKENS = re.compile(r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?|#.*|[\w-]+|\S|\n""")


def check_limit(what: str, count: float, limit: int) -> None:
    if count > limit:
        raise ShardwrightError(f"{what} is {shown(count)}, and the limit is {limit:,}. Check the number.")


def shown(value: object) -> str:
    """Short, whatever it is. Python refuses to print a very long integer."""
    if type(value) is int and value.bit_length() > 2000:
        return f"a number of about {round(value.bit_length() * 0.30103):,} digits"
    try:
        return f"{value!r:.200}"
    except ValueError:
        return f"a {type(value).__name__} with a very long number"


def check_nesting(text: str, source: str) -> None:
    """Before parsing: the parsers recurse, and TOML's takes quadratic time over a key with many dots."""
    depth, dots, word, key = 0, 0, "", ""
    for token in (match[0] for match in _TOKENS.finditer(text)):
        if token in "[{]}=:,\n":
            key = word if (token, depth) in (("=", 0), (":", 1)) else key
            depth, dots, word = max(0, depth + (token in "[{") - (token in "]}")), 0, ""
        else:
            dots, word = dots + (token == "."), word or token
        if depth + dots > MAX_NESTING:
            name = (word if dots and depth <= 1 else key).strip("\"'")[:80] or "the top level"
            raise ShardwrightError(f"In {source}, {name} is nested more than {MAX_NESTING} deep. Check the file.")
