"""Draw the README's chart from the lines that `workloads.py` printed for both engines: a file for each model.

python benchmarks/chart.py benchmarks/*.jsonl > docs/speed.svg
"""

import json
import sys
from pathlib import Path

LEFT, TOP, ROW, SCALE = 130, 62, 26, 190  # pixels; SCALE is the length of vLLM's speed
UNITS = {"ms_per_step": "ms a step", "ms": "ms", "output_tokens_per_s": "tokens/s"}


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{content}</text>'


def bar(row: int, ours: dict, theirs: dict) -> list[str]:
    (key,) = ours.keys() & UNITS.keys()
    is_rate, y = key == "output_tokens_per_s", TOP + row * ROW
    gain, digits = ours[key] / theirs[key] if is_rate else theirs[key] / ours[key], 0 if ours[key] > 100 else 1
    digits += key == "ms_per_step"
    figures = f"{ours[key]:,.{digits}f} against {theirs[key]:,.{digits}f} {UNITS[key]}"
    return [
        text(LEFT - 10, y + 14, ours["workload"], 'text-anchor="end"'),
        f'<rect x="{LEFT}" y="{y}" width="{gain * SCALE:.0f}" height="19" fill="#2456c8"/>',
        text(LEFT + 6, y + 14, f"{gain:.2f}×", 'fill="white" font-weight="bold"'),
        text(LEFT + gain * SCALE + 8, y + 14, figures, 'fill="#555"'),
    ]


def panel(path: str) -> tuple[list[str], int]:
    """One model's bars, and their height."""
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()]
    peer = {line["workload"]: line for line in lines if line["engine"] == "vllm" and line["workload"] != "start"}
    ours = [line for line in lines if line["engine"] == "latentserve" and line["workload"] in peer]
    height, mark = TOP + len(ours) * ROW + 8, LEFT + SCALE
    return [
        text(14, 24, f"Speed relative to vLLM: {ours[0]['model']}, random weights", 'font-size="16"'),
        *(part for row, line in enumerate(ours) for part in bar(row, line, peer[line["workload"]])),
        f'<path d="M{mark} {TOP - 8}V{height - 6}" stroke="#e07b00" stroke-width="2"/>',
        text(mark, TOP - 13, "vLLM", 'text-anchor="middle" fill="#b06000"'),
    ], height


def main(paths: list[str]) -> None:
    parts, top = [], 0
    for drawn, height in map(panel, paths):
        parts += [f'<g transform="translate(0 {top})">', *drawn, "</g>"]
        top += height
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {top}" font-family="sans-serif" font-size="13">')
    print('<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
