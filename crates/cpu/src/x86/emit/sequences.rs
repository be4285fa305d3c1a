//! Operations that take several instructions and branches of their own, but look like one to the allocator.
//!
//! They may overwrite `rax`, `rcx`, `rdx`, the flags and the frame's transfer area. Rare paths go after the body.

use firesteel_ir::Element;
use iced_x86::Code;
use smallvec::SmallVec;

use super::assembler::Arg::{Imm, Reg};
use super::assembler::{Arg, Assembler, RAX, RCX, RDI, RDX, RSI, RSP};
use super::frame::Frame;
use crate::jit::backend::Failure;
use crate::x86::lir::{Class, Exact, Label};

/// Where a packed value is taken apart or put together.
const PACKED: i32 = Frame::TRANSFER;
/// Where 64-bit lanes are laid end to end.
const WORDS: i32 = Frame::TRANSFER + Frame::TRANSFER_STEP;

/// Elements of `bytes` each, at `offsets` from `base` or else consecutive, of which `bits` chooses some.
pub(super) struct Elements<'a> {
    pub bytes: u8,
    pub base: u8,
    pub bits: u8,
    pub offsets: &'a [u8],
}

enum Rare {
    Patch { exact: *const Exact, result: u8, bits: u8, operands: SmallVec<[Arg; 2]> },
    Fail { code: u32, record: u8, bits: u8, witness: [u8; 2] },
}

#[derive(Default)]
pub(super) struct RarePaths {
    /// Each with the label that leads to it and the one that it returns to.
    paths: Vec<(Label, Label, Rare)>,
}

impl RarePaths {
    pub fn patch(&mut self, asm: &mut Assembler, exact: &Exact, result: u8, bits: u8, operands: SmallVec<[Arg; 2]>) {
        self.branch_if_any(asm, bits, Rare::Patch { exact, result, bits, operands });
    }

    pub fn check(&mut self, asm: &mut Assembler, code: u32, record: u8, bits: u8, witness: [u8; 2]) {
        self.branch_if_any(asm, bits, Rare::Fail { code, record, bits, witness });
    }

    fn branch_if_any(&mut self, asm: &mut Assembler, bits: u8, rare: Rare) {
        let start = asm.label();
        asm.emit(Code::Test_rm32_r32, &[Reg(bits), Reg(bits)]);
        asm.jump(Code::Jne_rel32_64, start);
        self.paths.push((start, asm.label_here(), rare));
    }

    pub fn emit(self, asm: &mut Assembler) {
        let mut trampoline = None;
        for (start, back, rare) in self.paths {
            asm.bind(start);
            match rare {
                Rare::Patch { exact, result, bits, operands } => {
                    let trampoline = *trampoline.get_or_insert_with(|| asm.label());
                    transfer(asm, result, &operands);
                    asm.emit(Code::Mov_r64_imm64, &[Reg(RAX), Imm(exact.expose_provenance() as i64)]);
                    asm.load(Class::General, RDX, Reg(bits));
                    asm.jump(Code::Call_rel32_64, trampoline);
                    asm.load(Class::Vector, result, Arg::at(RSP, Frame::TRANSFER));
                }
                Rare::Fail { code, record, bits, witness } => {
                    spill_words(asm, &witness);
                    asm.emit(Code::Tzcnt_r32_rm32, &[Reg(RCX), Reg(bits)]);
                    asm.load(Class::General, RAX, Arg::indexed(RSP, RCX, 8, WORDS));
                    asm.store(Class::General, Arg::at(record, std::mem::offset_of!(Failure, witness) as i32), RAX);
                    asm.emit(Code::Mov_r64_imm64, &[Reg(RAX), Imm(code.into())]);
                    asm.store(Class::General, Arg::at(record, std::mem::offset_of!(Failure, code) as i32), RAX);
                }
            }
            asm.jump(Code::Jmp_rel32_64, back);
        }
        if let Some(trampoline) = trampoline {
            asm.bind(trampoline);
            call_preserving_registers(asm);
        }
    }
}

/// Lays out `result` and the operands for [`recompute`].
fn transfer(asm: &mut Assembler, result: u8, operands: &[Arg]) {
    let place = |index: i32| Arg::at(RSP, Frame::TRANSFER + index * Frame::TRANSFER_STEP);
    asm.store(Class::Vector, place(0), result);
    for (index, &operand) in (1..).zip(operands) {
        // Operands pass through the result's register, which one of them may itself have been in.
        asm.load(Class::Vector, result, if operand == Reg(result) { place(0) } else { operand });
        asm.store(Class::Vector, place(index), result);
    }
}

/// A routine that calls [`recompute`] on the `Exact` in `rax` and the lanes in `edx`.
fn call_preserving_registers(asm: &mut Assembler) {
    let target = asm.target;
    let vectors = (0..target.vector_registers() as u8).map(|register| (Class::Vector, register));
    let masks = (1..target.pick(1, 8)).map(|register| (Class::Mask, register));
    let general = [RSI, RDI, 8, 9, 10, 11].map(|register| (Class::General, register));
    let mut size = 0;
    let mut place = |(class, register)| {
        size += target.bytes_of(class) as i32;
        (class, register, Arg::at(RSP, size - target.bytes_of(class) as i32))
    };
    let saved: Vec<_> = vectors.chain(masks).chain(general).map(&mut place).collect();
    // With the return address, this leaves the stack aligned to 64 again.
    let size = (size as usize + 8).next_multiple_of(64) as i32 - 8;
    asm.emit(Code::Sub_rm64_imm32, &[Reg(RSP), Imm(size.into())]);
    saved.iter().for_each(|&(class, register, place)| asm.store(class, place, register));
    asm.emit(Code::VEX_Vzeroupper, &[]);
    asm.load(Class::General, RDI, Reg(RAX));
    asm.emit(Code::Lea_r64_m, &[Reg(RSI), Arg::at(RSP, size + 8 + Frame::TRANSFER)]);
    asm.emit(Code::Mov_r64_imm64, &[Reg(RAX), Imm((recompute as *const ()).expose_provenance() as i64)]);
    asm.emit(Code::Call_rm64, &[Reg(RAX)]);
    saved.iter().for_each(|&(class, register, place)| asm.load(class, register, place));
    asm.emit(Code::Add_rm64_imm32, &[Reg(RSP), Imm(size.into())]);
    asm.emit(Code::Retnq, &[]);
}

