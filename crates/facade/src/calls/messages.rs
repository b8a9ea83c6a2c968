//! Sends and receives between two ranks.

use std::{
    borrow::{Borrow, BorrowMut},
    sync::Arc,
};

use allfold_algorithms::Algorithm;
use allfold_device::{Bindings, Element, Queue, RankDevice};
use allfold_runtime::{Direction, Request};

use super::{CollectiveStats, DeviceCollective, NonBlocking, scope::Lends};
use crate::{Result, Work, work::Receive};

/// One send or receive of a [`batch`](DeviceCollective::batch).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Message<B> {
    /// What is sent, or filled.
    pub buffer: B,
    /// The other rank.
    pub peer: usize,
    /// The tag that pairs a send with its receive.
    pub tag: u64,
}

impl<B> Message<B> {
    /// A message to or from `peer`.
    pub fn new(buffer: B, peer: usize, tag: u64) -> Self {
        Self { buffer, peer, tag }
    }
}

/// A message whose length was not known before it came.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received<B> {
    /// Its elements.
    pub buffer: B,
    /// The rank that sent it.
    pub from: usize,
    /// What the call did.
    pub stats: CollectiveStats,
}

impl<T: Element, D: RankDevice<T>> DeviceCollective<'_, T, D> {
    /// Sends `buffer` to rank `to`. Messages to one rank with one tag arrive in order.
    ///
    /// It may wait for its receive, and does when it is over 16 KiB. So two ranks that send to each
    /// other first need a [`batch`](Self::batch), or non-blocking calls.
    pub fn send(&self, buffer: &D::Buffer, to: usize, tag: u64) -> Result<CollectiveStats> {
        self.group.block_on(self.transfer(&mut [self.outgoing(buffer, to, tag)?], self.group.request_ids(1)))
    }

    /// Fills `buffer` with the next message from rank `from` that has `tag`. Tags can be taken in
    /// any order. A message of another type or length is an error; [`receive_new`](Self::receive_new) takes
    /// any length.
    pub fn receive(&self, buffer: &mut D::Buffer, from: usize, tag: u64) -> Result<CollectiveStats> {
        self.group.block_on(
            self.transfer(&mut [self.incoming(buffer, Some(from), tag)?], self.group.request_ids(1)),
        )
    }

    /// [`receive`](Self::receive) from any rank, which it returns.
    pub fn receive_any(&self, buffer: &mut D::Buffer, tag: u64) -> Result<(usize, CollectiveStats)> {
        self.group.block_on(self.take_any(buffer, tag, self.group.request_ids(1)))
    }

    /// [`receive`](Self::receive) of a message of any length into a new buffer, from rank `from` or from any.
    pub fn receive_new(&self, from: Option<usize>, tag: u64) -> Result<Received<D::Owned>> {
        self.group.block_on(self.take_new(from, tag, self.group.request_ids(1)))
    }

    /// Runs sends and receives all at once, so that no order among them can deadlock. A rank may
    /// send to itself.
    pub fn batch(
        &self,
        sends: &[Message<&D::Buffer>],
        receives: &mut [Message<&mut D::Buffer>],
    ) -> Result<CollectiveStats> {
        let sends = sends.iter().map(|send| self.outgoing(send.buffer, send.peer, send.tag));
        let receives =
            receives.iter_mut().map(|receive| self.incoming(receive.buffer, Some(receive.peer), receive.tag));
        let mut requests = receives.chain(sends).collect::<Result<Vec<_>>>()?;
        let first_id = self.group.request_ids(requests.len());
        self.group.block_on(self.transfer(&mut requests, first_id))
    }

    async fn take_any(&self, buffer: &mut D::Buffer, tag: u64, id: u64) -> Result<(usize, CollectiveStats)> {
        let mut requests = [self.incoming(buffer, None, tag)?];
        let stats = self.transfer(&mut requests, id).await?;
        Ok((self.group.sender(&requests[0]), stats))
    }

    async fn take_new(&self, from: Option<usize>, tag: u64, id: u64) -> Result<Received<D::Owned>> {
        let begin = || self.begin(self.bind(None, None));
        let mut probe =
            [self.group.request(Direction::From(from), tag, 0, &self.options, begin)?.of_any_length()];
        self.transfer(&mut probe, id).await?;

        let ([probe], mut buffer) = (probe, None);
        let slot = &mut buffer;
        let mut requests = [self.group.resume(probe, move |count| {
            let buffer: &mut D::Owned = { slot }.insert(self.allocate(Some(count))?);
            Ok(self.begin(self.bind(None, Some(buffer.borrow_mut())))?)
        })?];
        let stats = self.transfer(&mut requests, id).await?;
        let from = self.group.sender(&requests[0]);
        drop(requests);
        Ok(Received { buffer: buffer.expect("the receive has made it"), from, stats })
    }

    async fn transfer<Q: Queue>(
        &self,
        requests: &mut [Request<Q>],
        first_id: u64,
    ) -> Result<CollectiveStats> {
        Ok(CollectiveStats::new(
            Algorithm::Direct,
            self.group.transfer(requests, first_id, &self.options).await?,
        ))
    }

    fn outgoing<'b>(&'b self, buffer: &'b D::Buffer, to: usize, tag: u64) -> Result<Request<D::Queue<'b>>> {
        let bytes = self.device.len(buffer) * size_of::<T>();
        let begin = || self.begin(Bindings::new(self.options.element, Some(buffer), None));
        self.group.request(Direction::To(to), tag, bytes, &self.options, begin)
    }

    fn incoming<'b>(
        &'b self,
        buffer: &'b mut D::Buffer,
        from: Option<usize>,
        tag: u64,
    ) -> Result<Request<D::Queue<'b>>> {
        let bytes = self.device.len(buffer) * size_of::<T>();
        let begin = || self.begin(Bindings::new(self.options.element, None, Some(buffer)));
        self.group.request(Direction::From(from), tag, bytes, &self.options, begin)
    }
}

