"""Rust checks the uses of an operator id against its declaration. This checks the declarations against PyTorch."""

import re
from pathlib import Path

import pytest
import torch

DECLARATIONS = Path(__file__).parents[2] / "crates/ir/src/op/aten.rs"


@pytest.mark.skipif(torch.__version__ < (2, 16), reason="some of the operators are newer")
def test_every_declared_operator_exists() -> None:
    defaults, overloads = re.findall(r'"aten":(.*?)\}', DECLARATIONS.read_text(), re.DOTALL)
    declared = [(name, "default") for name in defaults.split()]
    declared += [(name, one) for name, several in re.findall(r"(\w+)\[(.*?)\]", overloads) for one in several.split()]
    assert len(declared) > 500
    assert [pair for pair in declared if not hasattr(getattr(torch.ops.aten, pair[0], None), pair[1])] == []
