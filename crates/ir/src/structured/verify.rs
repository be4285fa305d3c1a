//! The type rule of each structured primitive: how many tensors, of which dtypes and ranks, and sizes that may agree.

use super::{
    Attention, AttentionTensors, Convolution, Operation, Product, Recurrent, Scan, ScanFold, Sort, Structured,
};
use crate::{DType, Outcome, Size, TensorType};

impl<T> Structured<T> {
    pub fn is_well_typed(&self, type_of: impl Fn(&T) -> TensorType) -> bool {
        let operands: Vec<_> = self.call.operands().into_iter().map(&type_of).collect();
        let results: Vec<_> = self.call.results.iter().map(|result| result.map(&type_of)).collect();
        self.call.writes.is_empty() && self.op.accepts(&operands, &results)
    }
}

impl Operation {
    pub fn accepts(&self, operands: &[TensorType], results: &[Outcome<TensorType>]) -> bool {
        let tensors: Vec<&TensorType> = operands.iter().chain(results.iter().filter_map(Outcome::tensor)).collect();
        let Some(first) = operands.first() else { return false };
        let binds_symbol = results.iter().any(|result| matches!(result, Outcome::Symbol(_)));
        if binds_symbol || tensors.iter().any(|ty| !ty.is_native() || ty.device != first.device) {
            return false;
        }
        let has_one_dtype = tensors.iter().all(|ty| ty.dtype == first.dtype);
        let has_all_results = tensors.len() == operands.len() + results.len();
        match self {
            Self::Product(product) => {
                let dtypes: Vec<DType> = tensors.iter().map(|ty| ty.dtype).collect();
                let widens = matches!(dtypes[..], [DType::I8 | DType::U8, DType::I8, DType::I32]);
                (has_one_dtype || widens) && has_all_results && results.len() == 1 && product.accepts(&tensors)
            }
            Self::Grouped(grouped) => has_all_results && results.len() == 1 && grouped.accepts(&tensors),
            Self::Attention(attention) => {
                has_all_results && results.len() == 2 + usize::from(attention.backward) && attention.accepts(&tensors)
            }
            Self::Convolution(convolution) => has_one_dtype && convolution.accepts(operands, results),
            Self::Recurrent(recurrent) => {
                let (slots, count) = Recurrent::arity(recurrent.backward);
                let given = (0..slots).filter(|at| !recurrent.absent.contains(at)).count();
                let suits = |(at, ty): (usize, &&TensorType)| match recurrent.batch_sizes() == Some(at) {
                    true => ty.dtype == DType::I64 && ty.rank() == 1,
                    false => ty.dtype == first.dtype,
                };
                let counts = (given + usize::from(recurrent.packed), count);
                tensors.iter().enumerate().all(suits) && has_all_results && (operands.len(), results.len()) == counts
            }
            Self::Tiled(tiled) => has_all_results && tiled.accepts(&tensors),
            Self::Scan(scan) => has_all_results && operands.len() == 1 && scan.accepts(first, &tensors[1..]),
            Self::Sort(sort) => has_all_results && operands.len() == 1 && sort.accepts(&tensors),
        }
    }
}

impl Product {
    fn accepts(&self, tensors: &[&TensorType]) -> bool {
        let [addend @ .., left, right, result] = tensors else { return false };
        let pairs = || self.batch.iter().chain(&self.contracted);
        let (rows, columns) = (self.free(0, left.rank()), self.free(1, right.rank()));
        // This also fails if a dimension is named twice or does not exist.
        if (rows.len() + pairs().count(), columns.len() + pairs().count()) != (left.rank(), right.rank()) {
            return false;
        }
        let of_left = self.batch.iter().map(|pair| pair[0]).chain(rows).map(|dim| left.sizes[dim].clone());
        let sizes: Vec<Size> = of_left.chain(columns.into_iter().map(|dim| right.sizes[dim].clone())).collect();
        pairs().all(|&[a, b]| left.sizes[a].may_equal(&right.sizes[b]))
            && may_match(&sizes, &result.sizes)
            && addend.len() <= 1
            && addend.iter().all(|addend| may_broadcast(&addend.sizes, &sizes))
    }
}

impl Attention {
    fn accepts(&self, tensors: &[&TensorType]) -> bool {
        let Some(AttentionTensors { query, key, value, output, normalizer, mask, gradients }) = self.tensors(tensors)
        else {
            return false;
        };
        let is_heads = |ty: &&TensorType| ty.rank() == 4 && ty.dtype == query.dtype && ty.dtype.is_float();
        [query, key, value, output].into_iter().chain(gradients).all(is_heads)
            && may_match(&normalizer.sizes, &query.sizes[..3])
            && mask.is_none_or(|mask| may_broadcast(&mask.sizes, &Self::scores(&query.sizes, &key.sizes)))
    }
}

impl Convolution {
    fn accepts(&self, operands: &[TensorType], results: &[Outcome<TensorType>]) -> bool {
        let (images, bias) = match (self.backward, operands, results) {
            (false, [input, weight, bias @ ..], [Outcome::Tensor(output)]) if bias.len() <= 1 => {
                (vec![input, weight, output], bias.first())
            }
            (true, [_, _, _], [input, weight, bias]) => {
                (operands.iter().chain(input.tensor()).chain(weight.tensor()).collect(), bias.tensor())
            }
            _ => return false,
        };
        let spatial = self.stride.len();
        images.iter().all(|ty| ty.rank() == spatial + 2)
            && bias.is_none_or(|bias| bias.rank() == 1)
            && (self.padding.len(), self.dilation.len()) == (spatial, spatial)
            && self.stride.iter().chain(&self.dilation).chain([&self.groups]).all(|&step| step > 0)
    }
}

impl Scan {
    fn accepts(&self, source: &TensorType, results: &[&TensorType]) -> bool {
        let dtypes: &[DType] = match self.fold {
            ScanFold::Sum | ScanFold::Prod if source.dtype != DType::Bool => &[source.dtype],
            ScanFold::LogSumExp if source.dtype.is_float() => &[source.dtype],
            ScanFold::Min | ScanFold::Max => &[source.dtype, DType::I64],
            _ => return false,
        };
        self.dim < source.rank()
            && results.iter().map(|ty| ty.dtype).eq(dtypes.iter().copied())
            && results.iter().all(|ty| may_match(&ty.sizes, &source.sizes))
    }
}

impl Sort {
    fn accepts(&self, tensors: &[&TensorType]) -> bool {
        let [source, values, positions] = tensors else { return false };
        let fits = |dim: usize| match dim == self.dim {
            true => !source.sizes[dim].surely_lt(&values.sizes[dim]),
            false => source.sizes[dim].may_equal(&values.sizes[dim]),
        };
        (values.dtype, positions.dtype) == (source.dtype, DType::I64)
            && (self.dim < source.rank() && values.rank() == source.rank())
            && (0..source.rank()).all(fits)
            && may_match(&values.sizes, &positions.sizes)
    }
}

fn may_match(a: &[Size], b: &[Size]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.may_equal(b))
}

fn may_broadcast(from: &[Size], to: &[Size]) -> bool {
    from.len() <= to.len() && from.iter().rev().zip(to.iter().rev()).all(|(a, b)| *a == 1 || a.may_equal(b))
}
