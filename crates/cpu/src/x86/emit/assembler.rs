//! Turns instructions on real registers into bytes, and resolves jumps.

use firesteel_ir::BrokenIr;
use iced_x86::{Code, Encoder, Instruction, OpCodeOperandKind as Kind, OpKind, Register};

use crate::x86::lir::{Class, Label};
use crate::x86::target::{Target, first_register, is_vector_indexed};

pub(super) const RAX: u8 = 0;
pub(super) const RCX: u8 = 1;
pub(super) const RDX: u8 = 2;
pub(super) const RSP: u8 = 4;
pub(super) const RSI: u8 = 6;
pub(super) const RDI: u8 = 7;

/// An operand. A register is just its number, as the instruction tells its kind and size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arg {
    Reg(u8),
    Mem {
        base: u8,
        index: Option<u8>,
        scale: u8,
        offset: i32,
    },
    /// Memory at this offset from the start of the code, where the constants are.
    Pool(u32),
    Imm(i64),
}

impl Arg {
    pub fn at(base: u8, offset: i32) -> Self {
        Self::Mem { base, index: None, scale: 1, offset }
    }

    pub fn indexed(base: u8, index: u8, scale: u8, offset: i32) -> Self {
        Self::Mem { base, index: Some(index), scale, offset }
    }
}

pub(super) struct Assembler {
    pub target: Target,
    encoder: Encoder,
    length: usize,
    labels: Vec<usize>,
    /// Where each jump ends, and where it goes.
    jumps: Vec<(usize, Label)>,
    error: Option<String>,
}

impl Assembler {
    /// Starts after `pool`. The labels below `labels` are the caller's to bind.
    pub fn new(target: Target, pool: Vec<u8>, labels: u32) -> Self {
        let (mut encoder, length) = (Encoder::new(64), pool.len());
        encoder.set_buffer(pool);
        Self { target, encoder, length, labels: vec![0; labels as usize], jumps: Vec::new(), error: None }
    }

    pub fn finish(mut self) -> Result<Vec<u8>, BrokenIr> {
        let mut bytes = self.encoder.take_buffer();
        if let Some(error) = self.error {
            return Err(BrokenIr(error));
        }
        for (end, label) in self.jumps {
            let distance = self.labels[label.0 as usize] as i32 - end as i32;
            bytes[end - 4..end].copy_from_slice(&distance.to_le_bytes());
        }
        Ok(bytes)
    }

    pub fn position(&self) -> usize {
        self.length
    }

    pub fn label(&mut self) -> Label {
        self.labels.push(0);
        Label(self.labels.len() as u32 - 1)
    }

    pub fn bind(&mut self, label: Label) {
        self.labels[label.0 as usize] = self.length;
    }

    pub fn label_here(&mut self) -> Label {
        let label = self.label();
        self.bind(label);
        label
    }

    /// Pads with instructions that do nothing.
    pub fn align(&mut self, boundary: usize) {
        const NOPS: [&[u8]; 4] = [&[0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0], &[0x0f, 0x1f, 0x40, 0], &[0x66, 0x90], &[0x90]];
        let end = self.length.next_multiple_of(boundary);
        for nop in NOPS {
            while self.length + nop.len() <= end {
                nop.iter().for_each(|&byte| self.encoder.write_u8(byte));
                self.length += nop.len();
            }
        }
    }

    /// A jump or call with a 32-bit distance.
    pub fn jump(&mut self, code: Code, label: Label) {
        let mut instruction = Instruction::default();
        instruction.set_code(code);
        instruction.set_op0_kind(OpKind::NearBranch64);
        self.encode(&instruction);
        self.jumps.push((self.length, label));
    }

    pub fn emit(&mut self, code: Code, args: &[Arg]) {
        self.emit_under(code, args, None, false);
    }

    pub fn emit_under(&mut self, code: Code, args: &[Arg], predicate: Option<u8>, zeroing: bool) {
        let mut instruction = Instruction::default();
        instruction.set_code(code);
        let kinds = code.op_code().op_kinds();
        debug_assert_eq!(kinds.len(), args.len(), "{code:?}");
        for (operand, (&kind, &arg)) in (0..).zip(kinds.iter().zip(args)) {
            set_operand(&mut instruction, operand, kind, arg);
        }
        if let Some(predicate) = predicate {
            instruction.set_op_mask(Register::K0 + u32::from(predicate));
            instruction.set_zeroing_masking(zeroing);
        }
        self.encode(&instruction);
    }

    fn encode(&mut self, instruction: &Instruction) {
        match self.encoder.encode(instruction, self.length as u64) {
            Ok(length) => self.length += length,
            Err(error) => self.error = Some(format!("cannot encode {:?}: {error}", instruction.code())),
        }
    }

    pub fn load(&mut self, class: Class, to: u8, from: Arg) {
        let code = match class {
            _ if from == Arg::Reg(to) => return,
            Class::General => Code::Mov_r64_rm64,
            Class::Vector => self.target.pick(Code::VEX_Vmovups_ymm_ymmm256, Code::EVEX_Vmovups_zmm_k1z_zmmm512),
            Class::Mask => Code::VEX_Kmovw_kr_km16,
        };
        self.emit(code, &[Arg::Reg(to), from]);
    }

    pub fn store(&mut self, class: Class, to: Arg, from: u8) {
        let code = match class {
            Class::General => Code::Mov_rm64_r64,
            Class::Vector => self.target.pick(Code::VEX_Vmovups_ymmm256_ymm, Code::EVEX_Vmovups_zmmm512_k1z_zmm),
            Class::Mask => Code::VEX_Kmovw_m16_kr,
        };
        self.emit(code, &[to, Arg::Reg(from)]);
    }

    pub fn clear_vector(&mut self, register: u8) {
        let code = self.target.pick(Code::VEX_Vxorps_xmm_xmm_xmmm128, Code::EVEX_Vxorps_xmm_k1z_xmm_xmmm128b32);
        self.emit(code, &[Arg::Reg(register); 3]);
    }
}

fn set_operand(instruction: &mut Instruction, operand: u32, kind: Kind, arg: Arg) {
    let nth = |first: Register, number: u8| first + u32::from(number);
    match arg {
        Arg::Reg(number) => instruction.set_op_register(operand, nth(first_register(kind), number)),
        Arg::Mem { base, index, scale, offset } => {
            instruction.set_op_kind(operand, OpKind::Memory);
            instruction.set_memory_base(nth(Register::RAX, base));
            if let Some(index) = index {
                let first = if is_vector_indexed(kind) { first_register(kind) } else { Register::RAX };
                instruction.set_memory_index(nth(first, index));
                instruction.set_memory_index_scale(scale.into());
            }
            instruction.set_memory_displacement64(i64::from(offset) as u64);
            // The encoder widens a one-byte displacement that does not fit.
            instruction.set_memory_displ_size((offset != 0).into());
        }
        Arg::Pool(offset) => {
            instruction.set_op_kind(operand, OpKind::Memory);
            instruction.set_memory_base(Register::RIP);
            instruction.set_memory_displacement64(offset.into());
            instruction.set_memory_displ_size(8);
        }
        Arg::Imm(value) => {
            let kind = match kind {
                Kind::imm8 => OpKind::Immediate8,
                Kind::imm32 => OpKind::Immediate32,
                Kind::imm32sex64 => OpKind::Immediate32to64,
                _ => OpKind::Immediate64,
            };
            instruction.set_op_kind(operand, kind);
            instruction.set_immediate_i64(operand, value);
        }
    }
}
