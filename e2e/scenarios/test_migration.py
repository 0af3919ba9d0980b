"""A team moves from KServe with its own manifest, Secret and bucket."""

import yaml

from e2e.cluster.shell import run
from e2e.harness.fleet import CLI
from e2e.models import tiny
from e2e.models.repositories import call
from e2e.simulation import gpus
from enginefleet.api.names import RETRY_ANNOTATION
from tests.servers.s3 import S3Server

SERVICE = """
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: moved
  annotations: {serving.kserve.io/storageSecretName: store}
spec:
  predictor:
    serviceAccountName: reader
    model:
      modelFormat: {name: triton}
      storageUri: s3://models/team
      resources: {limits: {nvidia.com/gpu: 1}}
"""


def test_an_imported_service_is_served_from_the_endpoint_that_its_secret_is_annotated_with(lab):
    lab.hardware(one=[gpus.l4()])
    with S3Server(lab.cluster.host_address) as s3:
        s3.create_bucket("models")
        s3.client.put_object(Bucket="models", Key="team/net/1/model.onnx", Body=tiny.times(2).SerializeToString())
        lab.apply_secret(lab.namespace, "store", {"awsAccessKeyID": s3.access_key, "awsSecretAccessKey": s3.secret_key})
        endpoint = (f"serving.kserve.io/s3-endpoint={s3.host}:{s3.port}", "serving.kserve.io/s3-usehttps=0")
        lab.kubectl("annotate", "secret/store", *endpoint)
        lab.kubectl("create", "serviceaccount", "reader")
        manifest = yaml.safe_load(run(CLI, "import", "-", input=SERVICE))
        lab.apply("moved", **manifest["spec"], rollout={"drainSeconds": 3, "minReadySeconds": 1})

        assert (
            "may not get secrets/store: allow that with a Role"
            in lab.wait_failure("moved", "SourceUnauthorized").message
        )
        lab.kubectl("create", "role", "store", "--verb=get", "--resource=secrets", "--resource-name=store")
        lab.kubectl("create", "rolebinding", "store", "--role=store", f"--serviceaccount={lab.namespace}:reader")
        lab.kubectl("annotate", "imodel/moved", f"{RETRY_ANNOTATION}=1")
        lab.wait_ready("moved")
    with lab.address("moved", "grpc") as address:
        lab.await_route(address)
        assert call(address, "net", tiny.X, "y")[0, 0] == 2
