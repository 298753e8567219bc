"""Figures with units that suit their size."""


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} TiB" if count < 999.5 else f"{count:,.0f} TiB"


def duration(seconds: float) -> str:
    for unit, per_second in (("us", 1e6), ("ms", 1e3), ("s", 1)):
        if seconds * per_second < 999.5:
            return f"{round(seconds * per_second, 3):.3g} {unit}"
    return f"{seconds:,.0f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
