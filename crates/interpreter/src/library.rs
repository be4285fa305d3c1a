//! The library calls that the interpreters make without a host: products of matrices.

use firesteel_ir::{Arg, Bindings, BrokenIr, Call, Element, aten, ensure};

use crate::{RunError, Tensor};

/// Runs a library call, and gives its tensor results in order. It binds the symbols of `Outcome::Symbol` results.
pub type Library<'a> = dyn FnMut(&Call<&Tensor>, &mut Bindings) -> Result<Vec<Tensor>, RunError> + 'a;

/// The default [`Library`]: `mm`, `bmm`, `addmm` and `baddbmm`, with floats summed as doubles.
pub fn matrix_products(call: &Call<&Tensor>, bindings: &mut Bindings) -> Result<Vec<Tensor>, RunError> {
    let factor = |at: usize| match call.args.get(at) {
        Some(Arg::Scalar(scalar)) => scalar.evaluate(bindings),
        _ => Ok(Element::bool(true)),
    };
    let (addend, a, b) = match (call.op, &call.operands()[..]) {
        (aten::mm | aten::bmm, &[a, b]) => (None, *a, *b),
        (aten::addmm | aten::baddbmm, &[addend, a, b]) => (Some(*addend), *a, *b),
        (op, _) => return Err(RunError::UnknownOperator(op.to_string())),
    };
    let (beta, alpha) = (factor(3)?, factor(4)?);
    let mismatch = || BrokenIr(format!("{} does not take sizes {:?} and {:?}", call.op, a.sizes, b.sizes));
    let ([batch @ .., rows, depth], [other_batch @ .., other_depth, columns]) = (&a.sizes[..], &b.sizes[..]) else {
        return Err(mismatch().into());
    };
    ensure!(a.dtype == b.dtype, "{} does not take {} and {}", call.op, a.dtype, b.dtype);
    if (batch, depth) != (other_batch, other_depth) {
        return Err(mismatch().into());
    }
    let product = Tensor::try_from_fn(a.dtype, &[batch, &[*rows, *columns]].concat(), |index| {
        let (batch, at) = index.split_at(batch.len());
        let term = |k| a.get(&[batch, &[at[0], k]].concat()).zip(b.get(&[batch, &[k, at[1]]].concat()));
        // With a `beta` of 0, even a NaN in the addend is ignored.
        let addend = addend.filter(|_| beta.is_true()).map(|addend| addend.get_broadcast(index).ok_or_else(mismatch));
        let (terms, addend) = ((0..*depth).filter_map(term), addend.transpose()?.unwrap_or(Element::bool(false)));
        Ok::<_, BrokenIr>(if a.dtype.is_float() {
            let sum: f64 = terms.map(|(a, b)| a.to_f64() * b.to_f64()).sum();
            Element::float(a.dtype, alpha.to_f64() * sum + beta.to_f64() * addend.to_f64())
        } else {
            let times = |a: Element, b: Element| a.to_i64().wrapping_mul(b.to_i64());
            let sum = terms.fold(0i64, |sum, (a, b)| sum.wrapping_add(times(a, b)));
            Element::int(a.dtype, sum.wrapping_mul(alpha.to_i64()).wrapping_add(times(beta, addend)))
        })
    })?;
    Ok(vec![product])
}
