//! Uses every public item of the release, as its signature allowed. If this stops compiling, so may a
//! user's program. A function here repeats an item's signature and passes its arguments on; one
//! called `traits_N` returns its argument as the traits that it implements, auto traits included.
//! `Required` implements only what a trait requires, and `Overridden` all of it.
#![cfg(all(feature = "cuda", feature = "wgpu"))]

use std::{
    borrow::{Borrow, BorrowMut},
    fmt::{Debug, Display},
    hash::Hash,
    marker::PhantomData,
    ops::{Deref, DerefMut, RangeBounds},
    panic::{RefUnwindSafe, UnwindSafe},
    path::PathBuf,
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use allfold::{cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DriverError}, *};
use serde::{Deserialize, Serialize};

mod device_area_api {
    use super::*;
    fn variants(this: device::Area) { match this { device::Area::Input | device::Area::Output(..) | device::Area::Scratch => {} } }
    fn output_variant(a0: usize) -> device::Area { device::Area::Output(a0) }
    fn traits_0(this: device::Area) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq { this }
}

mod device_bindings_api {
    use super::*;
    fn fields<'a, B: ?Sized, K>(this: device::Bindings<'a, B, K>) -> (ElementType, Option<&'a B>, device::Outputs<'a, B>, usize, Option<device::Combine<'a, K>>, Option<&'a B>,) { (this.element, this.input, this.outputs, this.scratch_bytes, this.combine, this.factor,) }
    fn new<'a, B: ?Sized, K>(element: ElementType, input: Option<&'a B>, outputs: impl IntoIterator<Item = &'a mut B>) -> device::Bindings<'a, B, K> { <device::Bindings<'a, B, K>>::new(element, input, outputs) }
    fn traits_0<'a, B: ?Sized + Sync + Send, K: Sync>(this: device::Bindings<'a, B, K>) -> impl Send { this }
    fn traits_1<'a, B: ?Sized + Sync, K: Sync>(this: device::Bindings<'a, B, K>) -> impl Sync { this }
    fn traits_2<'a, B: ?Sized, K>(this: device::Bindings<'a, B, K>) -> impl Unpin { this }
    fn traits_3<'a, B: ?Sized + RefUnwindSafe, K: RefUnwindSafe>(this: device::Bindings<'a, B, K>) -> impl RefUnwindSafe { this }
}

mod device_combine_api {
    use super::*;
    fn variants<'a, K>(this: device::Combine<'a, K>) { match this { device::Combine::Op(..) | device::Combine::Kernel(..) => {} _ => {} } }
    fn op_variant<'a, K>(a0: ReduceOp) -> device::Combine<'a, K> { device::Combine::Op(a0) }
    fn kernel_variant<'a, K>(a0: &'a K) -> device::Combine<'a, K> { device::Combine::Kernel(a0) }
    fn traits_0<'a, K: Sync>(this: device::Combine<'a, K>) -> impl Send + Sync { this }
    fn traits_1<'a, K>(this: device::Combine<'a, K>) -> impl Unpin { this }
    fn traits_2<'a, K: RefUnwindSafe>(this: device::Combine<'a, K>) -> impl UnwindSafe + RefUnwindSafe { this }
}

mod device_device_error_api {
    use super::*;
    fn new(kind: device::DeviceErrorKind, message: impl Into<String>) -> device::DeviceError { device::DeviceError::new(kind, message) }
    fn kind(this: &device::DeviceError) -> device::DeviceErrorKind { device::DeviceError::kind(this) }
    fn traits_0(this: device::DeviceError) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + From<DriverError> + Clone + Debug + std::error::Error + Display { this }
}

mod device_device_error_kind_api {
    use super::*;
    fn variants(this: device::DeviceErrorKind) { match this { device::DeviceErrorKind::InvalidArgument | device::DeviceErrorKind::Unsupported | device::DeviceErrorKind::Failed => {} _ => {} } }
    fn traits_0(this: device::DeviceErrorKind) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq { this }
}

mod device_download_api {
    use super::*;
    fn alias(this: device::Download) -> u64 { this }
}

mod device_factor_api {
    use super::*;
    fn variants<'a, B: ?Sized>(this: device::Factor<'a, B>) { match this { device::Factor::Number(..) | device::Factor::Buffer(..) => {} } }
    fn number_variant<'a, B: ?Sized>(a0: f64) -> device::Factor<'a, B> { device::Factor::Number(a0) }
    fn buffer_variant<'a, B: ?Sized>(a0: &'a B) -> device::Factor<'a, B> { device::Factor::Buffer(a0) }
    fn traits_0<'a, B: ?Sized + Sync>(this: device::Factor<'a, B>) -> impl Send + Sync { this }
    fn traits_1<'a, B: ?Sized>(this: device::Factor<'a, B>) -> impl Unpin { this }
    fn traits_2<'a, B: ?Sized + RefUnwindSafe>(this: device::Factor<'a, B>) -> impl UnwindSafe + RefUnwindSafe { this }
}

mod device_local_call_api {
    use super::*;
    fn fields<'a, T: Element, D: RankDevice<T>>(this: device::LocalCall<'a, T, D>) -> (device::LocalCollective, Vec<(&'a D, &'a mut D::Buffer)>, usize, Option<device::Combine<'a, D::Kernel>>, Option<f64>, Option<device::Factor<'a, D::Buffer>>, Duration,) { (this.collective, this.buffers, this.root, this.combine, this.divisor, this.factor, this.timeout,) }
    fn new<'a, T: Element, D: RankDevice<T>>(collective: device::LocalCollective, buffers: Vec<(&'a D, &'a mut D::Buffer)>, root: usize, timeout: Duration) -> device::LocalCall<'a, T, D> { <device::LocalCall<'a, T, D>>::new(collective, buffers, root, timeout) }
    fn traits_0<'a, T: Element, D: RankDevice<T>>(this: device::LocalCall<'a, T, D>) -> impl Send + Sync + Unpin { this }
    fn traits_1<'a, T: Element, D: RankDevice<T> + RefUnwindSafe>(this: device::LocalCall<'a, T, D>) -> impl RefUnwindSafe where D::Kernel: RefUnwindSafe, D::Buffer: RefUnwindSafe { this }
}

mod device_local_collective_api {
    use super::*;
    fn variants(this: device::LocalCollective) { match this { device::LocalCollective::Reduce | device::LocalCollective::Broadcast | device::LocalCollective::AllReduce => {} } }
    fn traits_0(this: device::LocalCollective) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq { this }
}

mod device_local_device_api {
    use super::*;
    fn supertraits<T: Element, X: device::LocalDevice<T>>(this: X) -> impl RankDevice<T> + Sized { this }
    fn run_local<T: Element, X: device::LocalDevice<T> + ?Sized>(call: device::LocalCall<'_, T, X>) -> device::Result<()> { <X as device::LocalDevice<T>>::run_local(call) }
    impl<T: Element, S, B: ?Sized, O, K, Q> device::LocalDevice<T> for rank_device_api::Required<S, B, O, K, Q> where Self: RankDevice<T> {
        fn run_local(call: device::LocalCall<'_, T, Self>) -> device::Result<()> { loop {} }
    }
    fn traits_0<T: Element>(this: Cuda) -> impl device::LocalDevice<T> { this }
    fn traits_1<T: Element>(this: Host) -> impl device::LocalDevice<T> { this }
    fn traits_2<T: Element>(this: Wgpu) -> impl device::LocalDevice<T> { this }
}

mod device_operand_api {
    use super::*;
    fn variants<'a>(this: device::Operand<'a>) { match this { device::Operand::Local(..) | device::Operand::Remote(..) => {} _ => {} } }
    fn local_variant<'a>(a0: device::Span) -> device::Operand<'a> { device::Operand::Local(a0) }
    fn remote_variant<'a>(a0: &'a [u8]) -> device::Operand<'a> { device::Operand::Remote(a0) }
    fn traits_0<'a>(this: device::Operand<'a>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug { this }
}

mod device_operands_api {
    use super::*;
    fn new<'a>(count: usize, get: &'a dyn Fn(usize) -> device::Operand<'a>) -> device::Operands<'a> { <device::Operands<'a>>::new(count, get) }
    fn iter<'a>(this: &device::Operands<'a>) -> impl ExactSizeIterator<Item = device::Operand<'a>> + Clone + use<'a> { <device::Operands<'a>>::iter(this) }
    fn traits_0<'a>(this: device::Operands<'a>) -> impl Unpin + Clone + Copy { this }
}

