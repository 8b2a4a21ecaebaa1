"""Formats counts, sizes and shares for reports and messages."""


def plural(count: int, noun: str) -> str:
    """Writes a count with its noun.

    >>> plural(1, "leaf"), plural(1200, "leaf"), plural(2, "row")
    ('1 leaf', '1,200 leaves', '2 rows')
    """
    many = noun.replace("leaf", "leaves") if "leaf" in noun else f"{noun}s"
    return f"{count:,} {noun if count == 1 else many}"


def scaled(count: float, unit: str = "") -> str:
    """Writes a number with three digits and a decimal prefix.

    >>> scaled(346_270_624, "B"), scaled(999_999), scaled(12, "B")
    ('346 MB', '1.00 M', '12 B')
    """
    for prefix in ("", "k", "M", "G", "T", "P", "E"):
        if count < 999.5 or prefix == "E":
            break
        count /= 1000
    digits = 0 if not prefix or count >= 99.95 else 1 if count >= 9.995 else 2
    return f"{count:.{digits}f} {prefix}{unit}".rstrip()


def figure(value: float | None) -> str:
    """Writes three significant digits, or nothing for None."""
    return "" if value is None else f"{value:.3g}"


def percent(part: float, total: float) -> str:
    """Writes a share of a total, or nothing if the total is 0."""
    return f"{part / total:.1%}" if total else ""
