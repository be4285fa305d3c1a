//! Measures each function, as compiled for every instruction set, against a more precise reference.
//!
//! `FIRESTEEL_SWEEP=n` tries `n` times as many `F32` and `√n` times as many `F64`, and `exhaustive` tries every `F32`.
//! `--nocapture` shows the largest errors.

use astro_float::{BigFloat, Consts, RoundingMode};
use fastrand::Rng;
use firesteel_ir::kernel::{Action, Address, Axis, Effect, Inst, Int, Kernel, Op, Write};
use firesteel_ir::{Binary, DType, Element, ElementOp, Unary};

use crate::{CpuKernel, Isa, Serial};

const BITS: usize = 128;
const NEAREST: RoundingMode = RoundingMode::ToEven;
const POW: ElementOp = ElementOp::Binary(Binary::Pow);
const ATAN2: ElementOp = ElementOp::Binary(Binary::Atan2);
const HYPOT: ElementOp = ElementOp::Binary(Binary::Hypot);
const FUNCTIONS: [Unary; 23] = {
    use Unary::*;
    [
        Exp, Exp2, Expm1, Sigmoid, Tanh, Erf, Erfc, Sinh, Cosh, Log, Log1p, Log2, Log10, Sin, Cos, Tan, Asin, Acos,
        Atan, Asinh, Acosh, Atanh, Rsqrt,
    ]
};

/// How many times more points than usual to try, in `F32` and in `F64`.
fn thoroughness() -> (usize, usize) {
    let factor: usize = match std::env::var("FIRESTEEL_SWEEP").as_deref() {
        Err(_) => 1,
        Ok("exhaustive") => 1 << 15,
        Ok(number) => number.parse().expect("FIRESTEEL_SWEEP is `exhaustive` or a number"),
    };
    (factor, factor.isqrt())
}

/// One operation over arrays, compiled for each instruction set, with the largest error seen so far.
struct Subject {
    op: ElementOp,
    dtype: DType,
    kernels: Vec<(Isa, CpuKernel)>,
    worst: (f64, String),
}

impl Subject {
    fn new(op: ElementOp, dtype: DType) -> Self {
        let strides = vec![(Axis::Inner { space: 0, axis: 0 }, Int::Const(1))];
        let address = |buffer| Address { buffer, offset: Int::Const(0), strides: strides.clone(), indirect: None };
        let mut kernel = Kernel {
            spaces: vec![vec![Int::Param { index: 0, hint: 4096 }]],
            buffers: vec![dtype; 3],
            params: vec![DType::I64],
            ..Kernel::default()
        };
        let mut push = |op| kernel.insts.push(Inst { dtype, op });
        let operands = (0..1 + usize::from(is_binary(op))).map(|i| push(Op::Load { address: address(i), mask: None }));
        let operands = operands.collect();
        let action = Action::Store { address: address(2), value: push(Op::Apply(op, operands)), write: Write::Assign };
        kernel.effects.push(Effect { space: Some(0), action });
        let kernels = Isa::available().into_iter().map(|isa| (isa, CpuKernel::compile(&kernel, isa).unwrap()));
        Self { op, dtype, kernels: kernels.collect(), worst: (0.0, String::new()) }
    }

    fn run(&self, kernel: &CpuKernel, points: &[[f64; 2]]) -> Vec<f64> {
        let width = self.dtype.bytes();
        let mut arrays = [0, 1, 0].map(|operand| {
            let mut words = vec![0u64; points.len()];
            for (bytes, point) in bytemuck::cast_slice_mut::<_, u8>(&mut words).chunks_mut(width).zip(points) {
                bytes.copy_from_slice(&Element::float(self.dtype, point[operand]).bits.to_le_bytes()[..width]);
            }
            words
        });
        let buffers = arrays.each_mut().map(|words| words.as_mut_ptr().cast());
        // SAFETY: each buffer has an element for every point.
        unsafe { kernel.run(&buffers, &[points.len() as u64], &Serial) }.unwrap();
        match self.dtype {
            DType::F32 => {
                bytemuck::cast_slice::<_, f32>(&arrays[2])[..points.len()].iter().map(|&y| y.into()).collect()
            }
            _ => bytemuck::cast_slice(&arrays[2]).to_vec(),
        }
    }

