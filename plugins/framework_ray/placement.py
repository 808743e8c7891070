"""How many replicas there are, and what each asks of the cluster."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from framework import LoadError
from framework_ray.options import RayOptions

logger = logging.getLogger("framework.ray")

# Ray spreads only actors that ask for something. This leaves the cluster's CPUs to others, and keeps off nodes that
# offer none, as head nodes do.
_TOKEN_CPU = 0.01


@dataclass(frozen=True)
class Placement:
    replicas: int
    gpus: float
    cpus: float

    def __str__(self) -> str:
        return f"{self.gpus:g} GPUs" + (f" and {self.cpus:g} CPUs" if self.cpus >= 1 else "")


def place(options: RayOptions, nodes: Sequence[Mapping[str, float]], *, may_grow: bool) -> Placement:
    """`nodes` are each live node's resources."""
    gpus = options.gpus_per_replica
    if gpus is None:
        needs_none = options.inner_options.get("device") == "cpu" or "base_url" in options.inner_options
        gpus = options.ranks if any(node.get("GPU") for node in nodes) and not needs_none else 0
    cpus = options.cpus_per_replica or _TOKEN_CPU
    needs = {name: amount for name, amount in {"GPU": gpus, "CPU": cpus}.items() if amount}
    room = [min(int(node.get(name, 0) / amount + 1e-6) for name, amount in needs.items()) for node in nodes]
    usual = sum(room) if gpus or options.cpus_per_replica else sum(map(bool, room))
    placement = Placement(options.replicas or max(usual, 1), gpus, cpus)
    if placement.replicas > sum(room):
        shortage = f"Ray has room for {sum(room)} of {placement.replicas} replicas with {placement} each"
        if not may_grow:
            raise LoadError(shortage)
        logger.warning("%s; waiting up to %g s for more nodes", shortage, options.placement_timeout)
    return placement
