"""What a call does around its kernels: reading arguments, and making results."""

import sys

import pytest
import torch


def compiled(function):
    return torch.compile(function, backend="firesteel", fullgraph=True)


@pytest.mark.parametrize("rank", [0, 1, 5, 6, 9])
def test_sizes_strides_and_offsets_are_read_at_any_rank(rank):
    def scaled(x):
        return x * 2 + 1

    whole = torch.randn(*[2] * rank, 3)
    x = whole[..., 1].permute(tuple(reversed(range(rank))))
    result = compiled(scaled)(x)
    torch.testing.assert_close(result, scaled(x), check_stride=True)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("back", [(0, 1), (1, 0), (1, 2)])
def test_a_result_that_is_transposed_twice_is_eagers_view(requires_grad, back):
    def twice(x):
        made = x.sin()
        once = made.transpose(0, 1)
        return made, once, once.transpose(*back)

    def observed(function):
        made, once, again = function(x)
        again.mul_(weight)
        (gradient,) = torch.autograd.grad(made.square().sum(), weight)
        facts = again._base is made, again is made, again.stride(), made._version, once.requires_grad
        return [made, once, again, gradient], facts

    x, weight = torch.randn(2, 3, 4, requires_grad=requires_grad), torch.tensor(3.0, requires_grad=True)
    (got, facts), (wanted, eagers) = observed(compiled(twice)), observed(twice)
    torch.testing.assert_close(got, wanted)
    assert facts == eagers


def test_the_first_piece_of_a_split_is_still_one_of_several_views():
    first = compiled(lambda x: x.sin().split(2)[0])(torch.randn(4, requires_grad=True))
    with pytest.raises(RuntimeError, match="multiple views"):
        first.add_(1)


def test_later_calls_run_no_python_between_dynamos_bytecode_and_the_kernels():
    def scaled(x):
        return x * 2

    def note(frame, event, _):
        if event == "call" and frame.f_back.f_code.co_name == "scaled":
            callees.append(frame.f_code.co_name)

    function, x, callees = compiled(scaled), torch.ones(3), []
    function(x)
    sys.setprofile(note)
    try:
        result = function(x)
    finally:
        sys.setprofile(None)
    torch.testing.assert_close(result, scaled(x))
    # Older versions call two helpers, to mark the fetching of arguments for the profiler.
    assert [name for name in callees if name != "inner"] == []


def test_dynamo_does_not_trace_the_python_that_a_compiled_call_runs():
    def pack(tensor):
        were_traced.append(torch.compiler.is_dynamo_compiling())
        return tensor.detach() * 1

    function, x, were_traced = compiled(lambda x: x.sin()), torch.ones(3, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        for _ in range(3):
            function(x)
    assert were_traced == [False] * 3
