//! Builds and loads the stand-ins for NVIDIA's driver and NVRTC, which `driver.h` describes.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use allfold::{
    Cuda,
    cudarc::driver::{CudaContext, CudaStream, result, sys},
};

/// The GPU that can read no other, and the one that lacks IPC and memory pools too.
pub const ISOLATED: usize = 2;
pub const PLAIN: usize = 3;

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda/stand_in");
const KERNELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../kernels/cuda");
/// A misaligned access traps, as on a GPU.
const COMPILE: &str = "g++ -std=c++17 -O1 -shared -fPIC -Wl,-Bsymbolic -ffp-contract=off -fno-strict-aliasing \
                       -fsanitize=alignment -fsanitize-undefined-trap-on-error";

/// The folder of the libraries, which are built once for each state of their sources.
fn build() -> PathBuf {
    let files = [SOURCES, KERNELS].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let mut contents: Vec<_> = files.filter_map(|file| fs::read(file.unwrap().path()).ok()).collect();
    contents.sort();
    let mut hasher = DefaultHasher::new();
    contents.hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("cuda-stand-in-{:x}", hasher.finish()));
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();

    let compile = |file: &str, name: &str, arguments: &[&str]| {
        if !folder.join(file).exists() {
            let (mut words, draft) = (COMPILE.split_whitespace(), folder.join("draft"));
            let mut command = Command::new(words.next().unwrap());
            command.current_dir(SOURCES).args(words).args(arguments).arg(format!("-Wl,-soname,{name}"));
            let output = command.arg("-o").arg(&draft).output().expect("these tests need g++ 12 or later");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            fs::rename(draft, folder.join(file)).unwrap();
        }
    };
    let driver = "libcuda.so.1";
    compile(driver, driver, &["-I", KERNELS, "streams.cpp", "memory.cpp", "launches.cpp", "captures.cpp"]);
    // cudarc tries this name first, so it must lead here even on a machine that has a driver.
    compile("libcuda.so", "libcuda.so", &["-Wl,--no-as-needed", folder.join(driver).to_str().unwrap()]);
    compile("stub.so", "libcuda.so", &["stub.cpp"]);
    let command = format!("-DCOMPILE=\"{COMPILE} -include '{SOURCES}/on_cpu.h'\"");
    for nvrtc in ["libnvrtc.so.12", "libnvrtc.so.13"] {
        compile(nvrtc, nvrtc, &[&command, &format!("-DFOLDER={folder:?}"), "nvrtc.cpp"]);
    }
    folder
}

/// Whoever asks for a library by its name is then handed this one.
pub fn load_library(name: &str) {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(build);
    let path = CString::new(FOLDER.join(name).to_str().unwrap()).unwrap();
    // SAFETY: the library is the one just built, and is never unloaded.
    assert!(!unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null(), "{path:?} does not load");
}

pub fn load_driver() {
    ["libcuda.so.1", "libcuda.so"].into_iter().for_each(load_library);
}

/// Makes the stand-ins this process's driver and compiler.
pub fn load() {
    load_driver();
    load_library("libnvrtc.so.12");
}

/// A GPU of the stand-in, on a new stream.
pub fn gpu(ordinal: usize) -> Cuda {
    load();
    Cuda::on_stream(CudaContext::new(ordinal).unwrap().new_stream().unwrap()).unwrap()
}

/// One of the stand-in's own functions.
///
/// # Safety
///
/// `F` must be its type.
unsafe fn function<F: Copy>(name: &str) -> F {
    load();
    // SAFETY: the caller's promise.
    unsafe { *sys::culib().get(name.as_bytes()).unwrap() }
}

/// What this thread has asked of the driver.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Counts {
    /// Those that need a context, which polls and frees do not.
    pub calls: u64,
    /// Copied from a GPU to pinned memory.
    pub downloaded_bytes: u64,
    pub allocations: u64,
    /// Calls that block.
    pub waits: u64,
    pub launches: u64,
    pub copies: u64,
}

/// What `work` asks of the driver on this thread.
pub fn count(work: impl FnOnce()) -> Counts {
    // SAFETY: that is its type.
    let counts = unsafe { function::<extern "C" fn() -> Counts>("standInCounts") };
    let before = counts();
    work();
    let after = counts();
    Counts {
        calls: after.calls - before.calls,
        downloaded_bytes: after.downloaded_bytes - before.downloaded_bytes,
        allocations: after.allocations - before.allocations,
        waits: after.waits - before.waits,
        launches: after.launches - before.launches,
        copies: after.copies - before.copies,
    }
}

/// How many allocations of this process have not been freed.
pub fn allocated_blocks() -> u64 {
    // SAFETY: that is its type.
    let count = unsafe { function::<extern "C" fn() -> u64>("standInAllocatedBlocks") };
    count()
}

/// Runs `work` with memory for only this many more buffers, streams and events on this thread, and
/// tells whether it used them all.
pub fn with_allocations<R>(count: u64, work: impl FnOnce() -> R) -> (R, bool) {
    // SAFETY: that is its type.
    let allow = unsafe { function::<extern "C" fn(u64) -> u64>("standInAllowAllocations") };
    allow(count);
    (work(), allow(u64::MAX) == 0)
}

/// The capture of a graph, in the driver's default mode.
pub struct Capture<'a>(&'a CudaStream);

impl<'a> Capture<'a> {
    pub fn begin(stream: &'a CudaStream) -> Self {
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        Self(stream)
    }

    /// One that this thread is not told of, as if another began it just after the question.
    pub fn begin_unnoticed(stream: &'a CudaStream) -> Self {
        hide_captures(true);
        Self::begin(stream)
    }

    /// Ends it, and tells whether it is unspoilt and holds no work.
    pub fn ends_empty(self) -> bool {
        hide_captures(false);
        self.0.context().bind_to_thread().unwrap();
        // SAFETY: the stream is alive.
        unsafe { result::stream::end_capture(self.0.cu_stream()) }.is_ok_and(|graph| graph.is_null())
    }
}

fn hide_captures(are_hidden: bool) {
    // SAFETY: that is its type.
    let hide = unsafe { function::<extern "C" fn(bool)>("standInHideCaptures") };
    hide(are_hidden);
}

/// Keeps a stream from doing any work, until this is dropped.
pub struct Hold(sys::CUstream);

impl Hold {
    /// `stream` is not a default one.
    pub fn new(stream: &CudaStream) -> Self {
        let hold = Self(stream.cu_stream());
        hold.set(true);
        hold
    }

    fn set(&self, is_held: bool) {
        // SAFETY: that is its type, and the stand-in never frees a stream.
        let hold = unsafe { function::<extern "C" fn(sys::CUstream, bool)>("standInHold") };
        hold(self.0, is_held);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.set(false);
    }
}

/// From now on GPUs work only once this many threads all wait for them, or freely again with 0. Tells how
/// often that has happened so far.
pub fn run_in_lockstep(threads: usize) -> u64 {
    // SAFETY: that is its type.
    let run = unsafe { function::<extern "C" fn(usize) -> u64>("standInLockstep") };
    run(threads)
}

/// Breaks every context of this process for good.
pub fn fail() {
    // SAFETY: that is its type.
    let fail = unsafe { function::<extern "C" fn()>("standInFail") };
    fail();
}
