//! Torch tensors, read without calling Python.
//!
//! The C interface gives the data. The rest is read from the `TensorImpl` itself, as each call asks for it, and
//! [`Internals::check`] compares every such reading with the embedder's own answer when libtorch is loaded.

use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use firesteel_ir::{DType, Device};
use firesteel_runtime::Layout;

use crate::symbols::{Handle, Incompatible, Status, libtorch};

/// Byte offsets in `TensorImpl`, `StorageImpl` and `VersionCounter`, each of which begins with a vtable.
const REFERENCES: usize = 8;
const STORAGE: usize = 16;
const VERSION_COUNTER: usize = 40;
const STORAGE_DATA: usize = 16;
const STORAGE_BYTES: usize = 48;
const STORAGE_IS_RESIZABLE: usize = 57;
const VERSION: usize = 16;
/// The least size of a `TensorImpl`. The dispatch keys are its last word, here or a little later.
const LEAST_IMPL_BYTES: usize = 176;

/// The places for the [`Geometry`] in the versions that we know.
const GEOMETRY: [usize; 3] = [56, 64, 72];
/// Up to this rank, sizes and strides lie in the `TensorImpl` itself.
const INLINE_RANK: usize = 5;

/// The part of a `TensorImpl` from its `SizesAndStrides` to its device. Only an ordinary tensor's is to be believed.
#[repr(C)]
struct Geometry {
    rank: usize,
    /// Room for the sizes and then for the strides, or else the address of an array with both.
    numbers: [i64; 2 * INLINE_RANK],
    offset: i64,
    elements: i64,
    dtype: u16,
    device_type: i8,
    device_index: i8,
}

/// `c10::DeviceType`.
pub(crate) const CPU: i32 = 0;
pub(crate) const CUDA: i32 = 1;

/// The numbers that `c10::ScalarType` gives the types of [`DType::NATIVE`].
const NATIVE_CODES: [u8; 10] = [11, 0, 1, 2, 3, 4, 5, 15, 6, 7];

/// The number of a dtype in `c10::ScalarType`.
pub fn dtype_code(dtype: DType) -> u8 {
    match dtype {
        DType::Foreign { code, .. } => code,
        native => DType::NATIVE.iter().position(|&other| other == native).map_or(u8::MAX, |at| NATIVE_CODES[at]),
    }
}

pub fn native_dtype(code: u8) -> Option<DType> {
    NATIVE_CODES.iter().position(|&native| native == code).map(|at| DType::NATIVE[at])
}

/// An object of the [`Embedder`](crate::Embedder) `E`, which may be a tensor.
///
/// # Safety
/// A handle is valid for as long as the object is borrowed.
pub unsafe trait Object<E> {
    fn handle(&self) -> Option<Handle>;
}

// SAFETY: the object outlives a reference to it.
unsafe impl<E, O: Object<E>> Object<E> for &O {
    fn handle(&self) -> Option<Handle> {
        O::handle(self)
    }
}

/// A borrowed tensor. Python code that changes its sizes must not run while one of their slices is in use.
#[derive(Clone, Copy)]
pub struct TensorRef<'t> {
    handle: Handle,
    owner: PhantomData<&'t ()>,
}

/// A strong reference to a tensor, perhaps an undefined one. It may be used and dropped without the GIL.
pub struct Tensor(Handle);

// SAFETY: it owns its handle, and the count of references is atomic.
unsafe impl Send for Tensor {}

/// # Safety
/// `object` points to a live C++ object with a `T` at `offset`.
unsafe fn field<T: Copy>(object: *mut u8, offset: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { object.add(offset).cast::<T>().read() }
}

impl<'t> TensorRef<'t> {
    /// `None` unless `object` is a `torch.Tensor` or of a subclass.
    pub fn of<E>(object: &'t impl Object<E>) -> Option<Self> {
        object.handle().map(|handle| Self { handle, owner: PhantomData })
    }

    /// # Safety
    /// The handle is valid for `'t`.
    pub(crate) unsafe fn from_handle(handle: Handle) -> Self {
        Self { handle, owner: PhantomData }
    }

