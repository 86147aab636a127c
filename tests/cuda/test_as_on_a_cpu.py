"""The tests that take a device, collected again with this folder's."""

from pipeline.test_never_worse import *  # noqa: F403
from scratch.test_trials import *  # noqa: F403