mod device_outputs_api {
    use super::*;
    fn into_buffers<'a, B: ?Sized>(this: device::Outputs<'a, B>) -> impl ExactSizeIterator<Item = &'a mut B> { <device::Outputs<'a, B>>::into_buffers(this) }
    fn traits_0<'a, B: ?Sized + Send>(this: device::Outputs<'a, B>) -> impl Send { this }
    fn traits_1<'a, B: ?Sized + Sync>(this: device::Outputs<'a, B>) -> impl Sync { this }
    fn traits_2<'a, B: ?Sized>(this: device::Outputs<'a, B>) -> impl Unpin + Deref<Target = [&'a mut B]> { this }
    fn traits_3<'a, B: ?Sized + RefUnwindSafe>(this: device::Outputs<'a, B>) -> impl RefUnwindSafe { this }
    fn traits_4<B: ?Sized>(this: device::Outputs<'_, B>) -> impl DerefMut { this }
}

mod device_queue_api {
    use super::*;
    fn supertraits<X: device::Queue>(this: X) -> impl Send { this }
    fn as_object(this: &dyn device::Queue) {}
    fn copy<X: device::Queue + ?Sized>(this: &mut X, to: device::Span, from: device::Operand<'_>) -> device::Result<()> { <X as device::Queue>::copy(this, to, from) }
    fn reduce<X: device::Queue + ?Sized>(this: &mut X, to: device::Span, operands: device::Operands<'_>, divisor: Option<f64>) -> device::Result<()> { <X as device::Queue>::reduce(this, to, operands, divisor) }
    fn scale<X: device::Queue + ?Sized>(this: &mut X, to: device::Span, from: device::Span, factor: Option<f64>) -> device::Result<()> { <X as device::Queue>::scale(this, to, from, factor) }
    fn is_staged<X: device::Queue + ?Sized>(this: &X) -> bool { <X as device::Queue>::is_staged(this) }
    fn is_exact<X: device::Queue + ?Sized>(this: &X) -> bool { <X as device::Queue>::is_exact(this) }
    fn memory<'s, X: device::Queue + ?Sized>(this: &'s X, span: device::Span) -> Option<&'s [u8]> { <X as device::Queue>::memory(this, span) }
    fn reduce_and_forward<X: device::Queue + ?Sized>(this: &mut X, to: device::Span, operands: device::Operands<'_>, divisor: Option<f64>, slot: &mut [u8]) -> device::Result<()> { <X as device::Queue>::reduce_and_forward(this, to, operands, divisor, slot) }
    fn start_download<X: device::Queue + ?Sized>(this: &mut X, from: device::Span) -> device::Result<device::Download> { <X as device::Queue>::start_download(this, from) }
    fn poll_download<'s, X: device::Queue + ?Sized>(this: &'s mut X, download: device::Download) -> device::Result<Option<&'s [u8]>> { <X as device::Queue>::poll_download(this, download) }
    fn end_download<X: device::Queue + ?Sized>(this: &mut X, download: device::Download) { <X as device::Queue>::end_download(this, download) }
    fn has_room<X: device::Queue + ?Sized>(this: &mut X) -> device::Result<bool> { <X as device::Queue>::has_room(this) }
    fn is_finished<X: device::Queue + ?Sized>(this: &mut X) -> device::Result<bool> { <X as device::Queue>::is_finished(this) }
    struct Required<S>(S);
    impl<S: Send> device::Queue for Required<S> {
        fn copy(&mut self, to: device::Span, from: device::Operand<'_>) -> device::Result<()> { loop {} }
        fn reduce(&mut self, to: device::Span, operands: device::Operands<'_>, divisor: Option<f64>) -> device::Result<()> { loop {} }
        fn scale(&mut self, to: device::Span, from: device::Span, factor: Option<f64>) -> device::Result<()> { loop {} }
    }
    struct Overridden<S>(S);
    impl<S: Send> device::Queue for Overridden<S> {
        fn copy(&mut self, to: device::Span, from: device::Operand<'_>) -> device::Result<()> { loop {} }
        fn reduce(&mut self, to: device::Span, operands: device::Operands<'_>, divisor: Option<f64>) -> device::Result<()> { loop {} }
        fn scale(&mut self, to: device::Span, from: device::Span, factor: Option<f64>) -> device::Result<()> { loop {} }
        fn is_staged(&self) -> bool { loop {} }
        fn is_exact(&self) -> bool { loop {} }
        fn memory(&self, span: device::Span) -> Option<&[u8]> { loop {} }
        fn reduce_and_forward(&mut self, to: device::Span, operands: device::Operands<'_>, divisor: Option<f64>, slot: &mut [u8]) -> device::Result<()> { loop {} }
        fn start_download(&mut self, from: device::Span) -> device::Result<device::Download> { loop {} }
        fn poll_download(&mut self, download: device::Download) -> device::Result<Option<&[u8]>> { loop {} }
        fn end_download(&mut self, download: device::Download) { loop {} }
        fn has_room(&mut self) -> device::Result<bool> { loop {} }
        fn is_finished(&mut self) -> device::Result<bool> { loop {} }
    }
}

mod device_result_api {
    use super::*;
    fn alias<T, E>(this: device::Result<T, E>) -> std::result::Result<T, E> { this }
    fn default_error<T>(this: device::Result<T>) -> std::result::Result<T, device::DeviceError> { this }
}

mod device_span_api {
    use super::*;
    fn fields(this: device::Span) -> (device::Area, usize, usize,) { (this.area, this.offset, this.len,) }
    fn literal(this: device::Span) -> device::Span { device::Span { area: this.area, offset: this.offset, len: this.len } }
    fn traits_0(this: device::Span) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq { this }
}

mod transport_doorbell_api {
    use super::*;
    fn new() -> transport::Doorbell { transport::Doorbell::new() }
    fn ring(this: &transport::Doorbell) { transport::Doorbell::ring(this) }
    fn sleep_unless(this: &transport::Doorbell, timeout: Duration, has_news: impl FnOnce() -> bool) { transport::Doorbell::sleep_unless(this, timeout, has_news) }
    fn traits_0(this: transport::Doorbell) -> impl Send + Sync + Unpin + Clone + Default { this }
}

mod transport_event_api {
    use super::*;
    fn variants(this: transport::Event) { match this { transport::Event::Notice(..) | transport::Event::Lost(..) => {} _ => {} } }
    fn notice_variant(a0: usize, a1: Vec<u8>) -> transport::Event { transport::Event::Notice(a0, a1) }
    fn lost_variant(a0: usize, a1: transport::TransportError) -> transport::Event { transport::Event::Lost(a0, a1) }
    fn traits_0(this: transport::Event) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug { this }
}

mod transport_frame_api {
    use super::*;
    fn alias<'a>(this: transport::Frame<'a>) -> (&'a transport::Header, &'a [u8]) { this }
}

mod transport_header_api {
    use super::*;
    const BYTES: usize = transport::Header::BYTES;
    fn from_bytes(bytes: [u8; 40]) -> transport::Header { transport::Header::from_bytes(bytes) }
    fn as_bytes<'s>(this: &'s transport::Header) -> &'s [u8; 40] { transport::Header::as_bytes(this) }
    fn traits_0(this: transport::Header) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + bytemuck::Pod + bytemuck::Zeroable { this }
}

mod transport_link_api {
    use super::*;
    fn fields(this: transport::Link) -> (Box<dyn transport::Sender>, Box<dyn transport::Receiver>, usize, usize,) { (this.sender, this.receiver, this.max_payload, this.window,) }
    const MIN_PAYLOAD: usize = transport::Link::MIN_PAYLOAD;
    fn new(sender: impl transport::Sender + 'static, receiver: impl transport::Receiver + 'static, max_payload: usize) -> transport::Link { transport::Link::new(sender, receiver, max_payload) }
    fn traits_0(this: transport::Link) -> impl Send + Unpin { this }
}

mod transport_listener_api {
    use super::*;
    fn alias(this: transport::Listener) -> Arc<dyn Fn(transport::Event) + Send + Sync> { this }
}

mod transport_memory_transport_api {
    use super::*;
    fn world(size: usize) -> Vec<transport::MemoryTransport> { transport::MemoryTransport::world(size) }
    fn world_with_capacity(size: usize, max_payload: usize, frames: usize) -> Vec<transport::MemoryTransport> { transport::MemoryTransport::world_with_capacity(size, max_payload, frames) }
    fn traits_0(this: transport::MemoryTransport) -> impl Send + Sync + Unpin + transport::Transport { this }
}

mod transport_receiver_api {
    use super::*;
    fn supertraits<X: transport::Receiver>(this: X) -> impl Send { this }
    fn as_object(this: &dyn transport::Receiver) {}
    fn poll<X: transport::Receiver + ?Sized>(this: &mut X) -> transport::Result<bool> { <X as transport::Receiver>::poll(this) }
    fn frame<'s, X: transport::Receiver + ?Sized>(this: &'s X) -> transport::Frame<'s> { <X as transport::Receiver>::frame(this) }
    fn release<X: transport::Receiver + ?Sized>(this: &mut X) { <X as transport::Receiver>::release(this) }
    struct Required<S>(S);
    impl<S: Send> transport::Receiver for Required<S> {
        fn poll(&mut self) -> transport::Result<bool> { loop {} }
        fn frame(&self) -> transport::Frame<'_> { loop {} }
        fn release(&mut self) { loop {} }
    }
}

mod transport_result_api {
    use super::*;
    fn alias<T, E>(this: transport::Result<T, E>) -> std::result::Result<T, E> { this }
    fn default_error<T>(this: transport::Result<T>) -> std::result::Result<T, transport::TransportError> { this }
}

mod transport_sender_api {
    use super::*;
    fn supertraits<X: transport::Sender>(this: X) -> impl Send { this }
    fn as_object(this: &dyn transport::Sender) {}
    fn reserve<'s, X: transport::Sender + ?Sized>(this: &'s mut X, len: usize) -> transport::Result<Option<&'s mut [u8]>> { <X as transport::Sender>::reserve(this, len) }
    fn commit<X: transport::Sender + ?Sized>(this: &mut X, header: &transport::Header) -> transport::Result<()> { <X as transport::Sender>::commit(this, header) }
    fn send<X: transport::Sender + ?Sized>(this: &mut X, header: &transport::Header, payload: &[u8]) -> transport::Result<bool> { <X as transport::Sender>::send(this, header, payload) }
    struct Required<S>(S);
    impl<S: Send> transport::Sender for Required<S> {
        fn reserve(&mut self, len: usize) -> transport::Result<Option<&mut [u8]>> { loop {} }
        fn commit(&mut self, header: &transport::Header) -> transport::Result<()> { loop {} }
    }
    struct Overridden<S>(S);
    impl<S: Send> transport::Sender for Overridden<S> {
        fn reserve(&mut self, len: usize) -> transport::Result<Option<&mut [u8]>> { loop {} }
        fn commit(&mut self, header: &transport::Header) -> transport::Result<()> { loop {} }
        fn send(&mut self, header: &transport::Header, payload: &[u8]) -> transport::Result<bool> { loop {} }
    }
}

mod transport_site_api {
    use super::*;
    fn fields(this: transport::Site) -> (u64, bool, Option<usize>,) { (this.host, this.shares_memory, this.cores,) }
    fn new(host: u64, shares_memory: bool) -> transport::Site { transport::Site::new(host, shares_memory) }
    fn traits_0(this: transport::Site) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq { this }
}

mod transport_transport_api {
    use super::*;
    fn supertraits<X: transport::Transport>(this: X) -> impl Send + Sync + 'static { this }
    fn as_object(this: &dyn transport::Transport) {}
    fn rank<X: transport::Transport + ?Sized>(this: &X) -> usize { <X as transport::Transport>::rank(this) }
    fn world_size<X: transport::Transport + ?Sized>(this: &X) -> usize { <X as transport::Transport>::world_size(this) }
    fn open<X: transport::Transport + ?Sized>(this: &X, peer: usize) -> transport::Result<transport::Link> { <X as transport::Transport>::open(this, peer) }
    fn doorbell<'s, X: transport::Transport + ?Sized>(this: &'s X) -> &'s transport::Doorbell { <X as transport::Transport>::doorbell(this) }
    fn notify<X: transport::Transport + ?Sized>(this: &X, peer: usize, notice: &[u8]) { <X as transport::Transport>::notify(this, peer, notice) }
    fn listen<X: transport::Transport + ?Sized>(this: &X, listener: transport::Listener) { <X as transport::Transport>::listen(this, listener) }
    fn close<X: transport::Transport + ?Sized>(this: &X, patience: Duration) { <X as transport::Transport>::close(this, patience) }
    fn poll<X: transport::Transport + ?Sized>(this: &X) { <X as transport::Transport>::poll(this) }
    fn rest<X: transport::Transport + ?Sized>(this: &X) { <X as transport::Transport>::rest(this) }
    fn site<X: transport::Transport + ?Sized>(this: &X, rank: usize) -> transport::Site { <X as transport::Transport>::site(this, rank) }
    fn link_name<X: transport::Transport + ?Sized>(this: &X, peer: usize) -> &'static str { <X as transport::Transport>::link_name(this, peer) }
    struct Required<S>(S);
    impl<S: Send + Sync + 'static> transport::Transport for Required<S> {
        fn rank(&self) -> usize { loop {} }
        fn world_size(&self) -> usize { loop {} }
        fn open(&self, peer: usize) -> transport::Result<transport::Link> { loop {} }
        fn doorbell(&self) -> &transport::Doorbell { loop {} }
        fn notify(&self, peer: usize, notice: &[u8]) { loop {} }
        fn listen(&self, listener: transport::Listener) { loop {} }
        fn close(&self, patience: Duration) { loop {} }
    }
    struct Overridden<S>(S);
    impl<S: Send + Sync + 'static> transport::Transport for Overridden<S> {
        fn rank(&self) -> usize { loop {} }
        fn world_size(&self) -> usize { loop {} }
        fn open(&self, peer: usize) -> transport::Result<transport::Link> { loop {} }
        fn doorbell(&self) -> &transport::Doorbell { loop {} }
        fn notify(&self, peer: usize, notice: &[u8]) { loop {} }
        fn listen(&self, listener: transport::Listener) { loop {} }
        fn close(&self, patience: Duration) { loop {} }
        fn poll(&self) { loop {} }
        fn rest(&self) { loop {} }
        fn site(&self, rank: usize) -> transport::Site { loop {} }
        fn link_name(&self, peer: usize) -> &'static str { loop {} }
    }
}

