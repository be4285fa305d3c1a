//! Runs a graph of primitives one node and one element at a time, checking every index.

use cranelift_entity::{EntitySet, PrimaryMap, SecondaryMap};
use firesteel_ir::prim::{Coord, Graph, Node, Prim, Value};
use firesteel_ir::{Atom, Bindings, BrokenIr, Call, DType, Effect, Element, TensorType, ensure};

use crate::kernel::Fold;
use crate::scatter::Scatter;
use crate::{Library, RunError, Tensor, evaluate_sizes, indices, matrix_products, structured};

/// The bits of an undefined element: odd enough to show in a result that depends on it.
const UNDEFINED: u64 = 0x5b5b_5b5b_5b5b_5b01;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Results {
    pub outputs: Vec<Tensor>,
    /// What the inputs hold in the end.
    pub inputs: Vec<Tensor>,
}

/// [`interpret_with`] the library of [`matrix_products`].
pub fn interpret(graph: &Graph, inputs: &[Tensor], bindings: &mut Bindings) -> Result<Results, RunError> {
    interpret_with(graph, inputs, bindings, &mut matrix_products)
}

/// Runs the nodes that an output, an overwrite, a commit, a check or an effect needs.
///
/// A symbol that stands alone as a size of an input or of a library's result is bound here. The caller binds others.
pub fn interpret_with(
    graph: &Graph,
    inputs: &[Tensor],
    bindings: &mut Bindings,
    library: &mut Library,
) -> Result<Results, RunError> {
    let mut inputs = inputs.to_vec();
    Ok(Results { outputs: interpret_in_place(graph, &mut inputs, bindings, library)?, inputs })
}

/// As [`interpret_with`], and leaves in `inputs` what the caller finds there, also after a failure.
pub fn interpret_in_place(
    graph: &Graph,
    inputs: &mut [Tensor],
    bindings: &mut Bindings,
    library: &mut Library,
) -> Result<Vec<Tensor>, RunError> {
    graph.verify()?;
    RunError::unless_real(graph.nodes.values().map(|node| &node.ty))?;
    ensure!(inputs.len() == graph.inputs.len(), "the graph takes {} inputs", graph.inputs.len());
    let mut given = SecondaryMap::<Value, Option<Tensor>>::new();
    for (&value, tensor) in graph.inputs.iter().zip(&*inputs) {
        bind_sizes(graph.ty(value), tensor, bindings);
        given[value] = Some(tensor.clone());
    }
    let (live, mut machine) = (live_values(graph), Machine { values: PrimaryMap::new(), bindings });
    let mut commits = graph.commits.iter().peekable();
    for (value, node) in &graph.nodes {
        while let Some((_, commit)) = commits.next_if(|(before, _)| *before <= value) {
            commit.contents.into_iter().for_each(|contents| inputs[commit.input] = machine.values[contents].clone());
        }
        let tensor = match (&node.prim, given[value].take()) {
            (_, Some(tensor)) => {
                let fits =
                    tensor.dtype == node.ty.dtype && tensor.sizes == evaluate_sizes(&node.ty.sizes, machine.bindings)?;
                ensure!(fits, "{value} is {}, but holds {}{:?}", node.ty, tensor.dtype, tensor.sizes);
                tensor
            }
            _ if !live.contains(value) => nothing(),
            (prim, _) if let Some(call) = prim.call() => {
                for (&result, tensor) in call.tensor_results().zip(machine.call(graph, prim, call, library)?) {
                    bind_sizes(graph.ty(result), &tensor, machine.bindings);
                    given[result] = Some(tensor);
                }
                nothing()
            }
            _ => machine.compute(value, node)?,
        };
        machine.values.push(tensor);
    }
    graph.overwrites.iter().for_each(|&(input, value)| inputs[input] = machine.values[value].clone());
    Ok(graph.outputs.iter().map(|&output| machine.values[output].clone()).collect())
}

fn nothing() -> Tensor {
    Tensor::from_f64(DType::Bool, &[0], &[])
}

fn bind_sizes(ty: &TensorType, tensor: &Tensor, bindings: &mut Bindings) {
    for (size, &actual) in ty.sizes.iter().zip(&tensor.sizes) {
        if let Some(&Atom::Symbol(symbol)) = size.as_atom()
            && bindings.get(symbol).is_err()
        {
            bindings.set(symbol, Element::int(DType::I64, actual));
        }
    }
}

