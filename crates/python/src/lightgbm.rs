//! The two collectives of LightGBM's external network hook.
//!
//! They get no context, so it is kept by thread, as LightGBM's own is. They cannot return an error
//! either, so they throw the C++ exception that its sockets would: training unwinds, and ends with
//! an error from the C API.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    collections::BTreeSet,
    ffi::{CString, c_char},
    mem, ptr, slice,
    sync::Arc,
};

use allfold::{
    ElementType, Host, HostKernel, Reduction,
    bytemuck::{cast_slice, pod_collect_to_vec},
};
use pyo3::prelude::*;

use crate::{
    communicator::Communicator,
    errors::{exception, invalid},
    interrupt::take_raised,
};

/// `std::__throw_runtime_error`.
type Throw = unsafe extern "C-unwind" fn(*const c_char) -> !;
/// Folds `len` bytes of a source into a destination: `(source, destination, type_size, len)`.
type Reducer = unsafe extern "C" fn(*const u8, *mut u8, i32, i32);

struct Network {
    world: Arc<allfold::Communicator>,
    throw: Throw,
    /// The sizes of the values in the histograms so far, which tell how LightGBM trained.
    type_sizes: BTreeSet<i32>,
    /// The output and the value size of a reduce-scatter that has just ended. It reduced a histogram,
    /// unless an all-gather of that output follows: LightGBM makes its all-reduces of those two.
    last_reduced: Option<(usize, i32)>,
    /// The first failure, with its message for C++.
    failure: Option<(Failure, CString)>,
}

enum Failure {
    Call(allfold::Error),
    Layout(String),
    Interrupted(PyErr),
}

impl From<allfold::Error> for Failure {
    fn from(error: allfold::Error) -> Self {
        Self::Call(error)
    }
}

thread_local! {
    static NETWORK: RefCell<Option<Network>> = const { RefCell::new(None) };
}

/// Private: this thread's hooks, from when it is made until `close`.
#[pyclass(unsendable, module = "allfold._native")]
pub struct LightGbmHooks;

#[pymethods]
impl LightGbmHooks {
    /// `throw` is the address of `std::__throw_runtime_error` in LightGBM's C++ library.
    #[new]
    fn new(world: &Communicator, throw: usize) -> PyResult<Self> {
        if NETWORK.with_borrow(Option::is_some) {
            return Err(invalid("this thread already has a LightGBM network"));
        }
        // SAFETY: `allfold.lightgbm` has looked that function up by name.
        let throw = unsafe { mem::transmute::<*const (), Throw>(ptr::with_exposed_provenance(throw)) };
        NETWORK.set(Some(Network {
            world: world.0.open()?,
            throw,
            type_sizes: BTreeSet::new(),
            last_reduced: None,
            failure: None,
        }));
        Ok(Self)
    }

    /// The addresses of reduce-scatter and all-gather.
    #[getter]
    fn addresses(&self) -> (usize, usize) {
        ((reduce_scatter as *const ()).expose_provenance(), (all_gather as *const ()).expose_provenance())
    }

    /// Raises the first failure, or else returns the sizes of the values in the histograms.
    fn close(&self, py: Python<'_>) -> PyResult<BTreeSet<i32>> {
        let Some(Network { world, mut type_sizes, last_reduced, failure, .. }) = NETWORK.take() else {
            return Ok(BTreeSet::new());
        };
        type_sizes.extend(last_reduced.map(|(_, size)| size));
        py.detach(|| drop(world));
        failure.map_or(Ok(type_sizes), |(failure, _)| {
            Err(match failure {
                Failure::Call(error) => exception(py, &error),
                Failure::Layout(message) => invalid(message),
                Failure::Interrupted(raised) => raised,
            })
        })
    }
}

/// Notes the buffer that an all-gather fills in place, or what a reduce-scatter reduces.
fn note_call(gathered: Option<usize>, reduced: Option<(usize, i32)>) {
    NETWORK.with_borrow_mut(|network| {
        let Some(network) = network else { return };
        let previous = mem::replace(&mut network.last_reduced, reduced);
        let histogram = previous.filter(|&(output, _)| gathered != Some(output));
        network.type_sizes.extend(histogram.map(|(_, size)| size));
    });
}

/// Makes `call`, and throws if it fails.
fn hook(call: impl FnOnce(&allfold::Communicator) -> Result<(), Failure>) {
    let world = NETWORK.with_borrow(|network| network.as_ref().map(|network| network.world.clone()));
    let world = world.expect("the hooks are taken from LightGBM before they are closed");
    let result = call(&world);
    let Some(failure) = take_raised().map(Failure::Interrupted).or(result.err()) else { return };
    let message = match &failure {
        Failure::Call(error) => error.to_string(),
        Failure::Layout(message) => message.clone(),
        Failure::Interrupted(_) => "it was interrupted".to_owned(),
    };
    // A refused call has not told the others, who would wait for it.
    world.abort(&message);
    drop(world);
    let message =
        CString::new(format!("allfold: {message}").replace('\0', " ")).expect("it has no zero byte");
    let (throw, message) = NETWORK.with_borrow_mut(|network| {
        let network = network.as_mut().expect("it was there a moment ago");
        (network.throw, network.failure.get_or_insert((failure, message)).1.as_ptr())
    });
    // SAFETY: the message lives in the network. Every frame from here to LightGBM's allows unwinding.
    unsafe { throw(message) }
}

