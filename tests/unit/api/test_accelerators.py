"""`acceleratorSelector.products` and `classOverrides[].selector.products` name GPUs by the same rule."""

import pytest

from enginefleet.api.spec.accelerators import ClassSelector, GpuFilter, gpu_class_name


def selects(entry, product):
    return GpuFilter(products=[entry]).admits(product, 80)


def overrides(entry, product):
    return ClassSelector(products=[entry]).matches(gpu_class_name(product, 80, "x86_64"))


@pytest.mark.parametrize("matches", [selects, overrides])
@pytest.mark.parametrize(
    ("entry", "product", "expected"),
    [
        ("A100", "NVIDIA A100-SXM4-80GB", True),
        ("a100 sxm4", "NVIDIA A100-SXM4-80GB", True),
        ("RTX 4090", "NVIDIA GeForce RTX 4090", True),
        ("NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 4090", True),
        ("GeForce RTX", "NVIDIA GeForce RTX 4090", True),
        ("NVIDIA RTX 4090", "NVIDIA GeForce RTX 4090", True),
        ("NVIDIA T4", "Tesla T4", True),
        ("Tesla A100", "NVIDIA A100-SXM4-80GB", True),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("NVIDIA L4", "NVIDIA L40S", False),
        ("A100 80GB", "NVIDIA A100-SXM4-80GB", False),
        ("?", "NVIDIA L4", False),
    ],
)
def test_both_selectors_match_a_product_alike(matches, entry, product, expected):
    assert matches(entry, product) is expected


@pytest.mark.parametrize(
    ("entry", "inside", "outside"),
    [
        ("GeForce", "NVIDIA GeForce RTX 4090", "NVIDIA L4"),
        ("Tesla", "Tesla T4", "NVIDIA L4"),
        ("GeForce RTX", "NVIDIA GeForce RTX 4090", "NVIDIA RTX A6000"),
        ("GeForce RTX", "NVIDIA GeForce RTX 4090", "Quadro RTX 6000"),
    ],
)
def test_a_brand_without_a_model_number_selects_only_that_brand(entry, inside, outside):
    assert selects(entry, inside)
    assert not selects(entry, outside)


def test_a_brand_alone_matches_no_class_since_class_names_omit_it():
    assert not overrides("GeForce", "NVIDIA GeForce RTX 4090")
