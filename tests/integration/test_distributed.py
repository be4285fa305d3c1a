"""Two and four gloo ranks on loopback, against eager. One set of processes runs all the scenarios for its size."""

import contextlib
import copy
import datetime
import multiprocessing
import os
import traceback

import distributed as example
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import firesteel
from firesteel import _core

pytestmark = pytest.mark.cpu
RANKS = 2


def trains_as_one_process_does(how):
    return lambda mesh: torch.testing.assert_close(
        example.train(how, mesh, steps=3), example.train(None, mesh, steps=3), rtol=1e-5, atol=1e-6
    )


def check_ddp(model, mesh, microbatches=1, **settings):
    reference, batches = copy.deepcopy(model), torch.randn(2, microbatches, RANKS, 8, 64)
    ddp = DistributedDataParallel(model, **settings)
    compiled = torch.compile(ddp, backend="firesteel")
    for step in batches:
        model.zero_grad()
        reference.zero_grad()
        for at, batch in enumerate(step):
            with ddp.no_sync() if at < microbatches - 1 else contextlib.nullcontext():
                compiled(batch[mesh.get_rank()]).square().mean().backward()
            reference(batch).square().mean().backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])


def ddp_split_into_buckets(mesh):
    check_ddp(nn.Sequential(nn.Linear(64, 256), example.Block(256), example.Block(256)), mesh, bucket_cap_mb=1)
    assert _core._census()[0] > 2


def ddp_no_sync(mesh):
    check_ddp(example.Block(64), mesh, microbatches=3)


def ddp_unused_parameters(mesh):
    model = example.Block(64)
    model.spare = nn.Linear(4, 4)
    check_ddp(model, mesh, find_unused_parameters=True)


def collectives_keep_their_order(mesh):
    def f(x, rank):
        # Each rank needs the results in another order, and one of them not at all.
        first, second = collectives.all_reduce(x + 1, "sum", mesh), collectives.all_reduce(x * 3, "max", mesh)
        shared = collectives.broadcast(x.sin(), 1, mesh)
        return second.exp() + first if rank else shared.sum(0) * second

    x = torch.randn(4, 5) + mesh.get_rank()
    torch.testing.assert_close(torch.compile(f, backend="firesteel")(x, mesh.get_rank()), f(x, mesh.get_rank()))


def a_collective_overlaps_with_the_work_before_its_first_use(mesh):
    def f(x):
        total = collectives.all_reduce(x + 1, "sum", mesh)
        return total * meet(x)

    compiled, x = torch.compile(f, backend="firesteel", fullgraph=True), torch.full((4, 5), float(mesh.get_rank()))
    compiled(x)
    # Rank 1 starts its collective only once rank 0 has got past the start of its own.
    MEETING.append(dist.new_group(timeout=datetime.timedelta(seconds=20)))
    if mesh.get_rank() == 1:
        dist.barrier(MEETING.pop())
    torch.testing.assert_close(compiled(x), 3 * x)


MEETING = []


@torch.library.custom_op("firesteel_test::meet", mutates_args=())
def meet(x: torch.Tensor) -> torch.Tensor:
    if MEETING:
        dist.barrier(MEETING.pop())
    return x.clone()


meet.register_fake(torch.empty_like)


def collectives_of_every_kind_are_complete_when_they_are_used(mesh):
    def f(x):
        gathered = collectives.all_gather_tensor(x.sin(), 0, mesh)
        scattered = collectives.reduce_scatter_tensor(x.t().cos(), "sum", 0, mesh)
        first, second = collectives.all_reduce_coalesced([x * 2, x[0].exp()], "sum", mesh)
        exchanged = collectives.all_to_all_single(x, None, None, mesh)
        x.mul_(3)
        dist.all_reduce(x)
        return gathered, scattered.t() + 1, first * second, exchanged, x + 1

    compiled = torch.compile(f, backend="firesteel", fullgraph=True)
    for rows in 64, 128:
        x = torch.randn(rows, 64) + mesh.get_rank()
        ours, theirs = x.clone(), x.clone()
        # Without Dynamo, `mul_` would race with the exchange, which is not waited for until it is used.
        torch.testing.assert_close((compiled(ours), ours), (torch.compile(f, backend="eager")(theirs), theirs))


