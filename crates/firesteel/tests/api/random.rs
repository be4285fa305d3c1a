//! Random programs against a model of memory, and random nonsense against the checks.

use fastrand::Rng;
use firesteel::{Arg, DType, Error, Graph, Input, Size, Value, args, sizes};

use crate::{Result, assert_close, check_gradients, random, run};

/// A matrix in the model: the place in memory of each element, row by row.
#[derive(Clone)]
struct Places(Vec<Vec<usize>>);

impl Places {
    fn fresh(memory: &mut Vec<f64>, elements: Vec<f64>, columns: usize) -> Self {
        let places: Vec<_> = (memory.len()..memory.len() + elements.len()).collect();
        memory.extend(elements);
        Self(places.chunks(columns).map(<[_]>::to_vec).collect())
    }

    fn read(&self, memory: &[f64]) -> Vec<f64> {
        self.0.iter().flatten().map(|&at| memory[at]).collect()
    }
}

#[test]
fn views_and_writes_mean_what_they_do_in_memory_also_as_text_and_have_gradients() -> Result {
    for seed in 0..60 {
        let (rng, mut g, mut memory) = (&mut Rng::with_seed(seed), Graph::new(), Vec::new());
        let given = [random(&[rng.usize(1..7), 4], rng)];
        let rows = if seed % 2 == 0 { Size::symbol(0) } else { given[0].0[0].into() };
        let x = g.input(DType::F64, sizes![rows, 4])?;
        let mut live = vec![(x, Places::fresh(&mut memory, given[0].1.clone(), 4))];
        for _ in 0..rng.usize(3..14) {
            let (value, places) = rng.choice(&live).unwrap().clone();
            let (rows, columns) = (&places.0, places.0[0].len());
            match rng.u8(..6) {
                0 => {
                    let transposed = (0..columns).map(|at| rows.iter().map(|row| row[at]).collect());
                    live.push((g.call("t", args![value])?, Places(transposed.collect())));
                }
                1 | 2 => {
                    let (start, step) = (rng.usize(..rows.len()), rng.usize(1..3));
                    let part = Places(rows[start..].iter().step_by(step).cloned().collect());
                    live.push((g.call("slice", args![value, 0, start, Arg::NONE, step])?, part));
                }
                3 => {
                    let sines = places.read(&memory).into_iter().map(f64::sin).collect();
                    live.push((g.call("sin", args![value])?, Places::fresh(&mut memory, sines, columns)));
                }
                4 => {
                    g.call("cos_", args![value])?;
                    rows.iter().flatten().for_each(|&at| memory[at] = memory[at].cos());
                }
                _ => {
                    let (other, elements) = rng.choice(&live).unwrap().clone();
                    let (total, sum) = (g.call("sum", args![other])?, elements.read(&memory).iter().sum::<f64>());
                    // Bounded, since the cosine of a huge product would agree with nothing.
                    let (total, sum) = (g.call("tanh", args![total])?, sum.tanh());
                    let row = g.call("select", args![value, 0, -1])?;
                    g.call("mul_", args![row, total])?;
                    rows[rows.len() - 1].iter().for_each(|&at| memory[at] *= sum);
                }
            }
        }
        g.set_outputs(&live.iter().map(|&(value, _)| value).collect::<Vec<_>>())?;
        println!("seed {seed}, on {:?}:\n{g}", given[0].0);
        let parsed = Graph::parse(&g.to_string())?;
        assert_eq!(parsed.to_string(), g.to_string());
        for ((_, got), (_, places)) in run(&parsed.compile()?, &given)?.iter().zip(live.iter().chain(&live[..1])) {
            assert_close(got, &places.read(&memory), 1e-9);
        }
        let loss = g.call("sum", args![rng.choice(&live).unwrap().0])?;
        check_gradients(&mut g, loss, &given)?;
    }
    Ok(())
}

fn nonsense(rng: &mut Rng, values: &[Value]) -> Arg {
    let integer = |rng: &mut Rng| match rng.u8(..24) {
        0 => rng.choice([i64::MAX, i64::MIN, 1 << 40, 100]).unwrap(),
        _ => rng.i64(-2..4),
    };
    let tensor = |rng: &mut Rng| *rng.choice(values).unwrap();
    match rng.u8(..16) {
        0..5 => tensor(rng).into(),
        5..9 => integer(rng).into(),
        9..11 => (0..rng.usize(..4)).map(|_| integer(rng)).collect::<Vec<_>>().into(),
        11 => (0..rng.usize(..3)).map(|_| tensor(rng)).collect::<Vec<_>>().into(),
        12 => rng.choice([0.5, -1.0, f64::NAN, f64::INFINITY]).unwrap().into(),
        13 => rng.bool().into(),
        14 => rng.choice([DType::Bool, DType::I32, DType::F16]).unwrap().into(),
        _ => Arg::NONE,
    }
}

