"""Detectors in the accuracy check.

The engine's NonMaxSuppression is written in NumPy, from TensorRT's documentation.
"""

import numpy as np
import onnx
import pytest

from enginefleet.diagnosis import Failure, Reason
from enginefleet.engine.onnx.accuracy.reference import OnnxRuntimeSession
from tests.onnx_models import normal, parse, save
from tests.unit.engine.specs import span

OVERLAP = 0.5
SIDES = ("then", "else")
PROFILES = [{"x": span([1, 24], [3, 24], [2, 24])}]


def tensorrt_nms(boxes, scores, most, threshold, limit=5000, overlap=OVERLAP):
    selected = []
    for item, (corners, own) in enumerate(zip(boxes, scores, strict=True)):
        areas, kept = np.prod(corners[:, 2:] - corners[:, :2], axis=1), [[] for _ in own]
        for kind, box in zip(*np.unravel_index(np.argsort(-own, axis=None)[:limit], own.shape), strict=True):
            if own[kind, box] <= threshold or len(kept[kind]) == most:
                continue
            others = corners[kept[kind]]
            sides = np.minimum(others[:, 2:], corners[box, 2:]) - np.maximum(others[:, :2], corners[box, :2])
            shared = np.prod(sides.clip(0), axis=1)
            if not (shared > overlap * (areas[kept[kind]] + areas[box] - shared)).any():
                kept[kind].append(box)
                selected.append((item, kind, box))
    return np.array(selected, np.int64).reshape(-1, 3)


def anchors(count):
    corners = normal(1, count, 2) * np.sqrt(count) / 6
    return np.concatenate([corners, corners + 1], axis=2).astype(np.float32)


class Detector:
    """A detector that also outputs its scores, so that the suppression can run on the engine's own FP16 ones."""

    def __init__(self, classes, count, most, threshold):
        self.most, self.threshold, self.anchors = most, threshold, anchors(count)
        self.model = parse(
            f"""g (float[n, 24] x) => (float[n, {classes}, {count}] scores, int64[k, 3] found, float[k, 4] where,
                                    int64[k] kind) {{
                logits = MatMul(x, w) flat = Sigmoid(logits) scores = Reshape(flat, grid)
                rows = Shape<end = 1>(x) size = Concat<axis = 0>(rows, rest) boxes = Expand(anchors, size)
                found = NonMaxSuppression(boxes, scores, most, overlap, threshold)
                box = Gather<axis = 1>(found, last) where = Gather(table, box) kind = Gather<axis = 1>(found, one)
            }}""",
            w=normal(24, classes * count) / 5,
            grid=np.array([0, classes, count]),
            rest=np.array([1, 1]),
            one=np.array(1),
            last=np.array(2),
            anchors=self.anchors,
            table=self.anchors[0],
            most=np.array([most]),
            overlap=np.float32([OVERLAP]),
            threshold=np.float32([threshold]),
        )

    def engine(self, corrupt=lambda found: found, **changes):
        def answers(answer, _):
            boxes = np.repeat(self.anchors, len(answer["scores"]), axis=0)
            settings = {"most": self.most, "threshold": self.threshold} | changes
            found = corrupt(tensorrt_nms(boxes, answer["scores"], **settings))
            return {"found": found, "where": self.anchors[0, found[:, 2]], "kind": found[:, 1]}

        return answers


FEW, CROWDED = Detector(5, 60, 60, 0.7), Detector(30, 200, 200, 0.1)


@pytest.mark.parametrize(
    ("detector", "precision"), [(FEW, "fp16"), (FEW, "fp32"), pytest.param(CROWDED, "fp16", marks=pytest.mark.long)]
)
def test_a_right_detector_of_several_classes_passes(verify_model, detector, precision):
    verified = verify_model(detector.model, fault=detector.engine(), profiles=PROFILES, precision=precision)
    assert "boxes come by score, from each item's best 5,000" in verified.interface.comparisons["where"]
    assert "5,000" not in verified.interface.comparisons["scores"]


@pytest.mark.parametrize(
    "fault",
    [
        FEW.engine(lambda found: (found + np.array([0, 1, 0])) % [9, 5, 60]),
        FEW.engine(lambda found: found[found[:, 1] != 3]),
        FEW.engine(lambda found: found * [0, 1, 1]),
        FEW.engine(lambda found: found[::-1]),
        FEW.engine(overlap=1),
        FEW.engine(threshold=0.8),
        FEW.engine(most=3),
        FEW.engine(limit=20),
    ],
    ids=["other-class", "lost-class", "other-item", "worst-first", "no-suppression", "threshold", "too-few", "limit"],
)
def test_a_wrong_detector_fails(verify_model, fault):
    with pytest.raises(Failure, match="output 'found'") as raised:
        verify_model(FEW.model, fault=fault, profiles=PROFILES)
    assert raised.value.reason is Reason.ACCURACY_LOSS


