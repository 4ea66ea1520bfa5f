"""What keeps a stack from loading a model, and the first such thing: an architecture that it does not know."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpufleet.snapshot.models import ModelSize
from gpufleet.stacks.lock import Lockfile
from gpufleet.stacks.mending import lock_line

CAUSAL, SEQ2SEQ = "AutoModelForCausalLM", "AutoModelForSeq2SeqLM"
# FastChat loads an encoder with a decoder only if the model's name has one of these.
SEQ2SEQ_WORDS = ("flan-", "fastchat-t5", "codet5p")


@dataclass(frozen=True)
class Obstacle:
    message: str
    fix: str
    refuses: bool = True
    """Otherwise it is a note: the model may load, and the deploy judges its answers."""
    model: str | None = None
    """What it keeps from loading, in a service with several models."""
    even_if_loaded: bool = False
    """The inventory asks for what is lacking, so it counts for a service that runs without it too."""


def uncatalogued(lock: Lockfile, what: str) -> Obstacle:
    return Obstacle(
        f"whether {lock.transformers} of {lock.name} knows {what} is unknown, since stacks/ has no catalogue of it",
        f"invoke lock --stack {lock.name}",
        refuses=False,
    )


def _lacks_class(family: str, lock: Lockfile, auto_class: str) -> Obstacle:
    assert lock.transformers
    message = f"{lock.transformers} of {lock.name} has no {auto_class} for {family} models"
    if auto_class == CAUSAL and lock.transformers.knows(family, SEQ2SEQ) and "t5" in family:
        fix = f"FastChat loads a T5 only if its name has {' or '.join(SEQ2SEQ_WORDS)}: serve it from a folder named so."
        return Obstacle(message, fix)
    return Obstacle(message, "Serve a model that takes and gives only text, or give it a TorchServe handler.")


def of_architecture(size: ModelSize, lock: Lockfile, auto_class: str, *, runs_own_code: bool) -> Iterator[Obstacle]:
    """For an engine that loads it with that class of transformers, with or without trust_remote_code."""
    transformers, own = lock.transformers, size.own_classes if runs_own_code else []
    if own and size.absent_code:
        yield Obstacle(
            f"its config names code in {size.absent_code}, which is not among its files, and services do not download",
            "Serve it from a folder that has that code, and name the code so in auto_map of config.json.",
            refuses=False,  # the hub cache of the services' user may have it
        )
    if not transformers or not size.family:
        return
    needed = [one for one in dict.fromkeys(["AutoConfig", auto_class]) if one not in own]
    answers = [transformers.knows(size.family, one) for one in needed]
    if False in answers and transformers.knows(size.family, "AutoConfig") is False:
        code = (
            f"the model's own code has no {needed[0]}"
            if own
            else "the model brings no code"
            if runs_own_code
            else "this engine runs no model's own code"
        )
        yield Obstacle(
            f"{transformers} of {lock.name} does not know the architecture {size.family}, and {code}",
            f"Serve another model, or take a transformers that knows it. {lock_line(lock, ['transformers==VERSION'])}",
        )
    elif False in answers:
        yield _lacks_class(size.family, lock, auto_class)
    elif None in answers:
        yield uncatalogued(lock, f"the architecture {size.family}")
