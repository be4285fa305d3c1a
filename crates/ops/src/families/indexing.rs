//! Reading and writing at positions that are data. Each index tensor is checked over its own sizes, with the
//! exception that eager's CPU kernel raises. Masks are left to the library, since they give sizes that depend on data.

use firesteel_ir::prim::{Coord, Failure, Prim, broadcast_sizes};
use firesteel_ir::{Combine, ErrorKind};

use super::creation::filler;
use super::prelude::*;
use super::segments::update_repeatably;
use crate::expr::coords;

pub(super) fn define(t: &mut Table) {
    advanced(t);
    along_a_dimension(t);
    elementwise(t);
    embeddings(t);
}

const OUT_OF_RANGE: &str = "index out of range in self";

fn out_of_bounds(dim: usize) -> String {
    format!("index {{witness}} is out of bounds for dimension {dim} with size {{bound}}")
}

#[derive(Clone, Copy, PartialEq)]
enum Negative {
    Refused,
    FromTheEnd,
}

/// `index` as `I64` positions in `0..size`, checked.
fn positions<'a>(
    c: &Site<'a>,
    index: Expr<'a>,
    size: Size,
    negative: Negative,
    error: (ErrorKind, &str),
) -> Option<Expr<'a>> {
    require(matches!(index.dtype(), DType::I32 | DType::I64) && size != 0)?;
    let is_within = index.upper_bound().is_some_and(|most| Size::from(most).surely_lt(&size));
    let index = index.cast(DType::I64);
    if is_within {
        return Some(index);
    }
    let least = if negative == Negative::Refused { Size::ZERO } else { -&size };
    let failure = Failure { kind: error.0, message: error.1.into(), bound: size.clone() };
    c.check(index.ge(least) & index.lt(size.clone()), index, failure);
    Some(if negative == Negative::Refused { index } else { index.lt(0).select(index + size, index) })
}

/// The elements that a list of optional index tensors picks.
struct Picked {
    sizes: Vec<Size>,
    /// For each dimension of the indexed tensor.
    sources: Vec<Source>,
}

enum Source {
    /// A dimension of what is picked.
    Dim(usize),
    Data(Coord),
}

impl Picked {
    fn of<'a>(c: &Site<'a>, x: Expr<'a>) -> Option<Self> {
        let list = Args(c.list(1)?.to_vec());
        let indexed: Vec<usize> = (0..list.0.len()).filter(|&dim| list.given(dim)).collect();
        require(list.0.len() <= x.rank() && x.device() == c.device && !c.hosted.contains(&x.value))?;
        let shapes: Vec<Vec<Size>> =
            indexed.iter().map(|&dim| Some(list.tensor(dim)?.sizes())).collect::<Option<_>>()?;
        let common = broadcast_sizes(shapes.iter().map(Vec::as_slice));
        require(
            shapes.iter().all(|shape| may_broadcast(shape, &common)) && Size::product(&common) != 0 && x.numel() != 0,
        )?;
        // Adjacent indices take the place of their dimensions. Otherwise they come first.
        let adjacent = indexed.last()? - indexed[0] + 1 == indexed.len();
        let (first, plain) = (if adjacent { indexed[0] } else { 0 }, without(&x.sizes(), &indexed));
        let mut places = (0..first).chain(first + common.len()..);
        let source = |dim: usize| match list.tensor(dim) {
            None => places.next().map(Source::Dim),
            Some(index) => {
                let counted = indexed.iter().position(|&own| own == dim)?;
                let at = positions(
                    c,
                    index,
                    x.size(dim),
                    Negative::FromTheEnd,
                    (ErrorKind::Index, &out_of_bounds(counted)),
                )?;
                Some(Source::Data(Coord::Data(at.with_trailing(plain.len() - first).value)))
            }
        };
        let sources = (0..x.rank()).map(source).collect::<Option<_>>()?;
        Some(Self { sizes: [&plain[..first], &common, &plain[first..]].concat(), sources })
    }

    fn locate(&self, index: &[Size]) -> Vec<Coord> {
        let coord = |source: &Source| match source {
            Source::Dim(dim) => Coord::Index(index[*dim].clone()),
            Source::Data(coord) => coord.clone(),
        };
        self.sources.iter().map(coord).collect()
    }
}

