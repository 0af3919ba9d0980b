"""Makes `suspend` also hold back the settings that need no rollout, by planning with the earlier ones."""

from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import LiveSettings


def settings_in_force(model: InferenceModel) -> LiveSettings:
    if model.spec.suspend and (earlier := model.status.history.settings):
        return earlier
    return LiveSettings.model_construct(**{name: getattr(model.spec, name) for name in LiveSettings.model_fields})


def with_settings(model: InferenceModel, settings: LiveSettings) -> InferenceModel:
    return model.replace(spec=model.spec.replace(**dict(settings))) if model.spec.suspend else model
