"""Makes a random program from a seed, and makes a failing one small.

A statement is drawn from the tables below and kept if eager can run it, so the tables need no typing rules. In them,
`{a}`, `{b}` and `{c}` are tensors, `{d}` and `{e}` are axes of `{a}`, `{s}` is a number, and `{i}` is a small index.
`{n}` and `{r}` are an integer and a float that are computed from sizes and from arguments that change between calls.
"""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from firesteel._core import minimize

from . import numbers
from .program import Call, Program, Replay, Statement

DTYPES = ["float32", "float64", "bfloat16", "float16", "int64", "int32", "int16", "int8", "uint8", "bool"]


def _table(text: str, rounds: bool = False, jumps: bool = False) -> list[Statement]:
    return [Statement(line.strip(), rounds, jumps) for line in re.split(r"[;\n]", text) if line.strip()]


VIEWS = _table("""
    {a}.transpose({d}, {e}); {a}.t(); {a}.movedim({d}, 0); {a}.unsqueeze({d}); {a}.squeeze({d}); {a}[None]
    {a}[{i}]; {a}.select({d}, {i}); {a}[1:]; {a}[:-1]; {a}[::2]; {a}[..., 1::2]; {a}[..., :2]; {a}[:, 1:]
    {a}.narrow({d}, 1, 1); {a}.view(-1); {a}.reshape(-1); {a}.flatten(1); {a}.view({a}.shape); {a}.view_as({b})
    {a}.reshape(-1, {a}.size(0)); {a}.unflatten({d}, (2, -1)); {a}.expand(2, *{a}.shape); {a}.expand_as({b})
    {a}.diagonal({i}, {d}, {e}); {a}.unfold({d}, 2, 1); {a}.unfold({d}, 2, 2)
    {a}.contiguous(); {a}.detach(); {a}.detach(); {a}.data
    {a}.as_strided((2, 2), (1, 2)); {a}.as_strided((2,), (2,), 1); {a}.chunk(2, {d})[-1]; {a}.split(2, {d})[0]
    {a}.unbind({d})[{i}]; {a}.to({a}.dtype); ({a} + 1).view(-1); {a}.clone().transpose({d}, {e})
""")
POINTWISE = [
    *_table("""
        {a} + {b}; {a} - {b}; {a} * {b}; {a} + {b}; {a} * {b}; {a} / ({b}.abs() + 1); {a} + {s}; {a} * {s}; {s} - {a}
        {a} / 3; -{a}; {a}.clone(); {a} * {a}.size({d}); {a} + ({a}.numel() - 1.0); {a}.square(); {a}.float()
        torch.zeros_like({a}); torch.full_like({a}, {s}); {a}.new_ones({b}.shape); torch.rand_like({a})
        F.dropout({a}, 0.5); {a} + torch.arange({a}.size(-1), device={a}.device)
    """),
    *_table(
        """
        {a}.exp(); {a}.sin(); {a}.cos(); {a}.tanh(); {a}.sigmoid(); {a}.erf(); F.gelu({a}); F.silu({a}); {a} ** 3
        ({a} * {a} + 1).log(); ({a} * {a} + 1).rsqrt(); torch.add({a}, {b}, alpha=3); torch.lerp({a}, {b}, 0.25)
        """,
        rounds=True,
    ),
    *_table(
        """
        {a}.relu(); {a}.abs(); {a}.sign(); {a}.floor(); {a}.round(); {a}.clamp(-1, 1); torch.maximum({a}, {b})
        torch.minimum({a}, {b}); {a} < {b}; {a} >= {s}; {a} == {b}; ~{a}; {a} & {b}; {a} ^ {b}; {a} << 2; {a} % 3
        {a} // 2; torch.fmod({a}, 2); torch.div({a}, {b}.abs() + 1, rounding_mode="trunc"); {a}.logical_or({b})
        torch.where({a} > 0, {b}, {c}); {a}.masked_fill({b} > 0, {s})
        {a}.to({dtype}); {a}.to({dtype}); {a}.to({b}.dtype)
        """,
        jumps=True,
    ),
    *_table("{a}.abs().sqrt()", rounds=True, jumps=True),
    # The sign of a zero is sometimes open, and would show in its bits.
    *_table("({a} + 0).view(torch.int32); ({a} + 0).view(torch.int16)", jumps=True),
]
INDEX = "torch.arange({a}.size({d}), device={a}.device)"
MOVES = [
    *_table(f"""
        torch.cat([{{a}}, {{b}}], {{d}}); torch.stack([{{a}}, {{b}}], {{d}})
        {{a}}.flip({{d}}); {{a}}.roll({{i}}, {{d}})
        F.pad({{a}}, (1, 2)); {{a}}.repeat(2, 1, 1); {{a}}.tril(); {{a}}.index_select({{d}}, {INDEX} // 2)
        {{a}}[[1, 0, -1]]; {{a}}.select_scatter({{a}}.select({{d}}, 0) * 2, {{d}}, 1)
    """),
    *_table("{a}[({b}[None] > 0).long()]; {a}.gather({d}, ({b} > 0).long())", jumps=True),
    *_table("{a}.scatter_add({d}, ({a} > 0).long(), {b})", rounds=True, jumps=True),
]
REDUCTIONS = [
    *_table(
        """
        {a}.sum(); {a}.sum({d}); {a}.sum({d}, keepdim=True)
        {a}.sum(({d}, {e})); {a}.mean(); {a}.mean({d}, keepdim=True)
        {a} - {a}.mean({d}, keepdim=True); {a}.var({d}); {a}.softmax({d}); {a}.log_softmax({d}); {a}.logsumexp({d})
        {a}.cumsum({d}); F.layer_norm({a}, {a}.shape[-1:], eps=0.1); {a} @ {b}; {a} @ {a}.mT
        """,
        rounds=True,
    ),
    *_table(
        """
        {a}.amax({d}); {a}.amin({d}, keepdim=True); {a}.max(); {a}.max({d})[0]; {a}.min({d})[1]; {a}.argmax({d})
        {a}.any({d}); {a}.all()
        """,
        jumps=True,
    ),
    *_table("{a}.prod({d})", rounds=True, jumps=True),
]
WRITES = [
    *_table(f"""
        {{a}}.add_({{b}}); {{a}}.mul_({{b}}); {{a}}.sub_({{b}}.clone()); {{a}}.copy_({{b}}); {{a}}.copy_({{b}}.clone())
        {{a}}.add_({{s}}); {{a}}.mul_({{s}}); {{a}}.mul_(2)
        {{a}}.neg_(); {{a}}.zero_(); {{a}}.fill_({{s}}); {{a}}.add_({{a}})
        {{a}}[{{i}}] = {{s}}; {{a}}[{{i}}] = {{b}}; {{a}}[1:] *= 2; {{a}}[..., ::2] += 1; {{a}}[0].add_({{a}}[1])
        {{a}}.diagonal().mul_(3); {{a}}.view(-1)[1:].add_(1); {{a}}.detach().mul_(2); {{a}}.t().add_({{b}}.clone())
        {{a}}[[1, 0]] = {{b}}.clone(); {{a}}.index_copy_({{d}}, {INDEX}.flip(0), {{b}}.clone()); {{a}}.tril_()
        {{a}}.data.add_(1); {{a}}[..., 0].add_({{a}}[..., -1]); {{a}}[..., -1].mul_({{a}}[0, ..., -1])
    """),
    *_table(f"{{a}}.sin_(); {{a}}.sigmoid_(); {{a}}.index_add_({{d}}, {INDEX} // 2, {{b}}.clone())", rounds=True),
    *_table(
        "{a}.relu_(); {a}.clamp_(min=0); {a}.masked_fill_({b}.clone() > 0, {s}); {a}[None][{a}[None] > 0] = 1",
        jumps=True,
    ),
]
METADATA = _table("""
    {a}.t_(); {a}.t_(); {a}.transpose_({d}, {e}); {a}.unsqueeze_({d}); {a}.unsqueeze_({d}); {a}.squeeze_({d})
    {a}.squeeze_(); {a}.as_strided_({a}.shape[::-1], {a}.stride()[::-1])
    {a}.resize_({a}.shape); {a}.resize_({a}.numel())
    {a}.detach_(); {a}.detach_(); {a}.detach_(); {a}.requires_grad_(); {a}.requires_grad_(); {a}.requires_grad_(False)
    {a}.untyped_storage().resize_({a}.untyped_storage().size() * 2); {a}.set_({b}.detach().clone())
""")
EFFECTS = _table("waiting({a}); setting_a_flag({a}); in_float64({a}); freeing({a}); refilling({a})")
# Each `BODY` becomes a function of `h` and `w`.
CONTROL = _table("""
    branch({c}, BODY, BODY, {a}, {b}); repeat({c}, BODY, {a}, {b})
    fold(BODY, {a}, {b}, False); fold(BODY, {a}, {b}, True); each(BODY, {a}, {b})
""")
NUMBERS = [
    *_table("""
        {a} + {n}; {a} * {n}; {a} * {r}; {a} - {r}; {a} / {r}; {r} - {a}; {a}[:{n}]; {a}[{n}:]; {a}[..., :{n} % 5]
        {a}.roll({n}, {d}); {a}.select({d}, {n} % {a}.size({d})); torch.arange({n} % 7, device={a}.device)
        {a}.new_full((2,), {n}, dtype=torch.int64); {a}.new_full((2,), {n}, dtype=torch.int64)
        {a}.new_full((2,), {r}, dtype=torch.float64); {a}.new_full((2,), {r}, dtype=torch.float64)
        F.pad({a}, (0, {n} % 4)); {a}.repeat({n} % 3 + 1, 1, 1); {a}.tril({n})
    """),
    *_table("{a} ** {r}; {a} ** r; {a} ** ({n} % 4); torch.add({a}, {b}, alpha={r}); {a}.lerp({b}, r)", rounds=True),
    *_table("{a} > {r}; {a} == {n}; {a}.clamp(min={r}); {a} // {n}; {a} % {n}; F.leaky_relu({a}, r)", jumps=True),
]
# Mistakes that only the data or the aliasing reveals. Eager refuses them, and so must we.
MISTAKES = _table(
    """
    {a}[({b}[None] != 0).long() * 99]; {a}.gather({d}, ({a} != 0).long() - 7); {a}.long() // ({b} == 77).long()
    {a}.long() % ({b} == 77).long()
    """,
    jumps=True,
)
OVERLAPPING_WRITES = _table("{a}[1:].copy_({a}[:-1]); {a}.expand(2, *{a}.shape).add_(1); {a}.add_({b}); {a}.mul_(2)")
LAYOUTS = ["{a}.transpose(0, -1)", "{a}[1:]", "{a}[..., ::2]", "{a}.expand(2, *{a}.shape)", "{a}[0]"]


