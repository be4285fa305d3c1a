//! PyTorch's flash attention for the CPU, and its backward, without dropout.

use firesteel_cpu::ThreadPool;
use firesteel_cpu_linalg::{Attender, Attention, Form, Gradients, Heads, Real};
use firesteel_ir::program::{View, Window};
use firesteel_ir::{Arg, Call, DType, Size, aten};
use firesteel_target::Target;

use super::{Body, Operand, broadcast, check_sizes, has_contiguous_rows};
use crate::RunError;

struct Attend<T> {
    attender: Attender<T>,
    form: Form,
    scale: Option<f64>,
}

/// The tensors of a call by name.
struct Named<X> {
    query: X,
    key: X,
    value: X,
    output: X,
    normalizer: X,
    mask: Option<X>,
    /// In a backward: those of the output, the query, the key and the value.
    gradients: Vec<X>,
}

impl<X> Named<X> {
    fn new(tensors: impl IntoIterator<Item = X>, form: Form) -> Option<Self> {
        let mut tensors = tensors.into_iter();
        let mut gradients: Vec<X> = tensors.by_ref().take(form.backward.into()).collect();
        let (query, key, value) = (tensors.next()?, tensors.next()?, tensors.next()?);
        let saved = if form.backward { Some((tensors.next()?, tensors.next()?)) } else { None };
        let mask = if form.masked { Some(tensors.next()?) } else { None };
        let (output, normalizer) = saved.or_else(|| Some((tensors.next()?, tensors.next()?)))?;
        gradients.extend(tensors);
        let is_complete = gradients.len() == if form.backward { 4 } else { 0 };
        is_complete.then_some(Self { query, key, value, output, normalizer, mask, gradients })
    }
}

pub(super) fn recognize(
    call: &Call<View>,
    windows: &mut [Window],
    dtype: DType,
    target: &Target,
) -> Option<Box<dyn Body>> {
    let isa = target.cpu.isa;
    let backward = call.op == aten::_scaled_dot_product_flash_attention_for_cpu_backward;
    let option = |at: usize| call.args.get(at + if backward { 6 } else { 3 }).filter(|arg| !matches!(arg, Arg::None));
    let number = |at: usize| match option(at) {
        Some(Arg::Scalar(scalar)) => scalar.as_const().map(|value| Some(value.to_f64())),
        Some(_) => None,
        None => Some(None),
    };
    let (dropout, causal, scale) = (number(0)?.unwrap_or(0.0), number(1)? == Some(1.0), number(3)?);
    let form = Form { causal, masked: option(2).is_some(), backward };
    let Named { query, key, value, output, normalizer, mask, gradients } = Named::new(windows, form)?;
    let ranked = [&query, &key, &value, &output].into_iter().chain(&gradients).all(|window| window.sizes.len() == 4);
    let written =
        (backward || has_contiguous_rows(output)) && gradients.iter().skip(1).all(|it| has_contiguous_rows(it));
    (ranked && written && normalizer.sizes.len() == 3 && dropout == 0.0 && scale.is_none_or(|scale| scale > 0.0))
        .then_some(())?;
    let filled = query.sizes.iter().chain(&key.sizes).all(|size| Size::ZERO.surely_lt(size));
    (filled && query.sizes[0] == key.sizes[0] && !target.cpu.library_is_tuned).then_some(())?;
    if let Some(mask) = mask {
        let sizes = [&query.sizes[..3], &key.sizes[2..3]].concat();
        (matches!(mask.sizes.len(), 2 | 4) && broadcast(mask, &sizes).is_some() && has_contiguous_rows(mask))
            .then_some(())?;
    }
    normalizer.sizes.push(Size::ONE);
    normalizer.strides.push(Size::ONE);
    match dtype {
        DType::F32 => Some(Box::new(Attend::<f32> { attender: Attender::new(form, isa).ok()??, form, scale })),
        DType::F64 => Some(Box::new(Attend::<f64> { attender: Attender::new(form, isa).ok()??, form, scale })),
        _ => None,
    }
}

impl<T: Real> Body for Attend<T> {
    unsafe fn run(&self, operands: &[Operand], pool: &dyn ThreadPool) -> Result<(), RunError> {
        let Named { query, key, value, output, normalizer, mask, gradients } =
            Named::new(operands, self.form).expect("they were recognized");
        let sizes = |operand: &Operand| std::array::from_fn::<usize, 4, _>(|dim| operand.extents.sizes[dim] as usize);
        let ([batch, heads, queries, features], [_, key_heads, keys, _]) = (sizes(query), sizes(key));
        let agree = [key, value]
            .into_iter()
            .chain(gradients.iter().copied().skip(2))
            .all(|it| sizes(it) == [batch, key_heads, keys, features])
            && gradients.iter().take(2).chain([&output]).all(|it| sizes(it) == sizes(query))
            && sizes(normalizer) == [batch, heads, queries, 1]
            && heads.is_multiple_of(key_heads);
        check_sizes("attention", operands, agree)?;
        let scale = self.scale.unwrap_or(1.0 / (features as f64).sqrt());
        let [query, key, value, output, normalizer] = [query, key, value, output, normalizer].map(of_heads);
        let mask = mask.map(of_heads);
        let attention = Attention {
            batch,
            heads,
            key_heads,
            queries,
            keys,
            features,
            scale,
            query,
            key,
            value,
            mask,
            output,
            normalizer,
        };
        match gradients.into_iter().map(of_heads).collect::<Vec<_>>()[..] {
            // SAFETY: the caller's promise, for the sizes that were just checked.
            [output, query, key, value] => unsafe {
                self.attender.backward(&attention, &Gradients { output, query, key, value }, pool);
            },
            // SAFETY: likewise.
            _ => unsafe { self.attender.forward(&attention, pool) },
        }
        Ok(())
    }
}

fn of_heads<T>(operand: &Operand) -> Heads<T> {
    Heads { matrices: operand.matrix(), head_stride: operand.extents.strides[1] as isize }
}
