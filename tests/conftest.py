import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Test processes run side by side, and one thread keeps kernels' scratch memory the same in each.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_start(tmp_path, monkeypatch):
    """Each test gets its own working folder, and so its own log."""
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    torch.manual_seed(0)
