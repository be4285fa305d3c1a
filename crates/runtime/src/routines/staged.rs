//! Matrix products that have a prologue, or multiply bytes.

use firesteel_cpu::{CpuError, Isa, ThreadPool};
use firesteel_cpu_linalg::{Arguments, Finish, Prologue, StagedMultiplier};
use firesteel_ir::program::{Factor, Program, Routine, Window};
use firesteel_ir::{BrokenIr, structured};

use super::product::product;
use super::{Body, Multiply, Operand};
use crate::RunError;

pub(super) fn link(
    product: &structured::Product,
    routine: &Routine,
    program: &Program,
    windows: &mut Vec<Window>,
    isa: Isa,
) -> Result<Option<Box<dyn Body>>, CpuError> {
    let Some(matrices) = product.as_matrices(windows) else { return Ok(None) };
    let (tensors, left) = (routine.structured.tensors(), matrices.len() - 3);
    let prologue = routine.prologue.as_ref().and_then(|launch| {
        let kernel = &program.kernels[launch.kernel];
        let computed = Factor::computed_by(kernel, launch)?;
        let at = tensors.iter().position(|view| view.buffer == computed)?;
        Some(Prologue::new(kernel, &Factor::of(&matrices[at], &program.buffers[computed].numel())?, at == left))
    });
    *windows = matrices;
    let dtypes = [left, left + 2].map(|at| program.buffers[tensors[at].buffer].dtype);
    Ok(StagedMultiplier::new(dtypes, left > 0, prologue, isa)?.map(|multiplier| Box::new(multiplier) as _))
}

impl Multiply for StagedMultiplier {
    unsafe fn multiply(&self, operands: &[Operand], pool: &dyn ThreadPool, finish: &Finish) -> Result<(), RunError> {
        let launch = operands.iter().find_map(|operand| operand.prologue);
        let arguments = launch.map_or_else(Arguments::default, |(buffers, params)| Arguments { buffers, params });
        // SAFETY: the caller's promise, for the sizes that `product` checks.
        unsafe { self.run(&product(operands)?, arguments, pool, finish) }
            .map_err(|error| BrokenIr(format!("a prologue could not be compiled: {error}")).into())
    }
}