fn live_values(graph: &Graph) -> EntitySet<Value> {
    let mut live = EntitySet::new();
    for &value in graph.outputs.iter().chain(graph.overwrites.iter().map(|(_, value)| value)) {
        live.insert(value);
    }
    live.extend(graph.commits.iter().filter_map(|(_, commit)| commit.contents));
    for (value, Node { prim, .. }) in graph.nodes.iter().rev() {
        let acts = matches!(prim, Prim::Check { .. }) || prim.call().is_some_and(|call| call.effect != Effect::Pure);
        if acts || live.contains(value) {
            prim.operands().into_iter().chain([value]).for_each(|needed| _ = live.insert(needed));
        }
    }
    live
}

struct Machine<'a> {
    values: PrimaryMap<Value, Tensor>,
    bindings: &'a mut Bindings,
}

impl Machine<'_> {
    fn call(
        &mut self,
        graph: &Graph,
        prim: &Prim,
        call: &Call<Value>,
        library: &mut Library,
    ) -> Result<Vec<Tensor>, RunError> {
        let placeholder = nothing();
        let results = call.results.iter().map(|result| result.map(|_| &placeholder)).collect();
        let given = Call { results, ..call.with_operands(|&operand| &self.values[operand]) };
        let Prim::Structured(structured) = prim else { return crate::control::call(&given, self.bindings, library) };
        let types: Vec<_> = call.results.iter().map(|result| result.map(|&value| graph.ty(value).clone())).collect();
        structured::evaluate(&structured.op, &given, &types, self.bindings, library)
    }

    fn compute(&self, value: Value, node: &Node) -> Result<Tensor, RunError> {
        let (dtype, sizes) = (node.ty.dtype, evaluate_sizes(&node.ty.sizes, self.bindings)?);
        let each = |element: &dyn Fn(&[i64]) -> Result<Element, RunError>| Tensor::try_from_fn(dtype, &sizes, element);
        let tensor = match &node.prim {
            Prim::Input | Prim::Call(_) | Prim::Structured(_) | Prim::Result(_) => {
                Err(BrokenIr(format!("nothing gives {value}")))?
            }
            Prim::Complex(_) | Prim::Part(..) => unreachable!("complex tensors were refused"),
            Prim::Const(element) => each(&|_| Ok(*element))?,
            Prim::Undefined => each(&|_| Ok(Element::from_bits(dtype, UNDEFINED).cast(dtype)))?,
            Prim::Scalar(scalar) => each(&|_| Ok(scalar.evaluate(self.bindings)?))?,
            Prim::HostScalar(source) | Prim::Copy(source) => self.values[*source].clone(),
            Prim::Position(map) => each(&|index| Ok(Element::int(dtype, map.evaluate_at(self.bindings, index)?)))?,
            Prim::Map(op, operands) => each(&|index| {
                let operands = operands.iter().map(|&operand| self.broadcast(operand, index));
                Ok(op.apply(&operands.collect::<Result<Vec<_>, _>>()?))
            })?,
            Prim::Read { source, at } => {
                each(&|index| Ok(self.values[*source].elements[self.locate(*source, at, index)?]))?
            }
            Prim::Reduce { op, source, dims } => {
                let (source, mut result) = (&self.values[*source], each(&|_| Ok(op.identity(dtype)))?);
                let mut folds = vec![Fold::new(*op, dtype); result.elements.len()];
                for (mut index, &element) in indices(&source.sizes).zip(&source.elements) {
                    dims.iter().for_each(|&dim| index[dim] = 0);
                    folds[result.place(&index).ok_or_else(|| outside(value, &index))?].push(element);
                }
                result.elements = folds.into_iter().map(Fold::result).collect();
                result
            }
            Prim::Concat { dim, pieces } => each(&|index| {
                let mut index = index.to_vec();
                for piece in pieces.iter().map(|&piece| &self.values[piece]) {
                    match piece.get(&index) {
                        Some(element) => return Ok(element),
                        None => index[*dim] -= piece.sizes[*dim],
                    }
                }
                Err(outside(value, &index))
            })?,
            Prim::Update { base, source, at, combine } => {
                let (source, mut result) = (&self.values[*source], self.values[*base].clone());
                let mut scatter = Scatter::new(*combine);
                for (index, &element) in indices(&source.sizes).zip(&source.elements) {
                    let place = self.locate(*base, at, &index)?;
                    let entry = index.first().copied().unwrap_or(0);
                    result.elements[place] = scatter.combined(place, entry, result.elements[place], element)?;
                }
                result
            }
            Prim::Check { holds, witness, failure } => each(&|index| match self.broadcast(*holds, index)? {
                holds if holds.is_true() => Ok(holds),
                _ => {
                    let (witness, bound) = (self.broadcast(*witness, index)?, failure.bound.evaluate(self.bindings)?);
                    Err(RunError::Raised { kind: failure.kind, message: failure.describe(witness.to_i64(), bound) })
                }
            })?,
        };
        ensure!(tensor.sizes == sizes, "{value} is {}, but holds sizes {:?}", node.ty, tensor.sizes);
        Ok(tensor)
    }

    fn broadcast(&self, value: Value, index: &[i64]) -> Result<Element, RunError> {
        self.values[value].get_broadcast(index).ok_or_else(|| outside(value, index))
    }

    /// The place in `target` that the coordinates give for `index`.
    fn locate(&self, target: Value, at: &[Coord], index: &[i64]) -> Result<usize, RunError> {
        let tensor = &self.values[target];
        let coordinates = at.iter().zip(&tensor.sizes).map(|(coord, size)| match coord {
            Coord::Index(map) => Ok(map.evaluate_at(self.bindings, index)?),
            Coord::Data(data) => Ok(self.broadcast(*data, index)?.to_i64().min(size - 1).max(0)),
        });
        let coordinates = coordinates.collect::<Result<Vec<i64>, RunError>>()?;
        tensor.place(&coordinates).ok_or_else(|| outside(target, &coordinates))
    }
}