mod transport_transport_error_api {
    use super::*;
    fn new(kind: transport::TransportErrorKind, message: impl Into<String>) -> transport::TransportError { transport::TransportError::new(kind, message) }
    fn left(rank: usize) -> transport::TransportError { transport::TransportError::left(rank) }
    fn kind(this: &transport::TransportError) -> transport::TransportErrorKind { transport::TransportError::kind(this) }
    fn traits_0(this: transport::TransportError) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + std::error::Error + Display { this }
}

mod transport_transport_error_kind_api {
    use super::*;
    fn variants(this: transport::TransportErrorKind) { match this { transport::TransportErrorKind::Config | transport::TransportErrorKind::Setup | transport::TransportErrorKind::Left(..) | transport::TransportErrorKind::Lost(..) | transport::TransportErrorKind::Io => {} _ => {} } }
    fn left_variant(a0: usize) -> transport::TransportErrorKind { transport::TransportErrorKind::Left(a0) }
    fn lost_variant(a0: usize) -> transport::TransportErrorKind { transport::TransportErrorKind::Lost(a0) }
    fn traits_0(this: transport::TransportErrorKind) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq { this }
}

mod algorithm_api {
    use super::*;
    fn variants(this: Algorithm) { match this { Algorithm::Direct | Algorithm::Ring | Algorithm::Pairwise | Algorithm::RecursiveDoubling | Algorithm::RecursiveHalving | Algorithm::Circulant | Algorithm::Tree | Algorithm::Hierarchical | Algorithm::Bruck | Algorithm::Broadcast | Algorithm::Dissemination => {} _ => {} } }
    const ALL: &[Algorithm] = Algorithm::ALL;
    fn traits_0(this: Algorithm) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash + Display + FromStr<Err: Clone + std::error::Error + Send + Sync + 'static> { this }
}

mod collective_api {
    use super::*;
    fn variants(this: Collective) { match this { Collective::AllReduce | Collective::Reduce | Collective::ReduceScatter | Collective::Broadcast | Collective::AllGather | Collective::AllGatherV | Collective::Gather | Collective::Scatter | Collective::AllToAll | Collective::Barrier => {} _ => {} } }
    const ALL: &[Collective] = Collective::ALL;
    fn reduces(this: Collective) -> bool { Collective::reduces(this) }
    fn traits_0(this: Collective) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash + Display + FromStr<Err: Clone + std::error::Error + Send + Sync + 'static> { this }
}

