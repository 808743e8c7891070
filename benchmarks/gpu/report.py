"""One shape's results as Markdown."""

from benchmarks.gpu.contest import NATIVE, Result
from benchmarks.gpu.workloads import WORKLOADS


def as_markdown(shape: str, results: dict[str, Result], token_bytes: int, bandwidth: float | None) -> str:
    columns = [f"{name}, tokens/s | native is" for name in WORKLOADS]
    lines = [f"## {shape}", "", f"| Engine | Version | {' | '.join(columns)} |", "|---" * (2 + 2 * len(columns)) + "|"]
    ours = results[NATIVE].rates
    for engine, result in results.items():
        cells = []
        for name in WORKLOADS:
            if (rates := result.rates.get(name)) is None:
                cells += ["failed", ""]
                continue
            below, above = ("< ", "> ") if rates.stopped else ("", "")
            ratio = f"{above}{ours[name].median / rates.median:.2f}\N{MULTIPLICATION SIGN}" if name in ours else ""
            cells += [f"{below}{rates.median:,.0f}", ratio]
        lines.append(f"| {engine} | {result.version} | {' | '.join(cells)} |")
    if "decode" in ours:
        read = ours["decode"].median * token_bytes
        share = f", {read / bandwidth:.0%} of the GPU's rated {bandwidth / 1e9:,.0f} GB/s" if bandwidth else ""
        lines += ["", f"At batch 1 the native engine reads weights at {read / 1e9:,.1f} GB/s{share}."]
    return "\n".join(lines) + "\n"
