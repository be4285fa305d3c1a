//! The register allocator: where each value is, and which to evict.
//!
//! Registers are a cache over the stack frame and the constant pool. A global value is written to its home when it
//! is defined, so nothing needs saving where blocks meet; within a block, the value whose next use is furthest
//! gives way. An innermost loop *pins* its variables, and as many invariants as fit, for as long as it runs.

use super::assembler::{Arg, Assembler, RAX, RCX, RDX, RSP};
use super::frame::Frame;
use super::liveness::NEVER;
use crate::x86::lir::{Class, Source, V, Value};
use crate::x86::target::Target;

#[derive(Clone, Copy)]
struct State {
    class: Class,
    global: bool,
    register: Option<u8>,
    /// Where it is in memory. A local value gets a home only when it is evicted.
    home: Option<Arg>,
    next_use: u32,
}

/// The registers of one class, as bit sets.
#[derive(Default)]
struct Bank {
    all: u32,
    taken: u32,
    pinned: u32,
    /// In use by the instruction at hand.
    locked: u32,
    holders: [Option<V>; 32],
}

fn members(mut set: u32) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let first = (set != 0).then_some(set.trailing_zeros() as u8);
        set &= set.wrapping_sub(1);
        first
    })
}

pub(super) struct Registers {
    pub asm: Assembler,
    pub frame: Frame,
    states: Vec<State>,
    banks: [Bank; 3],
}

impl Registers {
    pub fn new(asm: Assembler, values: &[Value], global: &[bool]) -> Self {
        let state = |(value, &global): (&Value, &bool)| {
            let home = match value.source {
                Source::Constant(offset) => Some(Arg::Pool(offset)),
                Source::Argument(index) => Some(Frame::argument(index)),
                Source::Computed | Source::Variable => None,
            };
            State { class: value.class, global, register: None, home, next_use: NEVER }
        };
        let banks = [Class::General, Class::Vector, Class::Mask]
            .map(|class| Bank { all: allocatable(asm.target, class), ..Bank::default() });
        Self { frame: Frame::new(asm.target), asm, states: values.iter().zip(global).map(state).collect(), banks }
    }

    pub fn count(&self, class: Class) -> usize {
        self.banks[class as usize].all.count_ones() as usize
    }

    pub fn class(&self, v: V) -> Class {
        self.states[v.index()].class
    }

    fn bank(&mut self, v: V) -> &mut Bank {
        &mut self.banks[self.states[v.index()].class as usize]
    }

    pub fn is_in_register(&self, v: V) -> bool {
        self.states[v.index()].register.is_some()
    }

    /// For a global value, whether it has been defined yet.
    pub fn has_home(&self, v: V) -> bool {
        self.states[v.index()].home.is_some()
    }

    fn is_pinned(&self, v: V) -> bool {
        let state = &self.states[v.index()];
        state.register.is_some_and(|register| self.banks[state.class as usize].pinned >> register & 1 == 1)
    }

    /// Whether the instruction at hand may overwrite the register that holds `v`.
    pub fn is_expendable(&self, v: V) -> bool {
        self.is_in_register(v) && self.states[v.index()].next_use == NEVER && !self.is_pinned(v)
    }

    /// Notes that the instruction at hand uses `v`, which keeps it from being evicted meanwhile.
    pub fn begin_use(&mut self, v: V, next_use: u32) {
        self.states[v.index()].next_use = next_use;
        if let Some(register) = self.states[v.index()].register {
            self.bank(v).locked |= 1 << register;
        }
    }

    /// Frees the register of `v` if no use of it follows.
    pub fn release_register(&mut self, v: V) {
        if self.is_expendable(v) {
            self.vacate(v);
        }
    }

    /// Frees what `v` holds if no use of it follows.
    pub fn end_use(&mut self, v: V) {
        let state = self.states[v.index()];
        if state.next_use == NEVER && !self.is_pinned(v) {
            self.vacate(v);
            if !state.global
                && let Some(home) = self.states[v.index()].home.take()
            {
                self.frame.release(state.class, home);
            }
        }
    }

    pub fn unlock(&mut self) {
        self.banks.iter_mut().for_each(|bank| bank.locked = 0);
    }

