//! Handing a call and its buffers to the progress thread.

use std::{
    marker::PhantomData,
    panic::AssertUnwindSafe,
    pin::{Pin, pin},
    task::Poll,
};

use allfold_device::{Element, RankDevice};
use allfold_runtime::Options;

use super::{DeviceCollective, scope::Lends};
use crate::{Error, ErrorKind, Result, Work};

/// The calls of a [`DeviceCollective`], each returning its [`Work`] at once.
///
/// A call owns its buffers until it ends, and then gives them back: pass a `Vec`, a `Box`, or
/// anything else that lends the device's buffer, and for an input an `Arc` too. In a
/// [`scope`](crate::scope), which `S` then is, a call can borrow them: pass `&mut values[..]`.
///
/// A group's collectives run in the order of their calls, blocking or not. Sends and receives run
/// apart from them and from each other.
///
/// ```
/// use allfold::{Communicator, Host, ReduceOp};
///
/// let world = Communicator::from_env()?;
/// let work = world.on(&Host).non_blocking().all_reduce(vec![1.0f32; 1024], ReduceOp::Sum);
/// // Compute here.
/// let (sums, _stats) = work.wait()?;
/// assert_eq!(sums[0], world.world_size() as f32);
/// # Ok::<(), allfold::Error>(())
/// ```
#[must_use]
pub struct NonBlocking<'a, T, D, S = ()>(pub(super) DeviceCollective<'a, T, D>, pub(super) S);

impl<T, D, S: Copy> Clone for NonBlocking<'_, T, D, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, D, S: Copy> Copy for NonBlocking<'_, T, D, S> {}

/// A call that borrows its group, its device and its buffers.
pub(super) type Running<'a, R> = Pin<Box<dyn Future<Output = Result<R>> + Send + 'a>>;

/// Tells the compiler that a [`Running`] may hold what lives for `'s`.
type Within<'a, 's> = PhantomData<&'a &'s ()>;

impl<'s, T: Element, D: RankDevice<T> + Clone + 'static, S: Lends<'s>> NonBlocking<'_, T, D, S> {
    pub(super) fn start<B: Send + 's, R: Send + 'static>(
        &self,
        mut buffers: B,
        call: impl for<'a> FnOnce(DeviceCollective<'a, T, D>, &'a mut B, Within<'a, 's>) -> Running<'a, R>
        + Send
        + 's,
    ) -> Work<B, R> {
        let (work, complete) = Work::new();
        if let Err(error) = self.0.group.begin_task() {
            complete(buffers, Err(error));
            return work;
        }
        let (group, device) = (self.0.group.clone(), self.0.device.clone());
        let (label, feedback) = (self.0.options.names.label.to_owned(), self.0.options.feedback.cloned());
        let options = Options { is_blocking: false, ..self.0.options.borrowing("", None) };
        self.0.group.submit(self.1.task(self.0.group, async move {
            let options = options.borrowing(&label, feedback.as_ref());
            let on = DeviceCollective { group: &group, device: &device, options, element: PhantomData };
            let result = survive_panic(pin!(async { call(on, &mut buffers, PhantomData).await })).await;
            group.end_task();
            complete(buffers, result);
        }));
        work
    }
}

/// Every non-blocking call shares the progress thread, so a panic in one must end only that one.
fn survive_panic<R>(mut call: Pin<&mut impl Future<Output = Result<R>>>) -> impl Future<Output = Result<R>> {
    std::future::poll_fn(move |context| {
        std::panic::catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(context))).unwrap_or_else(|_| {
            Poll::Ready(Err(Error::new(ErrorKind::Device, "a device or a buffer panicked")))
        })
    })
}
