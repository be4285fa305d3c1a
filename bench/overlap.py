"""How much of a collective's time is hidden behind computation, on the CPU.

The collectives go over a simulated link, which carries one at a time and needs no processor, as a network card does.
Each case is timed with a link that takes no time, and then with one that takes as long in all as that computation did.
The hidden share is what the slow link did not add to the step.

The exit status is 1 if firesteel hides less than 70% in any case.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from digits import print_table, with_spread
from torch import Tensor

TARGET = 0.7
RANKS, LAYERS = 2, 8


class Transfer(dist.Work):
    def __init__(self, link: "Link") -> None:
        super().__init__()
        link.free_at = max(link.free_at, time.perf_counter()) + link.seconds
        self.link, self.done_at, self.number = link, link.free_at, len(link.transfers)
        link.transfers.append(self)
        link.events.append(f"start {self.number}")

    def wait(self, timeout: object = None) -> bool:
        self.link.events.append(f"wait {self.number}")
        time.sleep(max(self.done_at - time.perf_counter(), 0))
        return True


class Link(dist.ProcessGroup):
    """A process group whose other rank has the same tensors as this one. Each collective takes `seconds`."""

    def __init__(self) -> None:
        super().__init__(0, RANKS)
        self.reset(0)

    def reset(self, seconds: float) -> None:
        self.seconds, self.free_at = seconds, 0.0
        self.transfers: list[Transfer] = []
        self.events: list[str] = []

    @property
    def group_name(self) -> str:
        return dist.distributed_c10d._get_process_group_name(self)

    def getBackendName(self) -> str:
        return "simulated"

    def allreduce(self, tensors: list[Tensor], _options: object) -> Transfer:
        tensors[0].mul_(RANKS)
        return Transfer(self)

    def all_gather_single(self, whole: Tensor, shard: Tensor, _options: object) -> Transfer:
        whole.view(RANKS, -1).copy_(shard.view(-1))
        return Transfer(self)

    def all_gather_single_coalesced(self, wholes: list[Tensor], shards: list[Tensor], options: object) -> Transfer:
        return self.all_gather_single(*wholes, *shards, options)

    # Their names in older versions of torch.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced


@contextlib.contextmanager
def simulated_link() -> Iterator[Link]:
    dist.Backend.register_backend("simulated", lambda *_: Link(), devices=["cpu"])
    dist.init_process_group("simulated", store=dist.HashStore(), rank=0, world_size=RANKS)
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def layers(x: Tensor, weights: list[Tensor]) -> Tensor:
    return functools.reduce(lambda x, weight: (x @ weight).tanh(), weights, x)


def used_at_once(x: Tensor, weights: list[Tensor]) -> Tensor:
    mean = collectives.all_reduce(x[0] * 2, "sum", dist.group.WORLD).softmax(0)
    return layers(x, weights) + mean


def written_last(x: Tensor, weights: list[Tensor]) -> Tensor:
    return layers(x, weights) + collectives.all_reduce(x[0] * 2, "sum", dist.group.WORLD)


def beside_one_matmul(x: Tensor, weights: list[Tensor]) -> Tensor:
    return (collectives.all_reduce(x[0] * 2, "sum", dist.group.WORLD) * (x @ weights[0])).relu()


def sharded_layers(x: Tensor, weights: list[Tensor]) -> Tensor:
    """Each weight is gathered just before its use, so the first collective has nothing to hide behind."""
    for weight in weights:
        x = (x @ collectives.all_gather_tensor(weight.chunk(RANKS)[0], 0, dist.group.WORLD)).tanh()
    return x


CASES = {it.__name__: it for it in (used_at_once, written_last, beside_one_matmul, sharded_layers)}


def measure_case(step: Callable[[], object], link: Link, rounds: int) -> dict:
    def seconds(each: float) -> float:
        link.reset(each)
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    compute = min(seconds(0) for _ in range(4))
    each = compute / len(link.transfers)
    alone, together = zip(*((seconds(0), seconds(each)) for _ in range(rounds)), strict=True)
    added = statistics.median(slow - quick for quick, slow in zip(alone, together, strict=True))
    return {"alone_s": alone, "together_s": together, "link_s": compute, "hidden": min(1 - added / compute, 1)}


def measure(backend: str = "firesteel", rounds: int = 7, rows: int = 1024, width: int = 512) -> dict[str, dict]:
    """For each case: the seconds of each step `alone_s` and `together_s`, those of the link, and the share `hidden`."""
    torch.manual_seed(0)
    x, weights = torch.randn(rows, width), [torch.randn(width, width) / width**0.5 for _ in range(LAYERS)]
    results = {}
    with simulated_link() as link:
        for name, function in CASES.items():
            compiled = function if backend == "eager" else torch.compile(function, backend=backend, fullgraph=True)
            torch.testing.assert_close(compiled(x, weights), function(x, weights), rtol=1e-3, atol=1e-3)
            results[name] = measure_case(functools.partial(compiled, x, weights), link, rounds)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backends", type=lambda text: text.split(","), default=["eager", "firesteel"])
    results = {backend: measure(backend) for backend in parser.parse_args().backends}
    lines = (
        [name, backend, *(with_spread(it[key], 1e3) for key in ("alone_s", "together_s")), f"{it['hidden']:.0%}"]
        for name in CASES
        for backend, it in ((backend, cases[name]) for backend, cases in results.items())
    )
    print_table(["Case", "Backend", "Quick link (ms)", "Slow link (ms)", "Hidden"], lines)
    return int(any(it["hidden"] < TARGET for it in results.get("firesteel", {}).values()))


if __name__ == "__main__":
    sys.exit(main())