    /// Where `v` is now: in a register if it is in one.
    pub fn anywhere(&self, v: V) -> Arg {
        let state = &self.states[v.index()];
        state.register.map(Arg::Reg).or(state.home).expect("a value is defined before it is used")
    }

    pub fn in_register(&mut self, v: V) -> u8 {
        self.states[v.index()].register.unwrap_or_else(|| {
            let register = self.copy_of(v);
            self.occupy(v, register);
            register
        })
    }

    /// A register with the value of `v`, which the instruction at hand may overwrite.
    pub fn writable(&mut self, v: V) -> u8 {
        if self.is_expendable(v) { self.in_register(v) } else { self.copy_of(v) }
    }

    pub fn copy_of(&mut self, v: V) -> u8 {
        let register = self.temporary(self.class(v));
        self.asm.load(self.class(v), register, self.anywhere(v));
        register
    }

    /// A register that holds nothing, and is the instruction's to use.
    pub fn temporary(&mut self, class: Class) -> u8 {
        let bank = &self.banks[class as usize];
        let open = bank.all & !bank.locked & !bank.pinned;
        let register = members(open & !bank.taken).next().unwrap_or_else(|| {
            let holders = members(open)
                .filter_map(|register| Some((register, self.banks[class as usize].holders[register as usize]?)));
            // Evicting a value that is already in memory saves a store.
            let appeal = |&(_, v): &(u8, V)| (self.states[v.index()].home.is_some(), self.states[v.index()].next_use);
            let (register, v) = holders.max_by_key(appeal).expect("pins leave enough registers for any instruction");
            if self.states[v.index()].home.is_none() {
                self.write_home(v, register);
            }
            self.vacate(v);
            register
        });
        self.banks[class as usize].locked |= 1 << register;
        register
    }

    /// The register for an instruction's result: a variable's own, or else a free one.
    pub fn for_result(&mut self, v: V) -> u8 {
        self.states[v.index()].register.unwrap_or_else(|| self.temporary(self.class(v)))
    }

    /// Notes that the instruction just emitted left `v` in `register`.
    pub fn define(&mut self, v: V, register: u8, next_use: u32) {
        self.occupy(v, register);
        self.states[v.index()].next_use = next_use;
        if self.states[v.index()].global && !self.is_pinned(v) {
            self.write_home(v, register);
        }
        self.end_use(v);
    }

    fn write_home(&mut self, v: V, register: u8) {
        let state = &mut self.states[v.index()];
        let home = *state.home.get_or_insert_with(|| self.frame.reserve(state.class, !state.global));
        self.asm.store(state.class, home, register);
    }

    fn occupy(&mut self, v: V, register: u8) {
        self.states[v.index()].register = Some(register);
        let bank = self.bank(v);
        bank.taken |= 1 << register;
        bank.holders[register as usize] = Some(v);
    }

    fn vacate(&mut self, v: V) {
        if let Some(register) = self.states[v.index()].register.take() {
            let bank = self.bank(v);
            bank.taken &= !(1 << register);
            bank.holders[register as usize] = None;
        }
    }

    /// Forgets all but the pinned registers, as control may arrive here from elsewhere.
    pub fn start_block(&mut self) {
        for class in 0..self.banks.len() {
            for register in members(self.banks[class].taken & !self.banks[class].pinned) {
                self.vacate(self.banks[class].holders[register as usize].expect("a taken register has a holder"));
            }
        }
    }

    pub fn pin(&mut self, v: V) {
        let register = self.in_register(v);
        self.bank(v).pinned |= 1 << register;
    }

    pub fn unpin(&mut self, v: V, changed: bool) {
        let register = self.in_register(v);
        self.bank(v).pinned &= !(1 << register);
        self.states[v.index()].next_use = NEVER;
        if changed {
            self.write_home(v, register);
        }
    }
}

fn allocatable(target: Target, class: Class) -> u32 {
    match class {
        // Sequences use the first three freely.
        Class::General => 0xffff & !(1 << RAX | 1 << RCX | 1 << RDX | 1 << RSP),
        Class::Vector => u32::MAX >> (32 - target.vector_registers()),
        // `k0` cannot be a predicate.
        Class::Mask => 0xfe,
    }
}
