"""The chart of `docs/speed.md`. It reads its figures from that page's tables."""

# The title, and the part whose table has a label and a duration in its first two columns.
PANELS = {
    "Time to the first text": "first_text",
    "Time for a batch of 32 runs, 8 at once": "batch",
    "Host CPU time for a warm turn of 20,000 deltas": "host_cpu",
}
PEER_LABELS = ("The bare CLI", "xargs", "The ACP SDK")
WIDTH, LABEL_WIDTH, MAX_BAR_WIDTH, ROW_HEIGHT = 720, 265, 355, 26


def parse_bars(table):
    lines = table.strip().replace("`", "").splitlines()[2:]
    rows = (line.strip("| ").split(" | ") for line in lines)
    return {label: cell.partition(" ms")[0] for label, cell, *_ in rows}


def draw_chart(tables):
    """Return an SVG of horizontal bars, with grokstream's in blue."""
    elements, y = [], 0
    for title, part in PANELS.items():
        y += ROW_HEIGHT + 6
        elements.append(f'<text x="12" y="{y - 8}" font-weight="bold">{title}</text>')
        bars = parse_bars(tables[part])
        values = {label: float(text.replace(",", "")) for label, text in bars.items()}
        for label, text in bars.items():
            width = round(MAX_BAR_WIDTH * values[label] / max(values.values()))
            color = "#9ca3af" if label.startswith(PEER_LABELS) else "#2563eb"
            elements += [
                f'<text x="{LABEL_WIDTH - 10}" y="{y + 15}" text-anchor="end">{label}</text>',
                f'<rect x="{LABEL_WIDTH}" y="{y}" width="{width}" height="20" fill="{color}"/>',
                f'<text x="{LABEL_WIDTH + width + 8}" y="{y + 15}">{text} ms</text>',
            ]
            y += ROW_HEIGHT
        y += 8
    root = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}"'
    root += ' font-family="sans-serif" font-size="14">'
    background = f'<rect width="{WIDTH}" height="{y}" fill="#fff"/>'
    return "\n".join([root, background, *elements, "</svg>\n"])
