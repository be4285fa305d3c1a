//! `c10::IValue`, and a `std::vector` of them. Both own memory of C++'s allocator, so either side may free it.

use std::mem::{ManuallyDrop, size_of};
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use firesteel_ir::{DType, Element};

use super::{DISPATCHER, dispatcher};
use crate::symbols::Incompatible;
use crate::{Tensor, TensorRef};

/// The counts in a `c10::intrusive_ptr_target` with one owner: a strong reference, and the weak one that all share.
const ONE_OWNER: u64 = 1 | 1 << 32;

#[repr(C)]
pub struct Value {
    /// A number, or the address of an object that counts its references.
    payload: u64,
    tag: u32,
}

#[repr(C)]
pub struct Stack {
    first: *mut Value,
    end: *mut Value,
    limit: *mut Value,
}

/// `c10::detail::ListImpl`.
#[repr(C)]
struct List {
    virtual_table: usize,
    references: u64,
    items: Stack,
    /// A `std::shared_ptr<c10::Type>`.
    element_type: [usize; 2],
}

/// The type of the items of a list: that of a sample, which keeps it alive.
pub(super) struct ElementType(pub(super) Value);

/// Values that torch itself has boxed.
pub struct Samples<'t> {
    pub none: Value,
    /// Of [`Self::INT`], [`Self::FLOAT`] and `true`.
    pub numbers: [Value; 3],
    pub device: Value,
    pub tensor: (Value, TensorRef<'t>),
    /// Of two items that are [`Self::INT`].
    pub list: Value,
    /// Of any other kinds whose payload counts its references, such as strings.
    pub objects: Vec<Value>,
}

impl Samples<'_> {
    pub const INT: i64 = -0x0123_4567_89AB;
    pub const FLOAT: f64 = 0.1;
}

/// The numbers of `IValue::Tag`, which move from version to version.
pub(super) struct Tags {
    none: u32,
    int: u32,
    float: u32,
    bool: u32,
    device: u32,
    tensor: u32,
    list: u32,
    objects: Vec<u32>,
}

impl Tags {
    pub fn learn(samples: &Samples<'_>) -> Result<Self, Incompatible> {
        let Samples { none, numbers: [int, float, bool], device, tensor: (tensor, real), list, objects } = samples;
        let holds_payloads = int.payload == Samples::INT as u64
            && float.payload == Samples::FLOAT.to_bits()
            && bool.payload == 1
            && tensor.payload == real.implementation().addr() as u64;
        let holds_items = || {
            // SAFETY: a payload is where we expect it, and this one is a list, whose items are read only if it has two.
            let list = unsafe { &*list.object().cast::<List>() };
            list.references == ONE_OWNER
                && list.items.end == list.items.first.wrapping_add(2)
                && list.items.values().iter().all(|item| (item.payload, item.tag) == (int.payload, int.tag))
        };
        if !(holds_payloads && holds_items()) {
            return Err(Incompatible("its boxed values have an unknown layout".into()));
        }
        let [none, int, float, bool, device, tensor, list] =
            [none, int, float, bool, device, tensor, list].map(|sample| sample.tag);
        let objects = objects.iter().map(|sample| sample.tag).collect();
        Ok(Self { none, int, float, bool, device, tensor, list, objects })
    }

    fn is_plain(&self, tag: u32) -> bool {
        [self.none, self.int, self.float, self.bool, self.device].contains(&tag)
    }
}

impl Value {
    pub(crate) fn none() -> Self {
        Self { payload: 0, tag: dispatcher().tags.none }
    }

    /// `element` is a `Bool`, an `I64` or an `F64`.
    pub(crate) fn number(element: Element) -> Self {
        let tags = &dispatcher().tags;
        match element.dtype {
            DType::Bool => Self { payload: element.is_true().into(), tag: tags.bool },
            DType::F64 => Self { payload: element.to_f64().to_bits(), tag: tags.float },
            _ => Self { payload: element.to_i64() as u64, tag: tags.int },
        }
    }

    pub(crate) fn tensor(tensor: TensorRef<'_>) -> Self {
        let (dispatcher, owner) = (dispatcher(), ManuallyDrop::new(tensor.to_owned()));
        // SAFETY: the handle's reference moves into the value, so its memory is freed without its destructor.
        unsafe { (dispatcher.functions.delete)(owner.handle().cast()) };
        Self { payload: tensor.implementation().expose_provenance() as u64, tag: dispatcher.tags.tensor }
    }

