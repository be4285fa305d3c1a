//! A model that `firesteel.export` has saved.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use firesteel_driver::Driver;
use firesteel_ir::program::Program;
use firesteel_ir::{self as ir, Device};
use firesteel_model::container::Entry;
use firesteel_model::{Library, Linker, ModelFile, Runner};
use firesteel_runtime::{Executable, Twister, plain};
use firesteel_target::Target;
use memmap2::MmapMut;

use crate::error::{Error, Result, guarded};
use crate::host::{self, Operator, Session, Threads};
use crate::{DType, Element, Input, Size, Tensor};

/// PyTorch's own, before any `torch.manual_seed`.
const DEFAULT_SEED: u64 = 67_280_421_310_721;

/// A program with its weights, compiled for this processor.
///
/// ```
/// # use firesteel::{Error, Input, Model};
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/version_1/classifier.firesteel");
/// let model = Model::load(path)?;
/// let outputs = model.run([("tokens", Input::new(&[3i64, 1, 4, 1, 5], &[1, 5]))])?;
/// assert_eq!(outputs["logits"].sizes(), [1, 3]);
/// # Ok::<(), Error>(())
/// ```
pub struct Model {
    model: Arc<firesteel_model::Model>,
    runner: Runner<Executable<Operator>>,
    linker: Standalone,
    weights: Weights,
    threads: Threads,
    generator: Mutex<Twister>,
}

/// An input, an output or a weight of a [`Model`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// An item of a container is named by its path, as in `batch.ids` or `output.0`.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Those that `dynamic_shapes` has named are symbols.
    pub sizes: Vec<Size>,
    /// Whether a run changes it.
    pub is_written: bool,
}

/// All in one mapping, which the system can give huge pages.
struct Weights {
    memory: MmapMut,
    places: Vec<Range<usize>>,
}

struct Standalone(Target);

impl Linker for Standalone {
    type Code = Executable<Operator>;
    type Error = Failure;

    fn driver(&self) -> Result<Driver<'_>, Failure> {
        Ok(Driver::new(self.0))
    }

    fn link(&self, _: &Driver<'_>, program: Program) -> Result<Self::Code, Failure> {
        host::link(program, &self.0).map_err(Failure)
    }
}

/// A `From` for [`Error`] itself would be public.
struct Failure(Error);

impl From<firesteel_model::Error> for Failure {
    fn from(error: firesteel_model::Error) -> Self {
        Self(Error::of_model(error))
    }
}

impl Weights {
    const ALIGNMENT: usize = 64;

    fn for_entries(entries: &[Entry]) -> Result<Self> {
        let (mut places, mut end) = (Vec::new(), 0);
        for entry in entries {
            places.push(end..end + entry.bytes());
            end += entry.bytes().next_multiple_of(Self::ALIGNMENT);
        }
        let refusal = |error| Error::Resources(format!("no memory for {end} bytes of weights: {error}"));
        let memory = MmapMut::map_anon(end.max(1)).map_err(refusal)?;
        #[cfg(target_os = "linux")]
        memory.advise(memmap2::Advice::HugePage).ok();
        Ok(Self { memory, places })
    }

    fn slices(&mut self) -> Vec<&mut [u8]> {
        let mut rest = &mut self.memory[..];
        let next = |place: &Range<usize>| {
            let padded = rest.split_off_mut(..place.len().next_multiple_of(Self::ALIGNMENT));
            &mut padded.expect("there is room for each")[..place.len()]
        };
        self.places.iter().map(next).collect()
    }
}