def a_failure_leaves_no_collective_in_flight(mesh):
    def f(x, index):
        total = collectives.all_reduce(x + 1, "sum", mesh)
        return x[index], total

    compiled, x = torch.compile(f, backend="firesteel", fullgraph=True), torch.zeros(4, 5)
    pending = torch._C._distributed_c10d._get_work_registry_size()
    with pytest.raises(IndexError):
        compiled(x, torch.tensor([7]))
    assert torch._C._distributed_c10d._get_work_registry_size() == pending
    torch.testing.assert_close(compiled(x, torch.tensor([1]))[1], x + 2)


def distributed_gradients(function, mesh, placements, backward):
    """The outputs, then what `backward` returns, then the gradients, with the placement of each."""
    torch.manual_seed(0)
    inputs = [distribute_tensor(torch.randn(6, 6), mesh, [placement]).requires_grad_() for placement in placements]
    outputs = function(*inputs)
    found = [*outputs, *backward(*outputs), *(x.grad for x in inputs)]
    layouts = [getattr(tensor, "placements", tensor is None) for tensor in found]
    return layouts, [tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in found]


def check_distributed(function, mesh, placements, backward):
    layouts, values = distributed_gradients(function, mesh, placements, backward)
    compiled = torch.compile(function, backend="firesteel", fullgraph=True)
    for _ in range(2):
        actual = distributed_gradients(compiled, mesh, placements, backward)
        assert actual[0] == layouts
        torch.testing.assert_close(actual[1], values)
    assert _core._census()[1] > 0


def tangents_may_be_absent_or_placed_otherwise(mesh):
    def f(x, w, unused):
        return (x @ w).relu() * 2, (unused - 100).sqrt().nan_to_num()

    for placement in Replicate(), Shard(0), Shard(1):

        def backward(y, _):
            y.backward(distribute_tensor(torch.randn(6, 6), mesh, [placement]))  # noqa: B023
            return []

        torch.compiler.reset()
        check_distributed(f, mesh, [Shard(1), Shard(0), Replicate()], backward)


def returned_activations_and_views_keep_their_ties(mesh):
    def f(x, w):
        hidden = (x.sin() @ w).tanh()
        return hidden, (hidden * hidden).exp().sum().full_tensor(), w.t()

    def backward(hidden, loss, _view):
        hidden.retain_grad()
        loss.backward()
        return [hidden.grad]

    check_distributed(f, mesh, [Shard(0), Replicate()], backward)


def checkpoints_and_autocast_hold(mesh):
    def f(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return [torch.utils.checkpoint.checkpoint(lambda x: (x.sin() @ w).float().cos(), x, use_reentrant=False)]

    check_distributed(f, mesh, [Shard(0), Replicate()], lambda y: y.sum().full_tensor().backward() or [])


def writes_reach_distributed_arguments(mesh):
    def step(weight, gradient):
        with torch.no_grad():
            weight.mul_(0.9).sub_(gradient.tanh())

    weight, gradient = (distribute_tensor(torch.randn(5, 3), mesh, [Shard(0)]) for _ in range(2))
    expected, loss = weight.clone(), weight.requires_grad_().square().sum()
    step(expected, gradient)
    torch.compile(step, backend="firesteel", fullgraph=True)(weight, gradient)
    torch.testing.assert_close(weight.full_tensor(), expected.full_tensor())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Experts(nn.Module):
    """Each rank of `mesh` has one expert, and tokens travel to theirs in numbers that depend on data."""

    def __init__(self, width, mesh):
        super().__init__()
        self.router, self.group = nn.Linear(width, mesh.size()), mesh.get_group()
        self.weight = nn.Parameter(distribute_tensor(torch.randn(mesh.size(), width, width) / 4, mesh, [Shard(0)]))

    def forward(self, x):
        gate, choice = self.router(x).softmax(-1).max(-1)
        order, counts = choice.argsort(stable=True), nn.functional.one_hot(choice, self.router.out_features).sum(0)
        sent, received = counts.tolist(), collectives.all_to_all_single(counts, None, None, self.group).tolist()
        tokens = collectives.all_to_all_single_autograd(x[order], received, sent, self.group)
        answers = (tokens @ self.weight.to_local()[0]).tanh()
        returned = collectives.all_to_all_single_autograd(answers, sent, received, self.group)
        return torch.zeros_like(x).index_add(0, order, returned) * gate[:, None]


class Layer(nn.Module):
    def __init__(self, width, mesh):
        super().__init__()
        self.dense, self.experts = example.Block(width), Experts(width, mesh)
        parallelize_module(self.dense, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})

    def forward(self, x):
        x = torch.utils.checkpoint.checkpoint(self.dense, x, use_reentrant=False)
        return x + self.experts(x)


