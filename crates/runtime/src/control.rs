//! Control flow, loaded: each region is an executable of its own.

use std::sync::Arc;

use firesteel_ir::program::{Program, View};
use firesteel_ir::{CompileError, Control, Flow, Loop, Region};
use rustc_hash::FxHashMap;

use crate::Executable;

/// A [`Flow`], loaded.
pub(crate) enum Transfer<O> {
    Invoke(Arc<Executable<O>>),
    If { then: Arc<Executable<O>>, otherwise: Arc<Executable<O>> },
    Loop(Arc<Executable<O>>, Loop),
}

/// The regions of one program that are loaded so far.
pub(crate) struct Bodies<O>(FxHashMap<Region, Arc<Executable<O>>>);

impl<O> Bodies<O> {
    pub fn new() -> Self {
        Self(FxHashMap::default())
    }

    pub fn transfer<E: From<CompileError>>(
        &mut self,
        control: Control<View>,
        mut load: impl FnMut(Program) -> Result<Executable<O>, E>,
    ) -> Result<Transfer<O>, E> {
        let mut body = |region: Region| -> Result<_, E> {
            if !self.0.contains_key(&region) {
                let program: &Program = region.get().map_err(CompileError::from)?;
                self.0.insert(region.clone(), Arc::new(load(program.clone())?));
            }
            Ok(self.0[&region].clone())
        };
        Ok(match control.flow {
            Flow::Invoke(region) => Transfer::Invoke(body(region)?),
            Flow::If { then, otherwise, .. } => Transfer::If { then: body(then)?, otherwise: body(otherwise)? },
            Flow::Loop(region, looping) => Transfer::Loop(body(region)?, looping),
        })
    }
}