/// The bytes of each rank's block. The blocks must lie in rank order with no gaps.
///
/// # Safety
///
/// `starts` and `lens` have `count` values each.
unsafe fn blocks(
    starts: *const i32,
    lens: *const i32,
    count: i32,
    ranks: usize,
) -> Result<Vec<usize>, Failure> {
    // SAFETY: as the caller promises.
    let [starts, lens] =
        [starts, lens].map(|values| unsafe { slice::from_raw_parts(values, count as usize) });
    let mut end = 0i64;
    let is_packed = starts.iter().zip(lens).all(|(&start, &len)| {
        end += i64::from(len);
        len == 0 || (len > 0 && i64::from(start) + i64::from(len) == end)
    });
    if !is_packed || lens.len() != ranks {
        return Err(Failure::Layout(format!(
            "LightGBM gave {ranks} ranks blocks at {starts:?} of {lens:?} bytes"
        )));
    }
    Ok(lens.iter().map(|&len| len as usize).collect())
}

/// A slice cannot start at null, as an empty C++ vector does.
fn non_null(pointer: *mut u8) -> *mut u8 {
    if pointer.is_null() { ptr::dangling_mut() } else { pointer }
}

fn kernel(reducer: Reducer, type_size: i32) -> HostKernel<u8> {
    HostKernel::new(move |so_far: &mut [u8], next: &[u8]| {
        let len = so_far.len();
        // SAFETY: both have `len` bytes of whole values, aligned for any of LightGBM's types.
        let reduce =
            |next: *const u8, so_far: *mut u8| unsafe { reducer(next, so_far, type_size, len as i32) };
        if [so_far.as_ptr(), next.as_ptr()].iter().all(|start| start.cast::<u64>().is_aligned()) {
            return reduce(next.as_ptr(), so_far.as_mut_ptr());
        }
        let [mut aligned, next] = [&*so_far, next].map(pod_collect_to_vec::<u8, u64>);
        reduce(next.as_ptr().cast(), aligned.as_mut_ptr().cast());
        so_far.copy_from_slice(&cast_slice(&aligned)[..len]);
    })
}

/// Reduces each block of `input` to the start of its rank's `output`, which may be `input`.
unsafe extern "C-unwind" fn reduce_scatter(
    input: *mut u8,
    _input_size: i32,
    type_size: i32,
    starts: *const i32,
    lens: *const i32,
    count: i32,
    output: *mut u8,
    _output_size: i32,
    reducer: *const Reducer,
) {
    note_call(None, Some((output.addr(), type_size)));
    hook(|world| {
        // SAFETY: LightGBM gives a start and a length for each block, and a reference to a function.
        let (lens, reducer) = unsafe { (blocks(starts, lens, count, world.world_size())?, *reducer) };
        // The reducers of quantised gradients add pairs of values, which must not be cut apart.
        let divides = |size: &usize| *size > 0 && lens.iter().all(|len| len.is_multiple_of(*size));
        let Some(unit) = [2 * type_size as usize, type_size as usize].into_iter().find(divides) else {
            return Err(Failure::Layout(format!(
                "LightGBM cut values of {type_size} bytes into blocks of {lens:?}"
            )));
        };
        let counts: Vec<usize> = lens.iter().map(|len| len / unit).collect();
        // SAFETY: the input holds all the blocks, and is not written during the call.
        let input = unsafe { slice::from_raw_parts(non_null(input), lens.iter().sum()) };
        let on = world.on(&Host).as_type(ElementType::Plain(unit));
        let (block, _) =
            on.reduce_scatter_v_new(input, Reduction::kernel(kernel(reducer, type_size)), &counts)?;
        // SAFETY: the output has room for this rank's block.
        unsafe { ptr::copy_nonoverlapping(block.as_ptr(), non_null(output), block.len()) };
        Ok(())
    });
}

/// Fills `output` with every rank's `input`, which may be the start of `output`.
unsafe extern "C-unwind" fn all_gather(
    input: *mut u8,
    _input_size: i32,
    starts: *const i32,
    lens: *const i32,
    count: i32,
    output: *mut u8,
    _output_size: i32,
) {
    note_call((input == output).then_some(output.addr()), None);
    hook(|world| {
        let (rank, output) = (world.rank(), non_null(output));
        // SAFETY: LightGBM gives a start and a length for each block. The input holds this rank's,
        // and the output has room for all.
        let (lens, output) = unsafe {
            let lens = blocks(starts, lens, count, world.world_size())?;
            ptr::copy(non_null(input), output.add(lens[..rank].iter().sum()), lens[rank]);
            let output = slice::from_raw_parts_mut(output, lens.iter().sum());
            (lens, output)
        };
        world.on(&Host).all_gather_v(output, &lens)?;
        Ok(())
    });
}
