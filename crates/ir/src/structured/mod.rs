//! Structured primitives: whole-tensor operations whose loops no fuser should rediscover, with their parameters as data.
//!
//! Made by lowering, for every device. The scheduler then gives each to a routine of ours or to the library.

mod grouped;
mod tiled;
mod verify;

use cranelift_entity::PrimaryMap;
pub use grouped::Grouped;
pub use tiled::{Tiled, TiledTensors};

use crate::program::{Buffer, View, Window};
use crate::{Call, Element, Size, TensorType, contiguous_strides};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Structured<T> {
    pub op: Operation,
    /// The library's way to compute the same. Its tensors are those of `op`, in order, and it writes no operand.
    pub call: Call<T>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Product(Product),
    Grouped(Grouped),
    Attention(Attention),
    Convolution(Convolution),
    Recurrent(Recurrent),
    Scan(Scan),
    Sort(Sort),
    Tiled(Tiled),
}

/// A contraction, as JAX's `dot_general`. The operands are an addend if there is one, which broadcasts, and two factors.
/// The result has the batch dimensions, then the other free ones of the left factor, then those of the right.
///
/// All have one dtype, except that `I8` or `U8` times `I8`, with no addend, may give `I32`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// Pairs of a dimension of the left factor and one of the right.
    pub batch: Vec<[usize; 2]>,
    pub contracted: Vec<[usize; 2]>,
    /// BLAS's `alpha` and `beta`, which multiply the unrounded sums and the addend. An addend times 0 is not read.
    pub scales: Option<[Element; 2]>,
}

/// `softmax(scale · query · keyᵀ + mask) · value` on `[batch, head, position, feature]`, or its backward. A key head may
/// serve several neighbouring query heads. [`Attention::tensors`] gives the order of the tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    /// Query `i` sees keys `0..=i`.
    pub causal: bool,
    pub masked: bool,
    /// `None` for one over the root of the number of features.
    pub scale: Option<Element>,
    pub backward: bool,
}

pub struct AttentionTensors<X> {
    pub query: X,
    pub key: X,
    pub value: X,
    pub output: X,
    /// For each query, the logarithm of its sum of exponentials.
    pub normalizer: X,
    pub mask: Option<X>,
    /// In a backward: those of the output, the query, the key and the value.
    pub gradients: Vec<X>,
}

/// The forward takes the input, the weight and perhaps a bias. The backward takes the output's gradient, the input and the
/// weight, and gives the gradients of the input, the weight and the bias, any of which may be absent.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// These three have a number for each spatial dimension.
    pub stride: Vec<usize>,
    pub padding: Vec<usize>,
    pub dilation: Vec<usize>,
    pub groups: usize,
    /// Input and output change places. The output's sizes say how it is padded.
    pub transposed: bool,
    pub backward: bool,
}

/// One direction of one recurrent layer. Its operands are the input, the hidden state, the memory, two weights, two
/// biases and a projection, and its results the output, the hidden state, the memory and a reserve. The backward takes
/// the same operands, the reserve and three tangents, and gives a gradient for each of the forward's operands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recurrent {
    pub cell: Cell,
    pub reverse: bool,
    pub backward: bool,
    /// The positions of the operands that are left out. A result that is left out has one dimension and no elements.
    pub absent: Vec<usize>,
    /// Whether a last operand gives the batch size of each step. Sequences then have a step of one row for each row.
    pub packed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    Lstm,
    Gru,
    Tanh,
    Relu,
}

/// Folds each prefix along `dim`, in order. What it carries is a double for `F32`, and a float for the half types.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scan {
    pub fold: ScanFold,
    pub dim: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScanFold {
    Sum,
    Prod,
    LogSumExp,
    /// These two also give the `I64` position of the last NaN so far, or else of the last extreme.
    Min,
    Max,
}

/// Orders each line along `dim`, and gives as many of its first elements as the results have room for, with their `I64`
/// positions. A NaN is greater than any number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sort {
    pub kind: SortKind,
    pub dim: usize,
    pub descending: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SortKind {
    /// Equal elements keep their order.
    Stable,
    /// Equal elements come as the library's `sort` leaves them when it need not be stable.
    Unstable,
    /// Equal elements come as the library's `topk` leaves them.
    Top,
    /// All elements come as the library's `topk` leaves them when it need not sort.
    UnsortedTop,
}

