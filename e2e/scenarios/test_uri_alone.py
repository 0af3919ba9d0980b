"""The README's example: a real model, of which the manifest gives only the URI."""

import numpy as np
import pytest
import yaml

from e2e.cluster.shell import REPOSITORY
from e2e.simulation import gpus

pytestmark = pytest.mark.long


def test_minilm_gets_a_profile_from_its_graph_and_answers_at_its_largest(lab):
    lab.hardware(one=[gpus.l4()])
    uri = yaml.safe_load((REPOSITORY / "examples/minilm.yaml").read_text())["spec"]["storageUri"]
    lab.apply("minilm", storageUri=uri)

    interface = lab.wait_ready("minilm", 240).interface
    assert sorted(interface.derived_inputs) == ["attention_mask", "input_ids", "token_type_ids"]
    assert interface.accepted_shapes[0]["input_ids"].max == [8, 512]
    assert interface.joining.enabled
    largest = {name: np.ones((8, 512), np.int64) for name in interface.derived_inputs}
    assert lab.infer("minilm", largest, "last_hidden_state").shape == (8, 512, 384)
