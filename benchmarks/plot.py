"""Draws the plot of the benchmarks page, with the layout of the dashboard's plots.

python -m benchmarks.glu --json glu.json
python -m benchmarks.plot glu.json docs/glu.svg
"""

import argparse
import json
from itertools import groupby
from pathlib import Path

from jinja2 import Template

from tuner.api.plots import HEIGHT, WIDTH, lay_out

# Colours that stay apart for colour-blind readers. Ours is drawn last, and so on top.
SERIES = {
    "torch": ("torch", "#767676"),
    "triton": ("tuned Triton", "#e69f00"),
    "quack_tuned": ("tuned quack", "#009e73"),
    "tuned": ("cutedsl-tuner", "#0047b3"),
}
_SVG = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {{ width }} {{ height }}" font-family="sans-serif"
 font-size="12">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="22" font-size="14">Grouped GEMM + SwiGLU: time over the hardware's floor</text>
{% for label, colour in series.values() | reverse %}
<text x="{{ 12 + 120 * loop.index0 }}" y="44" fill="{{ colour }}" font-weight="bold">● {{ label }}</text>
{% endfor %}
{% for title, x, y, plot in panels %}
<g transform="translate({{ x }} {{ y }})" text-anchor="middle">
<text x="{{ plot.width // 2 }}" y="2" font-weight="bold">{{ title }}</text>
{% for at, text in plot.y_ticks %}
<path d="M{{ plot.left }} {{ at }}H{{ plot.right }}" stroke="#ddd"/>
<text x="{{ plot.left - 6 }}" y="{{ at }}" dy="4" text-anchor="end">{{ text }}×</text>
{% endfor %}
{% for at, text in plot.x_ticks %}
<text x="{{ at }}" y="{{ plot.bottom + 16 }}">{{ text }}</text>
{% endfor %}
<text x="0" y="{{ plot.bottom + 16 }}" dx="30">{{ plot.x_title }}</text>
{% for name, points in plot.series.items() %}
<polyline points="{{ points | map('join', ',') | join(' ') }}" fill="none" stroke="{{ series[name][1] }}"
 stroke-width="{{ 3 if loop.last else 1.5 }}"/>
{% endfor %}
</g>
{% endfor %}
</svg>
"""
_LEGEND_HEIGHT = 72


def draw(rows):
    """One panel for each model and routing, two abreast."""
    panels, several_routings = [], len({row["skew"] for row in rows}) > 1
    ordered = sorted(rows, key=lambda row: (row["model"], row["skew"], row["tokens"]))
    for (model, skew), group in groupby(ordered, lambda row: (row["model"], row["skew"])):
        own = list(group)
        lines = {name: [(row["tokens"], row[name] / row["floor"]) for row in own] for name in SERIES}
        down, across = divmod(len(panels), 2)
        title = f"{model}, skew {skew}" if several_routings else model
        panels.append((title, across * WIDTH, _LEGEND_HEIGHT + down * HEIGHT, lay_out(lines, "tokens", True)))
    size = {"width": 2 * WIDTH, "height": panels[-1][2] + HEIGHT - 12}
    return Template(_SVG, autoescape=True, trim_blocks=True).render(series=SERIES, panels=panels, **size)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", type=Path, help="what `benchmarks.glu --json` wrote")
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    args.svg.write_text(draw(json.loads(args.rows.read_bytes())) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
