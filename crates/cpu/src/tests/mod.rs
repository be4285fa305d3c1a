//! Whole kernels on every path that this machine has, against the reference interpreter.
//!
//! `FIRESTEEL_SEEDS=0..100000 cargo test -p firesteel-cpu random` runs a longer sweep.

mod build;
mod large;

use std::ops::Range;

use firesteel_interpreter::kernel::{Case, Target};
use firesteel_ir::kernel::Fault;

use crate::launch::Limits;
use crate::{CpuKernel, Isa, ThreadPool};

/// Claims some number of threads, and runs the tasks last to first, so that their order cannot matter.
struct Backwards(usize);

impl ThreadPool for Backwards {
    fn threads(&self) -> usize {
        self.0
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        (0..tasks).rev().for_each(task);
    }
}

pub(crate) fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("FIRESTEEL_SEEDS") else { return default };
    let range = text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range.expect("FIRESTEEL_SEEDS is a range such as 0..1000")
}

pub(crate) fn launch(
    kernel: &CpuKernel,
    buffers: &mut [&mut [u8]],
    params: &[u64],
    threads: usize,
) -> Result<(), Fault> {
    let pointers: Vec<_> = buffers.iter_mut().map(|buffer| buffer.as_mut_ptr()).collect();
    // SAFETY: the interpreter has run the same kernel on buffers of these sizes, or the test sized them itself.
    unsafe { kernel.run(&pointers, params, &Backwards(threads)) }
}

/// Compares every seed on every path, and only then fails, with all that differed.
fn sweep(seeds: Range<u64>, run: impl Fn(&Case, CpuKernel, &mut [&mut [u8]]) -> Result<(), Fault>) {
    eprintln!("paths: {:?}", Isa::available());
    let mut failures = Vec::new();
    for case in seeds.map(|seed| Case::generate(seed, Target::Cpu)) {
        for isa in Isa::available() {
            let compiled = CpuKernel::compile(&case.kernel, isa).map_err(|error| error.to_string());
            if let Err(difference) = compiled.and_then(|kernel| case.compare(|buffers| run(&case, kernel, buffers))) {
                eprintln!("seed {} on {isa}: {difference}", case.seed);
                failures.push(format!("seed {} on {isa}: {difference}\n{case}", case.seed));
            }
        }
    }
    let shortest = failures.iter().min_by_key(|failure| failure.len());
    assert!(shortest.is_none(), "{} runs differ; the shortest is {}", failures.len(), shortest.unwrap());
}

#[test]
fn random_kernels_match_the_reference() {
    sweep(seeds(0..500), |case, kernel, buffers| launch(&kernel, buffers, &case.params, 1));
}

#[test]
fn random_kernels_match_however_they_are_cut() {
    sweep(seeds(3400..3900), |case, mut kernel, buffers| {
        let mut rng = fastrand::Rng::with_seed(case.seed);
        let mut some = |most| rng.usize(1..=most);
        let (rows_per_carry, columns_per_cell) = (some(9), some(100));
        kernel.launcher.limits = Limits { work_per_task: 1, rows_per_carry, columns_per_cell };
        launch(&kernel, buffers, &case.params, [1, 2, 3, 7, 64][some(5) - 1])
    });
}

/// Each buffer lies against an inaccessible page, so that an access outside it ends the test.
#[cfg(all(target_arch = "x86_64", unix))]
#[test]
fn random_kernels_touch_nothing_outside_their_buffers() {
    const PAGE: usize = 4096;
    sweep(seeds(2000..2500), |case, kernel, buffers| {
        let fenced = |buffer: &&mut [u8]| {
            let room = buffer.len().next_multiple_of(PAGE);
            let mut memory = memmap2::MmapMut::map_anon(room + 2 * PAGE).unwrap();
            let start = PAGE + if case.seed % 4 == 0 { 0 } else { room - buffer.len() };
            memory[start..][..buffer.len()].copy_from_slice(buffer);
            for fence in [0, PAGE + room] {
                // SAFETY: the page is the mapping's own, and nothing refers to it.
                assert_eq!(unsafe { libc::mprotect(memory.as_mut_ptr().add(fence).cast(), PAGE, libc::PROT_NONE) }, 0);
            }
            (memory, start..start + buffer.len())
        };
        let mut maps: Vec<_> = buffers.iter().map(fenced).collect();
        let mut copies: Vec<_> = maps.iter_mut().map(|(memory, range)| &mut memory[range.clone()]).collect();
        let outcome = launch(&kernel, &mut copies, &case.params, 1);
        buffers.iter_mut().zip(copies).for_each(|(buffer, copy)| buffer.copy_from_slice(copy));
        outcome
    });
}

#[test]
fn instruction_sets_parse_and_print() {
    for isa in [Isa::Avx512, Isa::Avx2, Isa::Portable] {
        assert_eq!(isa.to_string().parse(), Ok(isa));
    }
    let error = "sse2".parse::<Isa>().unwrap_err().to_string();
    assert_eq!(error, "unknown instruction set \"sse2\": expected avx512, avx2 or portable");
    assert!(Isa::available().contains(&Isa::preferred()));
}
