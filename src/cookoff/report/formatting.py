"""Format numbers and names for display. The output is ASCII, so any terminal can show it."""

import math

from cookoff.objectives.registry import get_report_metric


def format_number(value: float | None, digits: int = 4) -> str:
    """Show at least `digits` significant digits, with an exponent only outside [1e-4, 1e12)."""
    if value is None or not math.isfinite(value):
        return "-"
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(abs(value))))}f}"


def format_percent(value: float) -> str:
    """Format a non-negative ratio with two digits, never rounded to 0% or 100%."""
    if value < 0.001:
        return "under 0.1%" if value else "0%"
    return "over 99%" if 0.99 < value < 1 else f"{value:,.{int(value < 0.0995)}%}"


def format_fraction(value: float | None, decimals: int = 0) -> str:
    """Format a fraction as a percentage with a fixed number of `decimals`."""
    return "-" if value is None else f"{value:.{decimals}%}"


def format_r2(value: float | None) -> str:
    """Format R2, never rounded up to 1.000."""
    if value is None or not value >= -100:
        return format_number(value)
    return f"{min(value, 0.99999):.5f}" if 0.999 < value < 1 else f"{value:z.3f}"


def format_duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e3:.2f} ms"
    return f"{seconds * 1e3:.0f} ms" if seconds < 0.9995 else f"{seconds:,.1f} s"


def format_file_size(n_bytes: int) -> str:
    return f"{n_bytes / 1e3:,.0f} kB" if n_bytes < 1e6 else f"{n_bytes / 1e6:,.1f} MB"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_metric(name: str) -> str:
    """Return the label of a registered metric, or `name` itself for a custom one."""
    metric = get_report_metric(name)
    return metric.label if metric.name == name else name
