//! A file that was recorded for the CPU compiles for a GPU, and passes verification there. Nothing runs.

use std::sync::Arc;

use firesteel_driver::Driver;
use firesteel_ir::Device;
use firesteel_ir::program::{Program, Step};
use firesteel_model::{Error, Library, Linker, ModelFile, Runner};
use firesteel_target::{Gpu, Target};

use crate::fuzz::originals;

struct Planner;

impl Linker for Planner {
    type Code = ();
    type Error = Error;

    fn driver(&self) -> Result<Driver<'_>, Error> {
        Ok(Driver::new(Target::PORTABLE.with_gpu_architecture(Some(Gpu::HOPPER))))
    }

    fn link(&self, _: &Driver<'_>, program: Program) -> Result<(), Error> {
        assert!(program.inputs.iter().all(|&input| program.buffers[input].device == Device::Cuda(0)));
        for step in &program.steps {
            assert!(!matches!(step, Step::Call(call) if call.op.name().contains("for_cpu")));
        }
        Ok(())
    }
}

#[test]
fn every_file_compiles_for_a_gpu() {
    let mut failures = Vec::new();
    for (at, original) in originals().iter().enumerate() {
        let path = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&path, original.bytes()).unwrap();
        let file = ModelFile::open(path.path()).unwrap();
        let mut weights: Vec<_> = file.weights().iter().map(|weight| vec![0; weight.bytes()]).collect();
        let model = Arc::new(file.read(weights.iter_mut().map(Vec::as_mut_slice).collect()).unwrap());
        let runner = Runner::new(model, Device::Cuda(0), Library::PyTorch { trusted: Vec::new() });
        failures.extend(runner.and_then(|it| it.warm_up(&Planner)).err().map(|error| format!("file {at}: {error}")));
    }
    assert_eq!(failures.join("\n"), "");
}