@pytest.mark.parametrize(
    ("output", "corrupt"),
    [
        ("kind", lambda kind: (kind + 1) % 8),
        ("kind", lambda kind: np.where(kind == 3, 2, kind)),
        ("where", lambda where: where[np.arange(len(where)) // 2 * 2]),
        ("where", lambda where: where[::-1]),
    ],
    ids=["other-class", "two-classes-as-one", "boxes-twice", "worst-first"],
)
def test_a_wrong_output_fails_even_where_every_place_in_the_list_is_a_near_tie(verify_model, output, corrupt):
    dense, profiles = Detector(8, 150, 150, 0.3), [{"x": span([1, 24], [1, 24])}]
    with pytest.raises(Failure, match=f"AccuracyLoss: output '{output}'"):
        verify_model(dense.model, fault=lambda answer, _: {output: corrupt(answer[output])}, profiles=profiles)


def test_boxes_whose_overlap_is_near_the_limit_may_both_stay(verify_model):
    """Its scores are far from the threshold, and its first two boxes overlap by 0.501."""
    detector = Detector(2, 12, 12, 0.0)
    detector.anchors[0, :2] = [[50, 50, 51, 51], [50, 50, 51, 50.501]]
    for tensor in detector.model.graph.initializer:
        if tensor.name in ("anchors", "table"):
            tensor.raw_data = detector.anchors.tobytes()
    verify_model(detector.model, fault=detector.engine(overlap=0.502), profiles=PROFILES)


@pytest.mark.parametrize(
    ("opset", "threshold", "in_a_branch"), [(10, 0.1, False), (13, None, True), (21, 2.0, False)], ids=str
)
def test_the_reference_orders_and_limits_as_tensorrt(tmp_path, opset, threshold, in_a_branch):
    call = f"NonMaxSuppression(boxes, scores, most, overlap{', bar' * (threshold is not None)})"
    if in_a_branch:
        branches = (f"{side}_branch = g () => (int64[k, 3] in_{side}) {{ in_{side} = {call} }}" for side in SIDES)
        call = f"If(yes) <{', '.join(branches)}>"
    model = parse(
        f"g (float[2, 300, 4] boxes, float[2, 20, 300] scores) => (int64[k, 3] found) {{ found = {call} }}",
        opset,
        most=np.array([2**63 - 1]),
        overlap=np.float32([OVERLAP]),
        bar=np.float32([threshold or 0]),
        yes=np.array(True),
    )
    onnx.checker.check_model(model)
    scores = np.random.default_rng(0).permutation(np.linspace(0.05, 1, 12000, dtype=np.float32)).reshape(2, 20, 300)
    inputs = {"boxes": np.repeat(anchors(300), 2, axis=0), "scores": scores}

    found = OnnxRuntimeSession(save(model, tmp_path)).run(inputs)["found"]

    np.testing.assert_array_equal(found, tensorrt_nms(*inputs.values(), 300, threshold or 0))


def best_300():
    """Returns a graph that ends as DETR does. It also outputs its scores, so that FP16 ones decide the order."""
    return parse(
        """g (float[n, 24] x) => (float[n, 4000] scores, int64[n, 300] kind, float[n, 300, 4] where) {
            logits = MatMul(x, w) scores = Sigmoid(logits) best, places = TopK(scores, k)
            kind = Mod(places, classes) box = Div(places, classes) where = Gather(table, box)
        }""",
        w=normal(24, 4000) / 20,
        k=np.array([300]),
        classes=np.array(8),
        table=anchors(500)[0],
    )


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_right_list_from_top_k_passes(verify_model, precision):
    verify_model(best_300(), profiles=PROFILES, precision=precision)


@pytest.mark.parametrize(
    ("output", "corrupt"),
    [("kind", np.zeros_like), ("kind", lambda kind: (kind + 1) % 8), ("where", lambda where: where[:, ::-1])],
    ids=["one-class", "other-class", "worst-first"],
)
def test_a_wrong_list_from_top_k_fails_among_near_ties(verify_model, output, corrupt):
    with pytest.raises(Failure, match=f"AccuracyLoss: output '{output}'"):
        verify_model(best_300(), fault=lambda answer, _: {output: corrupt(answer[output])}, profiles=PROFILES)
