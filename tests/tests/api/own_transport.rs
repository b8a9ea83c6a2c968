//! A user's own transport and device, written against `allfold` alone.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use allfold::{
    Communicator, ErrorKind, RankDevice, ReduceOp, bytemuck,
    device::{self, Area, Bindings, Combine, DeviceError, DeviceErrorKind, Operand, Operands, Queue, Span},
    transport::{
        self, Doorbell, Event, Frame, Header, Link, Listener, Receiver, Sender, Transport, TransportError,
    },
};

/// No multiple of an element's size.
const MAX_PAYLOAD: usize = 101;
const FRAMES_IN_FLIGHT: usize = 2;

type Pipe = Mutex<VecDeque<(Header, Vec<u8>)>>;

#[derive(Default)]
struct Station {
    doorbell: Doorbell,
    has_left: AtomicBool,
    frames_sent: AtomicU64,
    /// The listener, and the events that came before it.
    events: Mutex<(Option<Listener>, Vec<Event>)>,
    /// From each rank.
    pipes: Vec<Pipe>,
}

struct Pipes {
    rank: usize,
    stations: Arc<[Station]>,
}

/// Either half of the link between `rank` and `peer`.
struct End {
    rank: usize,
    peer: usize,
    stations: Arc<[Station]>,
    header: Option<Header>,
    payload: Vec<u8>,
}

impl Transport for Pipes {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.stations.len()
    }

    fn open(&self, peer: usize) -> transport::Result<Link> {
        let end = || End {
            rank: self.rank,
            peer,
            stations: self.stations.clone(),
            header: None,
            payload: Vec::new(),
        };
        Ok(Link::new(end(), end(), MAX_PAYLOAD))
    }

    fn doorbell(&self) -> &Doorbell {
        &self.stations[self.rank].doorbell
    }

    fn notify(&self, peer: usize, notice: &[u8]) {
        let event = Event::Notice(self.rank, notice.to_vec());
        let listener = match &mut *self.stations[peer].events.lock().unwrap() {
            (Some(listener), _) => listener.clone(),
            (None, early) => return early.push(event),
        };
        listener(event);
    }

    fn listen(&self, listener: Listener) {
        let mut events = self.stations[self.rank].events.lock().unwrap();
        let (_, early) = std::mem::replace(&mut *events, (Some(listener.clone()), Vec::new()));
        drop(events);
        early.into_iter().for_each(|event| listener(event));
    }

    fn close(&self, _patience: Duration) {
        self.stations[self.rank].has_left.store(true, SeqCst);
        self.stations.iter().for_each(|station| station.doorbell.ring());
    }
}

impl Sender for End {
    fn reserve(&mut self, len: usize) -> transport::Result<Option<&mut [u8]>> {
        assert!(len <= MAX_PAYLOAD);
        let peer = &self.stations[self.peer];
        if peer.has_left.load(SeqCst) {
            return Err(TransportError::left(self.peer));
        }
        self.payload = vec![0; len];
        Ok((peer.pipes[self.rank].lock().unwrap().len() < FRAMES_IN_FLIGHT).then_some(&mut self.payload))
    }

    fn commit(&mut self, header: &Header) -> transport::Result<()> {
        let peer = &self.stations[self.peer];
        peer.pipes[self.rank].lock().unwrap().push_back((*header, std::mem::take(&mut self.payload)));
        peer.doorbell.ring();
        self.stations[self.rank].frames_sent.fetch_add(1, SeqCst);
        Ok(())
    }
}

impl Receiver for End {
    fn poll(&mut self) -> transport::Result<bool> {
        if self.header.is_some() {
            return Ok(true);
        }
        let had_left = self.stations[self.peer].has_left.load(SeqCst);
        let Some((header, payload)) = self.stations[self.rank].pipes[self.peer].lock().unwrap().pop_front()
        else {
            return if had_left { Err(TransportError::left(self.peer)) } else { Ok(false) };
        };
        (self.header, self.payload) = (Some(header), payload);
        self.stations[self.peer].doorbell.ring();
        Ok(true)
    }

    fn frame(&self) -> Frame<'_> {
        (self.header.as_ref().expect("a frame was found"), &self.payload)
    }

    fn release(&mut self) {
        self.header = None;
    }
}

/// A device whose buffers are a type of its own, and that can only add `u32`.
struct Abacus;

struct Beads(Vec<u32>);

struct AbacusQueue<'a> {
    bindings: Bindings<'a, Beads, ()>,
    scratch: Vec<u8>,
}

impl RankDevice<u32> for Abacus {
    type Buffer = Beads;
    type Owned = Beads;
    type Kernel = ();
    type Queue<'a> = AbacusQueue<'a>;

    fn len(&self, buffer: &Beads) -> usize {
        buffer.0.len()
    }

