//! Host memory that other ranks can read: buffers that they map, and any other through the system.

#[cfg(target_os = "linux")]
mod arena;
mod buffer;
#[cfg(not(target_os = "linux"))]
mod elsewhere;
#[cfg(target_os = "linux")]
mod mapping;
#[cfg(target_os = "linux")]
mod process;
#[cfg(target_os = "linux")]
mod registry;

#[cfg(target_os = "linux")]
pub use self::{arena::Allocation, mapping::Mapping, process::Process};
pub use buffer::SharedBuffer;
#[cfg(not(target_os = "linux"))]
pub use elsewhere::{Allocation, Mapping, Process};

#[cfg(target_os = "linux")]
pub use arena::locate;
