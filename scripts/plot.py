"""Draws the pictures in docs/ with matplotlib.

python3 scripts/plot.py sweep SWEEP.jsonl docs/sweep.svg        # from bench gemm --sweep --json
python3 scripts/plot.py timeline TRACE.json docs/timeline.svg   # from --trace
python3 scripts/plot.py int8 int8-sizes.jsonl docs/int8-sizes.svg       # from gpu-suite int8
python3 scripts/plot.py int8 int8-spreads.jsonl docs/int8-spreads.svg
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


def int8(text: str) -> None:
    """Speed and error, by the spread of exponents if the cases differ in that, and otherwise by size."""
    cases = [json.loads(line) for line in text.splitlines()]
    by_spread = len({case["spread"] for case in cases}) > 1
    places = [case["spread"] if by_spread else case["size"][0] for case in cases]
    figure, (speed, error) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    labels = {"rankweave": "Rankweave, int8", "cublas": "cuBLAS", "emulated": "cuBLAS, emulated"}
    for name, label in labels.items():
        times = [case["baselines"].get(name, case["seconds"]) for case in cases]
        rates = [
            case["gflops"] / 1e3 * case["seconds"] / time for case, time in zip(cases, times, strict=True)
        ]
        speed.plot(places, rates, ".-", label=label)
        error.plot(places, [case["errors"][name] for case in cases], ".-")
    speed.set(ylabel="TFLOP/s", ylim=(0, None))
    error.set(ylabel="Largest error, in u |A||B|", yscale="log")
    for axes in (speed, error):
        if not by_spread:
            axes.set_xscale("log", base=2)
        axes.set_xticks(places, [f"{place:g}" for place in places])
        axes.set_xlabel("Standard deviation of the entries' logarithm" if by_spread else "m = n = k")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)


def main() -> None:
    kind, source, target = sys.argv[1:]
    plt.rcParams.update(
        {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}
    )
    {"sweep": sweep, "timeline": timeline, "int8": int8}[kind](Path(source).read_text())
    plt.savefig(target, bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    main()
