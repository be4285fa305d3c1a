"""Which attention masks are known to hide nothing."""

import os
import types

import pytest
import torch
import torch.nn.functional as F

from firesteel._record.masks import drop_vacuous_masks


def everything(n, device):
    return ((torch.arange(n, device=device) + 0)[None, None, :, None] >= 0).expand(2, -1, n, n)


def shifted(n, device):
    return ((torch.arange(n, device=device) + -1)[None, None, None, :] >= 0).expand(2, -1, n, n)


def from_below_zero(n, device):
    return (torch.arange(-1, n - 1, device=device)[None, None, None, :] >= 0).expand(2, -1, n, n)


def written_through_a_view(n, device):
    mask = torch.arange(n, device=device) >= 0
    mask[:2].zero_()
    return mask.expand(2, 1, n, n)


@pytest.mark.parametrize("folder", ["transformers", "my_model"])
@pytest.mark.parametrize("original", [everything, shifted, from_below_zero, written_through_a_view])
def test_only_a_mask_that_hides_nothing_and_that_eager_would_not_get_is_dropped(original, folder):
    code = original.__code__.replace(co_filename=os.path.join(folder, "masking_utils.py"))
    make_mask = types.FunctionType(code, globals())

    def f(x):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=make_mask(5, x.device))

    def backend(module, _):
        drop_vacuous_masks(module)
        masks.extend(node.kwargs["attn_mask"] for node in module.graph.nodes if "attn_mask" in node.kwargs)
        module.recompile()
        return module

    masks, x = [], torch.randn(2, 1, 5, 8)
    torch.testing.assert_close(torch.compile(f, backend=backend)(x), f(x))
    assert [mask is None for mask in masks] == [original is everything and folder == "transformers"]
