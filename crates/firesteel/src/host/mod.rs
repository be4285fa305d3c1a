//! What the runtime needs around it: threads, and the library calls that can be answered without libtorch.
//!
//! Our routines take products, convolutions and recurrent layers only in some dtypes and layouts, and only on processors
//! that they have code for. Portable code here takes the rest, so what runs does not depend on the processor.

mod convolution;
mod dense;
mod experts;
mod product;
mod recurrent;
mod threads;

use std::sync::Mutex;

use cranelift_entity::PrimaryMap;
use firesteel_cpu::ThreadPool;
use firesteel_driver::lock;
use firesteel_ir::program::{Buffer, Program, View};
use firesteel_ir::structured::{Convolution, Grouped, Operation, Recurrent};
use firesteel_ir::{
    Arg, Bindings, Call, CompileError, DType, OpId, Outcome, Scalar, Size, SourceLoc, TensorType, aten,
};
use firesteel_runtime::plain::{Library, Tensor};
use firesteel_runtime::{Executable, Resolved, RunError, Twister};
use firesteel_target::{Isa, Target};
pub use threads::Threads;

use crate::error::{Error, Result};
use crate::layers::borrowed;

/// This processor, with the instruction set that `FIRESTEEL_ISA` names. There is no tuned library to leave anything to.
pub fn target() -> Result<Target> {
    let isa = Isa::named_or_preferred(std::env::var("FIRESTEEL_ISA").ok().as_deref());
    let mut target = Target::host().with_isa(isa.map_err(|it| Error::Unsupported(format!("FIRESTEEL_ISA: {it}")))?);
    target.cpu.library_is_tuned = false;
    Ok(target)
}

/// Compiles the kernels of a program, unless it has a call that needs PyTorch.
pub fn link(program: Program, target: &Target) -> Result<Executable<Operator>> {
    struct Refusal(Error);
    impl From<CompileError> for Refusal {
        fn from(error: CompileError) -> Self {
            Self(Error::compiling(error))
        }
    }
    let resolve = |call: &Call<View>, buffers: &PrimaryMap<Buffer, TensorType>| {
        let type_of = |view: &View| view.type_in(&buffers[view.buffer]);
        Operator::of(call, type_of).ok_or_else(|| Refusal(Error::needs_pytorch(call.op, &call.loc)))
    };
    Executable::load(program, target, resolve).map_err(|Refusal(error)| error)
}

/// A library call that runs here.
pub enum Operator {
    /// `beta * addend + alpha * left @ right`, where the right factor and the result may be vectors.
    Product {
        alpha: Scalar,
        beta: Scalar,
        of_vector: bool,
    },
    Convolution(Convolution, Vec<Outcome<TensorType>>),
    Recurrent(Recurrent, Vec<Outcome<TensorType>>),
    Grouped(Grouped),
    /// From its lower to its upper end.
    Histogram([Scalar; 2]),
    /// Dropout's coin flips.
    Bernoulli(Scalar),
    Assertion {
        holds: Scalar,
        message: String,
        loc: SourceLoc,
    },
    /// The runtime reads the element itself, if there is just one.
    Item,
}

impl Operator {
    pub fn of<T>(call: &Call<T>, type_of: impl Fn(&T) -> TensorType) -> Option<Resolved<Self>> {
        let args: Vec<_> = call.args.iter().map(|arg| arg.map(&mut |tensor| type_of(tensor))).collect();
        let results: Vec<_> = call.results.iter().map(|result| result.map(&type_of)).collect();
        let operands: Vec<TensorType> = Arg::tensors(&args).into_iter().cloned().collect();
        let are_floats = operands.iter().all(|ty| ty.dtype.is_float() && ty.dtype == operands[0].dtype);
        let has_one_result = matches!(results[..], [Outcome::Tensor(_)]);
        let product = |op: OpId| {
            let factor = |at: usize| match args.get(at) {
                Some(Arg::Scalar(factor)) => Some(factor.clone()),
                None | Some(Arg::None) => Some(1.into()),
                _ => None,
            };
            let of_vector = matches!(op, aten::mv | aten::addmv);
            Some(Self::Product { alpha: factor(4)?, beta: factor(3)?, of_vector }).filter(|_| are_floats)
        };
        Some(match (call.op, &args[..]) {
            (op @ (aten::mm | aten::bmm | aten::addmm | aten::baddbmm | aten::mv | aten::addmv), _) => {
                Resolved::Fills(product(op).filter(|_| has_one_result)?)
            }
            // Its last operand is its result.
            (op @ aten::addmm::out, _) if call.writes == [0, 3] => Resolved::Returns(product(op)?),
            (aten::bernoulli_::float, [Arg::Tensor(_), Arg::Scalar(rate), ..]) if call.writes == [0] => {
                Resolved::Returns(Self::Bernoulli(rate.clone()))
            }
            (aten::_assert_scalar, [Arg::Scalar(holds), Arg::Str(message)]) => {
                let (holds, message, loc) = (holds.clone(), message.to_string(), call.loc.clone());
                Resolved::Returns(Self::Assertion { holds, message, loc })
            }
            (aten::histc, [Arg::Tensor(_), _, Arg::Scalar(low), Arg::Scalar(high)]) if are_floats && has_one_result => {
                Resolved::Fills(Self::Histogram([low.clone(), high.clone()]))
            }
            (aten::_local_scalar_dense, [Arg::Tensor(_)]) => Resolved::Item(Self::Item),
            _ => match firesteel_ops::structure_of(call.op, &borrowed(&args))
                .filter(|it| it.accepts(&operands, &results))?
            {
                Operation::Convolution(it) if are_floats => Resolved::Returns(Self::Convolution(it, results)),
                Operation::Recurrent(it) if are_floats && !it.packed => Resolved::Returns(Self::Recurrent(it, results)),
                Operation::Grouped(it) if has_one_result => Resolved::Fills(Self::Grouped(it)),
                _ => return None,
            },
        })
    }
}

