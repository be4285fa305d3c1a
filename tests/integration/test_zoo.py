"""A few of the public architectures that `make zoo` runs."""

import pytest
import torch
from tools.zoo.architectures import ARCHITECTURES
from tools.zoo.trial import try_out

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(("name", "quick"), [("mistral", False), ("t5", True), ("efficientnet", True), ("unet", True)])
def test_architecture_equals_eager(name, quick):
    with torch._dynamo.config.patch(recompile_limit=64):
        outcome = try_out(ARCHITECTURES[name].build(), quick, profiled=False)
    assert outcome.graphs >= 1
    assert outcome.problems == []
