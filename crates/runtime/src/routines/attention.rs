//! Attention and its backward.

use firesteel_cpu::{CpuError, Isa, ThreadPool};
use firesteel_cpu_linalg::{Attender, Attention, Factor, Form, Gradients, Heads, bf16};
use firesteel_ir::program::Window;
use firesteel_ir::structured::{self, AttentionTensors};
use firesteel_ir::{Bindings, DType, Element};

use super::{Body, Operand, check_sizes};
use crate::RunError;

struct Attend<T: Factor> {
    attender: Attender<T>,
    op: structured::Attention,
}

pub(super) fn link(
    op: structured::Attention,
    windows: &mut [Window],
    dtype: DType,
    isa: Isa,
) -> Result<Option<Box<dyn Body>>, CpuError> {
    fn body<T: Factor>(op: structured::Attention, isa: Isa) -> Result<Option<Box<dyn Body>>, CpuError> {
        let attender = Attender::<T>::new(Form { causal: op.causal, masked: op.masked, backward: op.backward }, isa)?;
        Ok(attender.map(|attender| Box::new(Attend { attender, op }) as _))
    }
    let Some(AttentionTensors { query, key, normalizer, mask, .. }) = op.tensors(windows) else { return Ok(None) };
    *normalizer = normalizer.pick(&[Some(0), Some(1), Some(2), None]);
    if let Some(mask) = mask {
        let Some(stretched) = mask.broadcast(&structured::Attention::scores(&query.sizes, &key.sizes)) else {
            return Ok(None);
        };
        *mask = stretched;
    }
    match dtype {
        DType::F32 => body::<f32>(op, isa),
        DType::F64 => body::<f64>(op, isa),
        DType::BF16 => body::<bf16>(op, isa),
        _ => Ok(None),
    }
}

impl<T: Factor> Body for Attend<T> {
    unsafe fn run(&self, operands: &[Operand], _: &Bindings, pool: &dyn ThreadPool) -> Result<(), RunError> {
        let AttentionTensors { query, key, value, output, normalizer, mask, gradients } =
            self.op.tensors(operands).expect("they were linked");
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
        let scale = self.op.scale.map_or(1.0 / (features as f64).sqrt(), Element::to_f64);
        let [query, key, value, output] = [query, key, value, output].map(of_heads);
        let (normalizer, mask) = (of_heads(normalizer), mask.map(of_heads));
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
