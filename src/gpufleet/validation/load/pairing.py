"""Finding a slow host or link among many, in a few rounds of pairs that run at the same time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_high

from gpufleet.fleet.thresholds import Thresholds
from gpufleet.validation.load.outcome import TCP, Pair

# Up to this many, every link is tried. Among more, those between neighbours and one far link of each host.
ALL_LINKS = 8
RETRIALS = 3

Link = tuple[str, str]


def is_over_tcp(pairs: Iterable[Pair]) -> bool:
    return {transport for pair in pairs for transport in pair.transports.values()} <= set(TCP)


class Standing:
    """A host is as fast as its best pair, and a link as its best try. One wrong sum is never made up for."""

    def __init__(self, pairs: Sequence[Pair], thresholds: Thresholds) -> None:
        self.tries: dict[Link, list[Pair]] = defaultdict(list)
        for pair in pairs:
            self.tries[min(pair.hosts), max(pair.hosts)].append(pair)
        self.links = {
            link: 0 if any(one.is_corrupt for one in tries) else max(one.rate for one in tries)
            for link, tries in self.tries.items()
        }
        self.hosts: dict[str, float] = {}
        for link, rate in self.links.items():
            self.hosts |= {name: max(rate, self.hosts.get(name, 0)) for name in link}
        self.usual = median_high([rate for rate in self.hosts.values() if rate] or [0])
        tcp = thresholds.slow_tcp_share
        self.warn_share, self.fail_share = (
            (tcp, tcp) if is_over_tcp(pairs) else (thresholds.slow_warn_share, thresholds.slow_fail_share)
        )
        limit = self.usual * (1 - min(self.warn_share, self.fail_share))
        self.slow_hosts = [name for name, rate in self.hosts.items() if rate <= limit]
        # A slow host explains its slow links, but only one that never joins explains those that fail.
        slow, broken = set(self.slow_hosts), {name for name, rate in self.hosts.items() if not rate}
        self.slow_links = [
            link for link, rate in self.links.items() if rate <= limit and (slow if rate else broken).isdisjoint(link)
        ]

    def partners(self, name: str) -> list[str]:
        return [other for link in self.links if name in link for other in link if other != name]


def _in_rounds(links: Iterable[Link]) -> list[list[Link]]:
    """Each host is in one pair of a round."""
    rounds: list[tuple[list[Link], set[str]]] = []
    for link in {frozenset(link): link for link in links}.values():
        if not any(busy.isdisjoint(link) for _, busy in rounds):
            rounds.append(([], set()))
        pairs, busy = next(one for one in rounds if one[1].isdisjoint(link))
        pairs.append(link)
        busy.update(link)
    return [pairs for pairs, _ in rounds]


def _at_distances(hosts: Sequence[str], distances: Iterable[int]) -> Iterator[Link]:
    return ((name, hosts[(place + far) % len(hosts)]) for far in distances for place, name in enumerate(hosts))


def _retrials(standing: Standing, retried: set[str | Link]) -> list[Link]:
    """Each slow link once more, and each slow host with a fast one, if possible one that it has not met."""
    free = [name for name in standing.hosts if name not in standing.slow_hosts]
    found = []
    for link in standing.slow_links:
        if link not in retried and set(link) <= set(free):
            found.append(link)
            retried.add(link)
            free = [name for name in free if name not in link]
    for name in standing.slow_hosts:
        if name not in retried and free:
            met = standing.partners(name)
            free.remove(partner := min(free, key=lambda other: other in met))
            found.append((name, partner))
            retried.add(name)
    return found


def rounds(hosts: Sequence[str], pairs: Sequence[Pair], thresholds: Thresholds) -> Iterator[list[Link]]:
    """Yield the pairs of each round. The caller adds their results to `pairs` before it takes the next.

    Neighbours come first, as in a ring, which gives each host two partners. A slow host is slow with both. If they
    show nothing, the other links follow.
    """
    half = len(hosts) // 2
    retried: set[str | Link] = set()
    for distances in ([1], range(2, half + 1) if len(hosts) <= ALL_LINKS else [half]):
        yield from _in_rounds(_at_distances(hosts, distances))
        for _ in range(RETRIALS):
            if again := _retrials(Standing(pairs, thresholds), retried):
                yield again
        standing = Standing(pairs, thresholds)
        if standing.slow_hosts or standing.slow_links:
            return
