//! Turns a [`Function`] into machine code in one walk, which allocates registers as it encodes.

mod assembler;
mod frame;
mod liveness;
mod registers;
mod sequences;

use assembler::{Arg, Assembler};
use firesteel_ir::BrokenIr;
use frame::Frame;
use iced_x86::Code;
use liveness::{Liveness, NextUses};
use registers::Registers;
use rustc_hash::FxHashMap;
use sequences::{Elements, RarePaths};
use smallvec::SmallVec;

use super::lir::{Class, Function, Inst, Label, Mem, Op, Source, V};
use super::target::{Target, commutes, memory_operand};
use crate::jit::backend::Object;

/// Code that may be placed at any address aligned to 64.
pub(super) fn emit(target: Target, mut function: Function) -> Result<Object, BrokenIr> {
    liveness::remove_unused(&mut function);
    let liveness = Liveness::of(&function);
    let mut asm = Assembler::new(target, std::mem::take(&mut function.pool), function.labels);
    asm.align(64);
    let body = asm.label_here();
    let registers = Registers::new(asm, &function.values, &liveness.global);
    let mut emitter =
        Emitter { function: &function, liveness: &liveness, registers, rare: RarePaths::default(), pins: Vec::new() };
    (0..function.insts.len()).for_each(|position| emitter.instruction(position));

    let Emitter { registers: Registers { mut asm, frame, .. }, rare, .. } = emitter;
    Frame::leave(&mut asm);
    rare.emit(&mut asm);
    let entry = asm.position();
    frame.enter(&mut asm, body);
    Ok(Object { bytes: asm.finish()?, entry, frame_bytes: frame.bytes(), pinned: Box::new(function.exacts) })
}

struct Emitter<'a> {
    function: &'a Function,
    liveness: &'a Liveness,
    registers: Registers,
    rare: RarePaths,
    /// What the innermost loop at hand has pinned, and whether it changes each.
    pins: Vec<(V, bool)>,
}

