"""The reward that a DPO-tuned model stands for: beta × (its log-prob − its reference's)."""

from collections.abc import Sequence

from forktune.data.errors import InputError
from forktune.data.storage import digest
from forktune.engine.config import schema
from forktune.engine.rewards.base import Responses, Reward, encode_for
from forktune.engine.runs import provenance
from forktune.engine.training.model_set import Session
from forktune.models.io import locate
from forktune.models.loaded_model import reward_head_file


class Implicit(Reward):
    def __init__(self, settings: schema.ImplicitReward, session: Session) -> None:
        self.settings, self.session = settings, session
        checkpoint = locate.find(settings.name, trust_remote_code=session.config.model.trust_remote_code)
        if reward_head_file(checkpoint):
            raise InputError(f"{settings.name} is a reward model, not a DPO-tuned one. Use type: classifier.")
        reference = settings.reference or provenance.read(checkpoint.folder).get("reference")
        if reference is None and checkpoint.adapter is None:
            raise InputError(
                f"The implicit reward {settings.name} does not say what it was tuned from. Set its reference."
            )
        self.tuned, self.encoder = session.frozen(settings.name)
        self.reference, _ = session.frozen(reference or checkpoint.base)
        self.fingerprint = digest(
            self.tuned.fingerprint, self.reference.fingerprint, self.encoder.fingerprint, settings.beta
        )

    def __call__(self, groups: Sequence[Responses]) -> list[float]:
        forks = encode_for(self.session, self.settings.name, self.encoder, groups)
        pairs = zip(self.tuned.score(forks), self.reference.score(forks), strict=True)
        gaps = [tuned.logps.sum(-1) - reference.logps.sum(-1) for tuned, reference in pairs]
        return [self.settings.beta * gap for own in gaps for gap in own.tolist()]