class _Generator:
    def __init__(self, seed: int, device: str) -> None:
        self.rng = random.Random(seed)
        self.device = device
        self.has_control = seed % 8 == 7

    def program(self) -> Program:
        while True:
            program = self._inputs()
            if program.replays is None:
                continue
            weights = [self.rng.choice([0.2, 1, 3]) * weight for weight in (3, 4, 1, 1.5, 3)]
            weights += [self.rng.choice([0, 0, weight]) for weight in (6, 1.5)]
            weights.append(self.rng.choice([0, 12]) * program.dynamic)
            tables = [VIEWS, POINTWISE, MOVES, REDUCTIONS, WRITES, METADATA, EFFECTS, NUMBERS]
            if self.has_control:
                tables, weights = [CONTROL, *tables], [5, *weights]
            for _ in range(self.rng.choice([2, 3, 4, 6, 8, 12])):
                [table] = self.rng.choices(tables, weights)
                program = self._extend(program, table, raises=False)
            program = self._outputs(program)
            returning = replace(program, returned=(numbers.integer(self.rng),))
            program = returning if weights[-1] and returning.replays is not None else program
            if self.device == "cpu" and self.rng.random() < 0.04:
                program = self._extend(program, self.rng.choice([MISTAKES, OVERLAPPING_WRITES]), raises=True)
                program = replace(program, outputs=(*program.outputs, *filter(None, [program.body[-1].target])))
            # Writes to saved tensors are so common that they would crowd out the gradients.
            refused = any("failure of backward" in seen.facts for seen in program.run(program.function()))
            if program.body and (not refused or self.rng.random() < 0.2):
                return program

    def _sizes(self) -> tuple[int, int, int]:
        n, m, k = (
            self.rng.choices([0, 1, 2, 3, 4, 5, 8, 19, 37], [1, 4, 15, 20, 20, 15, 8, 8, 4])[0] for _ in range(3)
        )
        return n, m, k

    def _inputs(self) -> Program:
        rng = self.rng
        self.dtypes = rng.choice([["float32"], ["float32"], ["float64"], rng.sample(DTYPES, 1), ["float32", *DTYPES]])
        trains = rng.random() < 0.6
        main = rng.choice(["n", "nm", "nm", "nm", "nn", "nmk", "knn"])
        setup: list[str] = []
        for index in range(rng.randint(1, 4)):
            if index and rng.random() < 0.3:
                view = rng.choice(["{a}", "{a}[:-1]", "{a}.detach()", "{a}.view({a}.shape)", *LAYOUTS])
                setup.append(f"x{index} = alias({view.format(a=rng.choice('xp') + '0')})")
                continue
            axes = [rng.choice([axis] * 5 + ["1"]) for axis in main[rng.choice([0, 0, 0, 0, 1, 3]) :]]
            dtype = rng.choice(self.dtypes)
            grad = ".requires_grad_()" if trains and "float" in dtype and rng.random() < 0.8 else ""
            setup.append(f"p{index} = fresh([{', '.join(axes)}], torch.{dtype}, {rng.randrange(100)}){grad}")
            # Only a tensor that is no leaf may be written while it requires grad.
            source = f"p{index}.clone()" if grad and rng.random() < 0.5 else f"p{index}"
            setup.append(f"x{index} = {rng.choice(LAYOUTS).format(a=source) if rng.random() < 0.25 else source}")
        dynamic, first = rng.random() < 0.35, Call(self._sizes(), numbers.arguments(rng))
        calls = [first]
        if dynamic:
            calls += [
                Call(sizes, numbers.arguments(rng)) for sizes in (self._sizes(), first.sizes)[: rng.randint(1, 2)]
            ]
        if any("alias" in line for line in setup) and rng.random() < 0.5:
            calls.insert(rng.randint(0, 1), replace(first, aliased=False))
        return Program(tuple(map(Statement, setup)), (), (), (), tuple(calls), dynamic, self.device)

    def _extend(self, program: Program, table: list[Statement], raises: bool) -> Program:
        assert program.replays is not None
        for _ in range(12):
            template = self._with_bodies(self.rng.choice(table)) if table is CONTROL else self.rng.choice(table)
            statement = self._fill(template, program, program.replays[0])
            if not any(table is in_place for in_place in (WRITES, METADATA, OVERLAPPING_WRITES)):
                statement = replace(statement, text=f"v{len(program.body)} = {statement.text}")
            longer = replace(program, body=(*program.body, statement))
            if longer.replays is not None and any(replay.raised for replay in longer.replays) == raises:
                return longer
        return program

    def _with_bodies(self, template: Statement) -> Statement:
        """What one turn rounds, the next reads. So a body may round or jump, and never both."""
        rng, rounds = self.rng, self.rng.random() < 0.7
        leaves = [it for it in (*POINTWISE, *MOVES, *REDUCTIONS) if not (it.jumps if rounds else it.rounds)]

        def expression(depth: int) -> str:
            if depth == 0:
                return rng.choice("hhw")
            # An inner branch or loop goes by signs.
            nested = [it for it in CONTROL if not (rounds and "{c}" in it.text)]
            text = rng.choice(nested if depth > 1 and rng.random() < 0.25 else leaves).text
            operands = {name: f"({expression(rng.randrange(depth))})" for name in "abc"}
            return with_bodies(re.sub(r"\{([abc])\}", lambda match: operands[match[1]], text), depth - 1)

        def with_bodies(text: str, depth: int) -> str:
            return re.sub("BODY", lambda _: f"lambda h, w: {expression(depth)}", text)

        return Statement(
            with_bodies(template.text, rng.choice([1, 2, 2])), rounds, not rounds or "{c}" in template.text
        )

    def _fill(self, template: Statement, program: Program, replay: Replay) -> Statement:
        rng, names = self.rng, _variables(program)
        a, b, c = rng.choices(names, [(i + 2) ** 2 for i in range(len(names))]) + rng.choices(names, k=2)
        rank = max(replay.variables[a].dim(), 1)
        sizes = [f"{a}.size({dim})" for dim in range(replay.variables[a].dim())]
        text = template.text.format(
            a=a,
            b=b,
            c=c,
            d=rng.randrange(-1, rank),
            e=rng.randrange(rank),
            i=rng.choice([0, 1, -1]),
            s=rng.choice([0, 1, 2, -3, 0.5, 1.0, 0.1, True]),
            n=numbers.integer(rng, sizes),
            r=numbers.real(rng, sizes),
            dtype=f"torch.{rng.choice(self.dtypes + DTYPES)}",
        )
        return replace(template, text=text, no_grad=rng.random() < (0.25 if template in METADATA else 0.08))

    def _outputs(self, program: Program) -> Program:
        used = {name for statement in program.body for name in statement.operands}
        names = _variables(program)
        outputs = [name for name in names if self.rng.random() < (0.2 if name in used or name[0] == "x" else 0.85)]
        outputs = outputs or names[-1:]
        outputs += self.rng.choices(outputs, k=self.rng.random() < 0.05)
        self.rng.shuffle(outputs)
        roots = [name for name in dict.fromkeys(outputs + program.arguments) if self.rng.random() < 0.75]
        # A write that no version counter shows also reaches the values that a backward computes again.
        is_counted = ".data" not in program.source()
        overwritten = self.rng.choices(outputs + program.arguments, k=is_counted and self.rng.random() < 0.25)
        return replace(program, outputs=tuple(outputs), differentiated=tuple(roots), overwritten=tuple(overwritten))


def _variables(program: Program) -> list[str]:
    return program.arguments + [statement.target for statement in program.body if statement.target]


def generate(seed: int, device: str = "cpu") -> Program:
    return _Generator(seed, device).program()


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    """A program that `fails` too, and stops failing if any one thing is taken from it."""

    def adopts(candidate: Program) -> bool:
        nonlocal program
        if not candidate.calls or candidate.replays is None or not fails(candidate):
            return False
        program = candidate
        return True

    def drop_from(field: str) -> None:
        whole = program
        minimize(getattr(whole, field), lambda kept: adopts(_with_only(whole, field, kept)))

    before = None
    while program is not before:
        before = program
        for field in ("calls", "outputs", "returned", "differentiated", "overwritten", "body", "setup"):
            drop_from(field)
        while any(map(adopts, _simpler(program))):
            pass
    return program


def _with_only(program: Program, field: str, kept: Sequence[Any]) -> Program:
    if field not in ("setup", "body"):
        changes: dict[str, Any] = {field: tuple(kept)}
        return replace(program, **changes)
    staying = set(map(id, kept))
    return _without(program, [statement for statement in getattr(program, field) if id(statement) not in staying])


def _simpler(program: Program) -> Iterator[Program]:
    """The changes that are not just the dropping of something."""
    if program.dynamic:
        yield replace(program, dynamic=False)
    for statement in reversed(program.body):
        if statement.target and statement.operands:
            yield _without(program, [statement], stand_in=statement.operands[0])
        if statement.no_grad:
            plain = replace(statement, no_grad=False)
            yield replace(program, body=tuple(plain if line is statement else line for line in program.body))


def _without(program: Program, removed: Sequence[Statement], stand_in: str | None = None) -> Program:
    """Drops statements. What used their results is dropped too, or else uses `stand_in` for that of the only one."""
    gone = set() if stand_in else {statement.target for statement in removed}

    def rename(text: str) -> str:
        return re.sub(rf"\b{removed[0].target}\b", stand_in, text) if stand_in else text

    def keep(statements: tuple[Statement, ...]) -> Iterator[Statement]:
        for statement in statements:
            if gone.intersection(statement.operands):
                gone.add(statement.target)
            elif not any(statement is other for other in removed):
                yield replace(statement, text=rename(statement.text))

    setup, body = tuple(keep(program.setup)), tuple(keep(program.body))
    outputs, roots, overwritten = (
        tuple(rename(name) for name in names if name not in gone)
        for names in (program.outputs, program.differentiated, program.overwritten)
    )
    return replace(program, setup=setup, body=body, outputs=outputs, differentiated=roots, overwritten=overwritten)
