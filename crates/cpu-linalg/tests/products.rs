//! Random shapes and layouts on every path that the machine has. Small whole numbers make every sum exact.

mod threads;

use std::sync::Mutex;

use fastrand::Rng;
use firesteel_cpu::Isa;
use firesteel_cpu_linalg::{Abridged, HalfMultiplier, Matrix, Product, Real};
use half::bf16;
use threads::Threads;

/// Elements, with NaN in the gaps between them.
struct Operand<T> {
    memory: Vec<T>,
    strides: [usize; 3],
}

impl<T: Real + From<f32>> Operand<T> {
    fn new(rng: &mut Rng, [batch, rows, columns]: [usize; 3], kinds: &[u8]) -> Self {
        let gap = rng.usize(..3);
        let [down, across] = match rng.choice(kinds).unwrap() {
            0 => [columns + gap, 1],
            1 => [0, 1],
            2 => [1, rows + gap],
            3 => [2 * columns, 2],
            _ => [1, 0],
        };
        let strides = [rows * down + columns * across, down, across];
        let mut operand = Self { memory: vec![f32::NAN.into(); batch * strides[0]], strides };
        for index in indices([batch, rows, columns]) {
            let place = operand.place(index);
            operand.memory[place] = f32::from(rng.i8(-4..5)).into();
        }
        operand
    }

    fn place(&self, index: [usize; 3]) -> usize {
        index.iter().zip(self.strides).map(|(at, stride)| at * stride).sum()
    }

    fn matrix(&mut self) -> Matrix<T> {
        let [batch_stride, row_stride, column_stride] = self.strides.map(|stride| stride as isize);
        Matrix { first: self.memory.as_mut_ptr(), batch_stride, row_stride, column_stride }
    }
}

fn indices([batch, rows, columns]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..batch * rows * columns).map(move |at| [at / (rows * columns), at / columns % rows, at % columns])
}

/// Lets a closure capture the matrix, which threads may share, and not its pointer.
fn first_of<T>(matrix: &Matrix<T>) -> *mut T {
    matrix.first
}

fn check<T: Real + From<f32> + Into<f64>>(isa: Isa, seed: u64) {
    let Some(multiplier) = T::multiplier(isa) else { return assert_eq!(isa, Isa::Portable) };
    let mut rng = Rng::with_seed(seed);
    let mut sides = match seed % 4 {
        0 => [rng.usize(0..4), rng.usize(1..30), rng.usize(1..5000)],
        1 => [rng.usize(1..40), rng.usize(1..40), rng.usize(1..40)],
        _ => [rng.usize(0..20), rng.usize(1..130), rng.usize(1..700)],
    };
    rng.shuffle(&mut sides);
    let (batch, [rows, columns, depth]) = (rng.usize(1..4), sides);
    let mut left = Operand::<T>::new(&mut rng, [batch, rows, depth], &[0, 0, 1, 2, 2, 3, 4]);
    let mut right = Operand::<T>::new(&mut rng, [batch, depth, columns], &[0, 0, 1, 2, 2, 3, 4]);
    let mut addend = rng.bool().then(|| Operand::<T>::new(&mut rng, [batch, rows, columns], &[0, 1]));
    let mut result = Operand::<T>::new(&mut rng, [batch, rows, columns], &[0]);

    let get = |operand: &Operand<T>, index| -> f64 { operand.memory[operand.place(index)].into() };
    let mut want: Vec<f64> = result.memory.iter().map(|&element| element.into()).collect();
    for index @ [b, i, j] in indices([batch, rows, columns]) {
        let sum: f64 = (0..depth).map(|k| get(&left, [b, i, k]) * get(&right, [b, k, j])).sum();
        want[result.place(index)] = sum + addend.as_ref().map_or(0.0, |addend| get(addend, index));
    }
    let (left, right, addend) = (left.matrix(), right.matrix(), addend.as_mut().map(Operand::matrix));
    let mut product = Product { batch, rows, columns, depth, left, right, addend, result: result.matrix() };
    let (pool, finished) = (Threads([1, 2, 7, 64][rng.usize(..4)]), Mutex::new(0));
    let mut room = vec![T::default(); multiplier.packed_length([batch, depth, columns])];
    let (matrix, strides) = (&product.result.clone(), result.strides);
    // SAFETY: each operand's memory holds all of its elements, and lives on in this function.
    unsafe {
        if seed.is_multiple_of(3) {
            product.right = multiplier.pack(&right, [batch, depth, columns], room.as_mut_ptr(), &pool);
            multiplier.run_packed(&product, &pool);
        } else {
            multiplier.run_then(&product, &pool, &|part| {
                for [_, row, column] in indices([1, part.rows.len(), part.columns.len()]) {
                    let at =
                        part.batch * strides[0] + (part.rows.start + row) * strides[1] + part.columns.start + column;
                    assert_eq!(want[at], (*first_of(matrix).add(at)).into(), "a part is reported too early");
                    *finished.lock().unwrap() += 1;
                }
            });
            assert_eq!(finished.into_inner().unwrap(), batch * rows * columns);
        }
    }
    let same = |(&got, want): (&T, f64)| got.into() == want || (got.into().is_nan() && want.is_nan());
    assert!(result.memory.iter().zip(want).all(same), "{isa}, seed {seed}: {batch} of {sides:?}");
}

