//! NVIDIA's run-time compiler, which only users' own reductions need.
//!
//! cudarc would look for it under the names of the toolkit that it was built for, not those that the
//! driver can use.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
    sync::OnceLock,
};

use libloading::Library;

use super::library::{Driver, OLDEST_CUDA, function};
use crate::{
    Result,
    error::{failed, invalid, unsupported},
};

type Status = c_int;
const SUCCESS: Status = 0;
const INVALID_OPTION: Status = 5;
const COMPILATION: Status = 6;

type Handle = *mut c_void;
type Strings = *const *const c_char;
/// The functions that give the size of one of a program's outputs, and its bytes.
type Output =
    (unsafe extern "C" fn(Handle, *mut usize) -> Status, unsafe extern "C" fn(Handle, *mut u8) -> Status);

/// Compiles `source` into an image that the driver of a GPU with this compute capability can load.
pub fn compile(source: &str, (major, minor): (i32, i32)) -> Result<Vec<u8>> {
    let nvrtc = Nvrtc::get()?;
    let source = CString::new(source).map_err(|_| invalid("the snippet holds a zero byte"))?;
    let attempt = |architecture: &str| Program::new(nvrtc, &source)?.compile(architecture);
    // Machine code loads on a driver that is older than the compiler, and PTX on a newer GPU.
    let outcome = match attempt(&format!("sm_{major}{minor}")) {
        Err(INVALID_OPTION) => attempt("compute_75"),
        outcome => outcome,
    };
    let image = outcome.map_err(|status| failed(format!("NVRTC failed with nvrtcResult {status}")))?;
    image.map_err(|log| {
        invalid(format!("the CUDA snippet does not compile:\n{}", log.trim_end_matches(['\0', '\n'])))
    })
}

struct Nvrtc {
    create:
        unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(Handle, c_int, Strings) -> Status,
    destroy: unsafe extern "C" fn(*mut Handle) -> Status,
    log: Output,
    cubin: Output,
    ptx: Output,
    _library: Library,
}

impl Nvrtc {
    fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Nvrtc> = OnceLock::new();
        if let Some(nvrtc) = NVRTC.get() {
            return Ok(nvrtc);
        }
        // A failure is not kept, since another library may load NVRTC later.
        let nvrtc = Self::load()?;
        Ok(NVRTC.get_or_init(|| nvrtc))
    }

    fn load() -> Result<Self> {
        // A driver does not run the code of a later major version.
        let name = |major| {
            if cfg!(windows) { format!("nvrtc64_{major}0_0.dll") } else { format!("libnvrtc.so.{major}") }
        };
        let mut names: Vec<_> = (OLDEST_CUDA..=Driver::get()?.major).rev().map(name).collect();
        names.extend(cfg!(unix).then(|| "libnvrtc.so".to_owned()));
        // SAFETY: this only loads NVIDIA's library.
        let library = names.iter().find_map(|name| unsafe { Library::new(name) }.ok()).ok_or_else(|| {
            unsupported(format!("a CUDA snippet needs NVRTC: put {} on the library path", names.join(" or ")))
        })?;
        // SAFETY: each field has the type in nvrtc.h, and the library stays with them.
        unsafe {
            let output = |name: &str| -> Result<Output> {
                Ok((function(&library, &format!("{name}Size"))?, function(&library, name)?))
            };
            Ok(Self {
                create: function(&library, "nvrtcCreateProgram")?,
                compile: function(&library, "nvrtcCompileProgram")?,
                destroy: function(&library, "nvrtcDestroyProgram")?,
                log: output("nvrtcGetProgramLog")?,
                cubin: output("nvrtcGetCUBIN")?,
                ptx: output("nvrtcGetPTX")?,
                _library: library,
            })
        }
    }
}

fn check(status: Status) -> Result<(), Status> {
    if status == SUCCESS { Ok(()) } else { Err(status) }
}

struct Program<'a> {
    nvrtc: &'a Nvrtc,
    handle: Handle,
}

impl<'a> Program<'a> {
    fn new(nvrtc: &'a Nvrtc, source: &'a CStr) -> Result<Self, Status> {
        let (mut handle, name, no_headers) = (ptr::null_mut(), c"allfold.cu", ptr::null());
        // SAFETY: both strings outlive the program, and it writes one handle.
        check(unsafe {
            (nvrtc.create)(&mut handle, source.as_ptr(), name.as_ptr(), 0, no_headers, no_headers)
        })?;
        Ok(Self { nvrtc, handle })
    }

    /// The image, or the compiler's text if the source is at fault.
    fn compile(&self, architecture: &str) -> Result<Result<Vec<u8>, String>, Status> {
        let architecture = CString::new(format!("--gpu-architecture={architecture}")).expect("a name");
        let options = [&architecture, c"--std=c++17", c"--fmad=false"].map(CStr::as_ptr);
        // SAFETY: the program is alive, and there are that many strings.
        match unsafe { (self.nvrtc.compile)(self.handle, options.len() as c_int, options.as_ptr()) } {
            COMPILATION => return Ok(Err(String::from_utf8_lossy(&self.read(self.nvrtc.log)?).into_owned())),
            status => check(status)?,
        }
        let cubin = self.read(self.nvrtc.cubin)?;
        Ok(Ok(if cubin.is_empty() { self.read(self.nvrtc.ptx)? } else { cubin }))
    }

    fn read(&self, (size, get): Output) -> Result<Vec<u8>, Status> {
        let mut len = 0;
        // SAFETY: the program is alive, and it writes one integer.
        check(unsafe { size(self.handle, &mut len) })?;
        let mut bytes = vec![0; len];
        if len > 0 {
            // SAFETY: it writes the `len` bytes that it announced.
            check(unsafe { get(self.handle, bytes.as_mut_ptr()) })?;
        }
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: nothing uses the program after this.
        unsafe { (self.nvrtc.destroy)(&mut self.handle) };
    }
}
