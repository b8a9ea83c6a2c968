//! NVIDIA's run-time compiler, which only users' own reductions need.
#![allow(unsafe_code)]

use std::ffi::CString;

use cudarc::nvrtc::{
    result::{self, NvrtcError},
    sys::{self, nvrtcResult},
};

use crate::{
    Result,
    error::{failed, invalid, unsupported},
};

/// Compiles `source` into an image that the driver of a GPU with this compute capability can load.
pub fn compile(source: &str, (major, minor): (i32, i32)) -> Result<Vec<u8>> {
    // SAFETY: this only loads NVIDIA's library.
    if !unsafe { sys::is_culib_present() } {
        return Err(unsupported(
            "a CUDA snippet needs NVRTC: put libnvrtc.so.12, or a link to a later one named libnvrtc.so, \
             on the library path",
        ));
    }
    let source = CString::new(source).map_err(|_| invalid("the snippet holds a zero byte"))?;
    let attempt = |architecture: &str| {
        let program = Program(result::create_program(&source, Some(c"allfold.cu"))?);
        program.compile(architecture)
    };
    // Machine code loads on a driver that is older than the compiler, and PTX on a newer GPU.
    let outcome = match attempt(&format!("sm_{major}{minor}")) {
        Err(NvrtcError(nvrtcResult::NVRTC_ERROR_INVALID_OPTION)) => attempt("compute_75"),
        outcome => outcome,
    };
    let image = outcome.map_err(|error| failed(format!("NVRTC failed: {:?}", error.0)))?;
    image.map_err(|log| {
        invalid(format!("the CUDA snippet does not compile:\n{}", log.trim_end_matches(['\0', '\n'])))
    })
}

struct Program(sys::nvrtcProgram);

impl Program {
    /// The image, or the compiler's text if the source is at fault.
    fn compile(&self, architecture: &str) -> Result<Result<Vec<u8>, String>, NvrtcError> {
        let options = [&format!("--gpu-architecture={architecture}"), "--std=c++17", "--fmad=false"];
        // SAFETY: the program lives until `self` is dropped, here and below.
        match unsafe { result::compile_program(self.0, &options) } {
            Err(NvrtcError(nvrtcResult::NVRTC_ERROR_COMPILATION)) => {
                // SAFETY: as above.
                let log = unsafe { result::get_program_log(self.0) }?;
                return Ok(Err(String::from_utf8_lossy(bytemuck::cast_slice(&log)).into_owned()));
            }
            outcome => outcome?,
        }
        let mut len = 0;
        // SAFETY: as above, and it writes one integer.
        unsafe { sys::nvrtcGetCUBINSize(self.0, &mut len) }.result()?;
        if len == 0 {
            // SAFETY: as above.
            return Ok(Ok(bytemuck::cast_vec(unsafe { result::get_ptx(self.0) }?)));
        }
        let mut cubin = vec![0_u8; len];
        // SAFETY: as above, and it writes the `len` bytes that it announced.
        unsafe { sys::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()) }.result()?;
        Ok(Ok(cubin))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: nothing uses the program after this.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}