#[test]
fn products_are_exact_and_touch_nothing_else() {
    for isa in Isa::available() {
        for seed in 0..600 {
            check::<f32>(isa, seed);
            check::<f64>(isa, seed);
        }
    }
}

fn check_halves(multiplier: HalfMultiplier, seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut sides = match seed % 4 {
        0 => [rng.usize(0..4), rng.usize(1..30), rng.usize(1..4000)],
        1 => [2 * rng.usize(1..40), 2 * rng.usize(1..40), rng.usize(1..14)],
        _ => [rng.usize(0..60), rng.usize(1..130), rng.usize(1..1200)],
    };
    rng.shuffle(&mut sides);
    let (batch, [rows, columns, depth]) = (rng.usize(1..3), sides);
    let left = Operand::<f32>::new(&mut rng, [batch, rows, depth], &[0, 0, 1, 2, 2, 3, 4]);
    let right = Operand::<f32>::new(&mut rng, [batch, depth, columns], &[0, 0, 1, 2, 2, 2, 3, 4]);
    let [addend, mut want] = [&[0, 1][..], &[0]].map(|kinds| Operand::new(&mut rng, [batch, rows, columns], kinds));
    let mut memory =
        [&left, &right, &addend, &want].map(|it| Vec::from_iter(it.memory.iter().map(|&x| bf16::from_f32(x))));
    let matrices = std::array::from_fn(|at| {
        let strides = [&left, &right, &addend, &want][at].strides;
        let [batch_stride, row_stride, column_stride] = strides.map(|stride| stride as isize);
        Matrix { first: memory[at].as_mut_ptr(), batch_stride, row_stride, column_stride }
    });
    let (adds, get) = (rng.bool(), |operand: &Operand<f32>, index| operand.memory[operand.place(index)]);
    for index @ [b, i, j] in indices([batch, rows, columns]) {
        let (sum, place): (f32, _) =
            ((0..depth).map(|k| get(&left, [b, i, k]) * get(&right, [b, k, j])).sum(), want.place(index));
        want.memory[place] = bf16::from_f32(sum + if adds { get(&addend, index) } else { 0.0 }).to_f32();
    }
    let ([left, right, addend, result], finished) = (matrices, Mutex::new(0));
    let product = Product { batch, rows, columns, depth, left, right, addend: adds.then_some(addend), result };
    let count =
        |part: &firesteel_cpu_linalg::Rectangle| *finished.lock().unwrap() += part.rows.len() * part.columns.len();
    // SAFETY: each operand's memory holds all of its elements, and lives on in this function.
    unsafe { multiplier.run(&product, &Threads([1, 2, 7][rng.usize(..3)]), &count) };
    assert_eq!(finished.into_inner().unwrap(), batch * rows * columns);
    let same = |(got, want): (&bf16, f32)| got.to_f32() == want || (got.is_nan() && want.is_nan());
    assert!(memory[3].iter().zip(want.memory).all(same), "seed {seed}: {batch} of {sides:?}");
}

#[test]
fn bfloat16_products_are_rounded_once_and_touch_nothing_else() {
    for multiplier in [HalfMultiplier::new(Isa::Avx512), HalfMultiplier::emulated(Isa::Avx2)].into_iter().flatten() {
        (0..400).for_each(|seed| check_halves(multiplier, seed));
    }
}

