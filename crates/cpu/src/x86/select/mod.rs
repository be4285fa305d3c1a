//! Instruction selection: operations on one vector of elements, for AVX2 and AVX-512 alike.
//!
//! Every type has [`Target::lanes`] lanes, so types mix freely. A lane of 32 bits holds a narrow integer extended,
//! a bfloat16 as the float32 of the same value, and a float16 as its bits. A 64-bit type takes two registers. A
//! bool is a mask: all bits of a lane on AVX2, one bit of a `k` register on AVX-512.

mod arithmetic;
mod bounds;
mod convert;
mod mask;
mod memory;
mod pairs;
mod shuffle;

use firesteel_ir::{DType, Element, ElementOp};
use iced_x86::{Code, Mnemonic};
pub(super) use memory::{Caching, Layout, Memory};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::lir::{Builder, Class, Exact, Inst, V};
use super::target::Target;

/// A vector of elements.
#[derive(Clone, Copy, Debug)]
pub(super) struct Lanes {
    pub dtype: DType,
    /// The lower and upper half of a 64-bit type; otherwise one register twice.
    pub parts: [V; 2],
    /// The bits of the element in all lanes, if that is a constant.
    known: Option<u64>,
}

impl Lanes {
    pub fn one(dtype: DType, v: V) -> Self {
        Self::two(dtype, [v, v])
    }

    pub fn two(dtype: DType, parts: [V; 2]) -> Self {
        Self { dtype, parts, known: None }
    }

    pub fn is_wide(self) -> bool {
        self.dtype.bytes() == 8
    }

    /// The same value with no upper half to compute, given that all its lanes are equal.
    pub fn uniform(self) -> Self {
        Self { parts: [self.parts[0]; 2], ..self }
    }

    fn v(self) -> V {
        self.parts[0]
    }

    fn element(self) -> Option<Element> {
        self.known.map(|bits| Element { dtype: self.dtype, bits })
    }

    pub fn retyped(self, dtype: DType) -> Self {
        Self::two(dtype, self.parts)
    }
}

/// How a value was made from another, so that undoing it costs nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Made {
    /// The lower half of 64-bit integers, from 32-bit ones.
    Widened,
    /// A mask, from the two that compare 64-bit halves.
    Joined,
    /// Lanes of 32 bits, from elements of this many bytes.
    Unpacked(u8),
    Negated,
    Inverted,
    /// A vector of 64-bit integers, from a general register.
    Broadcast,
}

pub(super) struct Selector {
    pub b: Builder,
    target: Target,
    origins: FxHashMap<(Made, V), [V; 2]>,
    /// By register, and by whether it is read as floats.
    knowledge: FxHashMap<(V, bool), bounds::Known>,
}

impl Selector {
    pub fn new(target: Target) -> Self {
        Self { b: Builder::new(target), target, origins: FxHashMap::default(), knowledge: FxHashMap::default() }
    }

    /// `None` if no instructions compute it.
    pub fn try_apply(&mut self, op: ElementOp, operands: &[Lanes]) -> Option<Lanes> {
        if let Some(elements) = operands.iter().map(|lanes| lanes.element()).collect::<Option<SmallVec<[_; 3]>>>()
            && let Some(result) = op.fold(&elements)
        {
            return Some(self.constant(result));
        }
        match (op, operands) {
            (ElementOp::Unary(op), &[x]) => self.try_unary(op, x),
            (ElementOp::Binary(op), &[a, b]) => self.try_binary(op, a, b),
            (ElementOp::Compare(op), &[a, b]) => Some(self.compare(op, a, b)),
            (ElementOp::Fma, &[a, b, c]) => Some(self.fma(a, b, c)),
            (ElementOp::Philox, _) => None,
            (ElementOp::Select, &[mask, a, b]) => Some(self.select(mask, a, b)),
            (ElementOp::Cast(to), &[x]) => Some(self.cast(x, to)),
            (ElementOp::Bitcast(to), &[x]) => Some(self.bitcast(x, to)),
            _ => unreachable!("{op:?} does not take {} operands", operands.len()),
        }
    }

    /// `fast`, but with `op` applied by scalar code where `mask` holds. All have the same width.
    pub fn patch(&mut self, fast: Lanes, mask: Lanes, op: ElementOp, operands: &[Lanes]) -> Lanes {
        let patch = self.b.exact(Exact { op, operands: operands.len(), from: operands[0].dtype, held: fast.dtype });
        let bits = if fast.is_wide() { self.half_bits(mask) } else { [self.bits(mask); 2] };
        self.each_part(fast.dtype, |this, part| {
            let mut sources: SmallVec<[V; 4]> = SmallVec::from_slice(&[fast.parts[part], bits[part]]);
            sources.extend(operands.iter().map(|operand| operand.parts[part]));
            this.b.pure(Inst::new(patch, &sources))
        })
    }

    pub fn constant(&mut self, element: Element) -> Lanes {
        let lane = match element.dtype {
            DType::Bool => return self.constant_mask(if element.is_true() { self.target.lanes() } else { 0 }),
            DType::I8 | DType::I16 => u64::from(element.to_i64() as u32),
            DType::BF16 => element.bits << 16,
            _ => element.bits,
        };
        let word = if element.dtype.bytes() == 8 { lane } else { lane << 32 | lane };
        Lanes { known: Some(element.bits), ..Lanes::one(element.dtype, self.b.constant(Class::Vector, [word; 8])) }
    }