mod cuda_api {
    use super::*;
    fn view<'a, T: Element>(view: &'a CudaView<'_, T>) -> &'a (dyn CudaBuffer<T> + 'static) { Cuda::view::<T>(view) }
    fn view_mut<'a, T: Element>(view: &'a mut CudaViewMut<'_, T>) -> &'a mut (dyn CudaBuffer<T> + 'static) { Cuda::view_mut::<T>(view) }
    fn count() -> device::Result<usize> { Cuda::count() }
    fn new(ordinal: usize) -> device::Result<Cuda> { Cuda::new(ordinal) }
    fn on_stream(stream: Arc<CudaStream>) -> device::Result<Cuda> { Cuda::on_stream(stream) }
    fn direct(this: Cuda, is_direct: bool) -> Cuda { Cuda::direct(this, is_direct) }
    fn stream<'s>(this: &'s Cuda) -> &'s Arc<CudaStream> { Cuda::stream(this) }
    fn traits_0(this: Cuda) -> impl Send + Sync + Unpin + Clone + Debug { this }
    fn traits_1<T: Element>(this: Cuda) -> impl RankDevice<T, Buffer = dyn CudaBuffer<T>, Owned = CudaSlice<T>, Kernel = CudaKernel<T>> { this }
}

mod cuda_buffer_api {
    use super::*;
    fn supertraits<T, X: CudaBuffer<T>>(this: X) -> impl Send + Sync { this }
    fn as_object<T>(this: &dyn CudaBuffer<T>) {}
    fn owned<T: Element>(this: CudaSlice<T>) -> impl BorrowMut<dyn CudaBuffer<T>> { this }
    fn shared_pointer<T: Element>(this: Arc<CudaPointer<T>>) -> impl Borrow<dyn CudaBuffer<T>> { this }
    fn shared<T: Element>(this: Arc<CudaSlice<T>>) -> impl Borrow<dyn CudaBuffer<T>> { this }
    fn len<T, X: CudaBuffer<T> + ?Sized>(this: &X) -> usize { <X as CudaBuffer<T>>::len(this) }
    fn is_empty<T, X: CudaBuffer<T> + ?Sized>(this: &X) -> bool { <X as CudaBuffer<T>>::is_empty(this) }
    fn address<T, X: CudaBuffer<T> + ?Sized>(this: &X) -> u64 { <X as CudaBuffer<T>>::address(this) }
    fn traits_0<T: Element>(this: CudaSlice<T>) -> impl CudaBuffer<T> { this }
    fn traits_1<T: Element>(this: CudaViewMut<'_, T>) -> impl CudaBuffer<T> { this }
    fn traits_2<T: Element>(this: CudaView<'_, T>) -> impl CudaBuffer<T> { this }
    fn traits_3<T: Element>(this: CudaPointer<T>) -> impl CudaBuffer<T> { this }
}

mod cuda_kernel_api {
    use super::*;
    fn new<T: Element>(device: &Cuda, snippet: &str) -> device::Result<CudaKernel<T>> { <CudaKernel<T>>::new(device, snippet) }
    fn traits_0<T>(this: CudaKernel<T>) -> impl Send + Sync + Unpin + Debug { this }
}

mod cuda_pointer_api {
    use super::*;
    fn new<T: Element>(address: u64, len: usize) -> CudaPointer<T> { unsafe { <CudaPointer<T>>::new(address, len) } }
    fn traits_0<T>(this: CudaPointer<T>) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe { this }
    fn traits_1<T: Debug>(this: CudaPointer<T>) -> impl Debug { this }
    fn traits_2<T: Element>(this: CudaPointer<T>) -> impl Borrow<dyn CudaBuffer<T>> + BorrowMut<dyn CudaBuffer<T>> { this }
}

mod dtype_api {
    use super::*;
    fn variants(this: DType) { match this { DType::I8 | DType::I16 | DType::I32 | DType::I64 | DType::U8 | DType::U16 | DType::U32 | DType::U64 | DType::F16 | DType::Bf16 | DType::F32 | DType::F64 | DType::Bool => {} _ => {} } }
    const ALL: &[DType] = DType::ALL;
    const fn size(this: DType) -> usize { DType::size(this) }
    const fn is_float(this: DType) -> bool { DType::is_float(this) }
    fn traits_0(this: DType) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash + Display + FromStr<Err = device::DeviceError> { this }
    fn traits_1(this: ElementType) -> impl From<DType> { this }
}

mod element_api {
    use super::*;
    fn supertraits<X: Element>(this: X) -> impl bytemuck::NoUninit + bytemuck::Zeroable + Send + Sync { this }
    fn type_constant<X: Element + ?Sized>() -> ElementType { X::TYPE }
    fn traits_0<T: PlainData>(this: T) -> impl Element { this }
    fn traits_1(this: i8) -> impl Element { this }
    fn traits_2(this: i16) -> impl Element { this }
    fn traits_3(this: i32) -> impl Element { this }
    fn traits_4(this: i64) -> impl Element { this }
    fn traits_5(this: u8) -> impl Element { this }
    fn traits_6(this: u16) -> impl Element { this }
    fn traits_7(this: u32) -> impl Element { this }
    fn traits_8(this: u64) -> impl Element { this }
    fn traits_9(this: f16) -> impl Element { this }
    fn traits_10(this: bf16) -> impl Element { this }
    fn traits_11(this: f32) -> impl Element { this }
    fn traits_12(this: f64) -> impl Element { this }
    fn traits_13(this: bool) -> impl Element { this }
}

mod element_type_api {
    use super::*;
    fn variants(this: ElementType) { match this { ElementType::Builtin(..) | ElementType::Plain(..) => {} _ => {} } }
    fn builtin_variant(a0: DType) -> ElementType { ElementType::Builtin(a0) }
    fn plain_variant(a0: usize) -> ElementType { ElementType::Plain(a0) }
    const fn size(this: ElementType) -> usize { ElementType::size(this) }
    fn traits_0(this: ElementType) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash + Display { this }
}

mod host_api {
    use super::*;
    const VALUE: Host = Host;
    fn traits_0(this: Host) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default { this }
    fn traits_1<T: Element>(this: Host) -> impl RankDevice<T, Buffer = [T], Owned = Vec<T>, Kernel = HostKernel<T>> { this }
}

mod host_kernel_api {
    use super::*;
    fn new<T: Element>(combine: impl Fn(&mut [T], &[T]) + Send + Sync + 'static) -> HostKernel<T> { <HostKernel<T>>::new(combine) }
    fn traits_0<T>(this: HostKernel<T>) -> impl Send + Sync + Unpin { this }
    fn traits_1<T: Element>(this: HostKernel<T>) -> impl Debug { this }
}

mod plain_data_api {
    use super::*;
    fn supertraits<X: PlainData>(this: X) -> impl bytemuck::Pod + Send + Sync { this }
    #[derive(Clone, Copy)]
    #[repr(transparent)]
    struct Required<S>(S);
    unsafe impl<S: bytemuck::Pod> bytemuck::Zeroable for Required<S> {}
    unsafe impl<S: bytemuck::Pod> bytemuck::Pod for Required<S> {}
    impl<S: bytemuck::Pod + Send + Sync> PlainData for Required<S> {}
}

mod rank_device_api {
    use super::*;
    fn supertraits<T: Element, X: RankDevice<T>>(this: X) -> impl Send + Sync { this }
    fn len<T: Element, X: RankDevice<T> + ?Sized>(this: &X, buffer: &X::Buffer) -> usize { <X as RankDevice<T>>::len(this, buffer) }
    fn allocate<T: Element, X: RankDevice<T> + ?Sized>(this: &X, len: usize) -> device::Result<X::Owned> { <X as RankDevice<T>>::allocate(this, len) }
    fn begin<'a, T: Element, X: RankDevice<T> + ?Sized>(this: &'a X, bindings: device::Bindings<'a, X::Buffer, X::Kernel>) -> device::Result<X::Queue<'a>> { <X as RankDevice<T>>::begin(this, bindings) }
    fn bounds<'a, T: Element, X: RankDevice<T>>(buffer: &'a X::Buffer, owned: X::Owned, kernel: X::Kernel, queue: X::Queue<'a>) -> (impl Send + Sync, impl BorrowMut<X::Buffer> + Send + 'static, impl Send + Sync, impl device::Queue) { (buffer, owned, kernel, queue) }
    pub struct Required<S, B: ?Sized, O, K, Q>(S, PhantomData<fn(&B, O, K, Q)>);
    impl<T: Element, S: Send + Sync, B: ?Sized + Send + Sync, O: BorrowMut<B> + Send + 'static, K: Send + Sync, Q: device::Queue> RankDevice<T> for Required<S, B, O, K, Q> {
        type Buffer = B;
        type Owned = O;
        type Kernel = K;
        type Queue<'a> = Q where Self: 'a;
        fn len(&self, buffer: &Self::Buffer) -> usize { loop {} }
        fn allocate(&self, len: usize) -> device::Result<Self::Owned> { loop {} }
        fn begin<'a>(&'a self, bindings: device::Bindings<'a, Self::Buffer, Self::Kernel>) -> device::Result<Self::Queue<'a>> { loop {} }
    }
    fn traits_0<T: Element>(this: Wgpu) -> impl RankDevice<T, Buffer = WgpuBuffer<T>, Owned = WgpuBuffer<T>, Kernel = WgpuKernel<T>> { this }
}

mod reduce_op_api {
    use super::*;
    fn variants(this: ReduceOp) { match this { ReduceOp::Sum | ReduceOp::Avg | ReduceOp::Prod | ReduceOp::Min | ReduceOp::Max | ReduceOp::Band | ReduceOp::Bor | ReduceOp::Bxor | ReduceOp::PremulSum(..) => {} _ => {} } }
    fn premul_sum_variant(a0: f64) -> ReduceOp { ReduceOp::PremulSum(a0) }
    const ALL: &[ReduceOp] = ReduceOp::ALL;
    fn check(this: ReduceOp, element: impl Into<ElementType>) -> device::Result<()> { ReduceOp::check(this, element) }
    fn traits_0(this: ReduceOp) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Display + FromStr<Err = device::DeviceError> { this }
}

mod wgpu_api {
    use super::*;
    fn adapters() -> Vec<wgpu::Adapter> { Wgpu::adapters() }
    fn open(index: usize) -> device::Result<Wgpu> { Wgpu::open(index) }
    fn view<T: Element>(this: &Wgpu, buffer: &wgpu::Buffer, elements: impl RangeBounds<usize>) -> device::Result<WgpuBuffer<T>> { Wgpu::view::<T>(this, buffer, elements) }
    fn upload<T: Element>(this: &Wgpu, elements: &[T]) -> device::Result<WgpuBuffer<T>> { Wgpu::upload::<T>(this, elements) }
    fn download<T: Element>(this: &Wgpu, buffer: &WgpuBuffer<T>) -> device::Result<Vec<T>> { Wgpu::download::<T>(this, buffer) }
    fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> device::Result<Wgpu> { Wgpu::new(device, queue) }
    fn device<'s>(this: &'s Wgpu) -> &'s wgpu::Device { Wgpu::device(this) }
    fn queue<'s>(this: &'s Wgpu) -> &'s wgpu::Queue { Wgpu::queue(this) }
    fn traits_0(this: Wgpu) -> impl Send + Sync + Unpin + Clone + Debug { this }
}