/// Overwrites the chosen lanes of the first vector with the operation on those of the others.
extern "sysv64" fn recompute(exact: &Exact, vectors: &mut [[u8; Frame::TRANSFER_STEP as usize]; 3], mut lanes: u32) {
    let size = exact.from.bytes();
    // A value that is the same in all lanes is computed once.
    let mut previous = None;
    while lanes != 0 {
        let at = lanes.trailing_zeros() as usize * size;
        lanes &= lanes - 1;
        let operands = [1, exact.operands].map(|vector| {
            let mut bytes = [0; 8];
            bytes[..size].copy_from_slice(&vectors[vector][at..at + size]);
            Element { dtype: exact.from, bits: u64::from_le_bytes(bytes) }
        });
        let result = match previous {
            Some((same, result)) if same == operands => result,
            _ => exact.op.apply(&operands[..exact.operands]),
        };
        previous = Some((operands, result));
        let held = if result.dtype == exact.held { result } else { result.cast(exact.held) };
        vectors[0][at..at + size].copy_from_slice(&held.bits.to_le_bytes()[..size]);
    }
}

fn spill_words(asm: &mut Assembler, vectors: &[u8]) {
    for (index, &vector) in (0..).zip(vectors) {
        asm.store(Class::Vector, Arg::at(RSP, WORDS + index * asm.target.vector_bytes() as i32), vector);
    }
}

/// `result` must differ from the offsets.
pub(super) fn load_lanes(asm: &mut Assembler, result: u8, elements: &Elements<'_>) {
    let done = asm.label();
    if elements.offsets.is_empty() {
        // Only AVX2 comes here, which cannot mask narrow loads. Most vectors are wholly in or wholly out.
        let some = asm.label();
        asm.emit(Code::Cmp_rm32_imm32, &[Reg(elements.bits), Imm(0xff)]);
        asm.jump(Code::Jne_rel32_64, some);
        let load = if elements.bytes == 1 { Code::VEX_Vmovq_xmm_xmmm64 } else { Code::VEX_Vmovups_xmm_xmmm128 };
        asm.emit(load, &[Reg(result), Arg::at(elements.base, 0)]);
        asm.jump(Code::Jmp_rel32_64, done);
        asm.bind(some);
    }
    asm.clear_vector(result);
    skip_if_none(asm, elements.bits, done);
    asm.store(Class::Vector, Arg::at(RSP, PACKED), result);
    copy_each(asm, elements, |memory, packed| (packed, memory));
    asm.load(Class::Vector, result, Arg::at(RSP, PACKED));
    asm.bind(done);
}

pub(super) fn store_lanes(asm: &mut Assembler, value: u8, elements: &Elements<'_>) {
    let done = asm.label();
    skip_if_none(asm, elements.bits, done);
    asm.store(Class::Vector, Arg::at(RSP, PACKED), value);
    copy_each(asm, elements, |memory, packed| (memory, packed));
    asm.bind(done);
}

fn skip_if_none(asm: &mut Assembler, bits: u8, label: Label) {
    asm.emit(Code::Test_rm32_r32, &[Reg(bits), Reg(bits)]);
    asm.jump(Code::Je_rel32_64, label);
}

/// Copies the chosen elements, lowest first. `direction` orders the two places as destination and source.
fn copy_each(asm: &mut Assembler, elements: &Elements<'_>, direction: fn(Arg, Arg) -> (Arg, Arg)) {
    let &Elements { bytes, base, bits, offsets } = elements;
    spill_words(asm, offsets);
    asm.load(Class::General, RAX, Reg(bits));
    let next = asm.label_here();
    asm.emit(Code::Tzcnt_r32_rm32, &[Reg(RCX), Reg(RAX)]);
    let mut memory = Arg::indexed(base, RCX, bytes, 0);
    if !offsets.is_empty() {
        asm.load(Class::General, RDX, Arg::indexed(RSP, RCX, 8, WORDS));
        memory = Arg::indexed(base, RDX, bytes, 0);
    }
    let (to, from) = direction(memory, Arg::indexed(RSP, RCX, bytes, PACKED));
    // The element goes through whichever register the destination does not need.
    let carrier = if matches!(to, Arg::Mem { index: Some(RDX), .. }) { RCX } else { RDX };
    let (load, store) = match bytes {
        1 => (Code::Movzx_r32_rm8, Code::Mov_rm8_r8),
        2 => (Code::Movzx_r32_rm16, Code::Mov_rm16_r16),
        4 => (Code::Mov_r32_rm32, Code::Mov_rm32_r32),
        _ => (Code::Mov_r64_rm64, Code::Mov_rm64_r64),
    };
    asm.emit(load, &[Reg(carrier), from]);
    asm.emit(store, &[to, Reg(carrier)]);
    asm.emit(Code::Lea_r32_m, &[Reg(RDX), Arg::at(RAX, -1)]);
    asm.emit(Code::And_r32_rm32, &[Reg(RAX), Reg(RDX)]);
    asm.jump(Code::Jne_rel32_64, next);
}