    pub fn int(&mut self, dtype: DType, value: i64) -> Lanes {
        self.constant(Element::int(dtype, value))
    }

    pub fn float(&mut self, dtype: DType, value: f64) -> Lanes {
        self.constant(Element::float(dtype, value))
    }

    /// A constant vector of 32-bit lanes.
    fn table(&mut self, lane: impl Fn(usize) -> i32) -> V {
        let word = |index: usize| u64::from(lane(2 * index) as u32) | u64::from(lane(2 * index + 1) as u32) << 32;
        let words = self.target.lanes() / 2;
        self.b.constant(Class::Vector, std::array::from_fn(|index| if index < words { word(index) } else { 0 }))
    }

    /// `first`, `first + step` and so on, as `I32` or `I64`.
    pub fn ramp(&mut self, dtype: DType, first: i64, step: i64) -> Lanes {
        let at = |lane: usize| first.wrapping_add(step.wrapping_mul(lane as i64));
        if dtype == DType::I32 {
            return Lanes::one(dtype, self.table(|lane| at(lane) as i32));
        }
        let half = self.target.lanes() / 2;
        self.each_part(dtype, |this, part| {
            this.b.constant(Class::Vector, std::array::from_fn(|lane| at(part * half + lane) as u64))
        })
    }

    /// The low bits of a general register in all lanes, as `I32` or `I64`.
    pub fn broadcast(&mut self, dtype: DType, word: V) -> Lanes {
        let wide = dtype == DType::I64;
        let v = if self.target.is_512() {
            let code = if wide { Code::EVEX_Vpbroadcastq_zmm_k1z_r64 } else { Code::EVEX_Vpbroadcastd_zmm_k1z_r32 };
            self.b.pure(Inst::plain(code, &[word]))
        } else {
            let low = self.b.pure(Inst::plain(Code::VEX_Vmovq_xmm_rm64, &[word]));
            self.op(if wide { Mnemonic::Vpbroadcastq } else { Mnemonic::Vpbroadcastd }, &[low])
        };
        if wide {
            self.note(Made::Broadcast, v, [word; 2]);
        }
        Lanes::one(dtype, v)
    }

    /// Like [`Self::broadcast`] as `I64`, for a word that fits in 32 bits.
    pub fn broadcast_small(&mut self, word: V) -> Lanes {
        let (wide, narrow) = (self.broadcast(DType::I64, word), self.broadcast(DType::I32, word));
        self.note(Made::Widened, wide.v(), narrow.parts);
        wide
    }

    /// The first lane of an `I64`, in a general register.
    pub fn first_word(&mut self, x: Lanes) -> V {
        if let Some(bits) = x.known {
            return self.b.word(bits as i64);
        }
        let code = self.target.pick(Code::VEX_Vmovq_rm64_xmm, Code::EVEX_Vmovq_rm64_xmm);
        self.origin(Made::Broadcast, x.v()).map_or_else(|| self.b.pure(Inst::plain(code, &[x.v()])), |[word, _]| word)
    }

    /// What a variable holds now, as a value that loops opened later can share.
    pub fn snapshot(&mut self, variable: Lanes) -> Lanes {
        self.map([Mnemonic::Vmovups; 2], variable)
    }

    fn op(&mut self, mnemonic: Mnemonic, sources: &[V]) -> V {
        self.b.pure(Inst::plain(self.target.code(mnemonic, false), sources))
    }

    fn op_imm(&mut self, mnemonic: Mnemonic, sources: &[V], imm: u8) -> V {
        self.b.pure(Inst::plain(self.target.code(mnemonic, true), sources).imm(imm))
    }

    fn each_part(&mut self, dtype: DType, mut make: impl FnMut(&mut Self, usize) -> V) -> Lanes {
        let low = make(self, 0);
        Lanes::two(dtype, [low, if dtype.bytes() == 8 { make(self, 1) } else { low }])
    }

    /// An instruction on each part, named for 32-bit and for 64-bit lanes.
    fn map(&mut self, mnemonics: [Mnemonic; 2], x: Lanes) -> Lanes {
        self.each_part(x.dtype, |this, part| this.op(mnemonics[usize::from(x.is_wide())], &[x.parts[part]]))
    }

    fn zip(&mut self, mnemonics: [Mnemonic; 2], a: Lanes, b: Lanes) -> Lanes {
        let mnemonic = mnemonics[usize::from(a.is_wide())];
        self.each_part(a.dtype, |this, part| this.op(mnemonic, &[a.parts[part], b.parts[part]]))
    }

    fn upper_half(&mut self, v: V) -> V {
        self.op_imm(self.target.pick(Mnemonic::Vextractf128, Mnemonic::Vextractf64x4), &[v], 1)
    }

    fn join_halves(&mut self, halves: [V; 2]) -> V {
        self.op_imm(self.target.pick(Mnemonic::Vinsertf128, Mnemonic::Vinsertf64x4), &halves, 1)
    }

    fn note(&mut self, how: Made, made: V, from: [V; 2]) {
        self.origins.insert((how, made), from);
    }

    fn origin(&self, how: Made, made: V) -> Option<[V; 2]> {
        self.origins.get(&(how, made)).copied()
    }
}