mod wgpu_buffer_api {
    use super::*;
    fn len<T: Element>(this: &WgpuBuffer<T>) -> usize { <WgpuBuffer<T>>::len(this) }
    fn is_empty<T: Element>(this: &WgpuBuffer<T>) -> bool { <WgpuBuffer<T>>::is_empty(this) }
    fn buffer<'s, T: Element>(this: &'s WgpuBuffer<T>) -> &'s wgpu::Buffer { <WgpuBuffer<T>>::buffer(this) }
    fn byte_offset<T: Element>(this: &WgpuBuffer<T>) -> u64 { <WgpuBuffer<T>>::byte_offset(this) }
    fn traits_0<T>(this: WgpuBuffer<T>) -> impl Send + Sync + Unpin { this }
    fn traits_1<T: Element>(this: WgpuBuffer<T>) -> impl Debug { this }
}

mod wgpu_kernel_api {
    use super::*;
    fn new<T: Element>(gpu: &Wgpu, source: &str) -> device::Result<WgpuKernel<T>> { <WgpuKernel<T>>::new(gpu, source) }
    fn traits_0<T>(this: WgpuKernel<T>) -> impl Send + Sync + Unpin + Debug { this }
}

mod folder_store_api {
    use super::*;
    fn new(folder: impl Into<PathBuf>) -> FolderStore { FolderStore::new(folder) }
    fn traits_0(this: FolderStore) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Debug + Store { this }
}

mod memory_store_api {
    use super::*;
    fn new() -> MemoryStore { MemoryStore::new() }
    fn traits_0(this: MemoryStore) -> impl Send + Sync + Unpin + Clone + Default + Store { this }
}

mod store_api {
    use super::*;
    fn supertraits<X: Store>(this: X) -> impl Send + Sync { this }
    fn as_object(this: &dyn Store) {}
    fn set<X: Store + ?Sized>(this: &X, key: &str, value: &[u8]) -> std::io::Result<()> { <X as Store>::set(this, key, value) }
    fn get<X: Store + ?Sized>(this: &X, key: &str) -> std::io::Result<Option<Vec<u8>>> { <X as Store>::get(this, key) }
    fn is_local<X: Store + ?Sized>(this: &X) -> bool { <X as Store>::is_local(this) }
    struct Required<S>(S);
    impl<S: Send + Sync> Store for Required<S> {
        fn set(&self, key: &str, value: &[u8]) -> std::io::Result<()> { loop {} }
        fn get(&self, key: &str) -> std::io::Result<Option<Vec<u8>>> { loop {} }
    }
    struct Overridden<S>(S);
    impl<S: Send + Sync> Store for Overridden<S> {
        fn set(&self, key: &str, value: &[u8]) -> std::io::Result<()> { loop {} }
        fn get(&self, key: &str) -> std::io::Result<Option<Vec<u8>>> { loop {} }
        fn is_local(&self) -> bool { loop {} }
    }
}

mod transport_kind_api {
    use super::*;
    fn variants(this: TransportKind) { match this { TransportKind::Auto | TransportKind::Shm | TransportKind::Quic | TransportKind::Tcp => {} _ => {} } }
    fn traits_0(this: TransportKind) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + Default + PartialEq + Eq + Hash + FromStr<Err = transport::TransportError> + Display { this }
}