    /// `truth` gives the true result as the sum of two doubles.
    fn measure(&mut self, points: &[[f64; 2]], mut truth: impl FnMut([f64; 2]) -> (f64, f64)) {
        let rounded = |point: &[f64; 2]| point.map(|x| Element::float(self.dtype, x).to_f64());
        let points: Vec<_> = points.iter().map(rounded).collect();
        let truths: Vec<_> = points.iter().map(|&point| truth(point)).collect();
        for (isa, kernel) in &self.kernels {
            for ((point, &truth), actual) in points.iter().zip(&truths).zip(self.run(kernel, &points)) {
                let error = ulps(self.dtype, actual, truth);
                if error > self.worst.0 {
                    self.worst = (error, format!("at {point:?} on {isa}: {actual:e} for {:e}", truth.0));
                }
            }
        }
    }

    fn is_accurate(&self) -> bool {
        println!("{} {:?}: {:.2} ulp {}", self.dtype, self.op, self.worst.0, self.worst.1);
        self.worst.0 <= 2.0
    }
}

/// Infinite if the sign is wrong, or a NaN, an infinity or an exact zero is missed.
fn ulps(dtype: DType, actual: f64, (high, low): (f64, f64)) -> f64 {
    let (precision, lowest) = if dtype == DType::F32 { (24, -126) } else { (53, -1022) };
    let rounded = Element::float(dtype, high).to_f64();
    if !rounded.is_finite() || !actual.is_finite() || high == 0.0 || actual.is_sign_negative() != (high < 0.0) {
        let same = actual.to_bits() == rounded.to_bits() || (actual.is_nan() && high.is_nan());
        return if same { 0.0 } else { f64::INFINITY };
    }
    let exponent = ((high.abs().to_bits() >> 52) as i32 - 1023).max(lowest);
    (actual - high - low).abs() / f64::from(exponent).exp2() * f64::from(precision - 1).exp2()
}

fn is_binary(op: ElementOp) -> bool {
    matches!(op, ElementOp::Binary(_))
}

fn in_double(op: ElementOp, [x, y]: [f64; 2]) -> f64 {
    match op {
        ElementOp::Unary(op) => op.on_float(x),
        ElementOp::Binary(op) => op.on_floats(x, y),
        _ => unreachable!("{op:?} is no function"),
    }
}

fn in_many_bits(op: ElementOp, point: [f64; 2], consts: &mut Consts) -> (f64, f64) {
    let rough = in_double(op, point);
    // For these, the doubles are exact or round to the same.
    let saturates = matches!(op, ElementOp::Unary(Unary::Expm1 | Unary::Sigmoid | Unary::Tanh));
    let settled = match op {
        ElementOp::Unary(Unary::Erf) => point[0].abs() > 6.0,
        ElementOp::Unary(Unary::Erfc) => point[0] < -6.0 || rough == 0.0,
        ElementOp::Unary(Unary::Sigmoid) => point[0].abs() > 800.0,
        ATAN2 => point[1] == 0.0 || rough == 0.0,
        _ => rough == 0.0 || (saturates && point[0].abs() > 800.0),
    };
    if settled || !rough.is_finite() || point.iter().any(|x| !x.is_finite()) || point[0] == 0.0 {
        return (rough, 0.0);
    }
    let [x, y] = point.map(big);
    let one = big(1.0);
    // Adding or subtracting 1 must not lose a tiny argument.
    let wide = BITS + (-x.exponent().unwrap()).max(0) as usize;
    let exact = match op {
        ElementOp::Unary(op) => match op {
            Unary::Exp => x.exp(BITS, NEAREST, consts),
            Unary::Exp2 => power(&big(2.0), &x, consts),
            Unary::Expm1 => x.exp(wide, NEAREST, consts).sub(&one, BITS, NEAREST),
            Unary::Sigmoid => x.neg().exp(BITS, NEAREST, consts).add(&one, BITS, NEAREST).reciprocal(BITS, NEAREST),
            Unary::Tanh => x.tanh(BITS, NEAREST, consts),
            Unary::Erf => erf(&x, BITS, consts),
            Unary::Erfc => one.sub(&erf(&x, BITS + (1.5 * point[0] * point[0]) as usize, consts), BITS, NEAREST),
            Unary::Sinh => x.sinh(BITS, NEAREST, consts),
            Unary::Cosh => x.cosh(BITS, NEAREST, consts),
            Unary::Log => x.ln(BITS, NEAREST, consts),
            Unary::Log1p => x.add(&one, wide, NEAREST).ln(BITS, NEAREST, consts),
            Unary::Log2 | Unary::Log10 => {
                let base = big(if op == Unary::Log2 { 2.0 } else { 10.0 }).ln(BITS, NEAREST, consts);
                x.ln(BITS, NEAREST, consts).div(&base, BITS, NEAREST)
            }
            Unary::Sin => x.sin(BITS, NEAREST, consts),
            Unary::Cos => x.cos(BITS, NEAREST, consts),
            Unary::Tan => x.tan(BITS, NEAREST, consts),
            Unary::Asin => x.asin(BITS, NEAREST, consts),
            Unary::Acos => x.acos(BITS, NEAREST, consts),
            Unary::Atan => x.atan(BITS, NEAREST, consts),
            Unary::Asinh => x.asinh(BITS, NEAREST, consts),
            Unary::Acosh => x.acosh(BITS, NEAREST, consts),
            Unary::Atanh => x.atanh(BITS, NEAREST, consts),
            _ => x.sqrt(BITS, NEAREST).reciprocal(BITS, NEAREST),
        },
        HYPOT => x.mul(&x, BITS, NEAREST).add(&y.mul(&y, BITS, NEAREST), BITS, NEAREST).sqrt(BITS, NEAREST),
        ATAN2 => {
            let half_turns = big(if point[1] < 0.0 { point[0].signum() } else { 0.0 });
            let turn = consts.pi(BITS, NEAREST).mul(&half_turns, BITS, NEAREST);
            x.div(&y, BITS, NEAREST).atan(BITS, NEAREST, consts).add(&turn, BITS, NEAREST)
        }
        _ => power(&x.abs(), &y, consts).mul(&big(rough.signum()), BITS, NEAREST),
    };
    let high = double(&exact);
    (high, double(&exact.sub(&big(high), BITS, NEAREST)))
}

