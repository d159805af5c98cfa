"""A model on its device, ready to train or to score. `models/build.py` makes one."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import nn

from forktune.data.fork import Fork
from forktune.models.adapters.adapter_set import Adapters
from forktune.models.adapters.stored import TRAINED
from forktune.models.attention.packing import LayerCache
from forktune.models.files.locate import ModelLocation
from forktune.models.options import Runtime, Trainable
from forktune.models.scoring.plan import UNMODIFIED, Distribution, ScoringPlan
from forktune.models.scoring.scorer import ScoringModel
from forktune.models.scoring.scores import Scores
from forktune.models.start_weights import StartWeights
from forktune.models.towers.cache import TowerCache


@dataclass(frozen=True, eq=False)
class LoadedModel:
    location: ModelLocation
    trainable: Trainable
    runtime: Runtime
    scorer: ScoringModel
    plan: ScoringPlan
    adapters: Adapters
    tower_cache: TowerCache
    # The frozen models that these weights can stand for, each with the adapters that make it.
    switchable: dict[ModelLocation, list[str]]
    start_weights: StartWeights  # of the parameters that train whole; of none, when none is `switchable`
    # What each layer keeps of a token, which gives the KV cache its shapes. The checks for sampling find it.
    carried: dict[nn.Module, LayerCache] = field(default_factory=dict)

    def score(self, forks: Sequence[Fork], distribution: Distribution = UNMODIFIED, entropy: bool = False) -> Scores:
        """Run one forward pass."""
        return self.scorer(forks, self.plan, distribution, entropy)

    @contextlib.contextmanager
    def as_frozen(self, location: ModelLocation) -> Iterator[None]:
        """Within this, the weights are those of a `switchable` model, such as this one as it was at step 0."""
        with self.start_weights.swapped_in(), self.adapters.only(self.switchable[location]):
            yield

    @contextlib.contextmanager
    def with_dropout(self) -> Iterator[None]:
        """LoRA's dropout is the only kind, and it is on only in passes that give gradients."""
        modules = [one for one in self.adapters.trained_modules("lora_dropout") if isinstance(one, nn.Dropout)]
        if modules:  # DoRA goes by the mode of the whole layer
            modules += [layer for layer in self.adapters.layers.values() if TRAINED in layer.lora_variant]
        try:
            for module in modules:
                module.training = True
            yield
        finally:
            for module in modules:
                module.training = False
