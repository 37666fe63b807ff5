import psutil

from speedtune.system.page_cache import PageCache


def test_files_that_fit_are_read_through_once(tmp_path):
    size = 5_000_000
    (tmp_path / "data").write_bytes(bytes(size))
    cache = PageCache()

    def passes(key, claimed):
        before = psutil.Process().io_counters().read_chars
        cache.warm(key, lambda: [tmp_path / "data"], claimed)
        return (psutil.Process().io_counters().read_chars - before) // size

    assert [passes("small", size), passes("small", size), passes("huge", 10**18)] == [1, 0, 0]