fn outside(value: Value, index: &[i64]) -> RunError {
    BrokenIr(format!("{value} has no element at {index:?}")).into()
}

#[cfg(test)]
mod tests {
    use firesteel_ir::prim::{Builder, Failure};
    use firesteel_ir::{Arg, Compare, Device, ElementOp, ErrorKind, Outcome, Reduction, Size, SourceLoc};

    use super::*;

    fn ty(dtype: DType, sizes: &[i64]) -> TensorType {
        TensorType::contiguous(dtype, Device::Cpu, sizes.iter().map(|&size| size.into()).collect())
    }

    #[test]
    fn views_products_and_sums_compose() {
        let mut b = Builder::default();
        let x = b.input(ty(DType::F32, &[2, 3]));
        let transposed = b.permute(x, &[1, 0]);
        let call =
            Call::new(firesteel_ir::aten::mm, vec![Arg::Tensor(x), Arg::Tensor(transposed)], SourceLoc::default());
        let product = *b.call(call, &[Outcome::Tensor(ty(DType::F32, &[2, 2]))])[0].tensor().unwrap();
        let joined = b.concat(1, &[product, x]);
        let sums = b.reduce(Reduction::Sum, joined, &[0]);
        let x = Tensor::from_f64(DType::F32, &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
        let results = interpret(&b.finish(vec![sums], Vec::new()), &[x], &mut Bindings::default()).unwrap();
        assert_eq!(results.outputs[0].to_f64(), [46.0, 109.0, 5.0, 7.0, 9.0]);
    }

    #[test]
    fn a_scatter_adds_and_its_check_raises() {
        let mut b = Builder::default();
        let (base, index) = (b.input(ty(DType::I64, &[3])), b.input(ty(DType::I64, &[3])));
        let bound = b.full(Element::int(DType::I64, 3), Device::Cpu, &[]);
        let holds = b.map(ElementOp::Compare(Compare::Lt), &[index, bound]);
        let message = "{witness} is not below {bound}".into();
        b.check(holds, index, Failure { kind: ErrorKind::Index, message, bound: Size::from(3) });
        let updated = b.update(base, index, true, |_| vec![Coord::Data(index)]);
        let graph = b.finish(Vec::new(), vec![(0, updated)]);
        let run = |index: [f64; 3]| {
            let inputs = [[10.0; 3], index].map(|values| Tensor::from_f64(DType::I64, &[3], &values));
            interpret(&graph, &inputs, &mut Bindings::default()).map(|results| results.inputs[0].to_f64())
        };
        assert_eq!(run([2.0, 1.0, 2.0]), Ok(vec![10.0, 11.0, 14.0]));
        assert_eq!(run([2.0, 7.0, 2.0]).unwrap_err().to_string(), "7 is not below 3");
    }
}
