//! The vector loops: one source, compiled for each instruction set and chosen at run time.
//!
//! Every reduction is a [`Pass`] over two operands. It is generic over the [`Format`](format::Format)s
//! that it reads and writes and over its [`Operation`](arithmetic::Operation), and works on
//! fixed-size blocks, which the compiler turns into vector instructions.

mod arithmetic;
mod copy;
mod encoding;
mod format;
mod int8;
mod level;
mod pass;
mod table;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use copy::{BULK_BYTES, copy_bytes, stream_bytes};
#[cfg(test)]
pub use encoding::Conversion;
pub use encoding::Encoding;
pub use level::Level;
pub use pass::Pass;
pub use table::Kernels;