mod builder_api {
    use super::*;
    fn rank(this: Builder, rank: usize) -> Builder { Builder::rank(this, rank) }
    fn world_size(this: Builder, world_size: usize) -> Builder { Builder::world_size(this, world_size) }
    fn local_rank(this: Builder, local_rank: usize) -> Builder { Builder::local_rank(this, local_rank) }
    fn master_addr(this: Builder, master_addr: impl Into<String>) -> Builder { Builder::master_addr(this, master_addr) }
    fn master_port(this: Builder, master_port: u16) -> Builder { Builder::master_port(this, master_port) }
    fn secret(this: Builder, secret: impl Into<String>) -> Builder { Builder::secret(this, secret) }
    fn transport(this: Builder, transport: TransportKind) -> Builder { Builder::transport(this, transport) }
    fn timeout(this: Builder, timeout: Duration) -> Builder { Builder::timeout(this, timeout) }
    fn liveness(this: Builder, liveness: Duration) -> Builder { Builder::liveness(this, liveness) }
    fn port(this: Builder, port: u16) -> Builder { Builder::port(this, port) }
    fn advertise(this: Builder, advertise: impl Into<String>) -> Builder { Builder::advertise(this, advertise) }
    fn interface(this: Builder, interface: impl Into<String>) -> Builder { Builder::interface(this, interface) }
    fn host(this: Builder, host: impl Into<String>) -> Builder { Builder::host(this, host) }
    fn hosts(this: Builder, hosts: impl Into<Vec<usize>>) -> Builder { Builder::hosts(this, hosts) }
    fn reproducible(this: Builder, reproducible: bool) -> Builder { Builder::reproducible(this, reproducible) }
    fn algorithm(this: Builder, algorithm: Algorithm) -> Builder { Builder::algorithm(this, algorithm) }
    fn profile(this: Builder, profile: impl Into<PathBuf>) -> Builder { Builder::profile(this, profile) }
    fn link_capacity(this: Builder, link_capacity: usize) -> Builder { Builder::link_capacity(this, link_capacity) }
    fn store(this: Builder, store: impl Store + 'static) -> Builder { Builder::store(this, store) }
    fn interrupt(this: Builder, interrupt: impl Fn() -> bool + Send + Sync + 'static) -> Builder { Builder::interrupt(this, interrupt) }
    fn connect(this: Builder) -> Result<Communicator> { Builder::connect(this) }
    fn connect_over(this: Builder, transport: impl transport::Transport) -> Result<Communicator> { Builder::connect_over(this, transport) }
    fn connect_local(this: Builder, size: usize) -> Result<Vec<Communicator>> { Builder::connect_local(this, size) }
    fn traits_0(this: Builder) -> impl Send + Sync + Unpin + Clone + Default { this }
}

mod collective_stats_api {
    use super::*;
    fn fields(this: CollectiveStats) -> (Algorithm, u64, u64, u64, u64,) { (this.algorithm, this.steps, this.bytes_sent, this.bytes_received, this.kernel_launches,) }
    fn traits_0(this: CollectiveStats) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq { this }
}

mod device_collective_api {
    use super::*;
    fn all_reduce<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer, op: impl Into<Reduction<'r, T, D>>) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::all_reduce(this, buffer, op) }
    fn all_reduce_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer, op: impl Into<Reduction<'r, T, D>>) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::all_reduce_into(this, input, output, op) }
    fn reduce<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer, op: impl Into<Reduction<'r, T, D>>, root: usize) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::reduce(this, buffer, op, root) }
    fn reduce_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer, op: impl Into<Reduction<'r, T, D>>, root: usize) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::reduce_into(this, input, output, op, root) }
    fn reduce_scatter<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer, op: impl Into<Reduction<'r, T, D>>) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::reduce_scatter(this, buffer, op) }
    fn reduce_scatter_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer, op: impl Into<Reduction<'r, T, D>>) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::reduce_scatter_into(this, input, output, op) }
    fn reduce_scatter_v<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer, op: impl Into<Reduction<'r, T, D>>, counts: &[usize]) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::reduce_scatter_v(this, buffer, op, counts) }
    fn reduce_scatter_v_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer, op: impl Into<Reduction<'r, T, D>>, counts: &[usize]) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::reduce_scatter_v_into(this, input, output, op, counts) }
    fn broadcast<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer, root: usize) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::broadcast(this, buffer, root) }
    fn broadcast_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer, root: usize) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::broadcast_into(this, input, output, root) }
    fn all_gather<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::all_gather(this, buffer) }
    fn all_gather_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::all_gather_into(this, input, output) }
    fn all_gather_v<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer, counts: &[usize]) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::all_gather_v(this, buffer, counts) }
    fn all_gather_v_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer, counts: &[usize]) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::all_gather_v_into(this, input, output, counts) }
    fn gather<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer, root: usize) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::gather(this, buffer, root) }
    fn gather_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer, root: usize) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::gather_into(this, input, output, root) }
    fn scatter<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer, root: usize) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::scatter(this, buffer, root) }
    fn scatter_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer, root: usize) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::scatter_into(this, input, output, root) }
    fn all_to_all<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::all_to_all(this, buffer) }
    fn all_to_all_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::all_to_all_into(this, input, output) }
    fn all_to_all_v_into<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, input: &D::Buffer, output: &mut D::Buffer, send_counts: &[usize], receive_counts: &[usize]) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::all_to_all_v_into(this, input, output, send_counts, receive_counts) }
    fn all_reduce_coalesced<'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffers: &mut [&mut D::Buffer], op: impl Into<Reduction<'r, T, D>>) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::all_reduce_coalesced(this, buffers, op) }
    fn barrier<T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::barrier(this) }
    fn send<T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &D::Buffer, to: usize, tag: u64) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::send(this, buffer, to, tag) }
    fn receive<T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer, from: usize, tag: u64) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::receive(this, buffer, from, tag) }
    fn receive_any<T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, buffer: &mut D::Buffer, tag: u64) -> Result<(usize, CollectiveStats)> { <DeviceCollective<'_, T, D>>::receive_any(this, buffer, tag) }
    fn batch<T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, sends: &[Message<&D::Buffer>], receives: &mut [Message<&mut D::Buffer>]) -> Result<CollectiveStats> { <DeviceCollective<'_, T, D>>::batch(this, sends, receives) }
    fn reduce_new<'a, 'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'a, T, D>, input: &D::Buffer, op: impl Into<Reduction<'r, T, D>>, root: usize) -> Result<(D::Owned, CollectiveStats)> { <DeviceCollective<'a, T, D>>::reduce_new(this, input, op, root) }
    fn reduce_scatter_new<'a, 'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'a, T, D>, input: &D::Buffer, op: impl Into<Reduction<'r, T, D>>) -> Result<(D::Owned, CollectiveStats)> { <DeviceCollective<'a, T, D>>::reduce_scatter_new(this, input, op) }
    fn reduce_scatter_v_new<'a, 'r, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'a, T, D>, input: &D::Buffer, op: impl Into<Reduction<'r, T, D>>, counts: &[usize]) -> Result<(D::Owned, CollectiveStats)> { <DeviceCollective<'a, T, D>>::reduce_scatter_v_new(this, input, op, counts) }
    fn all_gather_v_new<'a, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'a, T, D>, input: &D::Buffer) -> Result<Gathered<D::Owned>> { <DeviceCollective<'a, T, D>>::all_gather_v_new(this, input) }
    fn all_to_all_v_new<'a, T: Element, D: RankDevice<T>>(this: &DeviceCollective<'a, T, D>, input: &D::Buffer, send_counts: &[usize]) -> Result<Gathered<D::Owned>> { <DeviceCollective<'a, T, D>>::all_to_all_v_new(this, input, send_counts) }
    fn all_reduce_sparse<T: Element, D: RankDevice<T>>(this: &DeviceCollective<'_, T, D>, indices: &[u64], rows: &D::Buffer, row_len: usize) -> Result<Sparse<D::Owned>> { <DeviceCollective<'_, T, D>>::all_reduce_sparse(this, indices, rows, row_len) }
    fn timeout<'a, T: Element, D: RankDevice<T>>(this: DeviceCollective<'a, T, D>, timeout: Duration) -> DeviceCollective<'a, T, D> { <DeviceCollective<'a, T, D>>::timeout(this, timeout) }
    fn reproducible<'a, T: Element, D: RankDevice<T>>(this: DeviceCollective<'a, T, D>, reproducible: bool) -> DeviceCollective<'a, T, D> { <DeviceCollective<'a, T, D>>::reproducible(this, reproducible) }
    fn algorithm<'a, T: Element, D: RankDevice<T>>(this: DeviceCollective<'a, T, D>, algorithm: Algorithm) -> DeviceCollective<'a, T, D> { <DeviceCollective<'a, T, D>>::algorithm(this, algorithm) }
    fn channels<'a, T: Element, D: RankDevice<T>>(this: DeviceCollective<'a, T, D>, channels: usize) -> DeviceCollective<'a, T, D> { <DeviceCollective<'a, T, D>>::channels(this, channels) }
    fn segment_bytes<'a, T: Element, D: RankDevice<T>>(this: DeviceCollective<'a, T, D>, bytes: usize) -> DeviceCollective<'a, T, D> { <DeviceCollective<'a, T, D>>::segment_bytes(this, bytes) }
    fn non_blocking<'a, T: Element, D: RankDevice<T>>(this: DeviceCollective<'a, T, D>) -> NonBlocking<'a, T, D> { <DeviceCollective<'a, T, D>>::non_blocking(this) }
    fn as_type<D: RankDevice<u8>>(this: DeviceCollective<'_, u8, D>, element: impl Into<ElementType>) -> DeviceCollective<'_, u8, D> { <DeviceCollective<'_, u8, D>>::as_type(this, element) }
    fn traits_0<'a, T, D: Sync>(this: DeviceCollective<'a, T, D>) -> impl Send + Sync { this }
    fn traits_1<'a, T, D>(this: DeviceCollective<'a, T, D>) -> impl Unpin { this }
    fn traits_2<T, D>(this: DeviceCollective<'_, T, D>) -> impl Clone + Copy { this }
}

