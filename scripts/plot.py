"""Draws the pictures in docs/ with matplotlib.

python3 scripts/plot.py sweep SWEEP.jsonl docs/sweep.svg        # from bench gemm --sweep --json
python3 scripts/plot.py timeline TRACE.json docs/timeline.svg   # from --trace
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LABELS = {
    "cublas": "cuBLAS, data on the device",
    "stream": "Rankweave, stream",
    "copy": "Rankweave, copy",
    "cublasxt": "cuBLASXt",
}


def sweep(text: str) -> None:
    cases = [json.loads(line) for line in text.splitlines()]
    sizes = [case["size"][0] for case in cases]

    def rates(name: str | None) -> list[float]:
        return [
            case["gflops"] / 1e3 * (case["seconds"] / case["baselines"][name] if name else 1)
            for case in cases
        ]

    plt.figure(figsize=(7, 3.6))
    for name, label in LABELS.items():
        plt.plot(sizes, rates(name), label=label)
    plt.plot(sizes, rates(None), "k.", label="Rankweave, auto")
    plt.xscale("log", base=2)
    plt.xticks(sizes, [str(size) for size in sizes])
    plt.xlabel("m = n = k")
    plt.ylabel("TFLOP/s")
    plt.legend(frameon=False)


def timeline(text: str) -> None:
    tracks: dict[str, list[tuple[float, float]]] = {}
    for event in json.loads(text)["traceEvents"]:
        if event["ph"] == "X" and event["pid"] == 0:
            tracks.setdefault(event["cat"], []).append((event["ts"] / 1e3, event["dur"] / 1e3))
    plt.figure(figsize=(7, 0.9 + 0.35 * len(tracks)))
    for row, spans in enumerate(tracks.values()):
        plt.broken_barh(spans, (-row - 0.4, 0.8), facecolor=f"C{row}", edgecolor="white", linewidth=0.5)
    plt.yticks([-row for row in range(len(tracks))], list(tracks))
    plt.xlabel("milliseconds")


def main() -> None:
    kind, source, target = sys.argv[1:]
    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    {"sweep": sweep, "timeline": timeline}[kind](Path(source).read_text())
    plt.savefig(target, bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    main()
