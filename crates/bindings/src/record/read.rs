//! Reads a `firesteel._record.trace.Recording`, field by field.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use firesteel_ir::graph::{Derivative, DerivativeInput};
use firesteel_ir::trace::{SharedStorage, Statement, Tensor, TensorInfo, Trace};
use firesteel_ir::{
    Arg, Atom, BrokenIr, Call, Effect, OpId, Outcome, Region, Scalar, Size, SourceLine, SourceLoc, TensorType,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyTuple};
use rustc_hash::FxHashMap;

use super::scalar::{PyScalar, constant};
use crate::convert::{Raise, Unsupported, device_from_py, dtype_from_py, host_object_from_py};

type Object<'py> = Bound<'py, PyAny>;

macro_rules! field {
    ($object:expr, $name:literal) => {
        $object.getattr(intern!($object.py(), $name))?
    };
}

pub fn trace<'py>(recording: &Object<'py>, resolve: &Object<'py>) -> PyResult<Trace> {
    let mut reader =
        Reader { resolve, trace: Trace::default(), tensors: FxHashMap::default(), regions: FxHashMap::default() };
    reader.trace.arguments = reader.each(&field!(recording, "arguments"), Reader::arg)?;
    reader.trace.assumed = reader.each(&field!(recording, "assumed"), |reader, condition| reader.scalar(condition))?;
    reader.trace.shared = reader.each(&field!(recording, "shared"), |reader, group| {
        Ok(SharedStorage {
            whole: reader.tensor(&field!(group, "whole"))?,
            members: reader.each(&field!(group, "members"), Reader::tensor)?,
            bases: reader.each(&field!(group, "bases"), |reader, pair| {
                Ok((reader.tensor(&pair.get_item(0)?)?, reader.tensor(&pair.get_item(1)?)?))
            })?,
        })
    })?;
    reader.trace.statements = reader.each(&field!(recording, "statements"), Reader::statement)?;
    reader.trace.outputs = reader.each(&field!(recording, "outputs"), Reader::arg)?;
    reader.trace.rebound = reader.each(&field!(recording, "rebound"), |reader, pair| {
        Ok((pair.get_item(0)?.extract()?, reader.tensor(&pair.get_item(1)?)?))
    })?;
    Ok(reader.trace)
}

struct Reader<'a, 'py> {
    resolve: &'a Object<'py>,
    trace: Trace,
    /// By the address of the Python object, which the recording keeps alive.
    tensors: FxHashMap<usize, Tensor>,
    regions: FxHashMap<usize, Region>,
}

