//! Which steps must stay in order, because they touch one buffer and not both only read it.

use cranelift_entity::SecondaryMap;
use firesteel_ir::program::{Access, Accesses, Buffer, Program, Step, Stream};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

pub struct Hazards {
    /// For each buffer, the steps that touch it, in order.
    histories: SecondaryMap<Buffer, History>,
    predecessors: Vec<SmallVec<[usize; 4]>>,
}

#[derive(Clone, Default)]
struct History {
    accesses: Vec<(usize, Access)>,
    /// The position in `accesses` of the last that is no read.
    last_change: Option<usize>,
}

impl Hazards {
    pub fn of(program: &Program) -> Self {
        let mut hazards = Self { histories: SecondaryMap::new(), predecessors: Vec::new() };
        let mut in_flight = FxHashMap::<Stream, Accesses>::default();
        for step in &program.steps {
            let mut accesses = program.accesses(step);
            match *step {
                Step::Start { stream, .. } => in_flight.entry(stream).or_default().extend(accesses.iter().copied()),
                // Work that was started may touch its buffers as late as its wait.
                Step::Wait(stream) => accesses = in_flight.remove(&stream).unwrap_or_default(),
                _ => {}
            }
            hazards.push(&accesses);
        }
        hazards
    }

    fn push(&mut self, accesses: &Accesses) {
        let (step, mut predecessors) = (self.predecessors.len(), SmallVec::<[usize; 4]>::new());
        for &(buffer, access) in accesses {
            let history = &mut self.histories[buffer];
            if access == Access::Read {
                predecessors.extend(history.last_change.map(|at| history.accesses[at].0));
            } else {
                let since = history.last_change.replace(history.accesses.len()).unwrap_or(0);
                predecessors.extend(history.accesses[since..].iter().map(|&(earlier, _)| earlier));
            }
            history.accesses.push((step, access));
        }
        predecessors.retain(|earlier| *earlier != step);
        self.predecessors.push(predecessors);
    }

    /// The earlier steps that must stay so. Any other that must is an ancestor of one of these.
    pub fn predecessors(&self, step: usize) -> &[usize] {
        &self.predecessors[step]
    }

    /// The steps that touch a buffer, in order.
    pub fn history(&self, buffer: Buffer) -> &[(usize, Access)] {
        &self.histories[buffer].accesses
    }
}