    fn allocate(&self, len: usize) -> device::Result<Beads> {
        Ok(Beads(vec![0; len]))
    }

    fn begin<'a>(&'a self, bindings: Bindings<'a, Beads, ()>) -> device::Result<AbacusQueue<'a>> {
        match bindings.combine {
            None | Some(Combine::Op(ReduceOp::Sum)) => {
                Ok(AbacusQueue { scratch: vec![0; bindings.scratch_bytes], bindings })
            }
            _ => Err(only_adds()),
        }
    }
}

fn only_adds() -> DeviceError {
    DeviceError::new(DeviceErrorKind::Unsupported, "an abacus only adds")
}

impl AbacusQueue<'_> {
    fn read(&self, operand: Operand<'_>) -> Vec<u32> {
        bytemuck::pod_collect_to_vec(match operand {
            Operand::Local(span) => self.memory(span).unwrap(),
            Operand::Remote(bytes) => bytes,
            _ => panic!("an unknown kind of operand: {operand:?}"),
        })
    }

    fn write(&mut self, to: Span, values: &[u32]) -> device::Result<()> {
        let area = match to.area {
            Area::Input => panic!("the input is never written"),
            Area::Output(index) => bytemuck::cast_slice_mut(&mut self.bindings.outputs[index].0),
            Area::Scratch => &mut self.scratch[..],
        };
        area[to.offset..][..to.len].copy_from_slice(bytemuck::cast_slice(values));
        Ok(())
    }
}

impl Queue for AbacusQueue<'_> {
    fn copy(&mut self, to: Span, from: Operand<'_>) -> device::Result<()> {
        self.write(to, &self.read(from))
    }

    fn reduce(&mut self, to: Span, operands: Operands<'_>, _divisor: Option<f64>) -> device::Result<()> {
        let add = |a: Vec<u32>, b: Vec<u32>| a.iter().zip(b).map(|(a, b)| a + b).collect();
        self.write(to, &operands.iter().map(|operand| self.read(operand)).reduce(add).unwrap())
    }

    fn scale(&mut self, _to: Span, _from: Span, _factor: Option<f64>) -> device::Result<()> {
        Err(only_adds())
    }

    fn memory(&self, span: Span) -> Option<&[u8]> {
        let area = match span.area {
            Area::Input => bytemuck::cast_slice(&self.bindings.input?.0),
            Area::Output(index) => bytemuck::cast_slice(&self.bindings.outputs[index].0),
            Area::Scratch => &self.scratch[..],
        };
        Some(&area[span.offset..][..span.len])
    }
}

/// Runs `rank` in a world of `size` on [`Pipes`], and returns the number of frames that they carried.
pub fn run_on_pipes(size: usize, rank: impl Fn(&Communicator) + Sync) -> u64 {
    let station = |_| Station { pipes: (0..size).map(|_| Pipe::default()).collect(), ..Station::default() };
    let stations: Arc<[Station]> = (0..size).map(station).collect();
    thread::scope(|scope| {
        for pipes in (0..size).map(|rank| Pipes { rank, stations: stations.clone() }) {
            scope.spawn(|| {
                rank(&Communicator::builder().timeout(Duration::from_secs(30)).connect_over(pipes).unwrap())
            });
        }
    });
    stations.iter().map(|station| station.frames_sent.load(SeqCst)).sum()
}

#[test]
fn collectives_run_on_a_users_device_and_transport() {
    let frames = run_on_pipes(3, |world| {
        let (on, rank) = (world.on(&Abacus), world.rank() as u32);
        assert_eq!(world.link_to((world.rank() + 1) % 3), Some("custom"));
        let share = || Beads((0..999).map(|at| at << rank).collect());

        let mut sums = share();
        on.all_reduce(&mut sums, ReduceOp::Sum).unwrap();
        assert!(sums.0.into_iter().eq((0..999).map(|at| at * 7)));

        let refusal = on.all_reduce(&mut share(), ReduceOp::Max).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
        assert!(refusal.to_string().contains("an abacus only adds"), "{refusal}");

        let (block, _) = on.reduce_scatter_new(&share(), ReduceOp::Sum).unwrap();
        assert!(block.0.into_iter().eq((333 * rank..333 * (rank + 1)).map(|at| at * 7)));

        let gathered = on.all_gather_v_new(&Beads(vec![rank + 10; rank as usize])).unwrap();
        assert_eq!((gathered.buffer.0, gathered.offsets), (vec![11, 12, 12], vec![0, 0, 1, 3]));

        let mut swapped = Beads((0..3).map(|to| 10 * rank + to).collect());
        on.all_to_all(&mut swapped).unwrap();
        assert_eq!(swapped.0, [rank, 10 + rank, 20 + rank]);
        world.barrier().unwrap();
    });
    assert!(frames > 100, "only {frames} frames went through the pipes");
}
