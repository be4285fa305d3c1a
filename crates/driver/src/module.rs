//! What a compile gives. It is plain data, which holds no machine code and nothing of a host but its constants.

use firesteel_autograd::{Backward, CallPlan, Footprint};
use firesteel_ir::HostObject;
use firesteel_ir::program::Program;

use crate::specialize::{Extra, Sharing};
use crate::{Guards, PureGraph};

/// A call's arguments, as the guards and the code count them, are the extras, the constants, and those of the caller.
pub struct Module {
    /// How the caller's arguments must share memory, if the compile has relied on that.
    pub sharing: Option<Sharing>,
    pub extras: Vec<Extra>,
    pub constants: Vec<HostObject>,
    pub guards: Guards,
    pub code: Code,
    /// Kept under a budget in bytes, to make [other code](crate::Budgeted) of for other sizes.
    pub pure: Option<PureGraph>,
}

pub struct Code {
    /// Takes the tensors among the arguments.
    pub forward: Program,
    /// What happens after the forward.
    pub plan: CallPlan,
    /// One for each autograd node. [`Driver::backward`](crate::Driver::backward) compiles it for the tangents that arrive.
    pub backwards: Vec<Backward>,
    pub footprint: Footprint,
}