    pub(crate) fn is_defined(self) -> bool {
        // All undefined tensors are one static object.
        static UNDEFINED: OnceLock<usize> = OnceLock::new();
        self.implementation().addr() != *UNDEFINED.get_or_init(|| Tensor::undefined().borrow().implementation().addr())
    }

    /// Whether it is an array in CPU or CUDA memory: not sparse, nested, quantized, fake, batched or otherwise wrapped.
    #[inline]
    pub fn is_ordinary(self) -> bool {
        let (own, keys) = (self.keys(), &libtorch().keys);
        own & keys.dense != 0 && own & !keys.ordinary == 0
    }

    /// Empty unless the tensor [is ordinary](Self::is_ordinary), as are the strides.
    #[inline]
    pub fn sizes(self) -> &'t [i64] {
        self.geometry().map_or(&[], |geometry| geometry.sizes_and_strides().0)
    }

    #[inline]
    pub fn strides(self) -> &'t [i64] {
        self.geometry().map_or(&[], |geometry| geometry.sizes_and_strides().1)
    }

    #[inline]
    pub fn storage_offset(self) -> i64 {
        self.geometry().map_or(0, |geometry| geometry.offset)
    }

    #[inline]
    pub fn dtype_code(self) -> u8 {
        self.geometry().map_or_else(|| self.get(libtorch().functions.dtype, -1) as u8, |geometry| geometry.dtype as u8)
    }

    #[inline]
    pub fn dtype(self) -> DType {
        libtorch().dtypes[usize::from(self.dtype_code())]
    }

    /// `None` for a device that we do not compile for.
    #[inline]
    pub fn device(self) -> Option<Device> {
        let functions = &libtorch().functions;
        let (kind, index) = match self.geometry() {
            Some(geometry) => (geometry.device_type.into(), geometry.device_index.into()),
            None => (self.get(functions.device_type, -1), self.get(functions.device_index, -1)),
        };
        match kind {
            CPU => Some(Device::Cpu),
            CUDA => index.try_into().ok().map(Device::Cuda),
            _ => None,
        }
    }

    /// The address of the first element, for comparisons.
    pub fn data_ptr(self) -> usize {
        self.storage_start() + self.storage_offset() as usize * self.dtype().bytes()
    }

    /// The address of the storage's first byte, for comparisons.
    pub fn storage_start(self) -> usize {
        // SAFETY: a `StorageImpl` has this field.
        self.storage().map_or(0, |storage| unsafe { field::<usize>(storage, STORAGE_DATA) })
    }

    /// Equal for tensors that share a storage, and 0 for those that have none.
    pub fn storage_id(self) -> usize {
        self.storage().map_or(0, |storage| storage.addr())
    }

    pub fn storage_bytes(self) -> usize {
        // SAFETY: a `StorageImpl` has this field.
        self.storage().map_or(0, |storage| unsafe { field::<i64>(storage, STORAGE_BYTES) }.max(0) as usize)
    }

    /// Whether torch has allocated the storage, and does not only borrow it, from NumPy or from a file.
    pub fn is_resizable(self) -> bool {
        // SAFETY: a `StorageImpl` has this field.
        self.storage().is_some_and(|storage| unsafe { field::<u8>(storage, STORAGE_IS_RESIZABLE) } == 1)
    }

    /// 0 for an inference tensor, which has no counter.
    pub fn version(self) -> u32 {
        self.version_counter().map_or(0, |version| version.load(Ordering::Relaxed))
    }

    pub fn bump_version(self, times: u32) {
        if let Some(version) = self.version_counter() {
            version.fetch_add(times, Ordering::SeqCst);
        }
    }

    pub fn is_conj(self) -> bool {
        self.keys() & libtorch().keys.conjugate != 0
    }

    pub fn is_neg(self) -> bool {
        self.keys() & libtorch().keys.negative != 0
    }

    pub fn is_inference(self) -> bool {
        self.keys() & libtorch().keys.autograd == 0
    }

    pub fn requires_grad(self) -> bool {
        // SAFETY: the `TensorImpl` is alive.
        unsafe { (libtorch().functions.requires_grad)(self.implementation()) }
    }

    /// `None` unless the tensor [is ordinary](Self::is_ordinary).
    #[inline]
    pub fn layout(self) -> Option<Layout<'t>> {
        if !self.is_ordinary() {
            return None;
        }
        let (dtype, keys) = (self.dtype(), &libtorch().keys);
        let (width, offset) = (dtype.bytes(), self.storage_offset());
        let is_aligned = self.storage_start() & (width - 1) == 0;
        Some(Layout {
            dtype,
            device: self.device()?,
            sizes: self.sizes(),
            strides: self.strides(),
            storage: self.storage_id(),
            capacity: (self.storage_bytes() >> width.trailing_zeros()) as i64 - offset,
            lazy: self.keys() & (keys.conjugate | keys.negative | keys.zero) != 0 || !is_aligned,
        })
    }

    /// Writing first gives a copy-on-write tensor memory of its own.
    pub(crate) fn address(self, for_writing: bool) -> Option<*mut u8> {
        let functions = &libtorch().functions;
        let (getter, mut address) =
            (if for_writing { functions.mutable_data } else { functions.const_data }, ptr::null_mut());
        // SAFETY: the handle is alive.
        (unsafe { getter(self.handle, &mut address) } == 0).then_some(address)
    }

    /// Whether C++ holds another reference to the tensor or to its storage.
    pub fn has_other_owners(self) -> bool {
        let owners = |object: *mut u8| {
            // SAFETY: both classes begin with a count of references, whose lower half counts the strong ones.
            unsafe { AtomicU64::from_ptr(object.add(REFERENCES).cast()) }.load(Ordering::Acquire) as u32
        };
        owners(self.implementation()) > 1 || self.storage().is_some_and(|storage| owners(storage) > 1)
    }

    pub fn to_owned(self) -> Tensor {
        // SAFETY: the handle is alive, and the function gives a new one.
        unsafe { Tensor::create(|new| (libtorch().functions.new_handle)(self.handle, new)) }.expect("out of memory")
    }

    pub(crate) fn implementation(self) -> *mut u8 {
        // SAFETY: the handle is alive.
        unsafe { *self.handle }
    }

    fn keys(self) -> u64 {
        // SAFETY: the offset was found in a real tensor.
        unsafe { field(self.implementation(), libtorch().internals.keys) }
    }

    fn storage(self) -> Option<*mut u8> {
        // SAFETY: a `TensorImpl` has this field.
        Some(unsafe { field::<*mut u8>(self.implementation(), STORAGE) }).filter(|storage| !storage.is_null())
    }

    fn version_counter(self) -> Option<&'t AtomicU32> {
        // SAFETY: the field is null or points to a `VersionCounter`, which the tensor keeps alive.
        unsafe {
            let counter = field::<*mut u8>(self.implementation(), VERSION_COUNTER);
            (!counter.is_null()).then(|| AtomicU32::from_ptr(counter.add(VERSION).cast()))
        }
    }

    /// What `getter` gives, or `value` if it fails.
    fn get<T>(self, getter: unsafe extern "C" fn(Handle, *mut T) -> Status, mut value: T) -> T {
        // SAFETY: the handle is alive, and a getter only writes its result.
        unsafe { getter(self.handle, &mut value) };
        value
    }

    #[inline]
    fn geometry(self) -> Option<&'t Geometry> {
        // SAFETY: the offset was found in a real tensor, which outlives `'t`.
        self.is_ordinary().then(|| unsafe { &*self.implementation().add(libtorch().internals.geometry).cast() })
    }
}