/// Set `FIRESTEEL_SEEDS` for a longer run.
#[test]
fn any_operator_on_any_arguments_is_refused_or_runs() -> Result {
    let tries = std::env::var("FIRESTEEL_SEEDS").map_or(60, |seeds| seeds.parse().unwrap());
    let (mut operators, mut faults, mut accepted) = (Vec::from_iter(firesteel_ops::lowered_operators()), Vec::new(), 0);
    operators.sort_unstable();
    let shapes: [&[usize]; 8] = [&[], &[3], &[2], &[2, 3], &[3, 3], &[0, 3], &[2, 1, 3], &[1, 2, 3, 3]];
    let (floats, integers, flags) = ([0.5f32; 18], [1i64; 18], [true; 18]);
    for (seed, operator) in operators.into_iter().enumerate() {
        let (rng, mut runs) = (&mut Rng::with_seed(seed as u64), 0);
        for _ in 0..tries {
            let (mut g, mut inputs) = (Graph::new(), Vec::new());
            for _ in 0..3 {
                let (sizes, dtype) = (
                    rng.choice(shapes).unwrap(),
                    rng.choice([DType::F32, DType::F32, DType::I64, DType::Bool]).unwrap(),
                );
                g.input(dtype, &sizes.iter().map(|&size| size.into()).collect::<Vec<_>>())?;
                let count = sizes.iter().product();
                inputs.push(match dtype {
                    DType::F32 => Input::new(&floats[..count], sizes),
                    DType::I64 => Input::new(&integers[..count], sizes),
                    _ => Input::new(&flags[..count], sizes),
                });
            }
            let values = g.inputs();
            let mut args: Vec<Arg> = (0..rng.usize(1..7)).map(|_| nonsense(rng, &values)).collect();
            args.splice(..0, (rng.u8(..8) > 0).then(|| values[0].into()));
            let outcome = g.call_all(operator.name(), &args).and_then(|results| {
                let is_small = |value| g.sizes(value).unwrap().iter().all(|size| size.as_constant() < Some(50));
                (accepted, runs) = (accepted + 1, runs + 1);
                if runs <= tries / 60 && results.iter().all(|&result| is_small(result)) {
                    g.set_outputs(&results)?;
                    g.compile()?.run(inputs)?;
                }
                Ok(())
            });
            if let Err(Error::Internal(message)) = outcome {
                faults.push(format!("{operator}: {message}: {args:?}"));
                break;
            }
        }
    }
    assert!(faults.is_empty() && accepted > 1000, "{accepted} calls were accepted\n{}", faults.join("\n"));
    Ok(())
}

#[test]
fn damaged_text_is_refused_or_runs() {
    const TEXT: &str = "symbol s0 : int
        t0 : f64 [ s0 , 4 ] grad = argument
        t1 : f64 [ 4 , s0 ] grad = view aten.t.default t0
        t2 : f64 [ 4 , 4 ] grad = aten.mm.default t1 , t0
        t3 : f64 [ 2 , 4 ] grad = view aten.slice.Tensor t2 , 0 , 1 , 3 , 1
        t4 : f64 [ 4 ] grad = view aten.select.int t0 , 0 , 1
        t5 : f64 [ 2 , 4 ] grad = aten.mul.Tensor t3 , t4
        write t3 , t5 !reads ( t3 , t4 )
        t6 : f64 [ ] grad = aten.sum.default t2
        t7 : f64 [ s0 , 4 ] grad = firesteel.gradients t6 , [ 0 ]
        write t0 , t7
        return t6 , t3";
    let extremes =
        ["-1", "9223372036854775807", "s0 * s0", "div(s0, 0)", "py.floordiv(1, s0 - 3)", "None", "i64", "0.5", ""];
    let (rng, mut runs) = (&mut Rng::with_seed(0), 0);
    for _ in 0..1500 {
        let mut words: Vec<&str> = TEXT.split(' ').filter(|word| !word.is_empty()).collect();
        let (at, kind) = (rng.usize(..words.len()), |word: &str| word.chars().next().filter(|c| !c.is_ascii_digit()));
        let alike: Vec<_> = words.iter().copied().filter(|word| kind(word) == kind(words[at])).collect();
        let choices = if rng.bool() { &alike[..] } else { &extremes };
        words[at] = rng.choice(choices).unwrap();
        let text = words.join(" ");
        if text.split_whitespace().eq(TEXT.split_whitespace()) && runs > 0 {
            continue;
        }
        let outcome = Graph::parse(&text).and_then(|graph| run(&graph.compile()?, &[random(&[3, 4], rng)]));
        assert!(!matches!(outcome, Err(Error::Internal(_))), "{outcome:?}\n{text}");
        runs += usize::from(outcome.is_ok());
    }
    assert!(runs > 10, "only {runs} damaged texts ran");
}
