//! The low-level IR: x86 instructions on unlimited registers, in structured loops.
//!
//! Made by `select` and `lower`; read by `emit`. A value is defined once, unless it is a variable or a loop counter.
//! The [`Builder`] puts a pure instruction in the outermost loop that its operands allow and never builds it twice,
//! so hoisting and value numbering need no pass of their own. Callers may build what they will not use.

use std::num::NonZeroU32;

use firesteel_ir::{DType, ElementOp};
use iced_x86::Code;
use rustc_hash::FxHashMap;

use super::target::{Target, result_class};

/// A virtual register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct V(NonZeroU32);

impl V {
    pub fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Class {
    General,
    Vector,
    /// AVX-512's `k` registers.
    Mask,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Computed,
    /// Assigned more than once.
    Variable,
    /// At this offset in [`Function::pool`].
    Constant(u32),
    Argument(u8),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Value {
    pub class: Class,
    pub source: Source,
    /// The depth of the loop in which it changes, or [`ANYWHERE`].
    depth: u8,
}

const ANYWHERE: u8 = u8::MAX;

/// `base + index · scale + offset`, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Mem {
    pub base: V,
    pub index: Option<V>,
    pub scale: u8,
    pub offset: i32,
}

impl Mem {
    pub fn at(base: V) -> Self {
        Self { base, index: None, scale: 1, offset: 0 }
    }

    pub fn indexed(base: V, index: V, scale: usize) -> Self {
        Self { base, index: Some(index), scale: scale as u8, offset: 0 }
    }

    pub fn plus(self, bytes: i32) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Label(pub u32);

/// What scalar code computes for a [`Op::Patch`]: `op` on elements of `from`, with the result held as `held`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Exact {
    pub op: ElementOp,
    pub operands: usize,
    pub from: DType,
    pub held: DType,
}

/// Below, `bits` is a general register with a bit for each lane, and `offsets` are vectors of 64-bit element counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Op {
    /// One instruction. Its operands are the result and the sources in order, with `mem` wherever it takes memory.
    Plain(Code),
    /// One instruction that overwrites its first source.
    Tied(Code),
    /// `±a · b ± c`, given as its 132, 213 and 231 forms.
    Fma([Code; 3]),
    /// Sets a variable.
    Assign,
    /// A hardware gather from `mem`, whose index is the first source, under the mask that is the second.
    Gather(Code),
    /// Loads lanes of this many bytes one by one, packed. Sources: `bits`, then any `offsets` from `mem`.
    LoadLanes(u8),
    /// The reverse. Sources: `bits`, the packed value, then any `offsets`.
    StoreLanes(u8),
    /// Recomputes some lanes by an index into [`Function::exacts`]. Sources: the value, `bits`, the operands.
    Patch(u32),
    /// Records a fault with this code at `mem` if any lane fails. Sources: `bits`, the two halves of the witness.
    Check(u32),
    Label(Label),
    /// Compares two general registers, and jumps forward by this instruction.
    Branch(Code, Label),
    LoopStart(Label),
    /// Jumps back while the first source is less than the second.
    LoopEnd(Label),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Inst {
    pub op: Op,
    pub result: Option<V>,
    pub sources: [Option<V>; 4],
    pub mem: Option<Mem>,
    pub imm: Option<u8>,
    /// An AVX-512 predicate. A load clears the lanes that it leaves out.
    pub predicate: Option<V>,
}

impl Inst {
    pub const MAX_USES: usize = 7;

    pub fn new(op: Op, sources: &[V]) -> Self {
        debug_assert!(sources.len() <= 4);
        let sources = std::array::from_fn(|index| sources.get(index).copied());
        Self { op, result: None, sources, mem: None, imm: None, predicate: None }
    }

    pub fn plain(code: Code, sources: &[V]) -> Self {
        Self::new(Op::Plain(code), sources)
    }

    pub fn at(self, mem: Mem) -> Self {
        Self { mem: Some(mem), ..self }
    }

    pub fn imm(self, imm: u8) -> Self {
        Self { imm: Some(imm), ..self }
    }

    pub fn under(self, predicate: V) -> Self {
        Self { predicate: Some(predicate), ..self }
    }

    pub fn uses(&self) -> [Option<V>; Self::MAX_USES] {
        let [a, b, c, d] = self.sources;
        [a, b, c, d, self.mem.map(|mem| mem.base), self.mem.and_then(|mem| mem.index), self.predicate]
    }
}

pub(super) struct Function {
    pub insts: Vec<Inst>,
    pub values: Vec<Value>,
    pub pool: Vec<u8>,
    pub exacts: Vec<Exact>,
    pub labels: u32,
}

#[derive(Default)]
struct Scope {
    insts: Vec<Inst>,
    known: FxHashMap<Inst, V>,
}

pub(super) struct Builder {
    pub target: Target,
    function: Function,
    scopes: Vec<Scope>,
    constants: FxHashMap<(Class, [u64; 8]), V>,
}

impl Builder {
    pub fn new(target: Target) -> Self {
        let function =
            Function { insts: Vec::new(), values: Vec::new(), pool: Vec::new(), exacts: Vec::new(), labels: 0 };
        Self { target, function, scopes: vec![Scope::default()], constants: FxHashMap::default() }
    }

    pub fn finish(mut self) -> Function {
        self.function.insts = self.scopes.swap_remove(0).insts;
        self.function
    }

    fn value(&mut self, class: Class, source: Source, depth: u8) -> V {
        self.function.values.push(Value { class, source, depth });
        V(NonZeroU32::new(self.function.values.len() as u32).expect("one was just pushed"))
    }

    fn depth(&self) -> u8 {
        (self.scopes.len() - 1) as u8
    }

    pub fn argument(&mut self, index: u8) -> V {
        self.value(Class::General, Source::Argument(index), 0)
    }

    /// A constant, of which the class takes as many leading bytes as it holds.
    pub fn constant(&mut self, class: Class, words: [u64; 8]) -> V {
        if let Some(&known) = self.constants.get(&(class, words)) {
            return known;
        }
        let (pool, bytes) = (&mut self.function.pool, self.target.bytes_of(class));
        let offset = pool.len().next_multiple_of(bytes);
        pool.resize(offset, 0);
        words[..bytes / 8].iter().for_each(|word| pool.extend_from_slice(&word.to_le_bytes()));
        let value = self.value(class, Source::Constant(offset as u32), 0);
        self.constants.insert((class, words), value);
        value
    }

    pub fn exact(&mut self, exact: Exact) -> Op {
        let exacts = &mut self.function.exacts;
        let index = exacts.iter().position(|known| *known == exact).unwrap_or_else(|| {
            exacts.push(exact);
            exacts.len() - 1
        });
        Op::Patch(index as u32)
    }

    /// The result of an instruction that depends on nothing but its operands.
    pub fn pure(&mut self, inst: Inst) -> V {
        let depth = inst.uses().iter().flatten().map(|v| self.function.values[v.index()].depth).max().unwrap_or(0);
        if depth == ANYWHERE {
            return self.ordered(inst);
        }
        if let Some(&known) = self.scopes[depth as usize].known.get(&inst) {
            return known;
        }
        let result = self.define(inst, depth);
        self.scopes[depth as usize].known.insert(inst, result);
        result
    }

    /// The result of an instruction that must run just here, as it reads what may change.
    pub fn ordered(&mut self, inst: Inst) -> V {
        self.define(inst, self.depth())
    }

    fn define(&mut self, inst: Inst, depth: u8) -> V {
        let class = match inst.op {
            Op::Plain(code) | Op::Tied(code) => result_class(code),
            _ => Class::Vector,
        };
        let result = self.value(class, Source::Computed, depth);
        self.scopes[depth as usize].insts.push(Inst { result: Some(result), ..inst });
        result
    }

    pub fn effect(&mut self, inst: Inst) {
        self.scopes.last_mut().expect("the function's scope stays open").insts.push(inst);
    }

    pub fn variable(&mut self, initial: V) -> V {
        self.declare(initial, ANYWHERE)
    }

    /// A variable that changes only at the very end of the scopes opened next, so that what uses it can be shared.
    pub fn counter(&mut self, initial: V) -> V {
        self.declare(initial, self.depth() + 1)
    }

    fn declare(&mut self, initial: V, depth: u8) -> V {
        let variable = self.value(self.function.values[initial.index()].class, Source::Variable, depth);
        self.assign(variable, initial);
        variable
    }

    pub fn assign(&mut self, variable: V, value: V) {
        self.effect(Inst { result: Some(variable), ..Inst::new(Op::Assign, &[value]) });
    }

    pub fn advance(&mut self, variable: V, step: i32) {
        self.effect(Inst {
            result: Some(variable),
            ..Inst::plain(Code::Lea_r64_m, &[]).at(Mem::at(variable).plus(step))
        });
    }

    /// Opens a scope. Values made inside may not be used after it closes, unless they were hoisted.
    pub fn open(&mut self) {
        self.scopes.push(Scope::default());
    }

    pub fn close(&mut self) {
        let scope = self.scopes.pop().expect("a scope is open");
        self.scopes.last_mut().expect("the function's scope stays open").insts.extend(scope.insts);
    }

    fn label(&mut self) -> Label {
        self.function.labels += 1;
        Label(self.function.labels - 1)
    }

    /// Jumps to the label's [`Self::land`] unless `a < b`. Both belong inside one scope.
    pub fn skip_unless_less(&mut self, a: V, b: V) -> Label {
        let label = self.label();
        self.effect(Inst::new(Op::Branch(Code::Jge_rel32_64, label), &[a, b]));
        label
    }

    pub fn land(&mut self, label: Label) {
        self.effect(Inst::new(Op::Label(label), &[]));
    }

    /// Starts a loop that runs at least once. It and its [`Self::repeat_while_less`] belong inside one scope.
    pub fn start_loop(&mut self) -> Label {
        let label = self.label();
        self.effect(Inst::new(Op::LoopStart(label), &[]));
        label
    }

    pub fn repeat_while_less(&mut self, label: Label, a: V, b: V) {
        self.effect(Inst::new(Op::LoopEnd(label), &[a, b]));
    }
}

/// Arithmetic on general registers.
impl Builder {
    pub fn word(&mut self, value: i64) -> V {
        self.constant(Class::General, [value as u64; 8])
    }

    /// Element `index` of an array of words that never changes.
    pub fn load_word(&mut self, array: V, index: usize) -> V {
        self.pure(Inst::plain(Code::Mov_r64_rm64, &[]).at(Mem::at(array).plus(8 * index as i32)))
    }

    pub fn address(&mut self, mem: Mem) -> V {
        if mem == Mem::at(mem.base) { mem.base } else { self.pure(Inst::plain(Code::Lea_r64_m, &[]).at(mem)) }
    }

    pub fn add(&mut self, a: V, b: V) -> V {
        self.pure(Inst::new(Op::Tied(Code::Add_r64_rm64), &[a, b]))
    }

    pub fn sub(&mut self, a: V, b: V) -> V {
        self.pure(Inst::new(Op::Tied(Code::Sub_r64_rm64), &[a, b]))
    }

    pub fn mul(&mut self, a: V, b: V) -> V {
        self.pure(Inst::new(Op::Tied(Code::Imul_r64_rm64), &[a, b]))
    }

    pub fn and(&mut self, a: V, b: V) -> V {
        self.pure(Inst::new(Op::Tied(Code::And_r64_rm64), &[a, b]))
    }
}