impl Geometry {
    #[inline]
    fn sizes_and_strides(&self) -> (&[i64], &[i64]) {
        if self.rank <= INLINE_RANK {
            return (&self.numbers[..self.rank], &self.numbers[INLINE_RANK..][..self.rank]);
        }
        let first = ptr::with_exposed_provenance(self.numbers[0] as usize);
        // SAFETY: at this rank the tensor owns such an array.
        unsafe { std::slice::from_raw_parts(first, 2 * self.rank) }.split_at(self.rank)
    }
}

impl Tensor {
    /// # Safety
    /// `make` stores a new handle in its argument if it returns 0.
    pub(crate) unsafe fn create(make: impl FnOnce(*mut Handle) -> Status) -> Option<Self> {
        let mut handle = ptr::null_mut();
        (make(&mut handle) == 0).then(|| Self(handle))
    }

    /// What Python sees as `None`.
    pub fn undefined() -> Self {
        // SAFETY: the function gives a new handle.
        unsafe { Self::create(|new| (libtorch().functions.new_undefined)(new)) }.expect("out of memory")
    }

    pub fn handle(&self) -> Handle {
        self.0
    }

    pub(crate) fn borrow(&self) -> TensorRef<'_> {
        TensorRef { handle: self.0, owner: PhantomData }
    }
}