impl<T> Structured<T> {
    /// The operands, and then the results that are not absent.
    pub fn tensors(&self) -> Vec<&T> {
        self.call.operands().into_iter().chain(self.call.tensor_results()).collect()
    }
}

impl Structured<View> {
    /// Those of [`Self::tensors`].
    pub fn windows(&self, buffers: &PrimaryMap<Buffer, TensorType>) -> Vec<Window> {
        self.tensors().into_iter().map(|view| view.window_in(&buffers[view.buffer])).collect()
    }
}

impl Product {
    /// The dimensions of a factor that are neither batched nor contracted. `side` is 0 for the left one.
    pub fn free(&self, side: usize, rank: usize) -> Vec<usize> {
        (0..rank).filter(|&dim| self.batch.iter().chain(&self.contracted).all(|pair| pair[side] != dim)).collect()
    }

    /// Its tensors as batches of matrices, with the addend stretched, unless one of those dimensions is made of several.
    pub fn as_matrices(&self, tensors: &[Window]) -> Option<Vec<Window>> {
        let [addend @ .., left, right, result] = tensors else { return None };
        let (rows, columns) = (self.free(0, left.sizes.len()), self.free(1, right.sizes.len()));
        if [self.batch.len(), self.contracted.len(), rows.len(), columns.len()].iter().any(|&count| count > 1) {
            return None;
        }
        let [batch, depth] = [&self.batch, &self.contracted].map(|pairs| pairs.first());
        let (row, column) = (rows.first().copied(), columns.first().copied());
        let of_result = [batch.map(|_| 0), row.map(|_| self.batch.len()), column.map(|_| result.sizes.len() - 1)];
        let mut matrices = Vec::new();
        for addend in addend {
            matrices.push(addend.broadcast(&result.sizes)?.pick(&of_result));
        }
        matrices.push(left.pick(&[batch.map(|pair| pair[0]), row, depth.map(|pair| pair[0])]));
        matrices.push(right.pick(&[batch.map(|pair| pair[1]), depth.map(|pair| pair[1]), column]));
        matrices.push(result.pick(&of_result));
        Some(matrices)
    }

    /// Whether the sizes of those matrices surely fit each other. The type rule only asks that they may.
    pub fn sizes_agree(left: &Window, right: &Window, result: &Window) -> bool {
        let wanted = [&result.sizes[0], &left.sizes[2], &result.sizes[2]];
        left.sizes[..2] == result.sizes[..2] && right.sizes.iter().eq(wanted)
    }
}

impl Attention {
    /// Names the operands and results, unless there are too few or too many.
    pub fn tensors<X>(&self, tensors: impl IntoIterator<Item = X>) -> Option<AttentionTensors<X>> {
        let mut tensors = tensors.into_iter();
        let mut gradients: Vec<X> = tensors.by_ref().take(self.backward.into()).collect();
        let (query, key, value) = (tensors.next()?, tensors.next()?, tensors.next()?);
        let saved = if self.backward { Some((tensors.next()?, tensors.next()?)) } else { None };
        let mask = if self.masked { Some(tensors.next()?) } else { None };
        let (output, normalizer) = saved.or_else(|| Some((tensors.next()?, tensors.next()?)))?;
        gradients.extend(tensors);
        let is_complete = gradients.len() == if self.backward { 4 } else { 0 };
        is_complete.then_some(AttentionTensors { query, key, value, output, normalizer, mask, gradients })
    }

    /// The sizes that the mask broadcasts to.
    pub fn scores(query: &[Size], key: &[Size]) -> Vec<Size> {
        [&query[..3], &key[2..3]].concat()
    }
}

impl Recurrent {
    /// How many operands and results it has, counting those that are left out.
    pub fn arity(backward: bool) -> (usize, usize) {
        if backward { (12, 8) } else { (8, 4) }
    }

