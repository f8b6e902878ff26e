"""The families that `AutoRegressor` knows by name."""

from collections.abc import Sequence, Set

from cookoff.families.base import Capability, Family, has_capability
from cookoff.families.gp import GaussianProcessFamily
from cookoff.families.kernels import SmootherFamily, SupportVectorFamily
from cookoff.families.linear import LinearFamily
from cookoff.families.network import NetworkFamily
from cookoff.families.trees import BoostingFamily, ForestFamily

#: In a search, the first family runs the preprocessing ablations for all others.
FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (
        BoostingFamily(),
        GaussianProcessFamily(),
        NetworkFamily(),
        LinearFamily(),
        ForestFamily(),
        SmootherFamily(),
        SupportVectorFamily(),
    )
}


def filter_families(
    families: Sequence[Family], requirements: Set[Capability]
) -> tuple[tuple[Family, ...], tuple[str, ...]]:
    """Return the families that have all `requirements`, and the names of the others.

    Raise ValueError if no family has them.
    """

    def is_supported(family: Family) -> bool:
        return all(has_capability(family, capability) for capability in requirements)

    excluded = tuple(family.name for family in families if not is_supported(family))
    if len(excluded) == len(families):
        alternatives = [family.name for family in filter(is_supported, FAMILIES.values())]
        raise ValueError(
            f"This fit requires {describe_capabilities(requirements)}, which none of "
            f"families={list(excluded)} supports. Add one of {', '.join(alternatives)}."
        )
    return tuple(filter(is_supported, families)), excluded


def describe_capabilities(capabilities: Set[Capability]) -> str:
    return " and ".join(sorted(capability.name.lower() for capability in capabilities))
