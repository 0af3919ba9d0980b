"""The host names of the clouds' image registries. Each pattern matches a whole host name, without a port."""

import re

# The region's form keeps out what customers can name under amazonaws.com, such as a bucket.
_REGION = r"(?P<region>[a-z]+(?:-[a-z]+)+-\d+)"
ECR = re.compile(
    rf"\d{{12}}\.dkr(?:\.|(?P<dual_stack>-))ecr(?P<fips>-fips)?\.{_REGION}"
    r"\.(?(dual_stack)on\.(?:aws|amazonwebservices\.com\.cn)|amazonaws\.(?:com|com\.cn|eu))"
)
ARTIFACT_REGISTRY = re.compile(r"[a-z0-9-]+-docker\.pkg\.dev|(?:[a-z]+\.)?gcr\.io")
ACR = re.compile(r"(?:[a-z0-9-]+\.)+azurecr\.(?P<cloud>io|cn|us)")
