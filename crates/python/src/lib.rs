//! The extension module `allfold._native`.
