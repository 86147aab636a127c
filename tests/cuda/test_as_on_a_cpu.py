"""The tests that take a device, collected again with this folder's."""

from test_never_worse import *  # noqa: F403
from test_trials import *  # noqa: F403
