"""Keeping in step the hosts that one replica spans."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gevent.event import Event

from gpufleet.agent.core.common import HostError
from gpufleet.plan.model import Plan
from gpufleet.plan.spans import with_partners

POLL_SECONDS = 2


class Partners:
    """Among the hosts of a batch. Each of their stages has its own deadline, so waiting for them has one too."""

    def __init__(self, plan: Plan, batch: list[str]) -> None:
        self._of = {
            name: [one for one in with_partners(plan, [name]) if one != name and one in batch] for name in batch
        }
        self._stages: Counter[str] = Counter()
        self._failed: list[str] = []
        self._news = Event()

    def _tell(self) -> None:
        news, self._news = self._news, Event()
        news.set()

    @contextmanager
    def moving(self, name: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.fail(name)
            raise

    def fail(self, name: str) -> None:
        self._failed.append(name)
        self._tell()

    def meet(self, name: str, gave_up: Callable[[str], bool] = lambda name: False) -> None:
        """Wait until its partners have come as far, and raise if one fails.

        A partner that goes back by itself waits for the others, so `gave_up` is asked while its step still runs.
        """
        self._stages[name] += 1
        self._tell()
        while True:
            behind = [one for one in self._of[name] if self._stages[one] < self._stages[name]]
            failed = [one for one in self._failed if one in behind] or list(filter(gave_up, behind))
            if failed:
                raise HostError(f"{failed[0]}, with which it shares a replica, has failed", f"See {failed[0]}'s error.")
            if not behind:
                return
            if not any(one in self._failed or self._stages[one] >= self._stages[name] for one in behind):
                self._news.wait(POLL_SECONDS)
