//! This process's arena and its mappings of others', behind one lock that a fork cannot leave held.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    sync::{Mutex, MutexGuard, Once, PoisonError, Weak},
};

use super::{Mapping, arena::Arena, mapping::FileHandle};

pub struct Registry {
    pub arena: Option<Arena>,
    pub mappings: Vec<(FileHandle, Weak<Mapping>)>,
    /// How often this process has forked.
    pub forks: u64,
}

// The standard lock, since it keeps no list of waiting threads that a child would lack.
static REGISTRY: Mutex<Registry> = Mutex::new(Registry { arena: None, mappings: Vec::new(), forks: 0 });

thread_local! {
    static HELD_FOR_FORK: Cell<Option<MutexGuard<'static, Registry>>> = const { Cell::new(None) };
}

pub fn lock() -> MutexGuard<'static, Registry> {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the handlers take a lock that is never held for long, free memory and close a file.
        _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) }
    });
    acquire()
}

fn acquire() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    HELD_FOR_FORK.set(Some(acquire()));
}

extern "C" fn in_parent() {
    HELD_FOR_FORK.take().iter_mut().for_each(|registry| registry.forks += 1);
}

extern "C" fn in_child() {
    HELD_FOR_FORK.take().iter_mut().for_each(|registry| registry.arena = None);
}
