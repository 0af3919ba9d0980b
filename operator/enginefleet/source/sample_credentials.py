"""Which of the Secret's HTTP credentials go to `validation.samplesUri`. Nothing here touches the network.

They name no server, so they belong to the origin of `storageUri`. The other schemes' keys name their own endpoint.
"""

from dataclasses import dataclass, replace

from enginefleet.source.credentials import kserve
from enginefleet.source.credentials.settings import HTTP_KEYS, SAMPLES_HEADERS, SAMPLES_KEYS, FetchSettings
from enginefleet.source.network.origins import host_of, is_same_origin, is_web_url

_ADVICE = (
    ". The Secret's credentials for the model go to no other origin. If the samples need their own, add "
    f"SAMPLES_HTTP_BEARER_TOKEN, SAMPLES_HTTP_AUTHORIZATION or {SAMPLES_HEADERS} to the Secret"
)


@dataclass(frozen=True)
class SampleCredentials:
    first: FetchSettings
    if_refused: FetchSettings | None = None
    advice: str = ""
    """Ends the message of a refusal, where a credential was withheld."""


def credentials_for_samples(settings: FetchSettings, storage_uri: str, samples_uri: str) -> SampleCredentials:
    if not is_web_url(samples_uri):
        return SampleCredentials(settings)
    anonymous = settings.without(*HTTP_KEYS, kserve.HEADERS)
    if own := _own_keys(settings, samples_uri):
        return SampleCredentials(replace(anonymous, tenant={**anonymous.tenant, **own}))
    if is_same_origin(storage_uri, samples_uri):
        return SampleCredentials(settings)
    # KServe's headers name a host. They are the samples' over TLS, unless the model is on another port there.
    is_for_samples = samples_uri.startswith("https://") and host_of(storage_uri) != host_of(samples_uri)
    named = settings if is_for_samples else settings.without(kserve.HEADERS)
    first = named.without(*HTTP_KEYS)
    if not is_web_url(storage_uri) and first != named:
        # No other URL could be meant. But several models may share the Secret, so a public file gets no token.
        return SampleCredentials(first, if_refused=named)
    return SampleCredentials(first, advice=_ADVICE if first != settings else "")


def _own_keys(settings: FetchSettings, samples_uri: str) -> dict[str, str]:
    own = {key: value for name, key in SAMPLES_KEYS.items() if (value := settings.tenant.get(name))}
    if headers := settings.tenant.get(SAMPLES_HEADERS):
        kserve.parse_headers(SAMPLES_HEADERS, headers)  # so that an error names the user's key
        own |= {kserve.HOST: host_of(samples_uri) or "", kserve.HEADERS: headers}
    return own