/// Whether the product was abridged. Most rows or terms of one factor are zeros, some but for one element, and a few
/// elements of the other factor are not finite.
fn check_abridged<T: Real + From<f32> + Into<f64>>(seed: u64) -> bool {
    let Some(multiplier) = Isa::available().into_iter().find_map(T::multiplier) else { return true };
    let mut rng = Rng::with_seed(seed);
    let lines = if seed % 8 < 2 { rng.usize(2200..2600) } else { rng.usize(200..400) };
    let (other, columns, by_rows) = (rng.usize(230..260), rng.usize(230..260), seed.is_multiple_of(2));
    let [rows, depth] = if by_rows { [lines, other] } else { [other, lines] };
    let mut left = Operand::<T>::new(&mut rng, [1, rows, depth], &[if by_rows { 0 } else { 2 }]);
    let mut right = Operand::<T>::new(&mut rng, [1, depth, columns], if by_rows { &[0, 2] } else { &[0] });
    let mut addend = rng.bool().then(|| Operand::<T>::new(&mut rng, [1, rows, columns], &[0, 1]));
    let [mut result, mut want] = [0; 2].map(|_| Operand::<T>::new(&mut rng.clone(), [1, rows, columns], &[0]));

    let set = |operand: &mut Operand<T>, [row, column]: [usize; 2], value: f32| {
        let place = operand.place([0, row, column]);
        operand.memory[place] = value.into();
    };
    let is_left = by_rows || rng.bool();
    let (sparse, length) = if is_left { (&mut left, other) } else { (&mut right, columns) };
    let index = |line, at| if is_left && !by_rows { [at, line] } else { [line, at] };
    let share = if seed % 8 < 2 { 0.53 } else { *rng.choice(&[0.7, 0.98, 1.0]).unwrap() };
    for line in 0..lines {
        if rng.f32() < share {
            (0..length).for_each(|at| set(sparse, index(line, at), if at % 3 == 0 { -0.0 } else { 0.0 }));
        }
        if share < 1.0 && rng.u8(..50) == 0 {
            set(sparse, index(line, length - 1), if rng.u8(..20) == 0 { f32::NAN } else { 1.0 });
        }
    }
    let (dense, sides) = if is_left { (&mut right, [depth, columns]) } else { (&mut left, [rows, depth]) };
    for value in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN].into_iter().take(rng.usize(..4)) {
        set(dense, sides.map(|side| rng.usize(..side)), value);
    }

    let (left, right, addend) = (left.matrix(), right.matrix(), addend.as_mut().map(Operand::matrix));
    let product = Product { batch: 1, rows, columns, depth, left, right, addend, result: result.matrix() };
    let (pool, finished) = (Threads([1, 2, 7][rng.usize(..3)]), Mutex::new(0));
    let same = |got: T, want: T| {
        got.into().to_bits() == want.into().to_bits() || [got, want].iter().all(|&it| it.into().is_nan())
    };
    // SAFETY: each operand's memory holds all of its elements, and lives on in this function.
    unsafe {
        multiplier.run(&Product { result: want.matrix(), ..product }, &pool);
        let Some(abridged) = Abridged::of(&product, &pool) else { return false };
        let mut workspace = vec![T::from(f32::NAN); abridged.workspace()];
        abridged.run(&multiplier, workspace.as_mut_ptr(), &pool, &|part| {
            for [_, row, column] in indices([1, part.rows.len(), part.columns.len()]) {
                let at = want.place([0, part.rows.start + row, part.columns.start + column]);
                assert!(same(*first_of(&product.result).add(at), want.memory[at]), "seed {seed}: a part is not final");
            }
            *finished.lock().unwrap() += part.rows.len() * part.columns.len();
        });
    }
    assert_eq!(finished.into_inner().unwrap(), rows * columns);
    assert!(result.memory.iter().zip(want.memory).all(|(&got, want)| same(got, want)), "seed {seed}");
    true
}

#[test]
fn an_abridged_product_is_the_whole_one_with_its_nans() {
    for seed in 0..32 {
        assert!(check_abridged::<f32>(seed) && check_abridged::<f64>(seed + 32), "seed {seed} is not abridged");
    }
}
