//! Finds loads and stores that take the even and the odd elements of one run of memory, and so together move whole
//! vectors. Such are the parts of complex numbers, and a stack of two tensors.

use cranelift_entity::SecondaryMap;
use firesteel_ir::DType;
use firesteel_ir::kernel::{Action, Address, Axis, Int, Kernel, Op, Reg, Write};
use rustc_hash::FxHashSet;

use super::Step;

pub(crate) struct StorePair {
    /// The two effects, in the order of the walk. Both are done at the later one.
    pub earlier: usize,
    pub later: usize,
    /// That of the even elements.
    pub address: Address,
    /// The even elements and the odd ones.
    pub values: [Reg; 2],
}

pub(super) fn find(kernel: &Kernel, steps: &[Step], vectors: Axis) -> Vec<StorePair> {
    let mut single: Vec<(usize, &Address, Reg)> = Vec::new();
    let mut pairs = Vec::new();
    for step in steps {
        let &Step::Effect(later) = step else { continue };
        let Action::Store { ref address, value, write: Write::Assign } = kernel.effects[later].action else { continue };
        let dtype = kernel.buffers[address.buffer];
        if address.stride(vectors) != Int::Const(2) || address.indirect.is_some() || dtype == DType::Bool {
            continue;
        }
        let Some(at) = single.iter().position(|(_, other, _)| precedes(other, address) || precedes(address, other))
        else {
            single.push((later, address, value));
            continue;
        };
        let (earlier, other, other_value) = single.remove(at);
        let (address, values) =
            if precedes(other, address) { (other, [other_value, value]) } else { (address, [value, other_value]) };
        pairs.push(StorePair { earlier, later, address: address.clone(), values });
    }
    pairs
}

fn precedes(even: &Address, odd: &Address) -> bool {
    even.shifted(1).as_ref() == Some(odd)
}

/// For each load that has a partner, whether it is the second of the two in memory.
pub(super) fn paired_loads(kernel: &Kernel) -> SecondaryMap<Reg, Option<bool>> {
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