    /// The position of the batch sizes among the tensors, which follows the other operands.
    pub fn batch_sizes(&self) -> Option<usize> {
        self.packed.then(|| (0..Self::arity(self.backward).0).filter(|at| !self.absent.contains(at)).count())
    }

    /// For each operand and result that [`Self::arity`] counts, its position among `tensors`, if it is not left out.
    pub fn places(&self, tensors: &[Window]) -> Vec<Option<usize>> {
        let mut positions = 0..tensors.len();
        let mut places: Vec<_> = (0..Self::arity(self.backward).0)
            .map(|at| if self.absent.contains(&at) { None } else { positions.next() })
            .collect();
        let positions = positions.skip(self.packed.into());
        places.extend(positions.map(|at| Some(at).filter(|&at| tensors[at].sizes != [0])));
        places
    }
}

impl Convolution {
    /// Its input, weight and output, if it is a plain depthwise convolution with no bias, and each tensor is all of a
    /// dense array: the images channels-last, the filters contiguous and of constant sizes.
    pub fn as_depthwise<'a, T>(&self, call: &Call<T>, tensors: &'a [Window]) -> Option<[&'a Window; 3]> {
        let ([input, weight, output], gradients) = match (self.backward, tensors) {
            (false, [input, weight, output]) => ([input, weight, output], &[][..]),
            (true, [output, input, weight, gradients @ ..]) => ([input, weight, output], gradients),
            _ => return None,
        };
        let [channels, 1, taps @ ..] = &weight.sizes.iter().map(Size::as_const).collect::<Option<Vec<_>>>()?[..] else {
            return None;
        };
        if self.transposed || self.dilation != [1, 1] || self.groups as i64 != *channels {
            return None;
        }
        let is_image = |image: &Window| {
            image.sizes[0] == input.sizes[0]
                && image.sizes[1] == *channels
                && image.pick(&[0, 2, 3, 1].map(Some)).is_contiguous()
        };
        let fits = |dim: usize| {
            let room = &input.sizes[2 + dim] + (2 * self.padding[dim] as i64 - taps[dim]);
            output.sizes[2 + dim].may_equal(&(room.floor_div(&(self.stride[dim] as i64).into()) + 1))
        };
        let mut wanted = call.results.iter().enumerate().filter(|(_, result)| result.tensor().is_some());
        let is_like_its_operand = |gradient: &Window| match wanted.next() {
            Some((0, _)) => gradient.sizes == input.sizes && is_image(gradient),
            Some((1, _)) => gradient.sizes == weight.sizes && gradient.is_contiguous(),
            _ => false,
        };
        let are_dense = is_image(input) && is_image(output) && weight.is_contiguous();
        (are_dense && fits(0) && fits(1) && gradients.iter().all(is_like_its_operand))
            .then_some([input, weight, output])
    }
}

impl Window {
    /// Whether it starts its buffer, and lies there in row-major order without gaps.
    pub fn is_contiguous(&self) -> bool {
        let mut strides = self.sizes.iter().zip(&self.strides).zip(contiguous_strides(&self.sizes));
        self.offset == 0 && strides.all(|((size, own), dense)| *size == 1 || *own == dense)
    }

    /// The window stretched to `sizes`, if it provably broadcasts to them.
    pub fn broadcast(&self, sizes: &[Size]) -> Option<Self> {
        let missing = sizes.len().checked_sub(self.sizes.len())?;
        let mut strides = vec![Size::ZERO; missing];
        for ((own, stride), whole) in self.sizes.iter().zip(&self.strides).zip(&sizes[missing..]) {
            if *own != 1 && own != whole {
                return None;
            }
            strides.push(if *own == 1 { Size::ZERO } else { stride.clone() });
        }
        Some(Self { offset: self.offset.clone(), sizes: sizes.to_vec(), strides })
    }

    /// The window with these of its dimensions, where `None` is a new one of size 1.
    pub fn pick(&self, dims: &[Option<usize>]) -> Self {
        let pick = |all: &[Size]| dims.iter().map(|dim| dim.map_or(Size::ONE, |dim| all[dim].clone())).collect();
        Self { offset: self.offset.clone(), sizes: pick(&self.sizes), strides: pick(&self.strides) }
    }
}
