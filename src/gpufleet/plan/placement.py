"""Giving each service its cards."""

from collections.abc import Iterator

from gpufleet.plan.model import Problem
from gpufleet.probe.snapshot import Card, Snapshot
from gpufleet.services.base import Placed

# An idle card shows a few hundred MiB for the driver, or a little more for a desktop.
IDLE_SHARE = 0.1


def _table(snapshot: Snapshot, services: list[Placed]) -> str:
    def row(card: Card) -> str:
        holders = "".join(f", {service.name}" for service in services if card in service.cards)
        state = f"{card.name}, {card.used_mib} of {card.total_mib} MiB used{', MIG' * card.mig}{holders}"
        return f"\n  GPU {card.index}: {card.error or state}"

    return "".join(map(row, snapshot.driver.cards))


def place(services: list[Placed], snapshot: Snapshot) -> Iterator[Problem]:
    """Named cards first, then the cards that services have already, then new choices. So nothing moves needlessly."""
    usable = [card for card in snapshot.driver.cards if not card.error and not card.mig]
    by_id: dict[int | str, Card] = {key: card for card in usable for key in (card.index, card.uuid)}
    ours = {uuid for service in (snapshot.release.services if snapshot.release else []) for uuid in service.gpus}

    def rivals(service: Placed, card: Card) -> list[Placed]:
        holders = [other for other in services if other is not service and card in other.cards]
        return [other for other in holders if not all(one.spec.gpu_request().shared for one in (service, other))]

    def problem(service: Placed, message: str, fix: str) -> Problem:
        return Problem("gpu.ids", f"{service.name}: {message}{_table(snapshot, services)}", fix)

    for service in services:
        for wanted in service.spec.gpu_request().ids or []:
            card = by_id.get(wanted)
            if card is None or card in service.cards:
                yield problem(service, f"GPU {wanted} is missing, lost, in MIG mode or named twice", "Change gpus.")
            elif others := rivals(service, card):
                fix = 'Give each its own card, or set "share_gpus": True on both.'
                yield problem(service, f"GPU {wanted} is also given to {others[0].name}", fix)
            else:
                service.cards.append(card)

    choosing = [
        service for service in services if service.spec.gpu_request().count and not service.spec.gpu_request().ids
    ]
    for service in choosing:
        before = snapshot.remembered(service.name)
        kept = [by_id[uuid] for uuid in (before.gpus if before else []) if uuid in by_id]
        service.cards = [card for card in kept if not rivals(service, card)][: service.spec.gpu_request().count]

    for service in sorted(choosing, key=lambda service: service.spec.gpu_request().shared):
        request = service.spec.gpu_request()
        free = [
            card
            for card in usable
            if card not in service.cards
            and not rivals(service, card)
            and (request.shared or card.uuid in ours or card.used_mib < IDLE_SHARE * card.total_mib)
        ]
        free.sort(key=lambda card: (sum(card in other.cards for other in services), card.used_mib // 1024, card.index))
        kinds = [service.cards[0].name] if service.cards else [card.name for card in free]
        choices = (service.cards + [card for card in free if card.name == kind] for kind in kinds)
        if chosen := next((cards for cards in choices if len(cards) >= request.count), None):
            service.cards = chosen[: request.count]
        else:
            fix = 'Free some, lower gpu_count, or set "share_gpus": True.'
            yield problem(service, f"there are not {request.count} free cards of one kind", fix)