    pub(super) fn list(mut items: Stack, ElementType(sample): &ElementType) -> Self {
        let functions = &dispatcher().functions;
        // SAFETY: this is `make_intrusive`, which leaves `items` empty. A shared pointer without a control block owns
        // nothing, and the type outlives the call that the list is for.
        let list = unsafe {
            let mut element_type = [(*sample.object().cast::<List>()).element_type[0], 0];
            let list = (functions.new)(size_of::<List>());
            (functions.construct_list)(list, &mut items, &mut element_type);
            (*list.cast::<List>()).references = ONE_OWNER;
            list
        };
        Self { payload: list.expose_provenance() as u64, tag: sample.tag }
    }

    /// `None` for a kind of which we have had no sample.
    pub(super) fn try_clone(&self) -> Option<Self> {
        let tags = &dispatcher().tags;
        if let Some(tensor) = self.as_tensor() {
            return Some(Self::tensor(tensor));
        }
        if self.tag == tags.list || tags.objects.contains(&self.tag) {
            // SAFETY: the object is alive, and its counts follow its virtual table.
            unsafe { AtomicU64::from_ptr(self.object().cast::<u64>().add(1)) }.fetch_add(1, Ordering::Relaxed);
        } else if !tags.is_plain(self.tag) {
            return None;
        }
        Some(Self { ..*self })
    }

    pub(super) fn is_tensor(&self) -> bool {
        self.tag == dispatcher().tags.tensor
    }

    /// `None` is an undefined tensor.
    pub(super) fn to_tensor(&self) -> Option<Tensor> {
        match self.as_tensor() {
            Some(tensor) => Some(tensor.to_owned()),
            None => (self.tag == dispatcher().tags.none).then(Tensor::undefined),
        }
    }

    pub(super) fn to_number(&self) -> Option<Element> {
        let tags = &dispatcher().tags;
        match self.tag {
            tag if tag == tags.int => Some(Element::int(DType::I64, self.payload as i64)),
            tag if tag == tags.float => Some(Element::float(DType::F64, f64::from_bits(self.payload))),
            tag if tag == tags.bool => Some(Element::bool(self.payload as u8 != 0)),
            _ => None,
        }
    }

    /// `None` unless it is a list.
    pub(super) fn items(&self) -> Option<&[Self]> {
        // SAFETY: the tag says that the object is a list, which this value keeps alive.
        (self.tag == dispatcher().tags.list).then(|| unsafe { (*self.object().cast::<List>()).items.values() })
    }

    fn as_tensor(&self) -> Option<TensorRef<'_>> {
        // SAFETY: the payload of a tensor is an `at::Tensor`.
        self.is_tensor().then(|| unsafe { TensorRef::from_handle((&raw const self.payload).cast_mut().cast()) })
    }

    fn object(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.payload as usize)
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        // The samples of a torch that we turned down are leaked.
        let Some(dispatcher) = DISPATCHER.get().filter(|it| !it.tags.is_plain(self.tag)) else { return };
        // SAFETY: libtorch destroys only values on the heap, so this one moves there.
        unsafe {
            let moved = (dispatcher.functions.new)(size_of::<Self>()).cast::<Self>();
            moved.copy_from_nonoverlapping(self, 1);
            (dispatcher.functions.delete_value)(moved);
        }
    }
}

impl ElementType {
    pub fn of(list: &Value) -> Option<Self> {
        list.try_clone().map(Self)
    }
}

impl Stack {
    pub(super) fn with_capacity(capacity: usize) -> Self {
        // SAFETY: it only allocates.
        let first = unsafe { (dispatcher().functions.new)(capacity * size_of::<Value>()) }.cast::<Value>();
        Self { first, end: first, limit: first.wrapping_add(capacity) }
    }

    pub(super) fn push(&mut self, value: Value) {
        assert!(self.end < self.limit, "the stack is full");
        // SAFETY: there is room.
        unsafe { self.end.write(value) };
        self.end = self.end.wrapping_add(1);
    }

    pub(super) fn values(&self) -> &[Value] {
        if self.first == self.end {
            return &[];
        }
        // SAFETY: a vector's values lie between these two.
        unsafe { std::slice::from_raw_parts(self.first, self.end.offset_from_unsigned(self.first)) }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        if self.first.is_null() {
            return;
        }
        // SAFETY: the vector owns its values and its memory.
        unsafe {
            ptr::slice_from_raw_parts_mut(self.first, self.values().len()).drop_in_place();
            (dispatcher().functions.delete)(self.first.cast());
        }
    }
}
