"""The check on shapes notices a wrong one, also after calls that were right."""

import pytest
import torch
from jaxtyping import Float
from torch import Tensor

from tests.shapes import checked


def test_a_call_that_differs_from_those_that_passed_is_checked():
    @checked
    def first(x: Float[Tensor, " n"], y: Float[Tensor, " n"] | list[Float[Tensor, " n"]]):
        return x

    two, three = torch.ones(2), torch.ones(3)
    for right, wrong in [(two, three), (two, two.long()), (two, None), ([two], [three])]:
        assert first(two, right) is two
        for _ in range(2):
            with pytest.raises(AssertionError, match="y is"):
                first(two, wrong)
