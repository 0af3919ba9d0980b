"""Keep a model's tokens until its annotation asks for new ones."""

from collections.abc import Iterable

from enginefleet.api.gpunode import Assignment
from enginefleet.api.model import InferenceModel
from enginefleet.api.model_status import ModelStatus
from enginefleet.api.tokens import Tokens, legacy_token, owner_of, token_hash


def choose_tokens(model: InferenceModel, last: Tokens | None, assigned: Iterable[Assignment], fresh: Tokens) -> Tokens:
    """`last` are those of the last plan. After a restart, the status has the log token, and the nodes the other."""
    if last and last.rotation == fresh.rotation:
        return last
    if not (log := model.status.log_token) or model.status.history.rotation != fresh.rotation:
        return fresh
    # A node that a rotation has not reached yet has the old log token too. If no node has the transfer token,
    # nothing is lost with it.
    owner, log_hash = owner_of(legacy_token(model.metadata)), token_hash(log)
    kept = (job.token for job in assigned if (job.owner, job.log_token_hash) == (owner, log_hash))
    return Tokens(next(kept, fresh.transfer), log, fresh.rotation)


def with_tokens(status: ModelStatus, tokens: Tokens) -> ModelStatus:
    return status.replace(log_token=tokens.log, history=status.history.replace(rotation=tokens.rotation))


def for_earlier_agent(assignment: Assignment, model: InferenceModel) -> Assignment:
    """An agent that is yet to be upgraded names the files' owner after the token, so it must keep the one it has."""
    return assignment.replace(token=legacy_token(model.metadata), owner="", log_token_hash="")
