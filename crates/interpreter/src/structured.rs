//! Computes a structured primitive from its parameters, term by term and in doubles.
//!
//! Its call goes to the library where that would take too long, for a recurrent layer, which its operator defines, and
//! where the sizes do not fit, so that the error is the library's.

use firesteel_ir::structured::{Attention, Convolution, Grouped, Operation, Product, Scan, ScanFold, Sort, SortKind};
use firesteel_ir::{Binary, Bindings, Call, DType, Element, Outcome, TensorType};

use crate::{Library, RunError, Tensor, evaluate_sizes, indices};

const MOST_TERMS: i64 = 1 << 18;

/// `results` has the type of each of the call's results. Gives the tensors among them.
pub(crate) fn evaluate(
    op: &Operation,
    call: &Call<&Tensor>,
    results: &[Outcome<TensorType>],
    bindings: &mut Bindings,
    library: &mut Library,
) -> Result<Vec<Tensor>, RunError> {
    let operands: Vec<&Tensor> = call.operands().into_iter().copied().collect();
    let tensors = match op {
        Operation::Product(Product { scales: Some(_), .. }) => None,
        Operation::Product(product) => {
            let dtype = results.first().and_then(Outcome::tensor).map(|ty| ty.dtype);
            dtype.and_then(|dtype| multiply(product, &operands, dtype)).map(|result| vec![result])
        }
        Operation::Grouped(ragged) => multiply_groups(*ragged, &operands).map(|result| vec![result]),
        Operation::Attention(attention) => attend(attention, &operands, results),
        Operation::Convolution(convolution) => convolve(convolution, &operands, results, bindings),
        Operation::Recurrent(_) => None,
        Operation::Tiled(tiled) => Some(crate::tiled::evaluate(tiled, call, results, bindings)?),
        Operation::Scan(scan) => Some(fold_prefixes(scan, operands[0])),
        Operation::Sort(sort) => (sort.kind == SortKind::Stable).then(|| sort_lines(sort, operands[0])),
    };
    tensors.map_or_else(|| library(call, bindings), Ok)
}

fn is_small(sizes: &[&[i64]]) -> bool {
    sizes.concat().into_iter().fold(1, i64::saturating_mul) <= MOST_TERMS
}

fn number(tensor: &Tensor, index: &[i64]) -> Option<f64> {
    Some(tensor.get(index)?.to_f64())
}

/// A tensor of doubles that terms are added to.
struct Sums(Tensor);

impl Sums {
    fn new(sizes: &[i64]) -> Self {
        Self(Tensor::from_fn(DType::F64, sizes, |_| Element::float(DType::F64, 0.0)))
    }

    fn add(&mut self, index: &[i64], term: f64) -> Option<()> {
        let place = self.0.place(index)?;
        self.0.elements[place] = Element::float(DType::F64, self.0.elements[place].to_f64() + term);
        Some(())
    }

    /// Each of `sums` whose result is wanted, rounded to that result's dtype.
    fn finish(sums: impl IntoIterator<Item = Self>, results: &[Outcome<TensorType>]) -> Vec<Tensor> {
        let round = |(Self(sums), result): (Self, &Outcome<TensorType>)| {
            Some(Tensor::from_f64(result.tensor()?.dtype, &sums.sizes, &sums.to_f64()))
        };
        sums.into_iter().zip(results).filter_map(round).collect()
    }
}

fn multiply_groups(ragged: Grouped, operands: &[&Tensor]) -> Option<Tensor> {
    let [left, right, ends] = operands else { return None };
    let (&[.., rows, depth], &[.., terms, columns]) = (&left.sizes[..], &right.sizes[..]) else { return None };
    let has_all_groups = [left, right].iter().all(|factor| factor.sizes.len() == 2 || factor.sizes[0] == ends.sizes[0]);
    if depth != terms || !has_all_groups || !is_small(&[&[rows, columns, depth]]) {
        return None;
    }
    let (along, sides) = (ragged as usize, [rows, columns, depth]);
    let runs = Vec::from_iter(Grouped::runs(ends.to_f64().into_iter().map(|end| end as i64), sides[along] as usize));
    let element = |index: &[i64]| {
        let &[.., row, column] = index else { return None };
        let found = match ragged {
            Grouped::Depth => Some((index[0] as usize, runs[index[0] as usize].clone())),
            _ => runs.iter().rposition(|run| run.contains(&(index[along] as usize))).map(|at| (at, 0..depth as usize)),
        };
        let (group, terms) = found.unwrap_or_default();
        let at = |factor: &Tensor, row, column| number(factor, &[group as i64, row, column][3 - factor.sizes.len()..]);
        let sum = terms.map(|term| Some(at(left, row, term as i64)? * at(right, term as i64, column)?));
        Some(Element::float(DType::F64, sum.sum::<Option<f64>>()?).cast(left.dtype))
    };
    let sizes = &[ends.sizes[0], rows, columns][3 - ragged.ranks()[2]..];
    Tensor::try_from_fn(left.dtype, sizes, |index| element(index).ok_or(())).ok()
}

