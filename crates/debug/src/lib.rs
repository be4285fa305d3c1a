//! Says what was compiled and how it ran, and finds out why it differs from eager. Nothing here knows Python.
//!
//! - [`report`] turns the programs of a compile and their timed runs into a report, a summary and a page.
//! - [`compare`] tells a fault from rounding, [`shrink`] cuts a failing case down, and [`verify`] names the stage.
//! - [`draw`] makes pictures of any graph.

pub mod compare;
pub mod draw;
mod format;
mod layout;
pub mod report;
pub mod shrink;
pub mod verify;
