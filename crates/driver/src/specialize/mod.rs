//! The specializer: decides for which calls a function is recorded, and how.
//!
//! A front end keeps the modules that it has, and tries their guards. When none holds, a [`Ladder`] names the
//! recordings to try, from the most general to the most special: with symbols for sizes, for fixed sizes, and for
//! exactly how the arguments [share memory](Sharing). If none serves, the front end cuts the function or runs it as it is.

mod ladder;
mod sharing;

pub use ladder::{Climb, How, Ladder, Policy, Value};
pub use sharing::{Extra, Observed, Sharing, Signs};
