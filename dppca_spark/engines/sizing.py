"""What a pass costs, and how many tasks it gets. None of it affects the guarantee."""

from __future__ import annotations

import math

_MB = 2**20


def pair_seconds(width: int) -> float:
    """Core-seconds for one pair in the all-pairs kernel, fitted to scripts/bench_kernel.py."""
    return (1.4 + 0.08 * width) * 1e-9


def group_seconds(width: int, size: int) -> float:
    """Core-seconds for one row in the grouped kernel."""
    return (size * (2.0 + 0.1 * width) + 8 * width + 0.05 * width**2) * 1e-9


def moving_seconds(scanned_bytes: float, shuffled_bytes: float) -> float:
    """Core-seconds that Spark takes to bring packed rows to Python, fitted to scripts/bench_spark.py."""
    return 12e-9 * scanned_bytes + 12e-9 * shuffled_bytes


def noise_seconds(width: int, magnitudes: bool, cells: int) -> float:
    """Drawing the noise on the driver, at 80 microseconds a value."""
    return 80e-6 * (width * ((width + 1) / 2 + 1200 * magnitudes) + cells)


def scan_tasks(rows: int, width: int, cores: int) -> int:
    """At most this many tasks read the table: tiny partitions are merged, and sizeable ones stay even."""
    size = 8 * rows * width
    return max(8, 4 * cores, min(math.ceil(size / (16 * _MB)), 256), math.ceil(size / (128 * _MB)))


def bucket_count(rows: int, width: int, cores: int) -> int:
    """Buckets of 64 MB, or up to 256 MB where there would be thousands, in whole waves of the cores."""
    size = 8 * rows * width
    by_memory = max(min(math.ceil(size / (64 * _MB)), 2048), math.ceil(size / (256 * _MB)))
    if by_memory >= cores:
        return math.ceil(by_memory / cores) * cores
    return max(by_memory, min(cores, rows // 8192))


def block_count(rows: int, width: int, cores: int) -> int:
    """An even number B of blocks for all pairs. They make B^2 / 2 equal tasks of 1 to 60 seconds."""
    seconds = rows**2 / 2 * pair_seconds(width)
    tasks = max(min(4 * cores, seconds), seconds / 60)
    return 2 * math.ceil(max(math.sqrt(2 * tasks), 8 * rows * width / (64 * _MB), 1) / 2)


def fan_in(width: int) -> int:
    """How many partial sums meet in one place. The largest has 7,168 counts a column."""
    return max(2, min(64, 256 * _MB // (8 * width * 7168)))