impl Emitter<'_> {
    fn instruction(&mut self, position: usize) {
        let (inst, next) = (&self.function.insts[position], &self.liveness.next[position]);
        let uses = inst.uses();
        for (v, next_use) in uses.into_iter().zip(next.uses) {
            v.into_iter().for_each(|v| self.registers.begin_use(v, next_use));
        }
        let sources: SmallVec<[V; 4]> = inst.sources.iter().flatten().copied().collect();
        let written = match inst.op {
            Op::Plain(code) => return self.plain(code, inst, sources, next),
            Op::Tied(code) => Some(self.tied(code, [sources[0], sources[1]])),
            Op::Fma(codes) => Some(self.fma(codes, [sources[0], sources[1], sources[2]])),
            Op::Assign => {
                let variable = inst.result.expect("an assignment has a variable");
                let register = self.registers.for_result(variable);
                let value = self.registers.anywhere(sources[0]);
                let class = self.registers.class(variable);
                self.registers.asm.load(class, register, value);
                Some(register)
            }
            Op::Gather(_) | Op::LoadLanes(_) | Op::StoreLanes(_) | Op::Patch(_) | Op::Check(_) => {
                self.sequence(inst, &sources)
            }
            Op::Label(_) | Op::Branch(..) | Op::LoopStart(_) | Op::LoopEnd(_) => {
                self.control(inst.op, &sources, position);
                None
            }
        };
        self.end_uses(inst);
        if let Some((result, register)) = inst.result.zip(written) {
            self.registers.define(result, register, next.result);
        }
    }

    fn end_uses(&mut self, inst: &Inst) {
        inst.uses().into_iter().flatten().for_each(|v| self.registers.end_use(v));
        self.registers.unlock();
    }

    fn memory(&mut self, mem: Mem) -> Arg {
        let (base, index) = (self.registers.in_register(mem.base), mem.index.map(|v| self.registers.in_register(v)));
        Arg::Mem { base, index, scale: mem.scale, offset: mem.offset }
    }

    fn plain(&mut self, code: Code, inst: &Inst, mut sources: SmallVec<[V; 4]>, next: &NextUses) {
        if sources.len() == 2 && !self.registers.is_in_register(sources[0]) && commutes(code) {
            sources.swap(0, 1);
        }
        let (first, in_memory) = (usize::from(inst.result.is_some()), memory_operand(code));
        let mut args: SmallVec<[Arg; 5]> = SmallVec::from_elem(Arg::Reg(0), first);
        for (operand, &v) in (first..).zip(&sources) {
            let may_stay = inst.mem.is_none() && in_memory == Some(operand);
            args.push(if may_stay { self.registers.anywhere(v) } else { Arg::Reg(self.registers.in_register(v)) });
        }
        if let Some(mem) = inst.mem {
            let mem = self.memory(mem);
            args.insert(in_memory.expect("an instruction with an address takes memory"), mem);
        }
        args.extend(inst.imm.map(|imm| Arg::Imm(imm.into())));
        let predicate = inst.predicate.map(|v| self.registers.in_register(v));
        // An instruction reads before it writes, so its result may take a source's register. Their homes are given
        // up only afterwards, or making room for the result could overwrite one.
        self.registers.unlock();
        inst.uses().into_iter().flatten().for_each(|v| self.registers.release_register(v));
        let written = inst.result.map(|result| self.registers.for_result(result));
        written.into_iter().for_each(|register| args[0] = Arg::Reg(register));
        self.registers.asm.emit_under(code, &args, predicate, written.is_some() && inst.mem.is_some());
        self.end_uses(inst);
        if let Some((result, register)) = inst.result.zip(written) {
            self.registers.define(result, register, next.result);
        }
    }

    fn tied(&mut self, code: Code, [a, b]: [V; 2]) -> u8 {
        let (a, b) = if self.registers.is_expendable(b) && commutes(code) { (b, a) } else { (a, b) };
        let result = self.registers.writable(a);
        let other = self.registers.anywhere(b);
        self.registers.asm.emit(code, &[Arg::Reg(result), other]);
        result
    }

    fn fma(&mut self, [form132, form213, form231]: [Code; 3], [a, b, c]: [V; 3]) -> u8 {
        let registers = &mut self.registers;
        // Best to overwrite is what dies here; next best is what must be loaded anyway.
        let appeal = |v: V| if registers.is_expendable(v) { 2 } else { u8::from(!registers.is_in_register(v)) };
        let (a, b) = if appeal(b) > appeal(a) { (b, a) } else { (a, b) };
        let (code, overwritten, second, third) = match (appeal(c) > appeal(a), registers.is_in_register(b)) {
            (true, true) => (form231, c, b, a),
            (true, false) => (form231, c, a, b),
            (false, true) => (form213, a, b, c),
            (false, false) => (form132, a, c, b),
        };
        let (result, second) = (registers.writable(overwritten), registers.in_register(second));
        let third = registers.anywhere(third);
        registers.asm.emit(code, &[Arg::Reg(result), Arg::Reg(second), third]);
        result
    }

    fn sequence(&mut self, inst: &Inst, sources: &[V]) -> Option<u8> {
        let registers = &mut self.registers;
        if let Op::Patch(index) = inst.op {
            let (result, bits) = (registers.writable(sources[0]), registers.in_register(sources[1]));
            let operands = sources[2..].iter().map(|&v| registers.anywhere(v)).collect();
            self.rare.patch(&mut registers.asm, &self.function.exacts[index as usize], result, bits, operands);
            return Some(result);
        }
        let mem = inst.mem.expect("the other sequences have an address");
        let base = registers.in_register(mem.base);
        if let Op::Gather(code) = inst.op {
            // The instruction clears its mask, and no two of its registers may be the same.
            let address = Arg::indexed(base, registers.in_register(sources[0]), mem.scale, mem.offset);
            let (mask, result) = (registers.copy_of(sources[1]), registers.temporary(Class::Vector));
            registers.asm.clear_vector(result);
            match registers.asm.target {
                Target::Avx2 => registers.asm.emit(code, &[Arg::Reg(result), address, Arg::Reg(mask)]),
                Target::Avx512 => registers.asm.emit_under(code, &[Arg::Reg(result), address], Some(mask), false),
            }
            return Some(result);
        }
        let held: SmallVec<[u8; 4]> = sources.iter().map(|&v| registers.in_register(v)).collect();
        let (bits, result) = (held[0], inst.result.map(|_| registers.temporary(Class::Vector)));
        let asm = &mut registers.asm;
        match (inst.op, result) {
            (Op::LoadLanes(bytes), Some(result)) => {
                sequences::load_lanes(asm, result, &Elements { bytes, base, bits, offsets: &held[1..] });
            }
            (Op::StoreLanes(bytes), _) => {
                sequences::store_lanes(asm, held[1], &Elements { bytes, base, bits, offsets: &held[2..] });
            }
            (Op::Check(code), _) => self.rare.check(asm, code, base, bits, [held[1], held[2]]),
            _ => unreachable!("{:?} is no sequence", inst.op),
        }
        result
    }

    fn control(&mut self, op: Op, sources: &[V], position: usize) {
        match op {
            Op::Label(label) => {
                self.registers.start_block();
                self.registers.asm.bind(label);
            }
            Op::LoopStart(label) => {
                self.pin_for_loop(position + 1);
                self.registers.start_block();
                if !self.pins.is_empty() {
                    self.registers.asm.align(32);
                }
                self.registers.asm.bind(label);
            }
            Op::Branch(code, label) => self.branch(code, label, sources),
            Op::LoopEnd(label) => {
                self.branch(Code::Jl_rel32_64, label, sources);
                self.pins.drain(..).for_each(|(v, changed)| self.registers.unpin(v, changed));
            }
            _ => unreachable!("{op:?} is no control"),
        }
    }

    fn branch(&mut self, code: Code, label: Label, sources: &[V]) {
        let args = [Arg::Reg(self.registers.in_register(sources[0])), self.registers.anywhere(sources[1])];
        self.registers.asm.emit(Code::Cmp_r64_rm64, &args);
        self.registers.asm.jump(code, label);
    }

    /// If the loop whose body starts at `start` is innermost, pins what it gains most from.
    fn pin_for_loop(&mut self, start: usize) {
        /// No instruction needs more registers of one class.
        const FEWEST_FREE: usize = 4;
        let rest = &self.function.insts[start..];
        let end = rest.iter().position(|inst| matches!(inst.op, Op::LoopStart(_) | Op::LoopEnd(_)));
        let Some(body) = end.filter(|&end| matches!(rest[end].op, Op::LoopEnd(_))).map(|end| &rest[..=end]) else {
            return;
        };

        // For each value from outside: whether every round changes it, its uses in every round, and whether any does.
        let mut candidates = FxHashMap::<V, (bool, usize, bool)>::default();
        let mut is_rare = false;
        for inst in body {
            is_rare = matches!(inst.op, Op::Branch(..)) || is_rare && !matches!(inst.op, Op::Label(_));
            for v in inst.uses().into_iter().flatten().filter(|v| self.liveness.global[v.index()]) {
                candidates.entry(v).or_default().1 += usize::from(!is_rare);
            }
            if let Some(v) = inst.result.filter(|v| self.function.values[v.index()].source == Source::Variable) {
                let entry = candidates.entry(v).or_default();
                (entry.0, entry.2) = (entry.0 || !is_rare, true);
            }
        }
        let mut ranked: Vec<_> =
            candidates.into_iter().filter(|&(v, (_, uses, _))| uses > 0 && self.registers.has_home(v)).collect();
        ranked.sort_by_key(|&(v, rank)| (std::cmp::Reverse(rank), v));

        self.registers.start_block();
        for class in [Class::General, Class::Vector, Class::Mask] {
            let count = self.registers.count(class);
            let pressure = self.liveness.pressure(self.function, start, body, class);
            let spare = count.saturating_sub((pressure + 2).max(FEWEST_FREE));
            let of_class = ranked.iter().filter(|(v, _)| self.function.values[v.index()].class == class);
            for (taken, &(v, (carried, _, changed))) in of_class.enumerate() {
                // A carried value in memory would put a store and a load into the loop's critical path.
                if taken < spare || carried && taken < count / 2 {
                    self.registers.pin(v);
                    self.pins.push((v, changed));
                }
            }
        }
    }
}
