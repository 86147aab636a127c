"""The tests that take a device, collected again with this folder's."""

from pipeline.test_never_worse import *  # noqa: F403
from pipeline.test_random_models import *  # noqa: F403
from runtime.test_measuring import *  # noqa: F403
from scratch.test_trials import *  # noqa: F403
