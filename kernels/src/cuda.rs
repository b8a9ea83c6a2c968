//! The CUDA kernels. Each takes one `Pass`, as `cuda/fold.cu` declares it.

/// The built-in reductions for `compute_75`, which any driver of CUDA 12 or later can load.
pub const BUILTIN_PTX: &str = include_str!("../cuda/builtin.ptx");

/// The name of the kernel in a [`custom`] source.
pub const CUSTOM_NAME: &std::ffi::CStr = c"allfold_custom";

/// What a user's snippet combines.
#[derive(Clone, Copy, Debug)]
pub enum Elements<'a> {
    /// The format of this name in `cuda/fold.cu`, such as `F32`.
    Format(&'a str),
    /// The snippet's own `struct T`, of this many bytes.
    Struct(usize),
}

/// The whole source of the kernel around `snippet`, which defines `T combine(T, T)`.
pub fn custom(elements: Elements<'_>, snippet: &str) -> String {
    let (fold, kernel) = (include_str!("../cuda/fold.cu"), include_str!("../cuda/custom.cu"));
    let introduction = match elements {
        Elements::Format(name) => format!("#define ALLFOLD_FORMAT {name}\ntypedef allfold::{name}::Value T;"),
        Elements::Struct(bytes) => format!("#define ALLFOLD_STRUCT_BYTES {bytes}"),
    };
    // The directives make the compiler count the snippet's own lines.
    format!("{fold}{introduction}\n#line 1 \"snippet\"\n{snippet}\n#line 1 \"custom.cu\"\n{kernel}")
}