def fsdp_with_tensor_parallelism_checkpoints_and_experts(mesh):
    grid = init_device_mesh("cpu", (mesh.size() // 2, 2), mesh_dim_names=("data", "tensor"))

    def train(compile):
        torch.manual_seed(0)
        model, seen = nn.Sequential(*(compile(Layer(16, grid["tensor"])) for _ in range(2))), []
        for module in *model, model:
            fully_shard(module, mesh=grid["data"])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        torch.manual_seed(grid["data"].get_local_rank())
        for _ in range(3):
            optimizer.zero_grad()
            loss = model(torch.randn(24, 16)).square().mean()
            loss.backward()
            optimizer.step()
            seen += [loss, *(it.grad.to_local() for it in model.parameters())]
        return seen

    torch.testing.assert_close(train(lambda layer: firesteel.compile(layer, fullgraph=True)), train(lambda it: it))
    assert _core._census()[1] > 0


SCENARIOS = {how: trains_as_one_process_does(how) for how in ("ddp", "fsdp", "tensor")} | {
    scenario.__name__: scenario
    for scenario in (
        ddp_split_into_buckets,
        ddp_no_sync,
        ddp_unused_parameters,
        collectives_keep_their_order,
        a_collective_overlaps_with_the_work_before_its_first_use,
        collectives_of_every_kind_are_complete_when_they_are_used,
        a_failure_leaves_no_collective_in_flight,
        tangents_may_be_absent_or_placed_otherwise,
        returned_activations_and_views_keep_their_ties,
        checkpoints_and_autocast_hold,
        writes_reach_distributed_arguments,
        fsdp_with_tensor_parallelism_checkpoints_and_experts,
    )
}


def serve(rank, count, store, pipe):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "FIRESTEEL_FALLBACK": "error"}
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", f"file://{store}", timeout, count, rank)
    mesh = init_device_mesh("cpu", (count,))
    for name in iter(pipe.recv, None):
        torch.compiler.reset()
        torch.manual_seed(0)
        _core._census()
        try:
            SCENARIOS[name](mesh)
            pipe.send(None)
        except Exception:
            pipe.send(traceback.format_exc(limit=-8))


@contextlib.contextmanager
def running(count, store):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])
    pipes = [context.Pipe() for _ in range(count)]
    processes = [
        context.Process(target=serve, args=(rank, count, store, pipe[1]), daemon=True)
        for rank, pipe in enumerate(pipes)
    ]
    for process in processes:
        process.start()
    try:
        yield [ours for ours, _ in pipes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with running(RANKS, tmp_path_factory.mktemp("ranks") / "store") as pipes:
        yield pipes


def run(name, ranks):
    for rank in ranks:
        rank.send(name)
    failures = [rank.recv() if rank.poll(240) else "no answer" for rank in ranks]
    assert not any(failures), "\n".join(filter(None, failures))


@pytest.mark.parametrize("name", SCENARIOS)
def test_two_ranks(name, ranks):
    run(name, ranks)


def test_four_ranks(tmp_path):
    with running(4, tmp_path / "store") as pipes:
        run(fsdp_with_tensor_parallelism_checkpoints_and_experts.__name__, pipes)
