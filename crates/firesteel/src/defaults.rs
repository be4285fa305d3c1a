//! The defaults of ATen's schemas that the operators' rules do not assume, because PyTorch always passes them.

use firesteel_ir::{Arg, OpId, aten};

/// Gives each such argument its default, if it is `None` or left out.
pub fn fill_defaults<T>(op: OpId, args: &mut Vec<Arg<T>>) {
    let int = |number: i64| Arg::Scalar(number.into());
    let float = |number: f64| Arg::Scalar(number.into());
    let (first, defaults): (usize, Vec<Arg<T>>) = match op {
        aten::celu => (1, vec![float(1.0)]),
        aten::diag_embed => (1, vec![int(0), int(-2), int(-1)]),
        aten::elu => (1, vec![int(1), int(1), int(1)]),
        aten::hardshrink | aten::softshrink => (1, vec![float(0.5)]),
        aten::hardtanh => (1, vec![int(-1), int(1)]),
        aten::huber_loss | aten::smooth_l1_loss => (2, vec![int(1), float(1.0)]),
        aten::rot90 => (1, vec![int(1), Arg::List(vec![int(0), int(1)])]),
        aten::softplus => (1, vec![int(1), int(20)]),
        _ => return,
    };
    args.resize_with(args.len().max(first + defaults.len()), || Arg::None);
    for (arg, default) in args[first..].iter_mut().zip(defaults) {
        if matches!(arg, Arg::None) {
            *arg = default;
        }
    }
}