fn advanced(t: &mut Table) {
    t.op([aten::index::Tensor, aten::_unsafe_index::Tensor])
        .placement(Placement::Gather)
        .lower(|c| {
            Picked::of(c, c.tensor(0)?)
                .and_then(|picked| Some(c.tensor(0)?.gather(&picked.sizes, |index| picked.locate(index))))
        })
        .grad(0, |d, g| Some(d.tensor(0)?.zeros().call(aten::index_put, args![d.arg(1), g, true])));
    t.op([aten::index_put, aten::_unsafe_index_put, aten::_index_put_impl])
        .workload(Workload::Streaming)
        .placement(Placement::Scatter)
        .any_dtype()
        .lower(|c| {
            let (x, add) = (c.tensor(0)?, c.flag(3)?);
            let values = c.tensor_of(2, x.dtype())?;
            if let Some([Arg::Tensor(mask)]) = c.list(1)
                && mask.dtype() == DType::Bool
            {
                let fits = mask.rank() <= x.rank() && may_match(&mask.sizes(), &x.sizes()[..mask.rank()]);
                require(fits && values.rank() == 0 && !add)?;
                return Some(mask.with_trailing(x.rank() - mask.rank()).select(values, x));
            }
            let picked = Picked::of(c, x).filter(|picked| may_broadcast(&values.sizes(), &picked.sizes))?;
            let (values, at) = (values.expand(&picked.sizes), |index: &[Size]| picked.locate(index));
            Some(if add || c.known.is_deterministic {
                update_repeatably(x, values, add, at)
            } else {
                x.update(values, add, at)
            })
        })
        .grad(0, |d, g| {
            Some(if d.flag(3)? { g } else { g.call(aten::index_put, args![d.arg(1), g.new_zeros(Vec::new()), false]) })
        })
        .grad(2, |d, g| Some(g.call(aten::index::Tensor, args![d.arg(1)])));
    t.op(aten::take).placement(Placement::Gather).lower(|c| {
        let (flat, at) = flattened(c)?;
        Some(flat.gather(&at.sizes(), |_| vec![Coord::Data(at.value)]))
    });
    t.op(aten::put).placement(Placement::Scatter).lower(|c| {
        let (flat, at) = flattened(c)?;
        let source = c.tensor_of(2, flat.dtype()).filter(|source| source.numel().may_equal(&at.numel()))?;
        let written = flat.update(source.reshape(&at.sizes()), c.flag(3)?, |_| vec![Coord::Data(at.value)]);
        Some(written.reshape(&c.tensor(0)?.sizes()))
    });
}

/// For `take` and `put`: the tensor as one dimension, and the checked positions in it.
fn flattened<'a>(c: &Site<'a>) -> Option<(Expr<'a>, Expr<'a>)> {
    let (x, index) = (c.tensor(0).filter(|_| c.hosted.is_empty())?, c.tensor_of(1, DType::I64)?);
    let message = "out of range: tried to access index {witness} on a tensor of {bound} elements.";
    Some((x.reshape(&[x.numel()]), positions(c, index, x.numel(), Negative::FromTheEnd, (ErrorKind::Index, message))?))
}

/// `index` with its coordinate `dim` taken from data.
fn redirected(index: &[Size], dim: usize, at: Expr) -> Vec<Coord> {
    replaced(&coords(index), dim, Coord::Data(at.value))
}

/// Writes or adds `source` at the positions `at` along `dim`. Eager does so in no fixed order, unless it must.
fn write_along<'a>(c: &Site<'a>, x: Expr<'a>, source: Expr<'a>, add: bool, (dim, at): (usize, Expr)) -> Expr<'a> {
    let at = |index: &[Size]| redirected(index, dim, at);
    if c.known.is_deterministic { update_repeatably(x, source, add, at) } else { x.update(source, add, at) }
}

/// The slices of argument 0 along the dimension in argument 1, at the vector of positions in argument 2.
struct Slices<'a> {
    x: Expr<'a>,
    dim: usize,
    at: Expr<'a>,
    sizes: Vec<Size>,
}

impl<'a> Slices<'a> {
    fn of(c: &Site<'a>, negative: Negative, error: impl FnOnce(usize) -> (ErrorKind, String)) -> Option<Self> {
        let (x, index) = (c.tensor(0).filter(|x| x.rank() > 0)?, c.tensor(2).filter(|index| index.rank() <= 1)?);
        require(x.numel() != 0 && c.hosted.iter().all(|&value| value != index.value))?;
        let dim = c.dim(1, x.rank())?;
        let (kind, message) = error(dim);
        let at = positions(c, index, x.size(dim), negative, (kind, &message))?;
        let at = at.reshape(&[index.numel()]).with_trailing(x.rank() - dim - 1);
        Some(Self { x, dim, at, sizes: replaced(&x.sizes(), dim, index.numel()) })
    }

    fn write(&self, c: &Site<'a>, source: Expr<'a>, add: bool) -> Option<Expr<'a>> {
        require(source.dtype() == self.x.dtype() && may_match(&source.sizes(), &self.sizes))?;
        Some(write_along(c, self.x, source, add, (self.dim, self.at)))
    }
}

fn along_a_dimension(t: &mut Table) {
    fn selected<'a>(d: &Backward<'a>, g: Var<'a>) -> Var<'a> {
        g.call(aten::index_select, args![d.arg(1), d.arg(2)])
    }
    fn cleared<'a>(d: &Backward<'a>, g: Var<'a>) -> Option<Var<'a>> {
        Some(g.call(aten::index_fill::int_Scalar, args![d.arg(1), d.arg(2), 0]))
    }
    t.op(aten::index_select)
        .workload(Workload::Streaming)
        .placement(Placement::Gather)
        .lower(|c| {
            let slices = Slices::of(c, Negative::Refused, |dim| match dim {
                1 => {
                    (ErrorKind::Runtime, "INDICES element is out of DATA bounds, id={witness} axis_dim={bound}".into())
                }
                _ => (ErrorKind::Index, OUT_OF_RANGE.into()),
            })?;
            Some(slices.x.gather(&slices.sizes, |index| redirected(index, slices.dim, slices.at)))
        })
        .grad(0, |d, g| Some(d.tensor(0)?.zeros().call(aten::index_add, args![d.arg(1), d.arg(2), g])));
    t.op(aten::index_add)
        .workload(Workload::Streaming)
        .placement(Placement::Scatter)
        .lower(|c| {
            let source = c.tensor(3)?;
            let slices = Slices::of(c, Negative::Refused, |dim| match source.rank() {
                1 => (ErrorKind::Index, OUT_OF_RANGE.into()),
                _ => (ErrorKind::Runtime, out_of_bounds(dim)),
            })?;
            require(source.dtype().is_float() || c.scalar_or(4, 1)?.kind() != ScalarKind::Float)?;
            let scaled = || Some((source.widen() * c.coefficient(4, source.dtype())?).cast(source.dtype()));
            slices.write(c, if c.is_one(4) { source } else { scaled()? }, true)
        })
        .passes(0)
        .grad(3, |d, g| Some(d.scaled(selected(d, g), 4)));
    t.op(aten::index_copy)
        .workload(Workload::Streaming)
        .placement(Placement::Scatter)
        .lower(|c| {
            c.tensor_of(2, DType::I64)?;
            let error = |dim| (ErrorKind::Index, format!("index_copy_(): {}", out_of_bounds(dim)));
            Slices::of(c, Negative::Refused, error)?.write(c, c.tensor(3)?, false)
        })
        .grad(0, cleared)
        .grad(3, |d, g| Some(selected(d, g)));
    t.op([aten::index_fill::int_Scalar, aten::index_fill::int_Tensor])
        .workload(Workload::Streaming)
        .lower(|c| {
            c.tensor_of(2, DType::I64)?;
            let slices = Slices::of(c, Negative::FromTheEnd, |dim| (ErrorKind::Index, out_of_bounds(dim)))?;
            slices.write(c, filler(c, 3, slices.x.dtype())?.expand(&slices.sizes), false)
        })
        .grad(0, cleared)
        // Eager selects the unique positions, whose number depends on the data.
        .grad(3, |d, g| {
            let dim = wrap_dim(d.int_or(1, 0)?, g.rank())?;
            let along = g.emit(aten::zeros, args![vec![g.size(dim)], DType::Bool, Arg::None, g.device()]);
            let filled = along.call(aten::index_fill::int_Scalar, args![0, d.arg(2), true]);
            Some(g.only_where(filled.reshape(replaced(&vec![Size::ONE; g.rank()], dim, g.size(dim)))))
        });
}

/// For `gather` and `scatter`: the tensor, the dimension, and the checked positions along it.
fn elements<'a>(c: &Site<'a>) -> Option<(Expr<'a>, usize, Expr<'a>)> {
    let (x, index) = (c.tensor(0)?, c.tensor(2)?);
    require(x.rank() > 0 && index.rank() == x.rank() && index.numel() != 0)?;
    let dim = c.dim(1, x.rank())?;
    require((0..x.rank()).all(|other| other == dim || !x.size(other).surely_lt(&index.size(other))))?;
    Some((x, dim, positions(c, index, x.size(dim), Negative::Refused, (ErrorKind::Runtime, &out_of_bounds(dim)))?))
}

fn scatter<'a>(c: &Site<'a>, add: bool) -> Option<Expr<'a>> {
    let (x, dim, at) = elements(c)?;
    let source = match c.tensor(3) {
        Some(source) => {
            require(source.dtype() == x.dtype() && source.rank() == at.rank())?;
            require((0..at.rank()).all(|dim| !source.size(dim).surely_lt(&at.size(dim))))?;
            source.view(&at.sizes(), <[_]>::to_vec)
        }
        None => filler(c, 3, x.dtype())?.expand(&at.sizes()),
    };
    // Eager's CPU kernel sums half precision in float32, and rounds once.
    let dtype = if add && c.on_cpu() && x.dtype().is_float() { x.dtype().widened() } else { x.dtype() };
    Some(write_along(c, x.cast(dtype), source.cast(dtype), add, (dim, at)).cast(x.dtype()))
}

