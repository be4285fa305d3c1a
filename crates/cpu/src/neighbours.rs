//! Finds the loads whose neighbour in memory is loaded too, as the parts of a complex number are.

use cranelift_entity::SecondaryMap;
use firesteel_ir::DType;
use firesteel_ir::kernel::{Kernel, Op, Reg};
use rustc_hash::FxHashSet;

/// For each load that has a partner, whether it is the second of the two in memory.
pub(crate) fn paired_loads(kernel: &Kernel) -> SecondaryMap<Reg, Option<bool>> {
    let loads = || {
        kernel.insts.iter().filter_map(|(reg, inst)| match &inst.op {
            Op::Load { address, mask } if inst.dtype != DType::Bool => Some((reg, address, *mask)),
            _ => None,
        })
    };
    let all: FxHashSet<_> = loads().map(|(_, address, mask)| (address.clone(), mask)).collect();
    let mut sides = SecondaryMap::new();
    for (reg, address, mask) in loads() {
        let has_neighbour = |step: i64| address.shifted(step).is_some_and(|other| all.contains(&(other, mask)));
        sides[reg] = [false, true].into_iter().find(|&is_second| has_neighbour(if is_second { -1 } else { 1 }));
    }
    sides
}
