"""The two kinds of model that a snapshot is made of."""

from pydantic import BaseModel, ConfigDict


class Reading(BaseModel):
    """What the agent builds. It travels with each request, so an unknown key is a bug, and could hide a fault."""

    model_config = ConfigDict(extra="forbid")


class Stored(BaseModel):
    """A record that is read from a host's disk as it is. Another release may have given it more keys."""
