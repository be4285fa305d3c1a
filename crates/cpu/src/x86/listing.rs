//! A kernel's machine code as assembly, for reports.

use std::fmt::Write;

use firesteel_ir::kernel::Kernel;
use iced_x86::{Decoder, DecoderOptions, Formatter, IntelFormatter};

use super::{Target, emit, lower};
use crate::jit::backend::Backend;
use crate::jit::plan::{Plan, Thresholds};
use crate::transpose::Tiling;

/// The routine that runs on aligned buffers, in Intel's syntax.
pub fn listing(kernel: &Kernel, target: Target) -> Option<String> {
    let tiled = Tiling::of(kernel).map(|(_, tiled)| tiled);
    let kernel = tiled.as_ref().unwrap_or(kernel);
    let function = lower::lower(kernel, &Plan::of(kernel, target.vector_unit(), Some(Thresholds::default())), target);
    let constants = function.pool.len();
    let object = emit::emit(target, function).ok()?;
    let mut formatter = IntelFormatter::new();
    formatter.options_mut().set_space_after_operand_separator(true);
    formatter.options_mut().set_branch_leading_zeros(false);
    let mut text = format!("; {constants} bytes of constants come first, and the entry is at {:X}h\n", object.entry);
    let start = constants.next_multiple_of(64);
    for instruction in Decoder::with_ip(64, &object.bytes[start..], start as u64, DecoderOptions::NONE) {
        write!(text, "{:5X}  ", instruction.ip()).ok()?;
        formatter.format(&instruction, &mut text);
        text.push('\n');
    }
    Some(text)
}
