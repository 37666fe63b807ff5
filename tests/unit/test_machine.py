import pytest

from speedtune.system import machine


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(64)))


@pytest.mark.parametrize(
    ("environ", "files", "cores"),
    [
        ({}, {}, 64),
        ({}, {"cpu.max": "max 100000"}, 64),
        ({}, {"cpu.max": "150000 100000"}, 1),
        ({}, {"cpu/cpu.cfs_quota_us": "800000", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({}, {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ({"SLURM_JOB_CPUS_PER_NODE": "24(x2)"}, {}, 24),
        ({"SLURM_JOB_CPUS_PER_NODE": "24(x2)", "LOCAL_WORLD_SIZE": "4"}, {}, 6),
        ({"SLURM_CPUS_ON_NODE": "32"}, {"cpu.max": "1000000 100000"}, 10),
    ],
)
def test_usable_cores_are_the_smallest_limit_shared_among_ranks(tmp_path, environ, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert machine.usable_cores(environ, tmp_path) == cores


def test_a_cgroup_limits_memory(tmp_path):
    (tmp_path / "memory.max").write_text("1000000\n")
    assert machine.memory_limit(tmp_path) == 1_000_000


def test_like_machines_have_one_identity(monkeypatch):
    def identity(gib):
        monkeypatch.setattr(machine, "memory_limit", lambda: int(gib * 2**30))
        return machine.machine_identity()

    assert identity(62.5) == identity(62.8) != identity(125)


def test_free_memory_is_what_a_cgroup_has_left_with_its_cached_files(tmp_path):
    files = {"max": "1000000", "current": "900000", "stat": "anon 700000\nactive_file 50000\ninactive_file 150000"}
    for name, content in files.items():
        (tmp_path / f"memory.{name}").write_text(content)
    assert machine.free_memory(tmp_path) == 300_000
