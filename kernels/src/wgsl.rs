//! WGSL fragments, which the wgpu device joins into one shader for each type and operation.