/// The sends and the receives of a batch.
type Batch<I, O> = (Vec<Message<I>>, Vec<Message<O>>);

impl<'s, T: Element, D: RankDevice<T> + Clone + 'static, S: Lends<'s>> NonBlocking<'_, T, D, S> {
    /// Starts [`DeviceCollective::send`].
    pub fn send<I>(&self, buffer: I, to: usize, tag: u64) -> Work<I>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        self.start(buffer, move |on, buffer, _| {
            let buffer = I::borrow(buffer);
            Box::pin(async move {
                on.transfer(&mut [on.outgoing(buffer, to, tag)?], on.group.request_ids(1)).await
            })
        })
    }

    /// Starts [`DeviceCollective::receive`].
    pub fn receive<O>(&self, buffer: O, from: usize, tag: u64) -> Work<O>
    where
        O: BorrowMut<D::Buffer> + Send + 's,
    {
        let receive @ Receive { id, from, .. } = self.new_receive(Some(from), tag);
        let work = self.start(buffer, move |on, buffer, _| {
            let buffer = O::borrow_mut(buffer);
            Box::pin(async move { on.transfer(&mut [on.incoming(buffer, from, tag)?], id).await })
        });
        work.of_receive(receive)
    }

    /// Starts [`DeviceCollective::receive_any`].
    pub fn receive_any<O>(&self, buffer: O, tag: u64) -> Work<O, (usize, CollectiveStats)>
    where
        O: BorrowMut<D::Buffer> + Send + 's,
    {
        let receive @ Receive { id, .. } = self.new_receive(None, tag);
        let work = self.start(buffer, move |on, buffer, _| {
            let buffer = O::borrow_mut(buffer);
            Box::pin(async move { on.take_any(buffer, tag, id).await })
        });
        work.of_receive(receive)
    }

    /// Starts [`DeviceCollective::receive_new`].
    pub fn receive_new(&self, from: Option<usize>, tag: u64) -> Work<(), Received<D::Owned>> {
        let receive @ Receive { id, .. } = self.new_receive(from, tag);
        self.start((), move |on, (), _| Box::pin(async move { on.take_new(from, tag, id).await }))
            .of_receive(receive)
    }

    fn new_receive(&self, from: Option<usize>, tag: u64) -> Receive {
        Receive { group: Arc::downgrade(self.0.group), id: self.0.group.request_ids(1), from, tag }
    }

    /// Starts [`DeviceCollective::batch`].
    pub fn batch<I, O>(&self, sends: Vec<Message<I>>, receives: Vec<Message<O>>) -> Work<Batch<I, O>>
    where
        I: Borrow<D::Buffer> + Send + 's,
        O: BorrowMut<D::Buffer> + Send + 's,
    {
        self.start((sends, receives), |on, (sends, receives), _| {
            Box::pin(async move {
                let mut requests = Vec::new();
                for Message { buffer, peer, tag } in receives {
                    requests.push(on.incoming(O::borrow_mut(buffer), Some(*peer), *tag)?);
                }
                for Message { buffer, peer, tag } in sends {
                    requests.push(on.outgoing(I::borrow(buffer), *peer, *tag)?);
                }
                let first_id = on.group.request_ids(requests.len());
                on.transfer(&mut requests, first_id).await
            })
        })
    }
}