/// Exact for subnormals too.
fn big(x: f64) -> BigFloat {
    let scale = if x.is_normal() { 1.0 } else { 2f64.powi(64) };
    BigFloat::from_f64(x * scale, BITS).div(&BigFloat::from_f64(scale, BITS), BITS, NEAREST)
}

fn double(x: &BigFloat) -> f64 {
    let (words, _, sign, exponent, _) = x.as_raw_parts().expect("a finite number");
    let fraction = words.last().map_or(0.0, |&word| word as f64) / 2f64.powi(64) * f64::from(sign.to_int());
    fraction * f64::from(exponent / 2).exp2() * f64::from(exponent - exponent / 2).exp2()
}

fn power(x: &BigFloat, y: &BigFloat, consts: &mut Consts) -> BigFloat {
    x.ln(BITS, NEAREST, consts).mul(y, BITS, NEAREST).exp(BITS, NEAREST, consts)
}

/// `2/√π · exp(-x²) · Σ x·(2x²)ⁿ / (2n + 1)!!`, whose terms have one sign.
fn erf(x: &BigFloat, bits: usize, consts: &mut Consts) -> BigFloat {
    let square = x.mul(x, bits, NEAREST);
    let (mut term, mut sum) = (x.clone(), x.clone());
    for n in 1..2 * bits as i32 {
        term = term.mul(&square, bits, NEAREST).div(&big(f64::from(n) + 0.5), bits, NEAREST);
        sum = sum.add(&term, bits, NEAREST);
    }
    let divisor = consts.pi(bits, NEAREST).sqrt(bits, NEAREST).mul(&square.exp(bits, NEAREST, consts), bits, NEAREST);
    sum.add(&sum, bits, NEAREST).div(&divisor, bits, NEAREST)
}

/// Where formulas change, results overflow or underflow, or a reduction cancels.
fn landmarks() -> Vec<f64> {
    let sizes = [
        0.0,
        5e-324,
        1e-310,
        f64::MIN_POSITIVE,
        1.4e-45,
        1e-40,
        1.2e-38,
        1e-20,
        0.5,
        1.0,
        2.0,
        3.0,
        17.0,
        87.4,
        88.72,
        88.73,
        89.41,
        103.9,
        104.0,
        127.9,
        128.0,
        149.0,
        709.78,
        709.79,
        710.4,
        745.1,
        1023.9,
        1074.0,
        16_777_215.0,
        1e19,
        f32::MAX.into(),
        f64::MAX,
        f64::INFINITY,
        f64::NAN,
    ];
    let turns = [1.0, 2.0, 29.0, 161.0, 33_433.0, 9_206_271.0].map(|n| n * std::f64::consts::FRAC_PI_2);
    sizes.into_iter().chain(turns).flat_map(|size| [size, -size]).collect()
}

