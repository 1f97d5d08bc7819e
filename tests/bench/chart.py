"""Draws the headline tables of benchmark results as one SVG: bars of medians, lines for ranges."""

import json
from html import escape

from measure import number

COLUMNS, PANEL, LABEL, BAR, ROW = 2, 480, 180, 230, 20
OURS, THEIRS = "#1f6feb", "#a8b1bb"


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def panel(table, left, top):
    scale = BAR / max(max(row["samples"]) for row in table["rows"])
    yield text(left + 12, top, f"{table['title']} ({table['unit']})", 'font-weight="bold"')
    x = left + LABEL
    for index, row in enumerate(sorted(table["rows"], key=lambda row: row["median"]), 1):
        y = top + index * ROW
        low, high = x + min(row["samples"]) * scale, x + max(row["samples"]) * scale
        colour = OURS if row["name"].startswith("ckptd") else THEIRS
        width = row["median"] * scale
        yield text(x - 8, y, row["name"], 'text-anchor="end"')
        yield f'<rect x="{x}" y="{y - 11}" width="{width:.1f}" height="14" fill="{colour}"/>'
        yield f'<path d="M{low:.1f} {y - 4}H{high:.1f}" stroke="black"/>'
        yield text(high + 6, y, number(row["median"]))


def draw(result_paths, path):
    results = [json.loads(result.read_text()) for result in result_paths]
    tables = [table for result in results for table in result["tables"] if table["chart"]]
    shapes, top = [], 28
    for first in range(0, len(tables), COLUMNS):
        band = tables[first : first + COLUMNS]
        for column, table in enumerate(band):
            shapes += panel(table, column * PANEL, top)
        top += (max(len(table["rows"]) for table in band) + 2) * ROW
    if results:
        machine = results[0]["machine"]
        caption = f"Shorter is better. {machine['cores']} cores of {machine['cpu']}."
        shapes.append(text(12, top, caption, 'fill="#555"'))
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{COLUMNS * PANEL}" height="{top + 14}" '
        'font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )
