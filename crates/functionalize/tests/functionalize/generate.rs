//! Random programs of views and writes on integers, with each view's geometry worked out as ATen does.

use fastrand::Rng;
use firesteel_ir::trace::{SharedStorage, Statement, Tensor, TensorInfo, Trace};
use firesteel_ir::{Arg, Call, DType, Device, OpId, Outcome, Size, SourceLoc, TensorType, aten};

/// A tensor's size and stride along each dimension, and its offset.
#[derive(Clone)]
struct Layout {
    dtype: DType,
    dims: Vec<(i64, i64)>,
    offset: i64,
    /// Bytes in the storage, if `as_strided` may roam over them.
    storage: Option<i64>,
}

impl Layout {
    fn contiguous(dtype: DType, sizes: &[i64]) -> Self {
        let dims = (0..sizes.len()).map(|dim| (sizes[dim], sizes[dim + 1..].iter().product())).collect();
        Self { dtype, dims, offset: 0, storage: Some(sizes.iter().product::<i64>() * dtype.bytes() as i64) }
    }

    fn sizes(&self) -> Vec<i64> {
        self.dims.iter().map(|&(size, _)| size).collect()
    }

    fn narrowed(&self, dim: usize, start: i64, length: i64, step: i64) -> Self {
        let mut part = self.clone();
        part.offset += start * self.dims[dim].1;
        part.dims[dim] = (length, self.dims[dim].1 * step);
        part
    }

    fn selected(&self, dim: usize, at: i64) -> Self {
        let mut part = self.narrowed(dim, at, 1, 1);
        part.dims.remove(dim);
        part
    }
}

/// An operator, its arguments after the first, and its results.
type ViewCall = (OpId, Vec<Arg<Tensor>>, Vec<Layout>);

pub struct Generator {
    rng: Rng,
    trace: Trace,
    live: Vec<(Tensor, Layout)>,
}

fn int(value: impl TryInto<i64>) -> Arg<Tensor> {
    Arg::Scalar(value.try_into().unwrap_or(0).into())
}

fn ints(values: impl IntoIterator<Item = i64>) -> Arg<Tensor> {
    Arg::List(values.into_iter().map(int).collect())
}

impl Generator {
    /// A program that returns a copy of every tensor that it names.
    pub fn program(seed: u64) -> Trace {
        let mut generator = Self { rng: Rng::with_seed(seed), trace: Trace::default(), live: Vec::new() };
        generator.arguments();
        for _ in 0..generator.rng.usize(4..60) {
            let recent = generator.rng.bool().then(|| generator.live.len() - 1);
            let (tensor, layout) =
                generator.live[recent.unwrap_or(generator.rng.usize(..generator.live.len()))].clone();
            match generator.rng.usize(..12) {
                0 => {
                    let copy = generator.compute(aten::clone, vec![Arg::Tensor(tensor)], &layout);
                    generator.live.push(copy);
                }
                1..4 => generator.write(tensor, &layout),
                _ => generator.view(tensor, &layout),
            }
        }
        for (tensor, layout) in generator.live.clone() {
            let (copy, _) = generator.compute(aten::clone, vec![Arg::Tensor(tensor)], &layout);
            generator.trace.outputs.push(Arg::Tensor(copy));
        }
        generator.trace
    }

    fn arguments(&mut self) {
        let (rows, columns) = (self.rng.i64(2..5), 2 * self.rng.i64(1..4));
        let mut own = Layout::contiguous(DType::I32, &[rows, columns]);
        match self.rng.usize(..3) {
            0 => own.dims.reverse(),
            1 => own = Layout { storage: None, ..own.narrowed(1, 1, columns / 2, 2) },
            _ => {}
        }
        let own = self.argument(own);
        self.live.push(own);
        if self.rng.bool() {
            let dtype = [DType::I32, DType::U8][self.rng.usize(..2)];
            let (whole, _) = self.argument(Layout::contiguous(dtype, &[128 / dtype.bytes() as i64]));
            let mut members = Vec::new();
            for dtype in [DType::I32, [DType::I32, DType::I16][self.rng.usize(..2)]] {
                let place = Layout::contiguous(dtype, &[rows, columns]);
                let member = Layout { offset: self.rng.i64(0..8), storage: Some(128), ..place };
                let member = self.argument(member);
                members.push(member.0);
                self.live.push(member);
            }
            self.trace.shared.push(SharedStorage { whole, members, bases: Vec::new() });
        }
    }

    fn argument(&mut self, layout: Layout) -> (Tensor, Layout) {
        let tensor = self.tensor(&layout);
        self.trace.arguments.push(Arg::Tensor(tensor));
        (tensor, layout)
    }

    fn tensor(&mut self, layout: &Layout) -> Tensor {
        let (sizes, strides) = layout.dims.iter().map(|&(size, stride)| (Size::from(size), Size::from(stride))).unzip();
        let ty = TensorType { dtype: layout.dtype, device: Device::Cpu, sizes, strides, opaque: false };
        self.trace.tensors.push(TensorInfo { ty, offset: layout.offset.into(), requires_grad: false })
    }

    fn compute(&mut self, op: OpId, args: Vec<Arg<Tensor>>, like: &Layout) -> (Tensor, Layout) {
        let mut layout = Layout::contiguous(like.dtype, &like.sizes());
        if self.rng.usize(..8) == 0 {
            layout.dims.iter_mut().for_each(|(_, stride)| *stride *= 2);
            (layout.offset, layout.storage) = (4, None);
        }
        let result = self.tensor(&layout);
        let call = Call { results: vec![Outcome::Tensor(result)], ..Call::new(op, args, SourceLoc::default()) };
        self.trace.statements.push(Statement::Compute { call, derivative: None, checkpointed: false });
        (result, layout)
    }

    fn write(&mut self, target: Tensor, layout: &Layout) {
        let info = &self.trace.tensors[target];
        let address = Size::dot(&Size::indices(&info.ty.sizes), &info.ty.strides);
        let mut places = std::collections::BTreeSet::new();
        let exclusive = firesteel_interpreter::indices(&layout.sizes())
            .all(|index| places.insert(address.evaluate_at(&Default::default(), &index).unwrap()));
        let fits = |(_, other): &&(Tensor, Layout)| layout.sizes().ends_with(&other.sizes());
        let other = self.rng.choice(self.live.iter().filter(fits).collect::<Vec<_>>()).unwrap().clone();
        let (args, mut reads) = (vec![Arg::Tensor(target), int(self.rng.i64(1..100))], vec![target]);
        let source = match self.rng.usize(..3) {
            _ if !exclusive => self.compute(aten::fill::Scalar, args, layout).0,
            0 => {
                reads = vec![self.compute(aten::clone, vec![Arg::Tensor(other.0)], &other.1).0];
                reads[0]
            }
            _ => self.compute(aten::add::Scalar, args, layout).0,
        };
        let (tracked, loc) = (false, SourceLoc::default());
        self.trace.statements.push(Statement::Write { target, source, tracked, counted: true, exclusive, reads, loc });
    }

    fn view(&mut self, parent: Tensor, layout: &Layout) {
        let Some((op, mut args, layouts)) = self.choose_view(layout) else { return };
        args.insert(0, Arg::Tensor(parent));
        let mut call = Call::new(op, args, SourceLoc::default());
        for layout in layouts {
            let view = self.tensor(&layout);
            call.results.push(Outcome::Tensor(view));
            self.live.push((view, layout));
        }
        self.trace.statements.push(Statement::View { call, grad_enabled: self.rng.usize(..8) != 0 });
    }

    fn choose_view(&mut self, from: &Layout) -> Option<ViewCall> {
        let (rng, rank, mut to) = (&mut self.rng, from.dims.len(), from.clone());
        let (choice, numel) = (rng.usize(..15), from.sizes().iter().product::<i64>());
        let (dim, other) = (rng.usize(..rank.max(1)), rng.usize(..rank.max(1)));
        let (size, stride) = from.dims.get(dim).copied().unwrap_or((0, 0));
        let (start, step) = (rng.i64(0..size.max(1)), rng.i64(1..3));
        let is_contiguous = from.dims == Layout::contiguous(from.dtype, &from.sizes()).dims;
        let (op, args) = match choice {
            0 => (aten::detach, vec![]),
            1 if rank < 4 => {
                to.dims.insert(dim, (1, size * stride));
                (aten::unsqueeze, vec![int(dim)])
            }
            2 if rank < 4 && numel < 50 => {
                to.dims.insert(0, (step, 0));
                (aten::expand, vec![ints(to.sizes())])
            }
            3 if is_contiguous && numel > 0 => {
                let rows = rng.choice((1..=numel).filter(|rows| numel % rows == 0).collect::<Vec<_>>())?;
                to.dims = vec![(rows, numel / rows), (numel / rows, 1)];
                ([aten::view, aten::_unsafe_view][rng.usize(..2)], vec![ints(to.sizes())])
            }
            4 => {
                to.dims = (0..2).map(|_| (rng.i64(1..4), rng.i64(0..5))).collect();
                let span = 1 + to.dims.iter().map(|(size, stride)| (size - 1) * stride).sum::<i64>();
                let room = from.storage? / from.dtype.bytes() as i64 - span;
                to.offset = (room >= 0).then(|| rng.i64(0..=room))?;
                let strides = ints(to.dims.iter().map(|&(_, stride)| stride));
                (aten::as_strided, vec![ints(to.sizes()), strides, int(to.offset)])
            }
            5 if from.dtype == DType::I32 && from.dims.last()?.1 == 1 => {
                to.dims.iter_mut().for_each(|(_, stride)| *stride *= 2);
                (to.dtype, to.offset, to.dims[rank - 1]) =
                    (DType::I16, 2 * from.offset, (2 * from.dims[rank - 1].0, 1));
                (aten::view::dtype, vec![Arg::DType(to.dtype)])
            }
            _ if size == 0 => return None,
            6 | 7 => {
                let end = rng.i64(start..=size + 1);
                to = from.narrowed(dim, start, (end.min(size) - start + step - 1) / step, step);
                (aten::slice::Tensor, vec![int(dim), int(start), int(end), int(step)])
            }
            8 => {
                to = from.selected(dim, start);
                (aten::select::int, vec![int(dim as i64 - rank as i64), int(start - size)])
            }
            9 => {
                let mut order: Vec<i64> = (0..rank as i64).collect();
                rng.shuffle(&mut order);
                to.dims = order.iter().map(|&dim| from.dims[dim as usize]).collect();
                (aten::permute, vec![ints(order)])
            }
            10 if dim != other && from.dims[other].0 > 0 => {
                to = from.narrowed(dim, start, (size - start).min(from.dims[other].0), 1);
                to.dims.push((to.dims[dim].0, stride + from.dims[other].1));
                [dim.max(other), dim.min(other)].into_iter().for_each(|dim| _ = to.dims.remove(dim));
                (aten::diagonal, vec![int(start), int(other), int(dim)])
            }
            11 if rank < 4 && numel < 50 => {
                to.dims[dim] = ((size - start - 1) / step + 1, stride * step);
                to.dims.push((start + 1, stride));
                (aten::unfold, vec![int(dim), int(start + 1), int(step)])
            }
            12 if size < 7 => {
                let pieces = (0..size).step_by(step as usize).map(|at| from.narrowed(dim, at, step.min(size - at), 1));
                let op = [aten::split::Tensor, aten::unsafe_split::Tensor][rng.usize(..2)];
                return Some((op, vec![int(step), int(dim)], pieces.collect()));
            }
            13 if size < 7 => {
                return Some((aten::unbind::int, vec![int(dim)], (0..size).map(|at| from.selected(dim, at)).collect()));
            }
            _ => {
                to.dims.swap(dim, other);
                (aten::transpose::int, vec![int(dim), int(other)])
            }
        };
        Some((op, args, vec![to]))
    }
}
