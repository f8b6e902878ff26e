"""The hyperparameters of a family's new trials: its portfolio, then samples near the best ones."""

import zlib

import numpy as np

from cookoff.automl.data.training_set import TrainingSet
from cookoff.automl.search.policy import Policy
from cookoff.families.base import Capability, Family, Params, Shape, has_capability
from cookoff.search.space import make_sampler

_SKEWNESS_SAMPLE_ROWS = 20_000
# A row's weight halves for each such fraction of the training rows that is newer. None: no decay.
_HALF_LIVES = (None, 0.25, 0.6, 0.08)
# With more rows that ablation costs too much, and only sampled trials try a half-life.
_MAX_ROWS_FOR_HALF_LIFE_ABLATION = 200_000


def build_preprocessing_space(
    family: Family, data: TrainingSet, policy: Policy
) -> dict[str, list[object]]:
    """Return the parameters that the search applies for every family, each default first."""
    if has_capability(family, Capability.BLACK_BOX):
        return {}
    space: dict[str, list[object]] = {"formulas": [True, False]}
    # Crosses have small categories, so only held-out folds can validate them. They also substitute
    # for nearest neighbors, and mislead a kernel method that has those.
    if not data.trains_on_all_rows(family):
        space["keys"] = [False, True]
    sample = data.y_standardized[:: -(-len(data.y) // _SKEWNESS_SAMPLE_ROWS)]
    if np.mean(sample**3) > policy.min_skewness_to_transform and not data.uses_link(family):
        space["target"] = [*data.objective.get_target_transforms(data.y)]
    if data.splitter.time is not None:
        space["half_life"] = [*_HALF_LIVES]
    if has_capability(family, Capability.ANY_LOSS) and not data.objective.is_squared:
        space["loss"] = [*data.objective.training_losses]
    return space


class TrialProposer:
    """With `runs_ablations`, the first trials each change one preprocessing parameter."""

    def __init__(
        self,
        family: Family,
        shape: Shape,
        data: TrainingSet,
        policy: Policy,
        *,
        runs_ablations: bool,
    ) -> None:
        self._seed, self._policy = zlib.crc32(f"{data.seed} {family.name}".encode()), policy
        self._preprocessing = build_preprocessing_space(family, data, policy)
        self._defaults = {name: values[0] for name, values in self._preprocessing.items()}
        self._is_homoscedastic = has_capability(family, Capability.HOMOSCEDASTIC)
        self._portfolio = family.portfolio(shape)
        ablations = self._list_ablations(shape) if runs_ablations else []
        #: The number of ablation trials, including the one with all defaults.
        self.n_ablations = len(ablations)
        if ablations:
            self._portfolio[:1] = [self._defaults | self._portfolio[0] | each for each in ablations]
        space = family.space(shape)
        self.sampler = make_sampler(space, self._seed, data.options.sampler) if space else None
        #: By trial number, of the trials that have started in this run or in the one it resumes.
        self.started_params: dict[int, Params] = {}
        self._incumbents: tuple[Params, Params] = {}, {}
        self._proposed_params: dict[int, Params] = {}

    @property
    def max_distinct_trials(self) -> int | None:
        """The number of trials before hyperparameters repeat, or None if that is unlimited."""
        if self.sampler is None:
            return len(self._portfolio)
        size = self.sampler.space.size
        return None if self._preprocessing or size is None else len(self._portfolio) + size

    def set_incumbents(self, family_best: Params, overall_best: Params) -> None:
        """Set the trials from which all trials that have not started inherit."""
        if (family_best, overall_best) != self._incumbents:
            self._incumbents, self._proposed_params = (family_best, overall_best), {}

    def has_tried_preprocessing(self, params: Params) -> bool:
        """Return whether a started trial has the preprocessing parameters of `params`."""
        return any(
            all(tried.get(name, v) == params.get(name, v) for name, v in self._defaults.items())
            for tried in self.started_params.values()
        )

    def get_params(self, number: int) -> Params:
        if number in self.started_params:
            return self.started_params[number]
        if number not in self._proposed_params:
            self._proposed_params[number] = self._propose_params(number, *self._incumbents)
        return self._proposed_params[number]

    def _list_ablations(self, shape: Shape) -> list[Params]:
        skipped = ["formulas", *["half_life"] * (shape.rows > _MAX_ROWS_FOR_HALF_LIFE_ABLATION)]
        space = self._preprocessing.items()
        return [{}, *({name: v[1]} for name, v in space if name not in skipped and len(v) > 1)]

    def _propose_params(self, number: int, family_best: Params, overall_best: Params) -> Params:
        rng, policy = np.random.default_rng([self._seed, number]), self._policy
        # A family's first trials say less about preprocessing than the ablations do.
        is_experienced = family_best and number > policy.last_global_inheritance_trial
        preprocessing = {}
        for name, values in self._preprocessing.items():
            if number > 1 and rng.random() > policy.inherit_preprocessing_probability:
                preprocessing[name] = values[rng.integers(len(values))]
            else:
                parent = family_best if is_experienced and rng.random() < 0.5 else overall_best
                preprocessing[name] = parent.get(name, self._defaults[name])
        if number == 0 and self._is_homoscedastic and preprocessing.get("target") == "plain":
            preprocessing["target"] = "sqrt"
        if number < len(self._portfolio) or self.sampler is None:
            return preprocessing | self._portfolio[number]
        sampled = self.sampler.settings(number)
        inherited = {
            name: family_best[name]
            for name in sampled
            if name in family_best and rng.random() < policy.inherit_probability
        }
        if len(inherited) < len(sampled) and self.sampler.space.size is None:
            sampled |= inherited
        return preprocessing | sampled
