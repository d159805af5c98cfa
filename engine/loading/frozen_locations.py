"""Finding the reference and the reward models. That is done before the policy loads, whose weights they may share."""

from collections.abc import Sequence

from forktune.data.errors import InputError
from forktune.data.rendering.renderer import Renderer
from forktune.engine.config import schema
from forktune.engine.config.reward_schema import RewardSettings
from forktune.engine.distributed.frozen_model import FrozenRequest
from forktune.engine.rewards.combined import frozen_requests
from forktune.engine.store import provenance
from forktune.engine.store.folder import RunFolder
from forktune.engine.store.pins import Pins
from forktune.engine.store.saved_step import find_model, step_at
from forktune.models.files.locate import ModelLocation
from forktune.models.io.processors import vocabulary_of


def find_reference(model: schema.Model, policy: ModelLocation, renderer: Renderer, name: str | None) -> ModelLocation:
    if name is None:
        return policy  # as it is at step 0
    reference = _find(model, policy, name)
    if vocabulary_of(reference) != renderer.tokenizer.get_vocab():
        raise InputError("model.reference has another vocabulary than model.name. Choose one with the same.")
    return reference


def find_reward_models(
    model: schema.Model, policy: ModelLocation, rewards: Sequence[RewardSettings]
) -> dict[FrozenRequest, ModelLocation]:
    """An implicit reward asks for a run's model and then for that run's reference, which is to be as the run had it."""
    found = {}
    trained_against: dict[str | None, RunFolder] = {}
    for request in frozen_requests(rewards, model.trust_remote_code):
        run = trained_against.get(request.name) if request.head is None else None
        if run is None:
            found[request] = _find(model, policy, request.name)
        else:
            revision = run.config().model.revision if request.name == run.record.origin["start"] else None
            with Pins.of(run).applied():
                found[request] = find_model(request.name, revision, model.trust_remote_code)
        saved = step_at(str(found[request].folder))
        if request.head is None and saved is not None:
            trained_against[provenance.read(saved.model).get("reference")] = saved.folder
    return found


def _find(model: schema.Model, policy: ModelLocation, name: str) -> ModelLocation:
    """A name that is the policy's own, or its base's, means the same revision."""
    revisions = {policy.base: policy.revision, model.name: model.revision}
    return find_model(name, revisions.get(name), model.trust_remote_code)
