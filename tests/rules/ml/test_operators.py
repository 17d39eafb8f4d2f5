import pytest

from listed.ml import LINEAR, PREPROCESSING, TREES


@pytest.mark.parametrize("node", [*PREPROCESSING, *LINEAR, *TREES], ids=repr)
def test_agrees_with_a_witness(node):
    node.check()
