"""TRL's trainers take longer sequences than their own defaults do in the same memory."""

import pytest
from integrations import trl_jobs
from step.test_device_memory import limited, no_earlier_optimizers, steps  # noqa: F401
from support import peak_of, warnings_in

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("job", [trl_jobs.grpo, trl_jobs.dpo])
def test_a_longer_sequence_in_the_memory_of_the_defaults(job, limited, caplog):  # noqa: F811
    wanted, room = job(640), peak_of(lambda: job(448))
    limit = limited(room)
    assert job(640) == pytest.approx(wanted, rel=1e-3)
    assert steps()["peak_bytes"].max() <= limit
    assert not warnings_in(caplog)
