//! The stack frame, and the code that enters and leaves it under the System V convention.

use iced_x86::Code;

use super::assembler::{Arg, Assembler, RAX, RCX, RDI, RDX, RSI, RSP};
use crate::x86::lir::{Class, Label};
use crate::x86::target::Target;

const ARGUMENTS: [u8; 6] = [RDI, RSI, RDX, RCX, 8, 9];
const CALLEE_SAVED: [u8; 6] = [3, 5, 12, 13, 14, 15];
const PAGE: i32 = 4096;

/// From the stack pointer, which is aligned to 64, upwards: the arguments, the caller's stack pointer, room through
/// which sequences pass three vectors to scalar code, and then the homes of values.
pub(super) struct Frame {
    target: Target,
    size: i32,
    /// Homes that local values have left, for small and for vector values.
    vacant: [Vec<Arg>; 2],
}

impl Frame {
    const CALLERS_STACK: i32 = 8 * ARGUMENTS.len() as i32;
    pub const TRANSFER: i32 = 64;
    /// The distance between the transferred vectors, whatever their size.
    pub const TRANSFER_STEP: i32 = 64;

    pub fn new(target: Target) -> Self {
        Self { target, size: Self::TRANSFER + 3 * Self::TRANSFER_STEP, vacant: Default::default() }
    }

    pub fn bytes(&self) -> usize {
        self.size as usize
    }

    pub fn argument(index: u8) -> Arg {
        Arg::at(RSP, 8 * i32::from(index))
    }

    /// A global value never takes a vacated home: a loop would overwrite it on the next round.
    pub fn reserve(&mut self, class: Class, is_local: bool) -> Arg {
        let vacant = &mut self.vacant[usize::from(class == Class::Vector)];
        vacant.pop_if(|_| is_local).unwrap_or_else(|| {
            let bytes = self.target.bytes_of(class);
            let offset = (self.size as usize).next_multiple_of(bytes);
            self.size = (offset + bytes) as i32;
            Arg::at(RSP, offset as i32)
        })
    }

    pub fn release(&mut self, class: Class, home: Arg) {
        self.vacant[usize::from(class == Class::Vector)].push(home);
    }

    /// Comes after the body, as only then is the size known.
    pub fn enter(&self, asm: &mut Assembler, body: Label) {
        CALLEE_SAVED.iter().for_each(|&register| asm.emit(Code::Push_r64, &[Arg::Reg(register)]));
        asm.load(Class::General, RAX, Arg::Reg(RSP));
        // Touching each page in turn keeps a large frame from leaping over the stack's guard.
        for _ in 0..(self.size + 64) / PAGE {
            asm.emit(Code::Sub_rm64_imm32, &[Arg::Reg(RSP), Arg::Imm(PAGE.into())]);
            asm.store(Class::General, Arg::at(RSP, 0), RAX);
        }
        asm.emit(Code::Sub_rm64_imm32, &[Arg::Reg(RSP), Arg::Imm(((self.size + 64) % PAGE).into())]);
        asm.emit(Code::Add_rm64_imm32, &[Arg::Reg(RSP), Arg::Imm(63)]);
        asm.emit(Code::And_rm64_imm32, &[Arg::Reg(RSP), Arg::Imm(-64)]);
        asm.store(Class::General, Arg::at(RSP, Self::CALLERS_STACK), RAX);
        (0..).zip(ARGUMENTS).for_each(|(index, register)| asm.store(Class::General, Self::argument(index), register));
        asm.jump(Code::Jmp_rel32_64, body);
    }

    pub fn leave(asm: &mut Assembler) {
        asm.load(Class::General, RSP, Arg::at(RSP, Self::CALLERS_STACK));
        CALLEE_SAVED.iter().rev().for_each(|&register| asm.emit(Code::Pop_r64, &[Arg::Reg(register)]));
        asm.emit(Code::VEX_Vzeroupper, &[]);
        asm.emit(Code::Retnq, &[]);
    }
}
