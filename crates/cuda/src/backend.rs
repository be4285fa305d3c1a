//! The compiled kernels of one device. Kernels with the same source share one module, for the life of the process.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use firesteel_ir::kernel::{Int, Kernel};
use rustc_hash::FxHashMap;

use crate::launch::Compiled;
use crate::plan::Step;
use crate::{Device, Error, Function, Source, chain};

pub struct Backend {
    pub(crate) device: Box<dyn Device>,
    modules: Mutex<FxHashMap<Arc<Source>, Arc<Module>>>,
    pub(crate) chains: Mutex<FxHashMap<chain::Key, Arc<Module>>>,
    /// Held while compiling, so that no module is loaded twice.
    loading: Mutex<()>,
}

/// A kernel to compile.
pub struct Job<'a> {
    pub kernel: &'a Kernel,
    /// What profilers call it.
    pub name: &'a str,
    /// By code, what the device assertion of a failed check says. A check with no message is not made.
    pub messages: Vec<Option<String>>,
}

pub(crate) struct Module {
    source: Arc<Source>,
    functions: OnceLock<Vec<Function>>,
    /// The same code for many launches at once, once that is asked for.
    pub batch: OnceLock<Arc<Module>>,
}

/// The caches here stay valid whatever panics while one is locked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Module {
    pub fn function(&self, entry: usize) -> Function {
        self.functions.get().expect("a module is loaded before it is launched")[entry]
    }
}

impl Backend {
    pub fn new(device: impl Device + 'static) -> Arc<Self> {
        let (modules, chains, loading) = Default::default();
        Arc::new(Self { device: Box::new(device), modules, chains, loading })
    }

    /// Compiles `jobs` in parallel, for aligned buffers and the sizes that their hints suggest. A launch that needs
    /// another schedule compiles it then. Each of `series` lists jobs that [`crate::Launch::run_in_turn`] will get,
    /// or one job that will run in another way.
    pub fn compile(self: &Arc<Self>, jobs: Vec<Job>, series: &[Vec<usize>]) -> Result<Vec<Compiled>, Error> {
        let compiled: Vec<Compiled> = jobs.into_iter().map(|job| self.defer(job)).collect();
        let plan = |it: &Compiled| it.plan(&vec![0; it.kernel().buffers.len()], &hinted_params(it.kernel()), false);
        let plans = compiled.iter().map(plan).collect::<Result<Vec<_>, _>>()?;
        let mut modules = Vec::new();
        for jobs in series {
            let steps: Vec<&Step> = jobs.iter().flat_map(|&job| &plans[job].steps).collect();
            modules.extend(chain::split(&steps).map(|part| self.module_for(part)));
        }
        self.load(&modules)?;
        Ok(compiled)
    }

    /// A kernel that compiles when it is first launched.
    pub fn defer(self: &Arc<Self>, job: Job) -> Compiled {
        Compiled::new(self.clone(), job)
    }

    pub(crate) fn module(&self, source: Source) -> Arc<Module> {
        let new = |source: &Arc<Source>| {
            Arc::new(Module { source: source.clone(), functions: OnceLock::new(), batch: OnceLock::new() })
        };
        lock(&self.modules).entry(Arc::new(source)).or_insert_with_key(new).clone()
    }

    pub(crate) fn load(&self, modules: &[Arc<Module>]) -> Result<(), Error> {
        if modules.iter().all(|module| module.functions.get().is_some()) {
            return Ok(());
        }
        let _alone = lock(&self.loading);
        let mut missing: Vec<&Arc<Module>> = modules.iter().filter(|module| module.functions.get().is_none()).collect();
        // The longest go first, so that no core is left with one at the end.
        missing.sort_by_key(|module| (std::cmp::Reverse(module.source.text.len()), Arc::as_ptr(module)));
        missing.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let sources: Vec<&Source> = missing.iter().map(|module| &*module.source).collect();
        for (module, functions) in missing.iter().zip(self.device.load(&sources)?) {
            module.functions.get_or_init(|| functions);
        }
        Ok(())
    }
}

/// Parameters with no hint get a multiple of every vector width, as sizes most often are.
fn hinted_params(kernel: &Kernel) -> Vec<u64> {
    let mut params = vec![64; kernel.params.len()];
    let addresses = kernel.loads().chain(kernel.stores().map(|(store, _)| store));
    let terms = addresses.flat_map(|address| address.strides.iter().map(|(_, stride)| stride).chain([&address.offset]));
    for int in kernel.rows.iter().chain(kernel.spaces.iter().flatten()).chain(terms) {
        if let Int::Param { index, hint } = *int {
            params[index] = hint as u64;
        }
    }
    params
}
