//! Finds stores that fill the even and the odd elements of one run of memory, and so together move whole
//! vectors. Such are the parts of complex numbers, and a stack of two tensors.

use firesteel_ir::DType;
use firesteel_ir::kernel::{Action, Address, Axis, Int, Kernel, Reg, Write};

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
