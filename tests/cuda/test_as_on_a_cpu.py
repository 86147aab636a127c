"""The tests that take a device, collected again with this folder's."""

from pipeline.test_hand_overs import (  # noqa: F401
    test_a_second_micro_batch_takes_at_most_twice_eagers_memory,
    test_an_accumulating_step_gets_the_stages_that_its_limit_needs,
    test_hooks_that_update_free_the_gradients,
    test_only_the_gradients_that_were_freed_are_counted_on,
    test_two_calls_before_one_backward_hold_one_set_of_gradients,
)
from pipeline.test_never_worse import *  # noqa: F403
from pipeline.test_random_models import *  # noqa: F403
from scratch.test_trials import *  # noqa: F403
from step.test_measuring import *  # noqa: F403
