"""Rows of cells, the first of them the headings, as plain text or for a notebook."""

import html

# A longer table shows this many rows from its two ends, as a data frame does.
_MOST_ROWS_SHOWN = 60


def aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def as_html(above: list[str], rows: list[list[str]], below: list[str]) -> str:
    def line(cells: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    def paragraph(lines: list[str]) -> str:
        return f"<p>{'<br>'.join(map(html.escape, lines))}</p>" if lines else ""

    headings, *body = rows
    if len(body) > _MOST_ROWS_SHOWN:
        half = _MOST_ROWS_SHOWN // 2
        body = [*body[:half], ["…"] * len(headings), *body[-half:]]
    cells = "".join(line(row, "td") for row in body)
    table = f"<table><thead>{line(headings, 'th')}</thead><tbody>{cells}</tbody></table>"
    return paragraph(above) + table + paragraph(below)
