//! A program's kernels for the CPU.

use firesteel_cpu::{CpuError, CpuKernel, Isa, ThreadPool};
use firesteel_ir::kernel::Fault;
use firesteel_ir::program::{Launch, Program, Step};
use firesteel_ir::{BrokenIr, CompileError, Device, SourceLoc};

pub(crate) struct Kernels {
    /// By position in the program's kernels.
    cpu: Vec<Option<CpuKernel>>,
}

impl Kernels {
    pub fn compile(program: &Program, isa: Isa) -> Result<Self, CompileError> {
        let mut cpu: Vec<_> = program.kernels.iter().map(|_| None).collect();
        for step in &program.steps {
            let Step::Launch(launch) = step else { continue };
            match launch.device {
                Device::Cpu if cpu[launch.kernel].is_some() => {}
                Device::Cpu => {
                    let compiled = CpuKernel::compile(&program.kernels[launch.kernel], isa);
                    cpu[launch.kernel] = Some(compiled.map_err(compile_error)?);
                }
                Device::Cuda(_) => {}
            }
        }
        Ok(Self { cpu })
    }

    /// Runs a kernel, and gives the check that did not hold, if there is one.
    ///
    /// # Safety
    /// As for [`CpuKernel::run`], with memory on the launch's device.
    pub unsafe fn launch(
        &self,
        launch: &Launch,
        buffers: &[*mut u8],
        params: &[u64],
        threads: &dyn ThreadPool,
    ) -> Result<Option<Fault>, BrokenIr> {
        match (launch.device, &self.cpu[launch.kernel]) {
            // SAFETY: the caller's promise.
            (Device::Cpu, Some(kernel)) => Ok(unsafe { kernel.run(buffers, params, threads) }.err()),
            _ => Err(BrokenIr(format!("kernel {} was not compiled", launch.name))),
        }
    }
}

pub(crate) fn compile_error(error: CpuError) -> CompileError {
    match error {
        CpuError::Broken(broken) => broken.into(),
        other => CompileError::Unsupported { message: other.to_string(), loc: SourceLoc::default() },
    }
}
