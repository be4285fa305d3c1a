"""Memory against time for a GPT-2 training step: firesteel under budgets, and Inductor with and without checkpointing.

Each variant has a process of its own. They are compiled one after another, and then take turns at steps, so that a
drift in the machine's speed touches all alike.

saved  Bytes that the forward saves for backward, seen through saved-tensor hooks, without parameters and inputs.
peak   The most memory in a step over the level between steps, with gradients freed. cuda: max_memory_allocated.
       cpu: resident set size (Linux), after every allocator has returned what it keeps idle.
step   Median seconds.

It prints a table, and draws the plot. The exit status is 1 if gradients differ between variants.
"""

import argparse
import atexit
import json
import multiprocessing
import statistics
import sys
from pathlib import Path

import torch
from digits import print_table, with_spread
from meters import peak_memory, timed

MIB = 1 << 20


class Trainer:
    """One variant, inside its process."""

    def __init__(self, args: argparse.Namespace, backend: str, checkpointed: bool, budget: int | None) -> None:
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        sizes = {"n_layer": args.layers, "n_embd": args.width, "n_head": args.width // 64, "vocab_size": args.vocab}
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), args.dropout)
        config = GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, use_cache=False)
        with torch.device(args.device):
            self.model = GPT2LMHeadModel(config).train()
            self.ids = torch.randint(args.vocab, (args.batch, args.length))
        if checkpointed:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.device, self.backend, self.loss = args.device, backend, self._loss
        if backend != "eager":
            options = {"memory_budget": budget, "fallback": "error"} if backend == "firesteel" else None
            self.loss = torch.compile(self._loss, backend=backend, fullgraph=True, options=options)

    def _loss(self) -> torch.Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            # The model's own loss logs a warning, which would break the graph.
            logits = self.model(input_ids=self.ids).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), self.ids.roll(-1, 1).flatten())

    def step(self) -> None:
        self.loss().backward()
        self.model.zero_grad()

    def seconds(self) -> float:
        return timed(self.step, self.device)

    def measure(self) -> dict:
        theirs = {tensor.untyped_storage().data_ptr() for tensor in (self.ids, *self.model.parameters())}
        saved = {}

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            loss = self.loss()
        # A compiled node keeps some tensors from hooks.
        nodes, pending = set(), [loss.grad_fn]
        while pending and self.backend == "firesteel":
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [edge for edge, _ in node.next_functions]
                for tensor in getattr(node, "saved_tensors", ()):
                    pack(tensor)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in self.model.parameters()]).item()
        self.model.zero_grad()
        # Without hooks, a backward may be compiled again.
        self.step()
        self.release()
        floor = peak_memory(self.device, reset=True)
        self.step()
        peak = peak_memory(self.device) - floor
        return {"saved": sum(size for at, size in saved.items() if at not in theirs), "peak": peak, "norm": norm}

    def release(self) -> None:
        if self.backend == "firesteel":
            import firesteel

            firesteel.empty_cache()
        if self.device == "cuda":
            torch.cuda.empty_cache()


def serve(pipe, *settings) -> None:
    try:
        trainer = Trainer(*settings)
        while request := pipe.recv():
            if request == "seconds":
                # The first step warms the allocator again, which was emptied to leave room for the other variants.
                trainer.step()
            pipe.send(getattr(trainer, request)())
            trainer.release()
    except EOFError:
        pass
    except Exception as error:
        pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


class Variant:
    def __init__(self, args: argparse.Namespace, backend: str, checkpointed: bool = False, budget: int | None = None):
        self.backend, self.checkpointed, self.budget, self.samples = backend, checkpointed, budget, []
        self.name = backend + ", per-layer checkpoints" * checkpointed
        self.name += "" if budget is None else f", budget {budget / MIB:.0f} MiB"
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, args, backend, checkpointed, budget)).start()
        theirs.close()
        # That ends the process. As a daemon it could not start the workers of Inductor.
        atexit.register(self._pipe.close)
        facts = self.ask("measure")
        self.saved, self.peak, self.norm = facts["saved"], facts["peak"], facts["norm"]
        print(f"{self.name}: saves {self.saved / MIB:.0f} MiB, peak {self.peak / MIB:.0f} MiB", file=sys.stderr)

    def ask(self, request: str):
        self._pipe.send(request)
        answer = self._pipe.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