fn multiply(product: &Product, operands: &[&Tensor], dtype: DType) -> Option<Tensor> {
    let [addend @ .., left, right] = operands else { return None };
    let (rows, columns) = (product.free(0, left.sizes.len()), product.free(1, right.sizes.len()));
    let batch = product.batch.len();
    let depths: Vec<i64> = product.contracted.iter().map(|pair| left.sizes[pair[0]]).collect();
    let of_left = product.batch.iter().map(|pair| &pair[0]).chain(&rows).map(|&dim| left.sizes[dim]);
    let sizes: Vec<i64> = of_left.chain(columns.iter().map(|&dim| right.sizes[dim])).collect();
    let agree = product.batch.iter().chain(&product.contracted).all(|&[a, b]| left.sizes[a] == right.sizes[b]);
    if !agree || dtype == DType::Bool || !is_small(&[&sizes, &depths]) {
        return None;
    }
    let wide = if dtype.is_float() { DType::F64 } else { DType::I64 };
    let element = |index: &[i64]| {
        let (of_rows, of_columns) = index[batch..].split_at(rows.len());
        let factor = |side: usize, tensor: &Tensor, free: &[usize], own: &[i64], depth: &[i64]| {
            let mut at = vec![0; tensor.sizes.len()];
            let paired = product.batch.iter().zip(index).chain(product.contracted.iter().zip(depth));
            paired.for_each(|(pair, &position)| at[pair[side]] = position);
            free.iter().zip(own).for_each(|(&dim, &position)| at[dim] = position);
            Some(tensor.get(&at)?.cast(wide))
        };
        let mut sum = Element::bool(false).cast(wide);
        for depth in indices(&depths) {
            let (a, b) = (factor(0, left, &rows, of_rows, &depth)?, factor(1, right, &columns, of_columns, &depth)?);
            sum = Binary::Add.apply(sum, Binary::Mul.apply(a, b));
        }
        for addend in addend {
            sum = Binary::Add.apply(sum, addend.get_broadcast(index)?.cast(wide));
        }
        Some(sum.cast(dtype))
    };
    Tensor::try_from_fn(dtype, &sizes, |index| element(index).ok_or(())).ok()
}

