"""Turns the JSON of scripts/fsbench into the tables and the chart of docs/performance.md."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark_common import EXPANSION

NAMES = {"redfs": "RedFS", "redfs C": "C ring", "redfs Python": "Python ring",
         "redfs x10": "Ten times as much",
         "encrypted": "Encrypted", "encrypted C": "Encrypted, C ring",
         "encrypted Python": "Encrypted, Python ring", "gluster": "Gluster", "ceph": "CephFS",
         "moosefs": "MooseFS", "seaweedfs": "SeaweedFS", "local": "Local"}
PEERS = {"gluster", "ceph", "moosefs", "seaweedfs"}
SYNCING_PEERS = {"gluster", "ceph"}  # The others' fsync does not reach the disk.
FIVEFOLD = {"random-4k", "random-write-4k", "small-create"}
LARGE_WRITES = {"checkpoint-write", "checkpoint-write-4", "torch-save"}
CONTENDING = 0.5  # Of the best peer's rate.


@dataclass(frozen=True)
class Row:
    name: str
    rates: dict[str, float]

    def best(self, labels: set[str]) -> float:
        return max((self.rates.get(label, 0) for label in labels))

    def aim(self, place: str) -> float:
        """The rate that RedFS should reach through FUSE."""
        best = self.best(PEERS)
        if place == "tmpfs":
            return 4 * best
        if self.name in FIVEFOLD:
            return 5 * best
        if self.name == "log-append":
            return max(3 * self.best(SYNCING_PEERS), best)
        local = self.rates["local"] / (EXPANSION if self.name in LARGE_WRITES else 1)
        return 2 * best if 2 * best <= local else max(0.9 * local, best)


def left_behind(name: str, rates: dict[str, float]) -> set[str]:
    """The peers that are too far behind to set a row's aim, and so need no further round."""
    row = Row(name, rates)
    return {label for label in PEERS & set(rates) if rates[label] < CONTENDING * row.best(
        SYNCING_PEERS if name == "log-append" and label in SYNCING_PEERS else PEERS)}


def _rows(figures: Any) -> list[Row]:
    return [Row(name, {label: result["rate"] for label, result in workload["results"].items()})
            for name, workload in figures["workloads"].items()]


def _cell(result: Any, unit: str, rounds: int) -> str:
    if result is None:
        return ""
    if result["error"]:
        return "failed"
    short = "\\*" if any(sample["cut_short"] for sample in result["samples"]) else ""
    short += "†" if len(result["samples"]) < rounds else ""
    cpu = f" ({result['cpu']:.2g})" if unit == "MiB/s" else ""
    return f"{result['rate']:,.0f}{short}{cpu}"


def table(place: str, figures: Any) -> str:
    """Markdown. Brackets hold the machine's CPU seconds per GiB.

    A star marks fewer files, and a dagger fewer rounds.
    """
    rows = _rows(figures)
    labels = [label for label in NAMES if any(label in row.rates for row in rows)]
    judged = ["To the best peer", "Aim"] if PEERS & set(labels) else []
    if "redfs x10" in labels:
        judged = ["Ratio (aim: 0.8)"]
    lines = [["Workload", "", *(NAMES[label] for label in labels), *judged]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        unit, results = (figures["workloads"][row.name][key] for key in ("unit", "results"))
        rounds = max(len(result["samples"]) for result in results.values())
        cells = (_cell(results.get(label), unit, rounds) for label in labels)
        lines.append([row.name, unit, *cells])
        if best := row.best(PEERS):
            verdict = "" if row.rates["redfs"] >= row.aim(place) else ", missed"
            lines[-1] += [f"**{row.rates['redfs'] / best:.1f}**",
                          f"{row.aim(place) / best:.1f}{verdict}"]
        elif "redfs x10" in labels and row.rates["redfs"]:
            lines[-1].append(f"**{row.rates['redfs x10'] / row.rates['redfs']:.2f}**")
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(figures: Any, path: Path) -> None:
    import matplotlib.figure  # Only this needs it.

    rows = [row for row in reversed(_rows(figures)) if row.best(PEERS)]
    figure = matplotlib.figure.Figure(figsize=(8, 1 + len(rows) / 4.5), layout="constrained")
    axes = figure.subplots()
    names = [row.name for row in rows]
    ratios = [row.rates["redfs"] / row.best(PEERS) for row in rows]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color="#c0392b", label="FUSE")
    ringed = [row for row in rows if row.best({"redfs C", "redfs Python"})]
    axes.plot([row.best({"redfs C", "redfs Python"}) / row.best(PEERS) for row in ringed],
              [row.name for row in ringed], "o", color="#2c3e50", label="Best ring")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("RedFS's rate over the best peer's")
    axes.margins(y=0.01)
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "redfs"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
