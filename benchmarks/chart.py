"""Draw the README's chart from the lines that `workloads.py` printed for both engines: a file for each model.

python benchmarks/chart.py benchmarks/*.jsonl > docs/speed.svg
"""

import json
import sys
from pathlib import Path

LEFT, TOP, ROW, PANEL, SCALE = 124, 68, 24, 330, 150  # pixels; SCALE is the length of vLLM's speed


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{content}</text>'


def speed(line: dict) -> float:
    return line.get("output_tokens_per_s") or 1 / (line.get("ms_per_step") or line["ms"])


def read_gains(path: str) -> tuple[str, dict[str, float]]:
    """The model, and its speed-up in each workload."""
    lines = [json.loads(line) for line in Path(path).read_text().splitlines()]
    ours, peer = (
        {line["workload"]: speed(line) for line in lines if line["engine"] == engine and line["workload"] != "start"}
        for engine in ("latentserve", "vllm")
    )
    return lines[0]["model"], {workload: ours[workload] / peer[workload] for workload in ours}


def panel(left: int, model: str, gains: list[float]) -> list[str]:
    parts, bottom = [text(left, TOP - 12, model, 'font-weight="bold"')], TOP + len(gains) * ROW
    for row, gain in enumerate(gains):
        parts.append(f'<rect x="{left}" y="{TOP + row * ROW}" width="{gain * SCALE:.0f}" height="18" fill="#2456c8"/>')
        parts.append(text(left + 6, TOP + row * ROW + 14, f"{gain:.2f}×", 'fill="white" font-weight="bold"'))
    parts.append(f'<path d="M{left + SCALE} {TOP - 4}V{bottom}" stroke="#e07b00" stroke-width="2"/>')
    return [*parts, text(left + SCALE, bottom + 14, "vLLM", 'text-anchor="middle" fill="#b06000"')]


def main(paths: list[str]) -> None:
    models = dict(map(read_gains, paths))
    workloads = list(next(iter(models.values())))
    parts = [text(14, 26, "Speed relative to vLLM, with random weights", 'font-size="16"')]
    parts += [text(LEFT - 10, TOP + row * ROW + 14, name, 'text-anchor="end"') for row, name in enumerate(workloads)]
    for column, (model, gains) in enumerate(models.items()):
        parts += panel(LEFT + column * PANEL, model, [gains[name] for name in workloads])
    box = f"0 0 {LEFT + len(models) * PANEL} {TOP + (len(workloads) + 1) * ROW}"
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" font-family="sans-serif" font-size="13">')
    print('<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