/// The host of one run.
pub struct Session<'a> {
    pub threads: &'a Threads,
    /// A program that draws has one.
    pub generator: Option<&'a Mutex<Twister>>,
}

impl Library for Session<'_> {
    type Operator = Operator;

    fn apply(&self, operator: &Operator, operands: &[&Tensor], bindings: &Bindings) -> Result<Vec<Tensor>, RunError> {
        match operator {
            Operator::Product { alpha, beta, of_vector } => {
                let factors = [alpha.evaluate(bindings)?.to_f64(), beta.evaluate(bindings)?.to_f64()];
                let as_column = |&tensor: &&Tensor| match (tensor.sizes(), tensor.strides()) {
                    (&[size], &[stride]) if *of_vector => tensor.window(0, &[size, 1], &[stride, 1]),
                    _ => Ok(tensor.clone()),
                };
                let matrices = operands.iter().map(as_column).collect::<Result<Vec<_>, _>>()?;
                product::multiply(self.threads, factors, &matrices.iter().collect::<Vec<_>>())?;
            }
            Operator::Convolution(convolution, types) => {
                let results = allocate(types, bindings)?;
                convolution::convolve(self.threads, convolution, operands, &results)?;
                // The runtime ignores what stands in the place of an absent result.
                return results
                    .into_iter()
                    .map(|it| it.map_or_else(|| Tensor::zeros(DType::Bool, &[], &[]), Ok))
                    .collect();
            }
            Operator::Recurrent(recurrent, types) => {
                let results: Vec<Tensor> = allocate(types, bindings)?.into_iter().flatten().collect();
                recurrent::recur(self.threads, recurrent, operands, &results)?;
                return Ok(results);
            }
            Operator::Grouped(ragged) => experts::multiply_groups(self.threads, *ragged, operands)?,
            Operator::Histogram([low, high]) => {
                let ends = [low.evaluate(bindings)?.to_f64(), high.evaluate(bindings)?.to_f64()];
                experts::histogram(ends, operands[0], operands[1])?;
            }
            Operator::Bernoulli(rate) => self.flip(operands[0], rate.evaluate(bindings)?.to_f64())?,
            Operator::Assertion { holds, .. } if holds.evaluate(bindings)?.is_true() => {}
            Operator::Assertion { message, loc, .. } => {
                return Err(RunError::Mismatch(message.clone() + &firesteel_model::place(loc)));
            }
            Operator::Item => return Err(misfit("one number", operands)),
        }
        Ok(Vec::new())
    }

    fn pool(&self) -> &dyn ThreadPool {
        self.threads
    }
}

impl Session<'_> {
    /// In the order of memory, as PyTorch draws them.
    fn flip(&self, target: &Tensor, rate: f64) -> Result<(), RunError> {
        let Some(generator) = self.generator.filter(|_| target.is_dense() && (0.0..=1.0).contains(&rate)) else {
            return Err(misfit(&format!("a dropout at the rate {rate}"), &[target]));
        };
        let flat = target.window(0, &[target.sizes().iter().product()], &[1])?;
        if flat.dtype() == DType::Bool {
            // SAFETY: those are the tensor's bytes, and the program has given it to this call alone.
            let flips = unsafe { std::slice::from_raw_parts_mut(flat.address(), flat.sizes()[0] as usize) };
            lock(generator).flip(flips, rate, 1);
            return Ok(());
        }
        let flips = Tensor::zeros(DType::Bool, flat.sizes(), &[1])?;
        self.flip(&flips, rate).map(|()| flat.fill(flips.values()))
    }
}

fn allocate(types: &[Outcome<TensorType>], bindings: &Bindings) -> Result<Vec<Option<Tensor>>, RunError> {
    let numbers = |sizes: &[Size]| sizes.iter().map(|size| size.evaluate(bindings)).collect::<Result<Vec<_>, _>>();
    let zeros = |ty: &TensorType| Tensor::zeros(ty.dtype, &numbers(&ty.sizes)?, &numbers(&ty.strides)?);
    types.iter().map(|ty| ty.tensor().map(zeros).transpose()).collect()
}

fn misfit(what: &str, tensors: &[&Tensor]) -> RunError {
    let sizes: Vec<_> = tensors.iter().map(|tensor| tensor.sizes()).collect();
    RunError::Mismatch(format!("the sizes {sizes:?} do not fit {what}"))
}
