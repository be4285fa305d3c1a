//! From the name that a user gives to the overload that it means.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use firesteel_ir::{Arg, OpId, SourceLoc, aten};

use crate::error::{Error, Result};
use crate::layers::LAYERS;

/// The library calls that the host makes itself.
pub const PRODUCTS: [OpId; 4] = [aten::mm, aten::bmm, aten::addmm, aten::baddbmm];

/// The overloads of each operator that can run here, by its name with its namespace.
static OVERLOADS: LazyLock<BTreeMap<&str, Vec<&str>>> = LazyLock::new(|| {
    let mut overloads: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let names =
        firesteel_ops::lowered_operators().chain(PRODUCTS).chain(LAYERS).filter_map(|op| op.name().rsplit_once('.'));
    names.for_each(|(operator, overload)| overloads.entry(operator).or_default().push(overload));
    overloads.values_mut().for_each(|names| names.sort_unstable());
    overloads.values_mut().for_each(Vec::dedup);
    overloads
});

pub fn is_known(op: OpId) -> bool {
    op.name()
        .rsplit_once('.')
        .is_some_and(|(name, overload)| OVERLOADS.get(name).is_some_and(|all| all.contains(&overload)))
}

/// Whether it addresses the storage of its first operand, and not that operand's elements.
pub fn reads_storage(op: OpId) -> bool {
    matches!(op, aten::as_strided | aten::as_strided_copy | aten::as_strided_scatter)
}

/// The overload that computes the result, and whether that is then written to the first argument.
pub fn resolve<T>(name: &str, args: &[Arg<T>], loc: &SourceLoc) -> Result<(OpId, bool)> {
    let short = name.strip_prefix("aten.").unwrap_or(name);
    let (operator, overload) = short.split_once('.').map_or((short, None), |(name, overload)| (name, Some(overload)));
    let twin = operator.strip_suffix('_').filter(|twin| !twin.ends_with('_'));
    // ATen's `softmax` is a thin wrapper of `_softmax`.
    let spellings = ["aten.", "aten._"].map(|prefix| format!("{prefix}{}", twin.unwrap_or(operator)));
    let Some((operator, known)) = spellings.iter().find_map(|name| OVERLOADS.get_key_value(&**name)) else {
        return Err(Error::needs_pytorch(format!("aten.{short}"), loc));
    };
    // Overloads that differ in their number of arguments must not be mixed up, as a rule ignores what it does not expect.
    let others = known.iter().filter(|&&other| !matches!(other, "default" | "dtype" | "Scalar" | "Tensor")).count();
    let chosen = match (overload, &known[..]) {
        (Some(overload), _) | (None, &[overload]) => overload,
        _ if known.contains(&"default") && (args.len() == 1 || others == 0) => "default",
        _ if known.contains(&"Tensor") && known.contains(&"Scalar") && matches!(args, [_, Arg::Scalar(_), ..]) => {
            "Scalar"
        }
        _ if known.contains(&"Tensor") => "Tensor",
        _ => return Err(Error::invalid(format!("name an overload of {operator}: {}", known.join(", ")), loc)),
    };
    Ok((OpId::named(&format!("{operator}.{chosen}")), twin.is_some()))
}