impl Model {
    /// Reads, verifies and compiles a file. Whatever the file holds, no run touches memory that is not its own.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        guarded(|| {
            let file = ModelFile::open(path).map_err(Error::of_model)?;
            let mut weights = Weights::for_entries(file.weights())?;
            let model = Arc::new(file.read(weights.slices()).map_err(Error::of_model)?);
            let types = model.inputs().chain(model.outputs()).map(|(_, ty)| ty.dtype);
            types
                .chain(model.weights().iter().map(|weight| weight.dtype))
                .try_for_each(|it| DType::of(it).map(drop))?;
            let (runner, linker) = (
                Runner::new(model.clone(), Device::Cpu, Library::None).map_err(Error::of_model)?,
                Standalone(host::target()?),
            );
            runner.warm_up(&linker).map_err(|Failure(error)| match error {
                Error::BadFile(message) => Error::BadFile(format!("{}: {message}", path.display())),
                other => other,
            })?;
            let (threads, generator) = (Threads::shared()?, Mutex::new(Twister::new(DEFAULT_SEED)));
            Ok(Self { model, runner, linker, weights, threads, generator })
        })
    }

    /// Writes the program and the weights as they are now. The file is replaced at once, or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let Weights { memory, places } = &self.weights;
        let weights = places.iter().map(|place| &memory[place.clone()]).collect();
        firesteel_model::save(path.as_ref(), &self.model, weights).map_err(Error::of_model)
    }

    /// As [`Compiled::with_threads`](crate::Compiled::with_threads).
    pub fn with_threads(self, count: usize) -> Result<Self, Error> {
        Ok(Self { threads: Threads::new(count)?, ..self })
    }

    /// Dropout then draws what PyTorch does on the CPU after `torch.manual_seed(seed)`.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { generator: Mutex::new(Twister::new(seed)), ..self }
    }

    /// Runs a model that changes none of its weights. Any number of threads may do so at once.
    ///
    /// The inputs go by name, in any order. One that the model writes to must be [`Input::mutable`].
    pub fn run<'a, 'n>(
        &self,
        inputs: impl IntoIterator<Item = (&'n str, Input<'a>)>,
    ) -> Result<BTreeMap<String, Tensor>, Error> {
        if let Some(weight) = self.model.written().find_map(|at| self.model.weights().get(at)) {
            return Err(Error::Mismatch(format!("the model changes its weight {}, so call Model::step", weight.name)));
        }
        // SAFETY: no weight is written.
        unsafe { self.run_on(self.weights.memory.as_ptr().cast_mut(), inputs) }
    }

    /// As [`Self::run`], for any model: a training step, say, or one with a cache. A step that fails changes nothing.
    pub fn step<'a, 'n>(
        &mut self,
        inputs: impl IntoIterator<Item = (&'n str, Input<'a>)>,
    ) -> Result<BTreeMap<String, Tensor>, Error> {
        let weights = self.weights.memory.as_mut_ptr();
        // SAFETY: the weights are borrowed mutably.
        unsafe { self.run_on(weights, inputs) }
    }

    /// # Safety
    /// `weights` is the start of their memory, and the caller may write those that the model does.
    unsafe fn run_on<'a, 'n>(
        &self,
        weights: *mut u8,
        inputs: impl IntoIterator<Item = (&'n str, Input<'a>)>,
    ) -> Result<BTreeMap<String, Tensor>, Error> {
        let inputs = self.in_order(inputs)?;
        guarded(|| {
            let lend = |(Entry { dtype, sizes, .. }, place): (&Entry, &Range<usize>)| {
                // SAFETY: that is the weight's place, and the tensor ends with this call.
                unsafe { plain::Tensor::borrowed(weights.add(place.start), place.len() / dtype.bytes(), *dtype, sizes) }
                    .expect("a weight fills its place")
            };
            let mut tensors: Vec<_> = self.model.weights().iter().zip(&self.weights.places).map(lend).collect();
            for (input, (name, _)) in inputs.iter().zip(self.model.inputs()) {
                // SAFETY: the tensor ends with this call, and one that is written has been found to be mutable.
                tensors.push(unsafe { input.lend(name) }?);
            }
            let given = tensors[self.model.weights().len()..].to_vec();
            let types: Vec<_> = given.iter().map(|input| (input.dtype(), input.sizes())).collect();
            let session = Session { threads: &self.threads, generator: Some(&self.generator) };
            let execute = |code: &Executable<Operator>, inputs, bindings: &mut _| {
                code.run(&session, inputs, bindings).map_err(|error| match Error::running(error) {
                    // The runtime has found that a region does not fit its call.
                    Error::Internal(problem) => Failure(Error::BadFile(format!("the model is invalid: {problem}"))),
                    other => Failure(other),
                })
            };
            let outputs = self.runner.run(&self.linker, tensors, &types, execute).map_err(|Failure(error)| error)?;
            self.model.outputs().zip(&outputs).map(|((name, _), it)| Ok((name.into(), Tensor::copy_of(it)?))).collect()
        })
    }

    fn in_order<'a, 'n>(&self, inputs: impl IntoIterator<Item = (&'n str, Input<'a>)>) -> Result<Vec<Input<'a>>> {
        let names: Vec<&str> = self.model.inputs().map(|(name, _)| name).collect();
        let refusal = |problem: String| Error::Mismatch(format!("{problem}: the model takes ({})", names.join(", ")));
        let mut ordered: Vec<Option<Input>> = names.iter().map(|_| None).collect();
        for (name, input) in inputs {
            let at = names.iter().position(|&own| own == name);
            if ordered[at.ok_or_else(|| refusal(format!("there is no input {name}")))?].replace(input).is_some() {
                return Err(refusal(format!("{name} is given twice")));
            }
        }
        let present =
            |(input, name): (Option<Input<'a>>, _)| input.ok_or_else(|| refusal(format!("{name} is missing")));
        let ordered = ordered.into_iter().zip(&names).map(present).collect::<Result<Vec<_>>>()?;
        let mut written = self.model.written().filter_map(|at| at.checked_sub(self.model.weights().len()));
        match written.find(|&at| !ordered[at].is_mutable) {
            Some(at) => {
                Err(Error::Mismatch(format!("the model writes to {}, so it must be Input::mutable", names[at])))
            }
            None => Ok(ordered),
        }
    }

    /// The tensors of the model's arguments, in order.
    pub fn inputs(&self) -> Vec<Port> {
        let inputs = self.model.inputs().map(|(name, ty)| (name, ty.dtype, ty.sizes.clone()));
        self.ports(inputs, Some(self.model.weights().len()))
    }

    /// The tensors of its results, in order. A number among those is a tensor with no dimensions.
    pub fn outputs(&self) -> Vec<Port> {
        self.ports(self.model.outputs().map(|(name, ty)| (name, ty.dtype, ty.sizes.clone())), None)
    }

    /// Parameters, buffers, constants and an optimizer's state, by name. Tied weights come once.
    pub fn weights(&self) -> Vec<Port> {
        let sizes = |weight: &Entry| weight.sizes.iter().map(|&size| size.into()).collect();
        self.ports(self.model.weights().iter().map(|it| (it.name.as_str(), it.dtype, sizes(it))), Some(0))
    }

    /// `first` is the position of the first of them among the program's inputs.
    fn ports<'s>(
        &self,
        all: impl Iterator<Item = (&'s str, ir::DType, Vec<ir::Size>)>,
        first: Option<usize>,
    ) -> Vec<Port> {
        let written: rustc_hash::FxHashSet<usize> = self.model.written().collect();
        let port = |(at, (name, dtype, sizes)): (usize, (&str, _, Vec<_>))| Port {
            name: name.into(),
            dtype: DType::of(dtype).expect("it was checked on load"),
            sizes: sizes.into_iter().map(Size).collect(),
            is_written: first.is_some_and(|first| written.contains(&(first + at))),
        };
        all.enumerate().map(port).collect()
    }

    /// What the sizes of the inputs must satisfy, in words.
    pub fn conditions(&self) -> Vec<String> {
        self.model.conditions().map(String::from).collect()
    }

    /// The elements of a weight, in row-major order.
    pub fn weight<T: Element>(&self, name: &str) -> Result<&[T], Error> {
        let bytes = &self.weights.memory[self.place_of(name, T::DTYPE)?];
        // SAFETY: they are aligned elements of this type. Bools were checked on load, and kernels store only 0 and 1.
        Ok(unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len() / size_of::<T>()) })
    }

    /// As [`Self::weight`], to change it: a learning rate, say.
    pub fn weight_mut<T: Element>(&mut self, name: &str) -> Result<&mut [T], Error> {
        let place = self.place_of(name, T::DTYPE)?;
        let bytes = &mut self.weights.memory[place];
        // SAFETY: as above.
        Ok(unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len() / size_of::<T>()) })
    }

    fn place_of(&self, name: &str, dtype: DType) -> Result<Range<usize>> {
        let at = self.model.weight_position(name);
        let at = at.ok_or_else(|| Error::Mismatch(format!("the model has no weight {name}")))?;
        match self.model.weights()[at].dtype {
            own if own == dtype.inner() => Ok(self.weights.places[at].clone()),
            own => Err(Error::Mismatch(format!("the weight {name} is of {own}, and was read as {dtype}"))),
        }
    }

    /// Gives each weight the value that it has in `other`, which may have more: a training step of the same model, say.
    ///
    /// The tensors that the exported code made itself, named `literal.0` and so on, stay. If `other` lacks any other
    /// weight, or has it with another type, nothing changes.
    pub fn copy_weights_from(&mut self, other: &Model) -> Result<(), Error> {
        let mut pairs = Vec::new();
        let own = self.model.weights().iter().zip(&self.weights.places);
        for (Entry { name, dtype, sizes }, place) in own.filter(|(weight, _)| !weight.name.starts_with("literal.")) {
            let is_alike =
                |&at: &usize| matches!(&other.model.weights()[at], it if (it.dtype, &it.sizes) == (*dtype, sizes));
            let at = other.model.weight_position(name).filter(is_alike);
            let at = at.ok_or_else(|| Error::Mismatch(format!("the other model has no {name} of {dtype}{sizes:?}")))?;
            pairs.push((place.clone(), other.weights.places[at].clone()));
        }
        pairs.into_iter().for_each(|(to, from)| self.weights.memory[to].copy_from_slice(&other.weights.memory[from]));
        Ok(())
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("inputs", &self.inputs())
            .field("outputs", &self.outputs())
            .finish_non_exhaustive()
    }
}