fn elementwise(t: &mut Table) {
    /// Eager's formula fails for a source larger than the index.
    fn source_gradient<'a>(d: &Backward<'a>, g: Var<'a>) -> Option<Var<'a>> {
        (d.tensor(2)?.sizes() == d.tensor(3)?.sizes()).then(|| g.call(aten::gather, args![d.arg(1), d.arg(2)]))
    }
    t.op(aten::gather)
        .placement(Placement::Gather)
        .lower(|c| elements(c).map(|(x, dim, at)| x.gather(&at.sizes(), |index| redirected(index, dim, at))))
        .grad(0, |d, g| {
            require(!d.flag(3)?)?;
            let (x, index) = (d.tensor(0)?, d.tensor(2)?);
            let dim = d.dim(1, x.rank())?;
            // With one index in each row, as for a token's score, a comparison fuses where eager's scatter would not.
            if x.rank() > 0 && x.inspect(TensorType::is_native) && index.sizes() == x.kept_sizes(&[dim]) {
                let places = g.emit(aten::arange, args![x.size(dim), DType::I64, Arg::None, g.device()]);
                // The partitioner takes a test for equality to mean that no reduction may run twice.
                let others =
                    places.reshape(x.kept_sizes(&without(&x.all_dims(), &[dim]))).call(aten::ne::Tensor, args![index]);
                let ty = TensorType::contiguous(g.dtype(), g.device(), x.sizes());
                return Some(others.call_as(aten::r#where::self_, args![g.new_zeros(Vec::new()), g], ty));
            }
            Some(x.zeros().call(aten::scatter_add, args![d.arg(1), d.arg(2), g]))
        });
    t.op([aten::scatter::src, aten::scatter::value])
        .workload(Workload::Streaming)
        .placement(Placement::Scatter)
        .lower(|c| scatter(c, false))
        .grad(0, |d, g| Some(g.call(aten::scatter::value, args![d.arg(1), d.arg(2), 0])))
        .grad(3, source_gradient);
    t.op(aten::scatter_add)
        .workload(Workload::Streaming)
        .placement(Placement::Scatter)
        .lower(|c| scatter(c, true))
        .passes(0)
        .grad(3, source_gradient);
    t.op([aten::scatter::reduce, aten::scatter::value_reduce])
        .workload(Workload::Streaming)
        .placement(Placement::Scatter)
        .lower(|c| require(c.text(4)? == "add").and_then(|()| scatter(c, true)));
}

fn embeddings(t: &mut Table) {
    fn row_of(index: &[Size], rows: Expr) -> Vec<Coord> {
        vec![Coord::Data(rows.value), Coord::Index(index[index.len() - 1].clone())]
    }
    t.op(aten::embedding)
        .lower(|c| {
            let (table, index) = (c.tensor(0).filter(|table| table.rank() == 2)?, c.tensor(1)?);
            let rows = positions(c, index, table.size(0), Negative::Refused, (ErrorKind::Index, OUT_OF_RANGE))?
                .with_trailing(1);
            Some(table.gather(&[index.sizes(), vec![table.size(1)]].concat(), |index| row_of(index, rows)))
        })
        .grad(0, |d, g| {
            require(!d.flag(4)?)?;
            Some(g.call(
                aten::embedding_dense_backward,
                args![d.arg(1), d.tensor(0)?.size(0), d.size_or(2, -1)?, d.flag(3)?],
            ))
        });
    t.op(aten::embedding_dense_backward)
        .lower(|c| {
            let (g, index, count, padding) = (c.float(0)?, c.tensor(1)?, c.size(2)?, c.size(3)?);
            require(g.rank() == index.rank() + 1 && count != 0)?;
            let rows = index.cast(DType::I64).with_trailing(1);
            // A GPU sums each row in float32 as it is, and so needs no table of that type.
            let mut added = if c.on_cpu() || c.flag(4)? { g.widen() } else { g };
            if padding != -1 {
                added = rows.eq(padding).select(0, added);
            }
            if c.flag(4)? {
                let at = |_: &[Size]| vec![Coord::Data(rows.value)];
                let uses = rows.filled(std::slice::from_ref(&count), 0).update(rows.filled(&rows.sizes(), 1), true, at);
                added = added / uses.gather(&rows.sizes(), at).cast(added.dtype());
            }
            let table = added.filled(&[count, g.size(index.rank())], 0);
            Some(update_repeatably(table, added, true, |index| row_of(index, rows)).cast(g.dtype()))
        })
        .grad(0, |d, g| {
            require(!d.flag(4)?)?;
            let padding = d.tensor(1)?.eq(d.arg(3)).call(aten::unsqueeze, args![-1]);
            Some(g.call(aten::embedding, args![d.arg(1)]).except_where(padding))
        });
}

/// `sum + table`, if `table` is the gradient of an embedding. Its few rows are then added in place, which spares a
/// tied weight's gradient a table of zeros and a pass over it.
pub(super) fn add_embedding_gradient<'a>(sum: Expr<'a>, table: Expr<'a>) -> Option<Expr<'a>> {
    require(table.origin() == aten::embedding_dense_backward && sum.sizes() == table.sizes())?;
    let Prim::Update { base, source, at, combine: Combine::Add } = table.prim() else { return None };
    require(!Expr { value: base, ..table }.as_const()?.is_true())?;
    Some(sum.update(Expr { value: source, ..table }, true, |_| at))
}