impl<'py> Reader<'_, 'py> {
    fn each<T>(
        &mut self,
        items: &Object<'py>,
        mut read: impl FnMut(&mut Self, &Object<'py>) -> PyResult<T>,
    ) -> PyResult<Vec<T>> {
        items.try_iter()?.map(|item| read(self, &item?)).collect()
    }

    fn statement(&mut self, statement: &Object<'py>) -> PyResult<Statement> {
        Ok(match statement.get_type().name()?.extract()? {
            "Compute" => {
                let derivative = field!(statement, "derivative");
                Statement::Compute {
                    call: self.compute(statement)?,
                    derivative: if derivative.is_none() { None } else { Some(Box::new(self.derivative(&derivative)?)) },
                    checkpointed: field!(statement, "checkpointed").extract()?,
                }
            }
            "View" => Statement::View {
                call: self.call(statement)?,
                grad_enabled: field!(statement, "grad_enabled").extract()?,
            },
            _ => Statement::Write {
                target: self.tensor(&field!(statement, "target"))?,
                source: self.tensor(&field!(statement, "source"))?,
                tracked: field!(statement, "tracked").extract()?,
                counted: field!(statement, "counted").extract()?,
                exclusive: field!(statement, "exclusive").extract()?,
                reads: self.each(&field!(statement, "reads"), Self::tensor)?,
                loc: source_loc(&field!(statement, "line"))?,
            },
        })
    }

    fn call(&mut self, statement: &Object<'py>) -> PyResult<Call<Tensor>> {
        let args = self.each(&field!(statement, "args"), Self::arg)?;
        let results = self.each(&field!(statement, "results"), Self::outcome)?;
        let (op, loc) = (field!(statement, "op"), source_loc(&field!(statement, "line"))?);
        Ok(Call { results, ..Call::new(OpId::named(op.extract()?), args, loc) })
    }

    fn compute(&mut self, statement: &Object<'py>) -> PyResult<Call<Tensor>> {
        let mut call = Call { writes: field!(statement, "writes").extract()?, ..self.call(statement)? };
        call.grad_enabled = field!(statement, "grad_enabled").extract()?;
        call.effect = if field!(statement, "ordered").extract()? {
            Effect::Ordered
        } else if call.op.is_builtin() {
            Effect::Pure
        } else {
            firesteel_ops::effect(&call, |tensor| self.trace.tensors[*tensor].ty.clone())
        };
        Ok(call)
    }

    fn derivative(&mut self, derivative: &Object<'py>) -> PyResult<Derivative<Trace>> {
        let inputs = self.each(&field!(derivative, "inputs"), |_, input| {
            let at = input.get_item(1)?.extract()?;
            Ok(match input.get_item(0)?.extract()? {
                "operand" => DerivativeInput::Operand(at),
                "result" => DerivativeInput::Result(at),
                _ => DerivativeInput::Tangent(at),
            })
        })?;
        let body = trace(&field!(derivative, "body"), self.resolve)?;
        Ok(Derivative { body, inputs, gradients: field!(derivative, "gradients").extract()? })
    }

    fn arg(&mut self, value: &Object<'py>) -> PyResult<Arg<Tensor>> {
        if value.is_none() {
            return Ok(Arg::None);
        } else if let Some(scalar) = constant(value) {
            return Ok(Arg::Scalar(scalar));
        } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
            return Ok(Arg::List(self.each(value, Self::arg)?));
        } else if value.is_instance_of::<PyString>() {
            return Ok(Arg::Str(value.extract::<&str>()?.into()));
        }
        Ok(match value.get_type().name()?.extract()? {
            "Slot" => Arg::Tensor(self.tensor(value)?),
            "Recording" => Arg::Region(self.region(value)?),
            "SymInt" | "SymFloat" | "SymBool" | "Formula" | "Binding" => Arg::Scalar(self.scalar(value)?),
            "dtype" => Arg::DType(dtype_from_py(value)?),
            "device" => device_from_py(value)?.map_or_else(|| Arg::Host(host_object_from_py(value)), Arg::Device),
            "layout" | "memory_format" => {
                Arg::Named(value.str()?.extract::<&str>()?.trim_start_matches("torch.").into())
            }
            _ => Arg::Host(host_object_from_py(value)),
        })
    }

    fn outcome(&mut self, result: &Object<'py>) -> PyResult<Outcome<Tensor>> {
        match self.arg(result)? {
            Arg::None => Ok(Outcome::Absent),
            Arg::Tensor(tensor) => Ok(Outcome::Tensor(tensor)),
            Arg::Scalar(Scalar::Symbol(symbol)) => Ok(Outcome::Symbol(symbol)),
            Arg::Scalar(Scalar::Int(ref size)) if let Some(Atom::Symbol(symbol)) = size.as_atom() => {
                Ok(Outcome::Symbol(*symbol))
            }
            _ => Err(BrokenIr(format!("{result} cannot be the result of a call")).raise()),
        }
    }

    fn tensor(&mut self, slot: &Object<'py>) -> PyResult<Tensor> {
        if let Some(&tensor) = self.tensors.get(&slot.as_ptr().addr()) {
            return Ok(tensor);
        }
        let device = field!(slot, "device");
        let unknown = || Unsupported::new_err(format!("firesteel has no kernels for the device {device}"));
        let ty = TensorType {
            dtype: dtype_from_py(&field!(slot, "dtype"))?,
            device: device_from_py(&device)?.ok_or_else(unknown)?,
            sizes: self.each(&field!(slot, "sizes"), Self::size)?,
            strides: self.each(&field!(slot, "strides"), Self::size)?,
            opaque: field!(slot, "opaque").extract()?,
        };
        let (offset, requires_grad) = (self.size(&field!(slot, "offset"))?, field!(slot, "requires_grad").extract()?);
        let tensor = self.trace.tensors.push(TensorInfo { ty, offset, requires_grad });
        self.tensors.insert(slot.as_ptr().addr(), tensor);
        Ok(tensor)
    }

    fn region(&mut self, recording: &Object<'py>) -> PyResult<Region> {
        Ok(match self.regions.entry(recording.as_ptr().addr()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(Region::new(trace(recording, self.resolve)?)).clone(),
        })
    }

    fn size(&mut self, number: &Object<'py>) -> PyResult<Size> {
        match constant(number).map_or_else(|| self.scalar(number), Ok)? {
            Scalar::Int(size) => Ok(size),
            other => Err(BrokenIr(format!("the size {other} is not an integer")).raise()),
        }
    }

    fn scalar(&self, symbolic: &Object<'py>) -> PyResult<Scalar> {
        Ok(self.resolve.call1((symbolic,))?.cast::<PyScalar>()?.get().0.clone())
    }
}

fn source_loc(line: &Object<'_>) -> PyResult<SourceLoc> {
    let parts: Option<(String, u32, String, String)> = line.extract()?;
    Ok(SourceLoc(parts.map(|(file, line, function, code)| Arc::new(SourceLine { file, line, function, code }))))
}