/// Mostly of the sizes where functions do something, and sometimes any bits at all.
fn argument(rng: &mut Rng) -> f64 {
    let size = match rng.u32(..8) {
        0 => f64::from_bits(rng.u64(..)),
        1 => (rng.f64() * 100.0 - 55.0).exp2(),
        2 => rng.f64() * 750.0,
        3 => 1.0 + (rng.f64() - 0.5) * (rng.f64() * -30.0).exp2(),
        _ => (rng.f64() * 9.0 - 4.0).exp2(),
    };
    if rng.u32(..3) == 0 { -size } else { size }
}

fn points(op: ElementOp, dtype: DType, count: usize) -> Vec<[f64; 2]> {
    let (mut rng, landmarks) = (Rng::with_seed(1), landmarks());
    let exponents = if is_binary(op) { landmarks.clone() } else { vec![0.0] };
    let mut points: Vec<_> = landmarks.iter().flat_map(|&x| exponents.iter().map(move |&y| [x, y])).collect();
    points.extend((0..count).map(|_| {
        let x = argument(&mut rng);
        // The hardest powers are those near the ends of the range.
        let y = (rng.f64() * 2.0 - 1.0) * if dtype == DType::F32 { 104.0 } else { 745.0 } / x.abs().ln();
        match op {
            POW if x < 0.0 => [x, y.round()],
            POW => [x, y],
            _ if is_binary(op) => [x, argument(&mut rng)],
            _ => [x, 0.0],
        }
    }));
    points
}

fn operations() -> impl Iterator<Item = ElementOp> {
    FUNCTIONS.into_iter().map(ElementOp::Unary).chain([POW, ATAN2, HYPOT])
}

#[test]
fn single_precision_is_within_two_ulp() {
    let factor = thoroughness().0;
    let stride = ((1 << 15) / factor) | 1;
    let inaccurate = operations().filter(|&op| {
        let mut subject = Subject::new(op, DType::F32);
        let truth = |point| (in_double(op, point), 0.0);
        subject.measure(&points(op, DType::F32, 20_000 * factor.min(500)), truth);
        let mut all = (0..=u32::MAX).step_by(stride).map(|bits| [f32::from_bits(bits).into(), 1.7]).peekable();
        while all.peek().is_some() {
            subject.measure(&all.by_ref().take(1 << 14).collect::<Vec<_>>(), truth);
        }
        !subject.is_accurate()
    });
    assert_eq!(inaccurate.collect::<Vec<_>>(), []);
}

#[test]
fn double_precision_is_within_two_ulp() {
    let mut consts = Consts::new().unwrap();
    let inaccurate = operations().filter(|&op| {
        let mut subject = Subject::new(op, DType::F64);
        subject.measure(&points(op, DType::F64, 500 * thoroughness().1), |point| in_many_bits(op, point, &mut consts));
        !subject.is_accurate()
    });
    assert_eq!(inaccurate.collect::<Vec<_>>(), []);
}

#[test]
fn remainders_are_exact() {
    let op = ElementOp::Binary(Binary::Rem);
    for dtype in [DType::F32, DType::F64] {
        let mut points = points(op, dtype, 50_000);
        // Next to a multiple of the divisor, the quotient may round up to a whole number.
        points.extend(points.clone().into_iter().map(|[x, y]| [x.round() * y, y]));
        let mut subject = Subject::new(op, dtype);
        subject.measure(&points, |point| (in_double(op, point), 0.0));
        assert_eq!(subject.worst.0, 0.0, "{dtype} {}", subject.worst.1);
    }
}

/// Programs round such results to integers, where an error of one ulp would become an error of one.
#[test]
fn whole_results_are_exact() {
    let tens = (0..=10).map(|n| ([10f64.powi(n), 0.0], f64::from(n)));
    let twos = (-120..120).map(|n| (f64::from(n), 2f64.powi(n)));
    let powers = (1..=12).flat_map(|x| (0..=6).map(move |y| ([f64::from(x), f64::from(y)], f64::from(x).powi(y))));
    let cases: [(_, Vec<_>); 4] = [
        (ElementOp::Unary(Unary::Log10), tens.collect()),
        (ElementOp::Unary(Unary::Log2), twos.clone().map(|(n, power)| ([power, 0.0], n)).collect()),
        (ElementOp::Unary(Unary::Exp2), twos.map(|(n, power)| ([n, 0.0], power)).collect()),
        (POW, powers.collect()),
    ];
    for (op, case) in cases {
        let (points, expected): (Vec<_>, Vec<_>) = case.into_iter().unzip();
        for subject in [DType::F32, DType::F64].map(|dtype| Subject::new(op, dtype)) {
            for (isa, kernel) in &subject.kernels {
                assert_eq!(subject.run(kernel, &points), expected, "{} {op:?} on {isa}", subject.dtype);
            }
        }
    }
}
