import pytest

from winsum.modeling.runtime import cpu


@pytest.mark.parametrize(
    ("quota", "expected_count"), [("max 100000", 64), ("150000 100000", 2), ("-1 100000", 64), ("5 100", 1)]
)
def test_cgroup_quota_limits_usable_core_count(tmp_path, monkeypatch, quota, expected_count):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(cpu, "_CGROUP_QUOTA_FILES", ([tmp_path / "missing"], [tmp_path / "cpu.max"]))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert cpu.count_usable_cores() == expected_count
