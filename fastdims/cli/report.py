"""How every command prints its scores: as JSON, or as Markdown tables that also read well in a terminal."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table with its columns aligned.

    Args:
        header: The columns' headings.
        rows: A cell for each column.

    Returns:
        The table's lines, joined.

    Example:
        >>> print(table(["System", "MAP"], [["DIMS", 0.65]]))
        | System | MAP  |
        | ------ | ---- |
        | DIMS   | 0.65 |
    """
    body = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def with_interval(mean: float, low: float, high: float, digits: int = 1) -> str:
    """A table's cell for a score and its interval.

    Args:
        mean: The score.
        low: The interval's lower end.
        high: Its upper end.
        digits: After the decimal point.

    Returns:
        The cell.

    Example:
        >>> with_interval(41.62, 40.0, 43.1)
        '41.6 (40.0-43.1)'
    """
    dash = " to " if low < 0 else "-"
    return f"{mean:.{digits}f} ({low:.{digits}f}{dash}{high:.{digits}f})"


def print_report(
    report: dict[str, Any], as_json: bool, blocks: Callable[[dict[str, Any]], Iterable[str]]
) -> None:
    """Prints a report of scores.

    Args:
        report: The scores, as `--json` shows them.
        as_json: Whether to print JSON.
        blocks: Gives the report's sentences and tables, which are printed with blank lines between them.

    Example:
        >>> print_report({"rows": 3}, as_json=False, blocks=lambda report: [f"{report['rows']} rows"])
        3 rows
    """
    print(json.dumps(report, indent=2) if as_json else "\n\n".join(blocks(report)))
