"""Which trials are promoted in the finishing phase, and how much time each gets."""

from typing import NamedTuple

from cookoff.automl.ensemble.selection import CandidatePool
from cookoff.automl.search.family_search import FamilySearch
from cookoff.automl.search.policy import Policy
from cookoff.automl.search.trial import TrialPlan


class PromotionCandidate(NamedTuple):
    #: The trial's part of its family's priority.
    priority: float
    search: FamilySearch
    number: int

    @property
    def top_rung_seconds(self) -> float:
        return self.search.estimate_seconds(self.number, self.search.rungs[-1])


def select_promotion_candidates(
    priorities: dict[FamilySearch, float],
    pool: CandidatePool,
    remaining_seconds: float,
    policy: Policy,
) -> list[PromotionCandidate]:
    """Return the paused trials that can still be promoted, highest priority first."""
    candidates = []
    for search, family_priority in priorities.items():
        fractions = _split_priority(search, pool, policy.time_margin * remaining_seconds)
        by_trial = {number: family_priority * fraction for number, fraction in fractions.items()}
        # Trials with a low priority yield it to the family's others.
        numbers = [n for n in by_trial if by_trial[n] >= 2 * policy.min_finishing_priority]
        numbers = numbers or list(by_trial)[:1]
        for number in numbers:
            fraction = by_trial[number] / sum(by_trial[other] for other in numbers)
            candidates.append(PromotionCandidate(fraction * sum(by_trial.values()), search, number))
    return sorted(candidates, key=lambda candidate: -candidate.priority)


def _split_priority(search: FamilySearch, pool: CandidatePool, seconds: float) -> dict[int, float]:
    """Return each promotable trial's fraction of the family's priority, by ensemble weight.

    If promotions pay, the first trial gets more, even if it is no member: long jobs differ in
    their seeds and hyperparameters, so one more improves the ensemble.
    """
    weights = pool.get_family_weights(search.family.name)
    ranked = sorted(pool.list_family(search.family.name), key=lambda c: -weights.get(c, 0))
    numbers = {candidate: TrialPlan.from_job(candidate.record.job).number for candidate in ranked}
    promotable = [c for c in ranked if search.can_promote(numbers[c], seconds)]
    fractions = {numbers[c]: weights[c] / sum(weights.values()) for c in promotable if c in weights}
    if promotable and search.benefits_from_promotion:
        n_finished = sum(member not in promotable for member in weights)
        extra = max(1 / (1 + n_finished) - sum(fractions.values()), 0)
        first = numbers[promotable[0]]
        fractions[first] = fractions.get(first, 0) + extra
    return fractions


def allocate_seconds(
    candidates: list[PromotionCandidate],
    remaining_seconds: float,
    core_seconds: float,
    policy: Policy,
) -> float:
    """Return the time of `candidates[0]`, if `core_seconds` are divided by priority.

    Time that a candidate cannot use, past its top rung or the deadline, goes to the others.
    """
    caps = {c: min(c.top_rung_seconds / policy.time_margin, remaining_seconds) for c in candidates}
    order = sorted(candidates, key=lambda candidate: caps[candidate] / candidate.priority)
    for index, candidate in enumerate(order):
        total_priority = sum(other.priority for other in order[index:])
        seconds = min(caps[candidate], core_seconds * candidate.priority / total_priority)
        if candidate == candidates[0]:
            break
        core_seconds -= seconds
    if seconds > (1 - policy.min_remainder_fraction) * remaining_seconds:
        return remaining_seconds
    # Without this epsilon, a rounding error could leave the job just short of the top rung.
    return seconds * (1 + 1e-9 * (seconds == caps[candidates[0]]))
