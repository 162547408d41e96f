"""The benchmark of thousands of ranks, at a small size. Two ranks are real, and the others synthesized."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.many_ranks import measure_relaunch


def test_what_a_rank_reads_grows_by_an_entry_for_each_rank_and_not_by_its_shards(tmp_path):
    # A process of its own, since it makes a process group.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        figures = pool.submit(measure_relaunch, str(tmp_path), layers=4, shards=32).result()
    assert figures["Ranks"] == 256
    parts = 2 * 50_000  # its own, and the one that has the shards that it shares
    assert 0 < figures["MiB that rank 1 reads"] * 2**20 < parts + 50_000 + 256 * 150
    assert figures["MiB read"] * 2**20 < parts + 50_000 + 256 * 1200