fn attend(attention: &Attention, operands: &[&Tensor], results: &[Outcome<TensorType>]) -> Option<Vec<Tensor>> {
    let tensors = attention.tensors(operands.iter().copied().map(Some).chain(results.iter().map(|_| None)))?;
    let (query, key, value, mask) = (tensors.query?, tensors.key?, tensors.value?, tensors.mask.flatten());
    let (&[batch, heads, _, features], &[key_batch, key_heads, keys, _]) = (&query.sizes[..], &key.sizes[..]) else {
        return None;
    };
    let agree = batch == key_batch && key.sizes == value.sizes && key_heads > 0 && heads % key_heads == 0;
    if !agree || !is_small(&[&query.sizes, &[keys]]) {
        return None;
    }
    let scale = attention.scale.map_or(1.0 / (features as f64).sqrt(), Element::to_f64);
    let at = |row: &[i64], last: i64| [row, &[last]].concat();
    let dot = |a: &Tensor, of_a: &[i64], b: &Tensor, of_b: &[i64]| {
        (0..features)
            .map(|feature| Some(number(a, &at(of_a, feature))? * number(b, &at(of_b, feature))?))
            .sum::<Option<f64>>()
    };
    let add_scaled = |to: &mut Sums, row: &[i64], factor: f64, from: &Tensor, other: &[i64]| {
        (0..features).try_for_each(|feature| to.add(&at(row, feature), factor * number(from, &at(other, feature))?))
    };
    let [mut output, mut normalizer] = [&query.sizes[..], &query.sizes[..3]].map(Sums::new);
    let [mut by_query, mut by_key, mut by_value] = [query, key, value].map(|tensor| Sums::new(&tensor.sizes));
    for row in indices(&query.sizes[..3]) {
        let seen = if attention.causal { keys.min(row[2] + 1) } else { keys };
        let key_row = |position: i64| [row[0], row[1] / (heads / key_heads), position];
        let score = |position: i64| {
            let bias = mask.map_or(Some(0.0), |mask| Some(mask.get_broadcast(&at(&row, position))?.to_f64()))?;
            Some(scale * dot(query, &row, key, &key_row(position))? + bias)
        };
        let scores: Vec<f64> = (0..seen).map(score).collect::<Option<_>>()?;
        // A query that may see no key gives zeros.
        if scores.iter().all(|&score| score == f64::NEG_INFINITY) {
            continue;
        }
        let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
        normalizer.add(&row, peak + total.ln())?;
        for (other, score) in (0..seen).map(key_row).zip(scores) {
            let Some(&tangent) = tensors.gradients.first() else {
                add_scaled(&mut output, &row, (score - peak).exp() / total, value, &other)?;
                continue;
            };
            let (tangent, weight) = (tangent?, (score - number(tensors.normalizer?, &row)?).exp());
            let by_score = weight * (dot(tangent, &row, value, &other)? - dot(tangent, &row, tensors.output?, &row)?);
            add_scaled(&mut by_query, &row, scale * by_score, key, &other)?;
            add_scaled(&mut by_key, &other, scale * by_score, query, &row)?;
            add_scaled(&mut by_value, &other, weight, tangent, &row)?;
        }
    }
    let sums = if attention.backward { vec![by_query, by_key, by_value] } else { vec![output, normalizer] };
    Some(Sums::finish(sums, results))
}

fn convolve(
    convolution: &Convolution,
    operands: &[&Tensor],
    results: &[Outcome<TensorType>],
    bindings: &Bindings,
) -> Option<Vec<Tensor>> {
    let Convolution { stride, padding, dilation, groups, transposed, backward } = convolution;
    let (tangent, input, weight, bias) = match (backward, operands) {
        (true, &[tangent, input, weight]) => (Some(tangent), input, weight, None),
        (false, [input, weight, bias @ ..]) => (None, *input, *weight, bias.first()),
        _ => return None,
    };
    let sizes = match tangent {
        Some(tangent) => tangent.sizes.clone(),
        None => evaluate_sizes(&results[0].tensor()?.sizes, bindings).ok()?,
    };
    // The filter slides over the wide side, and each of its places is a pixel of the narrow one.
    let (wide, narrow) = if *transposed { (&sizes, &input.sizes) } else { (&input.sizes, &sizes) };
    let (filters, channels, groups) = (weight.sizes[0], weight.sizes[1], *groups as i64);
    let agree = wide[..2] == [narrow[0], channels * groups] && narrow[1] == filters && filters % groups == 0;
    if !agree || !input.dtype.is_float() || !is_small(&[narrow, &weight.sizes[1..]]) {
        return None;
    }
    let [mut output, mut by_input, mut by_weight, mut by_bias] =
        [&sizes[..], &input.sizes, &weight.sizes, &sizes[1..2]].map(Sums::new);
    for pixel in indices(narrow) {
        for tap in indices(&weight.sizes[1..]) {
            let mut seen = vec![pixel[0], pixel[1] / (filters / groups) * channels + tap[0]];
            for side in 0..stride.len() {
                let [stride, padding, dilation] = [stride, padding, dilation].map(|steps| steps[side] as i64);
                seen.push(pixel[2 + side] * stride + tap[1 + side] * dilation - padding);
            }
            if seen.iter().zip(wide).any(|(at, size)| !(0..*size).contains(at)) {
                continue;
            }
            let (from, to) = if *transposed { (&pixel, &seen) } else { (&seen, &pixel) };
            let tap = [&pixel[1..2], &tap].concat();
            let (x, w) = (number(input, from)?, number(weight, &tap)?);
            output.add(to, x * w)?;
            if let Some(tangent) = tangent {
                by_input.add(from, number(tangent, to)? * w)?;
                by_weight.add(&tap, number(tangent, to)? * x)?;
            }
        }
    }
    for index in indices(&sizes) {
        match (tangent, bias) {
            (Some(tangent), _) => by_bias.add(&index[1..2], number(tangent, &index)?)?,
            (_, Some(bias)) => output.add(&index, number(bias, &index[1..2])?)?,
            _ => {}
        }
    }
    Some(Sums::finish(if *backward { vec![by_input, by_weight, by_bias] } else { vec![output] }, results))
}

