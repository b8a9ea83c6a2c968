//! Non-blocking calls that borrow their buffers.

use std::{fmt, pin::Pin, sync::Arc};

use allfold_runtime::Group;
use parking_lot::Mutex;
use scope_lock::Extender;

/// Runs `body`, whose [`scoped`](crate::DeviceCollective::scoped) calls may borrow what outlives it.
///
/// It returns only when all those calls have ended, whether their [`Work`](crate::Work) was waited for,
/// dropped or forgotten. Wait for each, since that is where its error comes out. A panic in `body` aborts
/// the calls' groups, so that they end at once.
///
/// ```
/// use allfold::{Communicator, Host, ReduceOp};
///
/// let world = Communicator::from_env()?;
/// let mut values = vec![1.0f32; 1024];
/// let (shared, own) = values.split_at_mut(1000);
/// allfold::scope(|scope| {
///     let work = world.on(&Host).scoped(scope).all_reduce(shared, ReduceOp::Max);
///     own.fill(2.0); // meanwhile
///     work.wait()?;
///     Ok::<(), allfold::Error>(())
/// })?;
/// assert_eq!(values[999..1001], [1.0, 2.0]);
/// # Ok::<(), allfold::Error>(())
/// ```
///
/// A buffer must outlive the scope, since its call may:
///
/// ```compile_fail,E0597
/// # use allfold::{Communicator, Host};
/// # let world = Communicator::from_env().unwrap();
/// allfold::scope(|scope| {
///     let mut values = [0u8; 4];
///     std::mem::forget(world.on(&Host).scoped(scope).receive(&mut values[..], 0, 0));
/// });
/// ```
///
/// It stays borrowed to the end of the scope:
///
/// ```compile_fail,E0506
/// # use allfold::{Communicator, Host};
/// # let world = Communicator::from_env().unwrap();
/// let mut values = [0u8; 4];
/// allfold::scope(|scope| {
///     std::mem::forget(world.on(&Host).scoped(scope).receive(&mut values[..], 0, 0));
///     values[0] = 1;
/// });
/// ```
pub fn scope<'env, R>(body: impl for<'scope> FnOnce(&Scope<'scope, 'env>) -> R) -> R {
    scope_lock::lock_scope(|extender| {
        let scope = Scope { extender, groups: Mutex::default() };
        let result = body(&scope);
        scope.groups.lock().clear();
        result
    })
}

/// What lets non-blocking calls borrow, within a call of [`scope`].
pub struct Scope<'scope, 'env> {
    extender: &'scope Extender<'scope, 'env>,
    /// Those that calls have been made in, until the scope's body returns.
    groups: Mutex<Vec<Arc<Group>>>,
}

impl Drop for Scope<'_, '_> {
    fn drop(&mut self) {
        self.groups.get_mut().iter().for_each(|group| group.quit("it panicked in a scope"));
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Lets a call borrow for `'s`: a [`Scope`], or `()` for a call that owns its buffers.
pub trait Lends<'s>: Copy {
    /// `call` in `group`, as the progress thread takes it.
    fn task(self, group: &Arc<Group>, call: impl Future<Output = ()> + Send + 's) -> Task;
}

impl Lends<'static> for () {
    fn task(self, _: &Arc<Group>, call: impl Future<Output = ()> + Send + 'static) -> Task {
        Box::pin(call)
    }
}

impl<'scope> Lends<'scope> for &Scope<'scope, '_> {
    fn task(self, group: &Arc<Group>, call: impl Future<Output = ()> + Send + 'scope) -> Task {
        let mut groups = self.groups.lock();
        if !groups.iter().any(|known| Arc::ptr_eq(known, group)) {
            groups.push(group.clone());
        }
        // The scope does not end until this has been dropped.
        Box::pin(self.extender.future(Box::new(call)))
    }
}
