//! What differs in size between AVX2 and AVX-512, and facts about instructions, taken from the encoder's tables.

use std::sync::OnceLock;

use iced_x86::{Code, EncodingKind, Mnemonic, OpCodeOperandKind as Kind, Register};

use super::lir::Class;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Avx2,
    Avx512,
}

impl Target {
    pub(super) fn is_512(self) -> bool {
        self == Self::Avx512
    }

    pub(super) fn pick<T>(self, avx2: T, avx512: T) -> T {
        if self.is_512() { avx512 } else { avx2 }
    }

    /// Every type has this many lanes. Those of 64 bits take two registers.
    pub(super) fn lanes(self) -> usize {
        self.pick(8, 16)
    }

    pub(super) fn vector_bytes(self) -> usize {
        4 * self.lanes()
    }

    pub(super) fn vector_registers(self) -> usize {
        self.pick(16, 32)
    }

    pub(super) fn mask_class(self) -> Class {
        self.pick(Class::Vector, Class::Mask)
    }

    pub(super) fn bytes_of(self, class: Class) -> usize {
        if class == Class::Vector { self.vector_bytes() } else { 8 }
    }

    /// The full-width form of a vector instruction, with or without an immediate.
    pub(super) fn code(self, mnemonic: Mnemonic, immediate: bool) -> Code {
        static TABLES: [OnceLock<Vec<[Code; 2]>>; 2] = [const { OnceLock::new() }; 2];
        let code = TABLES[self as usize].get_or_init(|| self.full_width_codes())[mnemonic as usize][immediate as usize];
        debug_assert!(code != Code::INVALID, "{self:?} has no {mnemonic:?}");
        code
    }

    fn full_width_codes(self) -> Vec<[Code; 2]> {
        let mut table = vec![[Code::INVALID; 2]; Mnemonic::values().len()];
        // The encoding's length field is 1 for 256 bits and 2 for 512.
        let wanted = self.pick((EncodingKind::VEX, 1), (EncodingKind::EVEX, 2));
        // Of two forms, the one that loads comes first, so it is written last.
        for info in Code::values().rev().map(Code::op_code).filter(|info| (info.encoding(), info.l()) == wanted) {
            if info.op_kinds().iter().all(|&kind| register_class(kind) != Some(Class::General)) {
                table[info.mnemonic() as usize][info.op_kinds().contains(&Kind::imm8) as usize] = info.code();
            }
        }
        table
    }
}

/// Register 0 of the size that an operand takes, or that of its vector index.
pub(super) fn first_register(kind: Kind) -> Register {
    use Kind::*;
    match kind {
        r8_reg | r8_or_mem => Register::AL,
        r16_reg | r16_or_mem => Register::AX,
        r32_reg | r32_rm | r32_or_mem | r32_reg_mem | r32_opcode => Register::EAX,
        r64_reg | r64_rm | r64_or_mem | r64_reg_mem | r64_opcode => Register::RAX,
        xmm_reg | xmm_rm | xmm_vvvv | xmm_is4 | xmm_or_mem | mem_vsib32x | mem_vsib64x => Register::XMM0,
        ymm_reg | ymm_rm | ymm_vvvv | ymm_is4 | ymm_or_mem | mem_vsib32y | mem_vsib64y => Register::YMM0,
        zmm_reg | zmm_rm | zmm_vvvv | zmm_or_mem | mem_vsib32z | mem_vsib64z => Register::ZMM0,
        k_reg | k_rm | k_vvvv | k_or_mem => Register::K0,
        _ => Register::None,
    }
}

fn register_class(kind: Kind) -> Option<Class> {
    match first_register(kind) {
        Register::None => None,
        Register::XMM0 | Register::YMM0 | Register::ZMM0 => Some(Class::Vector),
        Register::K0 => Some(Class::Mask),
        _ => Some(Class::General),
    }
}

pub(super) fn result_class(code: Code) -> Class {
    register_class(code.op_code().op0_kind()).expect("an instruction with a result writes a register")
}

pub(super) fn is_vector_indexed(kind: Kind) -> bool {
    use Kind::*;
    matches!(kind, mem_vsib32x | mem_vsib64x | mem_vsib32y | mem_vsib64y | mem_vsib32z | mem_vsib64z)
}

/// Which operand may be in memory.
pub(super) fn memory_operand(code: Code) -> Option<usize> {
    use Kind::*;
    let takes_memory =
        |kind: &Kind| matches!(kind, mem | r32_or_mem | r64_or_mem | xmm_or_mem | ymm_or_mem | zmm_or_mem | k_or_mem);
    code.op_code().op_kinds().iter().position(takes_memory)
}

/// Whether the two sources may change places. Which NaN comes out may change with them, which nothing relies on.
pub(super) fn commutes(code: Code) -> bool {
    use Mnemonic::*;
    let mnemonic = code.mnemonic();
    matches!(mnemonic, Vaddps | Vaddpd | Vmulps | Vmulpd | Vandps | Vorps | Vxorps | Vpaddd | Vpaddq | Vpmulld)
        || matches!(mnemonic, Add | Imul | And)
}
