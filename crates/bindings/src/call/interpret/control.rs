//! Runs a call that holds regions, turn by turn, for a [`Script`].

use firesteel_ir::graph::{Graph, Value};
use firesteel_ir::{Bindings, Control, Flow, Loop, Region, Size, TensorType, Trips};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::{Script, Tensor};
use crate::convert::{Raise, device_to_py, dtype_to_py};

pub struct Nested {
    flow: Flow<Value>,
    /// One for each of its regions.
    bodies: Vec<Script>,
}

impl Nested {
    pub fn load(py: Python<'_>, Control { flow, .. }: Control<Value>) -> PyResult<Self> {
        let load = |region: &Region| Script::load(py, region.get::<Graph>().map_err(Raise::raise)?.clone());
        Ok(Self { bodies: flow.regions().map(load).collect::<PyResult<_>>()?, flow })
    }

    /// Takes all the call's operands, and gives all its results.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        mut operands: Vec<Tensor<'py>>,
        bindings: &Bindings,
    ) -> PyResult<Vec<Tensor<'py>>> {
        let taken = match &self.flow {
            Flow::Loop(_, looping) => return self.iterate(py, looping, operands, bindings),
            Flow::Invoke(_) => 0,
            Flow::If { .. } => usize::from(!operands.pop().expect("the predicate is an operand").is_truthy()?),
        };
        self.bodies[taken].run(py, operands, &mut bindings.clone())
    }

    fn iterate<'py>(
        &self,
        py: Python<'py>,
        &Loop { carried, scanned, ref trips }: &Loop,
        mut operands: Vec<Tensor<'py>>,
        bindings: &Bindings,
    ) -> PyResult<Vec<Tensor<'py>>> {
        let (body, rest) = (&self.bodies[0], operands.split_off(carried));
        let count = match trips {
            Trips::Counted { count, .. } => Some(count.evaluate(bindings).map_err(Raise::raise)?),
            Trips::While => None,
        };
        let unbind = |tensor: &Tensor<'py>| tensor.call_method0("unbind")?.extract::<Vec<Tensor<'py>>>();
        let rows = rest[..scanned].iter().map(unbind).collect::<PyResult<Vec<_>>>()?;
        let mut turns = Vec::new();
        while count.map_or_else(|| operands[0].is_truthy(), |count| Ok((turns.len() as i64) < count))? {
            let row = trips.row(turns.len() as i64, count.unwrap_or(0)) as usize;
            operands.extend(rows.iter().map(|rows| &rows[row]).chain(&rest[scanned..]).cloned());
            operands = body.run(py, operands, &mut bindings.clone())?;
            turns.push(operands.split_off(carried));
        }
        let count = turns.len() as i64;
        for (at, row) in body.output_types().skip(carried).enumerate() {
            let rows: Vec<_> = (0..count).map(|turn| &turns[trips.row(turn, count) as usize][at]).collect();
            operands.push(match count {
                0 => no_rows(py, row, bindings)?,
                _ => py.import("torch")?.call_method1("stack", (rows,))?,
            });
        }
        if *trips == Trips::While {
            operands.push(count.into_pyobject(py)?.into_any());
        }
        Ok(operands)
    }
}

fn no_rows<'py>(py: Python<'py>, row: &TensorType, bindings: &Bindings) -> PyResult<Tensor<'py>> {
    let sizes = row.stacked(Size::ZERO).sizes.iter().map(|size| size.evaluate(bindings)).collect::<Result<Vec<_>, _>>();
    let options =
        [("dtype", dtype_to_py(py, row.dtype)?), ("device", device_to_py(py, row.device)?)].into_py_dict(py)?;
    py.import("torch")?.call_method("empty", (sizes.map_err(Raise::raise)?,), Some(&options))
}
