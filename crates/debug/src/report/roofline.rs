//! How near each step comes to the limits of its device: how fast that moves memory, and how fast it multiplies.

use rustc_hash::FxHashMap;

use super::{Error, Host, StepKind, StepReport};

const SMALLEST_COPY: i64 = 1 << 18;
const LARGEST_COPY: i64 = 1 << 28;

/// Gives each step the share that it reaches of whichever limit it is nearer to, but a library's product by its FLOPs.
pub fn rate(steps: Vec<&mut StepReport>, threads: usize, host: &dyn Host) -> Result<(), Error> {
    let timed = steps.into_iter().filter_map(|step| Some((step.seconds.filter(|&seconds| seconds > 0.0)?, step)));
    let timed: Vec<_> = timed.filter(|(_, step)| step.flops.is_some() || step.kind == StepKind::Library).collect();
    // One of the program's own matmuls may have been faster than the one that the host measures.
    let mut fastest = FxHashMap::<_, f64>::default();
    for (seconds, step) in timed.iter().filter(|(_, step)| step.is_matmul) {
        let rate = fastest.entry((step.device.clone(), step.dtype.clone())).or_default();
        *rate = rate.max(step.flops.unwrap_or(0) as f64 / seconds);
    }
    for (seconds, step) in timed {
        let (mut limit, mut least) =
            ("memory", step.bytes as f64 / host.copy_rate(&step.device, copy_size(step), threads)?);
        step.least_seconds = least;
        if let Some(flops @ 1..) = step.flops {
            let own = fastest.get(&(step.device.clone(), step.dtype.clone())).copied().unwrap_or(0.0);
            let arithmetic = flops as f64 / host.matmul_rate(&step.device, &step.dtype, threads)?.max(own);
            step.least_seconds = least.max(arithmetic);
            if arithmetic > least || step.kind == StepKind::Library {
                (limit, least) = ("arithmetic", arithmetic);
            }
        }
        step.limit = Some(limit.to_owned());
        step.share_of_limit = Some((least / seconds).min(1.0));
    }
    Ok(())
}

/// On a CPU, the nearest power of four: such a copy lies in the same level of the caches as the step's data.
fn copy_size(step: &StepReport) -> i64 {
    if step.device != "cpu" {
        return LARGEST_COPY;
    }
    let bytes = step.bytes.clamp(SMALLEST_COPY, LARGEST_COPY);
    4i64.pow((2 * bytes).ilog(4))
}
