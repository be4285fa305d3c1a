"""Interpolation against eager, in each mode and rank, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

import firesteel
from firesteel import _core
from firesteel._compile.variants import specialize

MODES = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}


def settings(rank):
    for mode in ["nearest", "nearest-exact", *MODES[rank]]:
        for corners in [None] if mode.startswith("nearest") else [False, True]:
            for target in ({"scale_factor": 2}, {"scale_factor": 1.7}, {"size": (5, 1, 23)[-rank:]}):
                yield {"mode": mode, "align_corners": corners, **target}


def outcome(function, x):
    y = function(x := x.detach().requires_grad_())
    return y, *torch.autograd.grad(y, x, torch.linspace(-1, 1, y.numel()).view(y.shape).to(y.dtype))


def images():
    yield from (torch.randn(2, 3, *sizes) for sizes in [(301,), (7, 9), (3, 4, 9)])
    yield torch.randn(1, 8, 6, 67).contiguous(memory_format=torch.channels_last)
    yield torch.randn(2, 2, 4, 9, dtype=torch.float64)


@pytest.mark.parametrize("index", range(5))
def test_interpolation_is_native_and_matches_eager(index, device):
    x = list(images())[index]
    for options in settings(x.dim() - 2):

        def resize(x, options=options):
            return F.interpolate(x, **options)

        _core._census()
        got, want = outcome(specialize(resize), x), outcome(resize, x)
        torch.testing.assert_close(got[0], want[0], check_stride=True, msg=lambda text, o=options: f"{o}: {text}")
        torch.testing.assert_close(got[1], want[1], msg=lambda text, o=options: f"{o}: {text}")
        # Eager's own kernels disagree about some nearest elements, and the library then decides.
        may_decline = options["mode"].startswith("nearest") and options.get("scale_factor") != 2
        assert may_decline or not _core._census()[2], options


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_one_compile_resizes_images_of_every_size(mode):
    def resize(x):
        return F.interpolate(x, scale_factor=2, mode=mode).relu()

    compiled = firesteel.compile(resize, dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for sizes in [(2, 3, 5, 7), (4, 3, 11, 6), (3, 3, 2, 40)]:
            x = torch.randn(sizes)
            torch.testing.assert_close(outcome(compiled, x), outcome(resize, x))