mod gathered_api {
    use super::*;
    fn fields<B>(this: Gathered<B>) -> (B, Vec<usize>, CollectiveStats,) { (this.buffer, this.offsets, this.stats,) }
    fn traits_0<B: Send>(this: Gathered<B>) -> impl Send { this }
    fn traits_1<B: Sync>(this: Gathered<B>) -> impl Sync { this }
    fn traits_2<B: Unpin>(this: Gathered<B>) -> impl Unpin { this }
    fn traits_3<B: UnwindSafe>(this: Gathered<B>) -> impl UnwindSafe { this }
    fn traits_4<B: RefUnwindSafe>(this: Gathered<B>) -> impl RefUnwindSafe { this }
    fn traits_5<B: Clone>(this: Gathered<B>) -> impl Clone { this }
    fn traits_6<B: Debug>(this: Gathered<B>) -> impl Debug { this }
}

mod local_api {
    use super::*;
    fn new<'a, T: Element, D: device::LocalDevice<T>, B: BorrowMut<D::Buffer> + ?Sized + 'a>(buffers: impl IntoIterator<Item = (&'a D, &'a mut B)>) -> Local<'a, T, D> { <Local<'a, T, D>>::new::<B>(buffers) }
    fn timeout<'a, T: Element, D: device::LocalDevice<T>>(this: Local<'a, T, D>, timeout: Duration) -> Local<'a, T, D> { <Local<'a, T, D>>::timeout(this, timeout) }
    fn all_reduce<'a, 'r, T: Element, D: device::LocalDevice<T>>(this: &mut Local<'a, T, D>, op: impl Into<Reduction<'r, T, D>>) -> Result<()> { <Local<'a, T, D>>::all_reduce(this, op) }
    fn reduce<'a, 'r, T: Element, D: device::LocalDevice<T>>(this: &mut Local<'a, T, D>, op: impl Into<Reduction<'r, T, D>>, root: usize) -> Result<()> { <Local<'a, T, D>>::reduce(this, op, root) }
    fn broadcast<'a, T: Element, D: device::LocalDevice<T>>(this: &mut Local<'a, T, D>, root: usize) -> Result<()> { <Local<'a, T, D>>::broadcast(this, root) }
    fn all_reduce_across<'a, 'r, T: Element, D: device::LocalDevice<T>>(this: &mut Local<'a, T, D>, world: &Communicator, op: impl Into<Reduction<'r, T, D>>) -> Result<CollectiveStats> { <Local<'a, T, D>>::all_reduce_across(this, world, op) }
    fn traits_0<'a, T: Element, D: device::LocalDevice<T>>(this: Local<'a, T, D>) -> impl Send + Sync + Unpin { this }
    fn traits_1<'a, T: Element, D: device::LocalDevice<T> + RefUnwindSafe>(this: Local<'a, T, D>) -> impl RefUnwindSafe where D::Buffer: RefUnwindSafe { this }
}

mod message_api {
    use super::*;
    fn fields<B>(this: Message<B>) -> (B, usize, u64,) { (this.buffer, this.peer, this.tag,) }
    fn new<B>(buffer: B, peer: usize, tag: u64) -> Message<B> { <Message<B>>::new(buffer, peer, tag) }
    fn traits_0<B: Send>(this: Message<B>) -> impl Send { this }
    fn traits_1<B: Sync>(this: Message<B>) -> impl Sync { this }
    fn traits_2<B: Unpin>(this: Message<B>) -> impl Unpin { this }
    fn traits_3<B: UnwindSafe>(this: Message<B>) -> impl UnwindSafe { this }
    fn traits_4<B: RefUnwindSafe>(this: Message<B>) -> impl RefUnwindSafe { this }
    fn traits_5<B: Clone>(this: Message<B>) -> impl Clone { this }
    fn traits_6<B: Copy>(this: Message<B>) -> impl Copy { this }
    fn traits_7<B: Debug>(this: Message<B>) -> impl Debug { this }
}

mod non_blocking_api {
    use super::*;
    fn all_reduce<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: B, op: impl Into<Reduction<'static, T, D>>) -> Work<B> { <NonBlocking<'_, T, D>>::all_reduce::<B>(this, buffer, op) }
    fn all_reduce_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O, op: impl Into<Reduction<'static, T, D>>) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::all_reduce_into::<I, O>(this, input, output, op) }
    fn reduce<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: B, op: impl Into<Reduction<'static, T, D>>, root: usize) -> Work<B> { <NonBlocking<'_, T, D>>::reduce::<B>(this, buffer, op, root) }
    fn reduce_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O, op: impl Into<Reduction<'static, T, D>>, root: usize) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::reduce_into::<I, O>(this, input, output, op, root) }
    fn reduce_scatter<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: B, op: impl Into<Reduction<'static, T, D>>) -> Work<B> { <NonBlocking<'_, T, D>>::reduce_scatter::<B>(this, buffer, op) }
    fn reduce_scatter_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O, op: impl Into<Reduction<'static, T, D>>) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::reduce_scatter_into::<I, O>(this, input, output, op) }
    fn reduce_scatter_v<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: B, op: impl Into<Reduction<'static, T, D>>, counts: &[usize]) -> Work<B> { <NonBlocking<'_, T, D>>::reduce_scatter_v::<B>(this, buffer, op, counts) }
    fn reduce_scatter_v_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O, op: impl Into<Reduction<'static, T, D>>, counts: &[usize]) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::reduce_scatter_v_into::<I, O>(this, input, output, op, counts) }
    fn broadcast<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: B, root: usize) -> Work<B> { <NonBlocking<'_, T, D>>::broadcast::<B>(this, buffer, root) }
    fn broadcast_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O, root: usize) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::broadcast_into::<I, O>(this, input, output, root) }
    fn all_gather<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: B) -> Work<B> { <NonBlocking<'_, T, D>>::all_gather::<B>(this, buffer) }
    fn all_gather_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::all_gather_into::<I, O>(this, input, output) }
    fn all_gather_v<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: B, counts: &[usize]) -> Work<B> { <NonBlocking<'_, T, D>>::all_gather_v::<B>(this, buffer, counts) }
    fn all_gather_v_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O, counts: &[usize]) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::all_gather_v_into::<I, O>(this, input, output, counts) }
    fn gather<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: B, root: usize) -> Work<B> { <NonBlocking<'_, T, D>>::gather::<B>(this, buffer, root) }
    fn gather_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O, root: usize) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::gather_into::<I, O>(this, input, output, root) }
    fn scatter<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: B, root: usize) -> Work<B> { <NonBlocking<'_, T, D>>::scatter::<B>(this, buffer, root) }
    fn scatter_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O, root: usize) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::scatter_into::<I, O>(this, input, output, root) }
    fn all_to_all<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: B) -> Work<B> { <NonBlocking<'_, T, D>>::all_to_all::<B>(this, buffer) }
    fn all_to_all_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::all_to_all_into::<I, O>(this, input, output) }
    fn all_to_all_v_into<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, output: O, send_counts: &[usize], receive_counts: &[usize]) -> Work<(I, O)> { <NonBlocking<'_, T, D>>::all_to_all_v_into::<I, O>(this, input, output, send_counts, receive_counts) }
    fn all_reduce_coalesced<T: Element, D: RankDevice<T> + Clone + 'static, B: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffers: Vec<B>, op: impl Into<Reduction<'static, T, D>>) -> Work<Vec<B>> { <NonBlocking<'_, T, D>>::all_reduce_coalesced::<B>(this, buffers, op) }
    fn barrier<T: Element, D: RankDevice<T> + Clone + 'static>(this: &NonBlocking<'_, T, D>) -> Work<()> { <NonBlocking<'_, T, D>>::barrier(this) }
    fn send<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: I, to: usize, tag: u64) -> Work<I> { <NonBlocking<'_, T, D>>::send::<I>(this, buffer, to, tag) }
    fn receive<T: Element, D: RankDevice<T> + Clone + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: O, from: usize, tag: u64) -> Work<O> { <NonBlocking<'_, T, D>>::receive::<O>(this, buffer, from, tag) }
    fn receive_any<T: Element, D: RankDevice<T> + Clone + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, buffer: O, tag: u64) -> Work<O, (usize, CollectiveStats)> { <NonBlocking<'_, T, D>>::receive_any::<O>(this, buffer, tag) }
    fn batch<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static, O: BorrowMut<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, sends: Vec<Message<I>>, receives: Vec<Message<O>>) -> Work<(Vec<Message<I>>, Vec<Message<O>>)> { <NonBlocking<'_, T, D>>::batch::<I, O>(this, sends, receives) }
    fn reduce_new<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, op: impl Into<Reduction<'static, T, D>>, root: usize) -> Work<I, (D::Owned, CollectiveStats)> { <NonBlocking<'_, T, D>>::reduce_new::<I>(this, input, op, root) }
    fn reduce_scatter_new<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, op: impl Into<Reduction<'static, T, D>>) -> Work<I, (D::Owned, CollectiveStats)> { <NonBlocking<'_, T, D>>::reduce_scatter_new::<I>(this, input, op) }
    fn reduce_scatter_v_new<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, op: impl Into<Reduction<'static, T, D>>, counts: &[usize]) -> Work<I, (D::Owned, CollectiveStats)> { <NonBlocking<'_, T, D>>::reduce_scatter_v_new::<I>(this, input, op, counts) }
    fn all_gather_v_new<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I) -> Work<I, Gathered<D::Owned>> { <NonBlocking<'_, T, D>>::all_gather_v_new::<I>(this, input) }
    fn all_to_all_v_new<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, input: I, send_counts: &[usize]) -> Work<I, Gathered<D::Owned>> { <NonBlocking<'_, T, D>>::all_to_all_v_new::<I>(this, input, send_counts) }
    fn all_reduce_sparse<T: Element, D: RankDevice<T> + Clone + 'static, I: Borrow<D::Buffer> + Send + 'static>(this: &NonBlocking<'_, T, D>, indices: &[u64], rows: I, row_len: usize) -> Work<I, Sparse<D::Owned>> { <NonBlocking<'_, T, D>>::all_reduce_sparse::<I>(this, indices, rows, row_len) }
    fn traits_0<'a, T, D: Sync>(this: NonBlocking<'a, T, D>) -> impl Send + Sync { this }
    fn traits_1<'a, T, D>(this: NonBlocking<'a, T, D>) -> impl Unpin { this }
    fn traits_2<T, D>(this: NonBlocking<'_, T, D>) -> impl Clone + Copy { this }
}

