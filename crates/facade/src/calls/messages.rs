//! Sends and receives between two ranks.

use std::borrow::{Borrow, BorrowMut};

use allfold_algorithms::Algorithm;
use allfold_device::{Bindings, Element, RankDevice};
use allfold_runtime::p2p::Contents;

use super::{CollectiveStats, DeviceCollective, NonBlocking};
use crate::{
    Error, Result, Work,
    runtime::{Request, element_code},
};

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

impl<T: Element, D: RankDevice<T>> DeviceCollective<'_, T, D> {
    /// Sends `buffer` to rank `to`. Messages to one rank with one tag arrive in order.
    ///
    /// It may wait for its receive, and does when it is over 16 KiB. So two ranks that send to each
    /// other first need a [`batch`](Self::batch), or non-blocking calls.
    pub fn send(&self, buffer: &D::Buffer, to: usize, tag: u64) -> Result<CollectiveStats> {
        self.block_on(self.transfer(&mut [self.outgoing(buffer, to, tag)?]))
    }

    /// Fills `buffer` with the next message from rank `from` that has `tag`. Tags can be taken in
    /// any order. A message of another type or length is an error.
    pub fn receive(&self, buffer: &mut D::Buffer, from: usize, tag: u64) -> Result<CollectiveStats> {
        self.block_on(self.transfer(&mut [self.incoming(
            buffer,
            Some(from),
            tag,
            self.group.transfer_id(),
        )?]))
    }

    /// [`receive`](Self::receive) from any rank, which it returns.
    pub fn receive_any(&self, buffer: &mut D::Buffer, tag: u64) -> Result<(usize, CollectiveStats)> {
        self.block_on(self.take_any(buffer, tag, self.group.transfer_id()))
    }

    /// Runs sends and receives all at once, so that no order among them can deadlock. A rank may
    /// send to itself.
    pub fn batch(
        &self,
        sends: &[Message<&D::Buffer>],
        receives: &mut [Message<&mut D::Buffer>],
    ) -> Result<CollectiveStats> {
        let sends = sends.iter().map(|send| self.outgoing(send.buffer, send.peer, send.tag));
        let receives = receives.iter_mut().map(|receive| {
            self.incoming(receive.buffer, Some(receive.peer), receive.tag, self.group.transfer_id())
        });
        self.block_on(self.transfer(&mut receives.chain(sends).collect::<Result<Vec<_>>>()?))
    }

    async fn take_any(&self, buffer: &mut D::Buffer, tag: u64, id: u64) -> Result<(usize, CollectiveStats)> {
        let mut requests = [self.incoming(buffer, None, tag, id)?];
        let stats = self.transfer(&mut requests).await?;
        let sender = self.group.health.members.iter().position(|&rank| Some(rank) == requests[0].peer());
        Ok((sender.expect("messages come from members"), stats))
    }

    async fn transfer<Q: allfold_device::Queue>(
        &self,
        requests: &mut [Request<Q>],
    ) -> Result<CollectiveStats> {
        Ok(CollectiveStats::new(Algorithm::Direct, self.group.transfer(requests, &self.options.call).await?))
    }

    fn outgoing<'b>(&'b self, buffer: &'b D::Buffer, to: usize, tag: u64) -> Result<Request<D::Queue<'b>>> {
        let (peer, contents) = (self.member("send", to)?, self.contents(buffer)?);
        let queue = self.device.begin(Bindings::new(self.options.element, Some(buffer), None))?;
        Ok(Request::new(queue, self.group.transfer_id(), true, Some(peer), tag, contents))
    }

    fn incoming<'b>(
        &'b self,
        buffer: &'b mut D::Buffer,
        from: Option<usize>,
        tag: u64,
        id: u64,
    ) -> Result<Request<D::Queue<'b>>> {
        let (peer, contents) =
            (from.map(|from| self.member("receive", from)).transpose()?, self.contents(buffer)?);
        let queue = self.device.begin(Bindings::new(self.options.element, None, Some(buffer)))?;
        Ok(Request::new(queue, id, false, peer, tag, contents))
    }

    fn contents(&self, buffer: &D::Buffer) -> Result<Contents> {
        let (element, count) = (self.options.element, self.count(buffer)? as u64);
        Ok(Contents { element: element_code(element), element_bytes: element.size() as u16, count })
    }

    /// The number in the world of the group's `rank`.
    fn member(&self, call: &str, rank: usize) -> Result<usize> {
        let refusal =
            || Error::invalid(format!("{call}: rank {rank} is not in a group of {}", self.group.size()));
        self.group.health.members.get(rank).copied().ok_or_else(refusal)
    }
}

/// The sends and the receives of a batch.
type Batch<I, O> = (Vec<Message<I>>, Vec<Message<O>>);

impl<T: Element, D: RankDevice<T> + Clone + 'static> NonBlocking<'_, T, D> {
    /// Starts [`DeviceCollective::send`].
    pub fn send<I>(&self, buffer: I, to: usize, tag: u64) -> Work<I>
    where
        I: Borrow<D::Buffer> + Send + 'static,
    {
        self.start(buffer, move |on, buffer| {
            let buffer = I::borrow(buffer);
            Box::pin(async move { on.transfer(&mut [on.outgoing(buffer, to, tag)?]).await })
        })
    }

    /// Starts [`DeviceCollective::receive`].
    pub fn receive<O>(&self, buffer: O, from: usize, tag: u64) -> Work<O>
    where
        O: BorrowMut<D::Buffer> + Send + 'static,
    {
        let id = self.0.group.transfer_id();
        self.start(buffer, move |on, buffer| {
            let buffer = O::borrow_mut(buffer);
            Box::pin(async move { on.transfer(&mut [on.incoming(buffer, Some(from), tag, id)?]).await })
        })
        .of_receive(self.0.group, id)
    }

    /// Starts [`DeviceCollective::receive_any`].
    pub fn receive_any<O>(&self, buffer: O, tag: u64) -> Work<O, (usize, CollectiveStats)>
    where
        O: BorrowMut<D::Buffer> + Send + 'static,
    {
        let id = self.0.group.transfer_id();
        self.start(buffer, move |on, buffer| {
            let buffer = O::borrow_mut(buffer);
            Box::pin(async move { on.take_any(buffer, tag, id).await })
        })
        .of_receive(self.0.group, id)
    }

    /// Starts [`DeviceCollective::batch`].
    pub fn batch<I, O>(&self, sends: Vec<Message<I>>, receives: Vec<Message<O>>) -> Work<Batch<I, O>>
    where
        I: Borrow<D::Buffer> + Send + 'static,
        O: BorrowMut<D::Buffer> + Send + 'static,
    {
        self.start((sends, receives), |on, (sends, receives)| {
            Box::pin(async move {
                let mut requests = Vec::new();
                for Message { buffer, peer, tag } in receives {
                    requests.push(on.incoming(
                        O::borrow_mut(buffer),
                        Some(*peer),
                        *tag,
                        on.group.transfer_id(),
                    )?);
                }
                for Message { buffer, peer, tag } in sends {
                    requests.push(on.outgoing(I::borrow(buffer), *peer, *tag)?);
                }
                on.transfer(&mut requests).await
            })
        })
    }
}