def plot(variants: list[Variant], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    curve = [variant for variant in variants if variant.backend == "firesteel" and not variant.checkpointed]
    labels = {"peak": "Peak memory in a step (MiB)", "saved": "Saved for backward (MiB)"}
    for axes, (kind, label) in zip(figure.subplots(1, 2, sharey=True), labels.items(), strict=True):
        points = [(getattr(variant, kind) / MIB, variant.seconds) for variant in curve]
        axes.plot(*zip(*points, strict=True), "o-", label="firesteel, by memory_budget")
        for variant in variants:
            if variant not in curve:
                marker = "s" if variant.checkpointed else "^"
                axes.plot(getattr(variant, kind) / MIB, variant.seconds, marker, label=variant.name)
        axes.set(xlabel=label, xlim=(0, None), ylim=(0, 1.1 * max(variant.seconds for variant in variants)))
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("Step (s)")
    figure.axes[1].legend(loc="lower right")
    figure.suptitle(title)
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768, help="a multiple of 64")
    parser.add_argument("--vocab", type=int, help="by default 8192 on cpu and 50257 on cuda")
    parser.add_argument("--batch", type=int, help="by default 4 on cpu and 8 on cuda")
    parser.add_argument("--length", type=int, help="by default 256 on cpu and 1024 on cuda")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--shares", type=float, nargs="*", default=[0.75, 0.5, 0.35, 0.2, 0.1], help="of saved bytes")
    parser.add_argument("--rival", default="inductor", choices=["inductor", "eager"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("docs/reference/memory_budget.svg"))
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    vocab, batch, length = (50257, 8, 1024) if args.device == "cuda" else (8192, 4, 256)
    args.vocab, args.batch, args.length = args.vocab or vocab, args.batch or batch, args.length or length

    usual = Variant(args, "firesteel")
    variants = [usual]
    for share in sorted(args.shares, reverse=True):
        try:
            variants.append(Variant(args, "firesteel", budget=int(share * usual.saved)))
        except RuntimeError as error:
            if "memory_budget" not in str(error):
                raise
            print(error, file=sys.stderr)
            break
    variants += [Variant(args, args.rival), Variant(args, args.rival, checkpointed=True)]
    for turn in range(args.rounds):
        for variant in reversed(variants) if turn % 2 else variants:
            variant.samples.append(variant.ask("seconds"))

    lines = ([v.name, f"{v.saved / MIB:.0f}", f"{v.peak / MIB:.0f}", with_spread(v.samples)] for v in variants)
    print_table(["Variant", "Saved, MiB", "Peak, MiB", "Step, s"], lines)
    shape = f"{args.layers} layers of {args.width}, vocabulary {args.vocab}, {args.batch} x {args.length} tokens"
    plot(variants, f"GPT-2 on {args.device}: {shape}", args.plot)
    if args.json:
        rows = [{key: getattr(row, key) for key in ("name", "budget", "saved", "peak", "samples")} for row in variants]
        args.json.write_text(json.dumps(rows, indent=1))
    # Inductor draws other masks than eager does.
    compared = [variant for variant in variants if not args.dropout or variant.backend == "firesteel"]
    wrong = [variant.name for variant in compared if not abs(variant.norm / usual.norm - 1) < 1e-2]
    for name in wrong:
        print(f"The gradients of {name} differ.", file=sys.stderr)
    return int(bool(wrong))


if __name__ == "__main__":
    raise SystemExit(main())