fn fold_prefixes(&Scan { fold, dim }: &Scan, source: &Tensor) -> Vec<Tensor> {
    let wide = match source.dtype {
        DType::F32 | DType::F64 => DType::F64,
        DType::F16 | DType::BF16 => DType::F32,
        _ => DType::I64,
    };
    let step = source.sizes[dim + 1..].iter().product::<i64>() as usize;
    let mut carried: Vec<(Element, i64)> = Vec::new();
    for (index, element) in indices(&source.sizes).zip(&source.elements) {
        let (x, before) = (element.cast(wide), (index[dim] > 0).then(|| carried[carried.len() - step]));
        let so_far = |start: f64| before.map_or(Element::float(DType::F64, start).cast(wide), |(value, _)| value);
        let order = before.map(|(best, _)| match wide {
            DType::I64 => x.to_i64().partial_cmp(&best.to_i64()),
            _ => x.to_f64().partial_cmp(&best.to_f64()),
        });
        let wins = |order: std::cmp::Ordering| if fold == ScanFold::Min { order.is_le() } else { order.is_ge() };
        carried.push(match (fold, before) {
            (ScanFold::Sum, _) => (Binary::Add.apply(so_far(0.0), x), 0),
            (ScanFold::Prod, _) => (Binary::Mul.apply(so_far(1.0), x), 0),
            (ScanFold::LogSumExp, _) => {
                let (a, b) = (so_far(f64::NEG_INFINITY).to_f64(), x.to_f64());
                let excess = if a == b { 2f64.ln() } else { (-(a - b).abs()).exp().ln_1p() };
                (Element::float(wide, a.max(b) + excess), 0)
            }
            (_, Some(best)) if !x.to_f64().is_nan() && !order.flatten().is_some_and(wins) => best,
            _ => (x, index[dim]),
        });
    }
    let tensor = |dtype, elements| Tensor { dtype, sizes: source.sizes.clone(), elements };
    let mut results = vec![tensor(source.dtype, carried.iter().map(|(value, _)| value.cast(source.dtype)).collect())];
    if matches!(fold, ScanFold::Min | ScanFold::Max) {
        results.push(tensor(DType::I64, carried.iter().map(|&(_, at)| Element::int(DType::I64, at)).collect()));
    }
    results
}

fn sort_lines(&Sort { dim, descending, .. }: &Sort, source: &Tensor) -> Vec<Tensor> {
    let (step, length) = (source.sizes[dim + 1..].iter().product::<i64>() as usize, source.sizes[dim] as usize);
    let ascending = |a: Element, b: Element| match source.dtype.is_float() {
        true => a.to_f64().partial_cmp(&b.to_f64()).unwrap_or(a.to_f64().is_nan().cmp(&b.to_f64().is_nan())),
        false => a.to_i64().cmp(&b.to_i64()),
    };
    let (mut values, mut positions) = (source.clone(), Tensor { dtype: DType::I64, ..source.clone() });
    for first in (0..source.elements.len()).filter(|place| (place / step).is_multiple_of(length)) {
        let mut line: Vec<_> = (0..length).map(|at| (source.elements[first + at * step], at as i64)).collect();
        line.sort_by(|&(a, _), &(b, _)| if descending { ascending(b, a) } else { ascending(a, b) });
        for (at, (value, position)) in line.into_iter().enumerate() {
            values.elements[first + at * step] = value;
            positions.elements[first + at * step] = Element::int(DType::I64, position);
        }
    }
    vec![values, positions]
}