impl Clone for Tensor {
    fn clone(&self) -> Self {
        self.borrow().to_owned()
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        // SAFETY: we own the handle. Libtorch takes the GIL if a Python object dies with it.
        unsafe { (libtorch().functions.delete_handle)(self.0) };
    }
}

/// The offsets that differ between versions of torch.
pub(crate) struct Internals {
    keys: usize,
    geometry: usize,
}

/// A CPU vector of `float64` that has no other owner, and what the embedder says about it.
pub struct Probe<'t> {
    pub tensor: TensorRef<'t>,
    pub implementation: usize,
    pub keys: u64,
    pub storage: usize,
    pub storage_bytes: usize,
    pub data: usize,
    pub version: u32,
}

impl Internals {
    pub(crate) fn locate(probe: &Probe<'_>) -> Result<Self, Incompatible> {
        let implementation = probe.tensor.implementation();
        if implementation.addr() != probe.implementation {
            return Err(Incompatible("its tensor objects have an unknown layout".into()));
        }
        // SAFETY: the search ends at the last word of the `TensorImpl` of any version that we know.
        let holds_keys = |&offset: &usize| unsafe { field::<u64>(implementation, offset) } == probe.keys;
        let keys = [LEAST_IMPL_BYTES - 8, LEAST_IMPL_BYTES, LEAST_IMPL_BYTES + 8].into_iter().find(holds_keys);
        let keys = keys.ok_or_else(|| Incompatible("its dispatch keys are in an unknown place".into()))?;
        let length = (probe.storage_bytes / size_of::<f64>()) as i64;
        let holds_geometry = |&offset: &usize| {
            // SAFETY: it would end within the `TensorImpl`, and any bits are valid for it.
            let it = unsafe { &*implementation.add(offset).cast::<Geometry>() };
            (it.rank, it.numbers[0], it.numbers[INLINE_RANK], it.offset, it.elements) == (1, length, 1, 0, length)
                && (it.dtype, it.device_index) == (dtype_code(DType::F64).into(), -1)
        };
        let geometry =
            GEOMETRY.into_iter().filter(|offset| offset + size_of::<Geometry>() <= keys).find(holds_geometry);
        let geometry = geometry.ok_or_else(|| Incompatible("its sizes are in an unknown place".into()))?;
        Ok(Self { keys, geometry })
    }

    pub(crate) fn check(probe: &Probe<'_>) -> Result<(), Incompatible> {
        let agrees = |tensor: TensorRef<'_>| {
            tensor.storage_id() == probe.storage
                && (tensor.storage_bytes(), tensor.data_ptr()) == (probe.storage_bytes, probe.data)
                && tensor.version() == probe.version
                && (tensor.dtype(), tensor.device()) == (DType::F64, Some(Device::Cpu))
                && tensor.is_ordinary()
                && tensor.is_resizable()
                && !(tensor.is_inference() || tensor.has_other_owners())
                && tensor.to_owned().borrow().has_other_owners()
        };
        match agrees(probe.tensor) {
            true => Ok(()),
            false => Err(Incompatible("its tensors have an unknown layout".into())),
        }
    }
}
