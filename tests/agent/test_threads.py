import threading

import pytest

from gpufleet.agent.core.common import at_once


def test_quick_jobs_share_a_thread():
    results, errors = at_once(dict.fromkeys("abc", threading.current_thread), 600, quick=True)
    assert (len(results), len(set(results.values())), errors) == (3, 1, {})


@pytest.mark.parametrize("quick", [True, False])
def test_stuck_jobs_cost_no_other_result(quick):
    released = threading.Event()
    jobs = {"stuck": released.wait, "stuck too": released.wait, "raises": lambda: 1 / 0, "fine": lambda: 1}
    results, errors = at_once(jobs, 1, quick)
    released.set()
    assert (results, list(errors)) == ({"fine": 1}, ["stuck", "stuck too", "raises"])
