"""Gets AWS credentials, for S3 and for ECR."""

import re

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from enginefleet.diagnosis import Failure, Reason
from enginefleet.source.base import FetchContext
from enginefleet.source.credentials.settings import FetchSettings
from enginefleet.source.errors import network_failure
from enginefleet.source.network.guard import unguarded
from enginefleet.source.network.session import CONNECT_SECONDS
from enginefleet.transfer import aws

_TRANSIENT_CODES = ("IDPCommunicationError", "Throttling", "ThrottlingException", "RequestLimitExceeded")
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


def session_for(settings: FetchSettings, region: str | None) -> boto3.Session:
    """Returns a session with the Secret's keys, or else the default chain, which starts with the environment."""
    key, secret = map(settings.tenant.get, _KEYS)
    if bool(key) != bool(secret):
        raise Failure(Reason.SOURCE_UNAUTHORIZED, "the Secret needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    aws.keep_endpoint_to_s3()
    return boto3.Session(
        aws_access_key_id=key or None,
        aws_secret_access_key=secret or None,
        aws_session_token=(key and settings.tenant.get("AWS_SESSION_TOKEN")) or None,
        region_name=region,
    )


def registry_login(host: re.Match[str], context: FetchContext) -> str | None:
    """Returns the Authorization header for ECR, or None if the pod has no AWS identity."""
    settings, region = context.settings, host["region"]
    if settings.get("AWS_ENDPOINT_URL"):  # the keys are for that S3-compatible store, not for AWS
        settings = settings.without(*_KEYS)
    session = session_for(settings, aws.region(settings.administrator) or region)
    config = Config(
        connect_timeout=CONNECT_SECONDS,
        retries={"mode": "standard", "total_max_attempts": 4},
        use_fips_endpoint=bool(host["fips"]),
        use_dualstack_endpoint=bool(host["dual_stack"]),
    )
    with unguarded():
        try:
            if not (credentials := session.get_credentials()):
                return None
            credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError) as error:
            raise credentials_failure(error) from error
        try:
            answer = session.client("ecr", region, config=config).get_authorization_token()
        except ClientError as error:
            # Only the code: the messages can quote the key ID and the token.
            message = f"ECR in {region} answered {error_code(error)} to ecr:GetAuthorizationToken"
            raise Failure(_reason(error), message) from error
        except BotoCoreError as error:
            raise network_failure(error, f"a password from ECR in {region}") from error
    if not (token := (answer.get("authorizationData") or [{}])[0].get("authorizationToken")):
        raise Failure(Reason.SOURCE_UNAVAILABLE, f"ECR in {region} answered with no password")
    return f"Basic {token}"


def error_code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def credentials_failure(error: BotoCoreError | ClientError) -> Failure:
    return Failure(_reason(error), f"cannot get the pod's AWS credentials: {error}")


def _reason(error: BotoCoreError | ClientError) -> Reason:
    refused = (
        isinstance(error, ClientError)
        and error.response["ResponseMetadata"]["HTTPStatusCode"] < 500
        and error_code(error) not in _TRANSIENT_CODES
    )
    return Reason.SOURCE_UNAUTHORIZED if refused else Reason.SOURCE_UNAVAILABLE
