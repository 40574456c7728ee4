"""The figures of a case."""

import statistics
from typing import Any

import distbp
from distbp.results import BlockStats
from distbp.scaling.cases import Case, prepared, task_of
from distbp.scaling.description import ANSWERS

Row = dict[str, Any]

SPLIT = ("compute", "exchange", "wait")
_WARMING_SECONDS = 1.0


def measure(case: Case, cluster: "distbp.Cluster | None") -> Row:
    """Return the figures of the run with the median time."""
    unknowns, run = prepared(case, cluster)
    rows = sorted(
        (_figures(case, run()) for _ in range(case["repeats"])), key=lambda row: row.get("seconds", 0)
    )
    return {"unknowns": unknowns} | rows[len(rows) // 2]


def warm_up(case: Case, cluster: "distbp.Cluster | None") -> None:
    """Load the kernels, by a small problem of the case's family or else a short run."""
    if "problem" not in case or "grid" in case or "coordinates" in case or "near_null_space" in case:
        # A time limit would end a long set-up, and leave the later kernels to the first measured run.
        prepared(case, cluster)[1](
            callback=lambda check: check.iteration > 0 and check.seconds > _WARMING_SECONDS
        )
        return
    small = case | {"size": {"poisson3d": 32, "elastic3d": 12}.get(case["problem"], 200)}
    prepared(small, cluster)[1](blocks=max(2, case["workers"]))


def _busy_ticks(block: BlockStats) -> float:
    """Return the modelled time of a block's sweeps, of which its `activity` may list only the first."""
    return block.sweeps * statistics.fmean(
        [end - start for start, end, stalled in block.activity if not stalled] or [0]
    )


def _figures(case: Case, result: Any) -> Row:
    """Take the counts from the iterations of a run. In process, model its time from them."""
    if result is None:
        return {"reason": "no answer", "time": "measured"}
    blocks = result.block_stats
    row = {
        "blocks": result.blocks,
        "reason": result.reason,
        "iterations": result.iterations,
        "messages": sum(block.messages for block in blocks),
        "bytes": sum(block.bytes for block in blocks),
    }
    row |= {name: getattr(result, name) for name in ANSWERS if hasattr(result, name)}
    if not blocks:
        return row | {"time": "measured", "seconds": result.seconds}
    # The counts are those of the last pass, which only for a solve is all of the iteration.
    if result.workers or task_of(case) != "solve":
        means = {
            part: statistics.fmean(getattr(block, f"{part}_seconds") for block in blocks) for part in SPLIT
        }
        return row | means | {"time": "measured", "seconds": result.seconds}
    exchange = [block.messages * case["latency"] + block.bytes / case["bandwidth"] for block in blocks]
    compute = [block.compute_seconds for block in blocks]
    seconds = max(map(sum, zip(compute, exchange, strict=True)))
    if blocks[0].modelled:
        row["ticks"] = max(block.finished for block in blocks)
        seconds *= max(1, row["ticks"] / max(1, *map(_busy_ticks, blocks)))
    means = {"compute": statistics.fmean(compute), "exchange": statistics.fmean(exchange)}
    return row | means | {"wait": seconds - sum(means.values()), "time": "modelled", "seconds": seconds}
