import pytest

from compile_budget.config import host
from compile_budget.device import device_at
from compile_budget.device.meter import HOST

VERSION_2 = ("0::/jobs/mine", "jobs", "memory.max", "memory.current", "inactive_file")
VERSION_1 = (
    *("4:memory:/jobs/mine", "memory/jobs"),
    *("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@pytest.mark.parametrize(("membership", "folder", "limit", "use", "cache"), [VERSION_1, VERSION_2])
def test_a_parent_cgroups_limit_bounds_free_memory(
    membership, folder, limit, use, cache, tmp_path, monkeypatch
):
    (tmp_path / folder / "mine").mkdir(parents=True)
    files = {limit: "5000", use: "4000", "memory.stat": f"anon 3700\n{cache} 300"}
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text + "\n")
    (tmp_path / "memberships").write_text(membership + "\n")
    monkeypatch.setattr(host, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    assert device_at(HOST).free_bytes() == 5000 - 4000 + 300