mod sparse_api {
    use super::*;
    fn fields<B>(this: Sparse<B>) -> (Vec<u64>, B, CollectiveStats,) { (this.indices, this.rows, this.stats,) }
    fn traits_0<B: Send>(this: Sparse<B>) -> impl Send { this }
    fn traits_1<B: Sync>(this: Sparse<B>) -> impl Sync { this }
    fn traits_2<B: Unpin>(this: Sparse<B>) -> impl Unpin { this }
    fn traits_3<B: UnwindSafe>(this: Sparse<B>) -> impl UnwindSafe { this }
    fn traits_4<B: RefUnwindSafe>(this: Sparse<B>) -> impl RefUnwindSafe { this }
    fn traits_5<B: Clone>(this: Sparse<B>) -> impl Clone { this }
    fn traits_6<B: Debug>(this: Sparse<B>) -> impl Debug { this }
}

mod communicator_api {
    use super::*;
    fn from_env() -> Result<Communicator> { Communicator::from_env() }
    fn builder() -> Builder { Communicator::builder() }
    fn local(size: usize) -> Result<Vec<Communicator>> { Communicator::local(size) }
    fn rank(this: &Communicator) -> usize { Communicator::rank(this) }
    fn world_size(this: &Communicator) -> usize { Communicator::world_size(this) }
    fn local_rank(this: &Communicator) -> usize { Communicator::local_rank(this) }
    fn name<'s>(this: &'s Communicator) -> &'s str { Communicator::name(this) }
    fn global_ranks<'s>(this: &'s Communicator) -> &'s [usize] { Communicator::global_ranks(this) }
    fn link_to(this: &Communicator, rank: usize) -> Option<&'static str> { Communicator::link_to(this, rank) }
    fn on<'a, T: Element, D: RankDevice<T>>(this: &'a Communicator, device: &'a D) -> DeviceCollective<'a, T, D> { Communicator::on::<T, D>(this, device) }
    fn barrier(this: &Communicator) -> Result<()> { Communicator::barrier(this) }
    fn split(this: &Communicator, name: &str, colour: Option<usize>, key: usize) -> Result<Option<Communicator>> { Communicator::split(this, name, colour, key) }
    fn group(this: &Communicator, name: &str, ranks: &[usize]) -> Result<Communicator> { Communicator::group(this, name, ranks) }
    fn shrink(this: &Communicator, min_ranks: usize) -> Result<Communicator> { Communicator::shrink(this, min_ranks) }
    fn abort(this: &Communicator, reason: &str) { Communicator::abort(this, reason) }
    fn recent_calls(this: &Communicator) -> Vec<String> { Communicator::recent_calls(this) }
    fn traits_0(this: Communicator) -> impl Send + Sync + Unpin + Debug { this }
}

mod error_api {
    use super::*;
    fn kind(this: &Error) -> ErrorKind { Error::kind(this) }
    fn ranks<'s>(this: &'s Error) -> &'s [usize] { Error::ranks(this) }
    fn recent_calls<'s>(this: &'s Error) -> &'s [String] { Error::recent_calls(this) }
    fn traits_0(this: Error) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + std::error::Error + Display + Debug + From<transport::TransportError> + From<device::DeviceError> { this }
    fn traits_1<B>(this: Error) -> impl From<Failed<B>> { this }
}

mod error_kind_api {
    use super::*;
    fn variants(this: ErrorKind) { match this { ErrorKind::Config | ErrorKind::Setup | ErrorKind::InvalidArgument | ErrorKind::Unsupported | ErrorKind::Mismatch | ErrorKind::Timeout | ErrorKind::Left | ErrorKind::Lost | ErrorKind::Aborted | ErrorKind::Device | ErrorKind::Io => {} _ => {} } }
    fn traits_0(this: ErrorKind) -> impl Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + Clone + Copy + Debug + PartialEq + Eq + Hash + Serialize { this }
    fn traits_1<'de>(this: ErrorKind) -> impl Deserialize<'de> { this }
}

mod result_api {
    use super::*;
    fn alias<T, E>(this: Result<T, E>) -> std::result::Result<T, E> { this }
    fn default_error<T>(this: Result<T>) -> std::result::Result<T, Error> { this }
}

mod reduction_api {
    use super::*;
    fn kernel<'a, T: Element, D: RankDevice<T>>(kernel: impl Borrow<D::Kernel> + Send + Sync + 'a) -> Reduction<'a, T, D> { <Reduction<'a, T, D>>::kernel(kernel) }
    fn premul_sum<'a, T: Element, D: RankDevice<T>>(factor: impl Borrow<D::Buffer> + Send + Sync + 'a) -> Reduction<'a, T, D> { <Reduction<'a, T, D>>::premul_sum(factor) }
    fn traits_0<'a, T: Element, D: RankDevice<T>>(this: Reduction<'a, T, D>) -> impl Send + Sync + Unpin + From<&Reduction<'a, T, D>> { this }
    fn traits_1<T: Element, D: RankDevice<T>>(this: Reduction<'_, T, D>) -> impl Clone + From<ReduceOp> { this }
}

mod failed_api {
    use super::*;
    fn fields<B>(this: Failed<B>) -> (Error, B,) { (this.error, this.buffers,) }
    fn traits_0<B: Send>(this: Failed<B>) -> impl Send { this }
    fn traits_1<B: Sync>(this: Failed<B>) -> impl Sync { this }
    fn traits_2<B: Unpin>(this: Failed<B>) -> impl Unpin { this }
    fn traits_3<B: UnwindSafe>(this: Failed<B>) -> impl UnwindSafe { this }
    fn traits_4<B: RefUnwindSafe>(this: Failed<B>) -> impl RefUnwindSafe { this }
    fn traits_5<B>(this: Failed<B>) -> impl Debug + Display + std::error::Error { this }
}

mod work_api {
    use super::*;
    fn default_result<B>(this: Work<B>) -> Work<B, CollectiveStats> { this }
    fn is_finished<B, R>(this: &Work<B, R>) -> bool { <Work<B, R>>::is_finished(this) }
    fn wait_for<B, R>(this: &Work<B, R>, patience: Duration) -> bool { <Work<B, R>>::wait_for(this, patience) }
    fn wait<B, R>(this: Work<B, R>) -> std::result::Result<(B, R), Failed<B>> { <Work<B, R>>::wait(this) }
    fn traits_0<B: Send, R: Send>(this: Work<B, R>) -> impl Send + Sync { this }
    fn traits_1<B, R>(this: Work<B, R>) -> impl Unpin + Future<Output = std::result::Result<(B, R), Failed<B>>> + Debug { this }
}
