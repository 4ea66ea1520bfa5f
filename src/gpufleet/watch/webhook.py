"""Posting the alerts that wait, in order, until each is taken. The URL is a secret, and is never shown."""

import http.client
import re
import sys
import urllib.error
import urllib.request

import gevent
from gevent.event import Event
from gevent.lock import Semaphore

from gpufleet.errors import UsageError
from gpufleet.watch.store import Store

VARIABLE = "GPUFLEET_WEBHOOK"
POST_SECONDS = 15
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 1, 60
# The receiver refuses this one alert, which must not hold up those after it.
REFUSED = (400, 413, 422)
_URL = re.compile(r"https?://([\w.-]+|\[[\w:.]+\])(:[0-9]{1,5})?([/?][!-~]*)?", re.ASCII | re.IGNORECASE)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and the alert would count as posted."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def checked_url(text: str) -> str:
    if text.strip() and not _URL.fullmatch(text.strip()):
        raise UsageError(
            f"{VARIABLE} is no http or https URL, or has a login\n  fix: Set it to the webhook's URL alone."
        )
    return text.strip()


class Webhook:
    def __init__(self, url: str, store: Store) -> None:
        self._url, self._store = url, store
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._due, self._turn = Event(), Semaphore()
        self._trouble: str | None = None

    def _post(self, body: str) -> tuple[int, str]:
        """Return the status, which is 0 without an answer, and its words."""
        request = urllib.request.Request(self._url, body.encode(), {"Content-Type": "application/json"})
        try:
            with gevent.Timeout(POST_SECONDS, TimeoutError("no answer in time")), self._opener.open(request) as reply:
                return reply.status, ""
        except urllib.error.HTTPError as error:
            error.close()
            return error.code, f"status {error.code}"
        except (OSError, OverflowError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            return 0, getattr(cause, "strerror", None) or type(cause).__name__

    def deliver(self) -> bool:
        """Return whether none is left."""
        with self._turn:
            number, trouble = 0, None
            while waiting := self._store.next_waiting(number):
                number, (status, words) = waiting[0], self._post(waiting[1])
                if 200 <= status < 300:
                    self._store.mark_sent(number)
                    continue
                trouble = words
                if status not in REFUSED:
                    break
            if trouble != self._trouble:
                said = f"does not take an alert ({trouble}). All are kept until it does" if trouble else "works again"
                print(f"gpufleet: the webhook {said}", file=sys.stderr, flush=True)
            self._trouble = trouble
            return trouble is None

    def wake(self) -> None:
        self._due.set()

    def keep_delivering(self) -> None:
        """Beside the rounds, so that a slow webhook delays none of them."""
        pause = FIRST_RETRY_SECONDS
        while True:
            self._due.clear()
            is_done = self.deliver()
            self._due.wait(None if is_done else pause)
            pause = FIRST_RETRY_SECONDS if is_done else min(2 * pause, LAST_RETRY_SECONDS)
