"""The constants that control the search, each with its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """A fraction is of the time budget, unless its comment says otherwise."""

    # Rungs.
    #: The cost triples at each rung, so one trial in three is promoted.
    reduction_factor: int = 3
    #: The first rung is lowered to this cost, so that there is time to compare several trials.
    first_job_fraction: float = 0.1
    #: More expensive rungs are dropped, since no trial could reach them after any exploration.
    max_job_fraction: float = 0.7

    # Exploration.
    #: The longest job, while the ensemble has yet to show which families matter.
    max_exploration_job_fraction: float = 0.15
    #: A job times out at this multiple of its estimate, if that exceeds the limit above.
    timeout_factor: float = 3.0
    #: The timeout of a black-box family's first job: its cost is unknown, and it may get no other.
    black_box_job_fraction: float = 0.45
    #: A black-box family is disabled after this many failures without a success. A single failure
    #: may be due to one configuration.
    max_failures: int = 8
    #: The weight of `Family.prior_share` in a priority, beside ensemble weights that sum to 1.
    prior_weight: float = 0.5
    #: A family with this prior gets an initial trial, or the first incumbent would get all time.
    min_strong_prior: float = 0.2
    #: So does a family whose first job is this cheap, since every family is best on some tables.
    cheap_job_fraction: float = 0.02
    #: A prior is multiplied by (best loss / family's loss) ** exponent, since a family seldom
    #: catches up. The factor has a minimum, since a low rung can mislead.
    prior_decay_exponent: float = 4.0
    min_prior_factor: float = 0.1

    # New trials.
    #: The probability that a sampled hyperparameter is replaced by that of the family's best trial.
    inherit_probability: float = 0.5
    #: The same for a preprocessing parameter, which mostly helps all families or none.
    inherit_preprocessing_probability: float = 0.7
    #: Up to this trial number, preprocessing is inherited only from the best trial of all families.
    last_global_inheritance_trial: int = 3
    #: If an ablation lowers the loss by this fraction, strong families without it get a new trial.
    min_ablation_gain: float = 0.03
    #: A target with less skewness does not benefit from a square root or a logarithm.
    min_skewness_to_transform: float = 0.8

    # Finishing: the ensemble's members are promoted as far as the time allows.
    #: It starts when the remaining time just covers it, but between these fractions. Earlier, the
    #: ensemble is unreliable, and later, the jobs are too short.
    earliest_finishing_fraction: float = 0.35
    latest_finishing_fraction: float = 0.7
    #: A trial with a lower priority is not promoted, since a few long jobs beat many short ones.
    min_finishing_priority: float = 0.12
    #: A promotion gains nothing unless it costs this multiple of the trial's previous job.
    min_cost_growth: float = 1.4
    #: Trials outside the ensemble are promoted too if the family's highest promotions lowered the
    #: loss by this fraction on average. Otherwise new trials gain more, as on most small tables.
    n_top_promotions: int = 3
    min_promotion_gain: float = 0.003
    #: A job that would leave less than this fraction of the remaining time gets all of it.
    min_remainder_fraction: float = 0.25
    #: A job is planned for this fraction of its allotted time, and times out at this multiple.
    time_margin: float = 0.96
    finishing_timeout_factor: float = 1.3

    # Early stopping.
    #: (result count, gain): stop if that many results, and the last two thirds of the elapsed time,
    #: lowered the loss by less than that fraction. Selection bias alone lowers a validation loss,
    #: so the gain is not 0.
    plateau: tuple[int, float] = 25, 0.004
    #: A stricter test for the first seconds, whose short jobs understate the gain of long ones.
    early_plateau: tuple[int, float] = 60, 0.0005
    early_plateau_seconds: float = 10.0

    #: Without a time budget, the planner simulates one slot per this many trials, and at least this
    #: many slots. More would occupy more cores, but fewer trials could learn from earlier ones.
    trials_per_slot: int = 4

    # Costs.
    #: The weight of one job in a family's runtime ratio. Jobs differ, so it is less than half.
    runtime_learning_rate: float = 0.4
    #: What building a feature matrix adds to the first job that needs it, and what crosses add.
    preprocessing_seconds_per_cell: float = 25e-9
    crosses_seconds_per_row: float = 1e-6

    # After the search.
    #: Reserved for the ensemble, the history and the part of calibration that has a fixed cost.
    fixed_postprocessing_seconds: float = 0.03
    #: The time for the quantile trees, clipped to this range of seconds. More does not help them.
    calibration_fraction: float = 0.012
    calibration_seconds_range: tuple[float, float] = 0.015, 0.08
    #: Reserved for predicting the training rows, to rescale the predictions to the target total.
    rescaling_fraction: float = 0.03
    #: Reserved for retraining the members on folds of whole groups, if the search splits groups.
    new_groups_fraction: float = 0.25
    #: A refit on a smaller fraction of its resource would differ too much from what was validated.
    min_refit_resource_fraction: float = 0.3
    #: Retrained members keep their weights unless new weights lower the loss by this fraction.
    #: Otherwise every refit would drop some members.
    min_reweighting_gain: float = 0.05
    #: Wider than `time_margin`, since the estimate comes from a fit on other rows.
    refit_time_margin: float = 0.9

    def get_calibration_seconds(self, time_budget: float) -> float:
        min_seconds, max_seconds = self.calibration_seconds_range
        return min(max(self.calibration_fraction * time_budget, min_seconds), max_seconds)

    def get_postprocessing_seconds(self, time_budget: float) -> float:
        return self.fixed_postprocessing_seconds + self.get_calibration_seconds(time_budget)

    def get_refit_fraction(self, n_rounds: int) -> float:
        """A refit trains only members, and one model where a job trained `n_rounds` in sequence."""
        return 0.7 / (n_rounds + 0.9)

    def get_grace_seconds(self, time_budget: float) -> float:
        """Return how long stopped jobs may take to return. `fit` may overrun by 5% or 0.3 s."""
        return min(0.1 + 0.015 * time_budget, 0.5)
