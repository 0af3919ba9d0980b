"""Keeps a model's tokens until its annotation asks for new ones."""

from collections.abc import Iterable

from enginefleet.api.gpunode import Assignment
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import ModelStatus
from enginefleet.api.tokens import Tokens, legacy_token, owner_of, token_hash


def choose_tokens(model: InferenceModel, last: Tokens | None, assigned: Iterable[Assignment], fresh: Tokens) -> Tokens:
    """Returns the tokens for this plan. `last` are those of the previous plan.

    After a restart of the operator, the log token is recovered from the status and the transfer token from the nodes.
    """
    if last and last.rotation == fresh.rotation:
        return last
    if not (log := model.status.log_token) or model.status.history.rotation != fresh.rotation:
        return fresh
    # A node that a rotation has not reached yet has the old log token too. If no node has the transfer token,
    # nothing is lost with it.
    owner, log_hash = owner_of(legacy_token(model.metadata)), token_hash(log)
    kept = (each.token for each in assigned if (each.owner, each.log_token_hash) == (owner, log_hash))
    return Tokens(next(kept, fresh.transfer), log, fresh.rotation)


def with_tokens(status: ModelStatus, tokens: Tokens) -> ModelStatus:
    return status.replace(log_token=tokens.log, history=status.history.replace(rotation=tokens.rotation))


def for_earlier_agent(assignment: Assignment, model: InferenceModel) -> Assignment:
    """Gives an agent before 0.3.0 the legacy token, since it derives the files' owner from that."""
    return assignment.replace(token=legacy_token(model.metadata), owner="", log_token_hash="")
