use std::{
    env,
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    fs::{MemfdFlags, ftruncate, memfd_create},
    process::{Resource, Rlimit, setrlimit},
};

use super::{after, invite, meet, meshes};
use crate::{
    TransportErrorKind,
    link_checks::{PATIENCE, sleep_until, try_receive, try_send},
    shm::{
        Invitation, Mesh, Offer,
        invitation::Token,
        layout::Layout,
        meeting::Message,
        segment::Segment,
        socket::{Connection, Dialled, Received},
    },
};

fn reached(mesh: &Mesh, size: usize) -> Vec<usize> {
    (0..size).filter(|&peer| mesh.reaches(peer)).collect()
}

fn connect(offer: &Offer) -> Connection {
    let Ok(Dialled::Connected(connection)) = Connection::dial(offer.name) else { panic!("no door") };
    connection
}

/// Sends every other rank a frame that only this pair has, and checks theirs.
fn exchange(mesh: &Mesh, rank: usize, size: usize) {
    let mut links: Vec<_> =
        (0..size).filter(|&peer| peer != rank).map(|peer| (peer, mesh.open(peer))).collect();
    for (peer, link) in &mut links {
        assert!(try_send(link, (rank * size + *peer) as u64, 60).unwrap());
    }
    for (peer, link) in &mut links {
        sleep_until(mesh.doorbell(), || try_receive(link, (*peer * size + rank) as u64, 60).unwrap());
    }
}

fn exchange_all(meshes: &[Mesh]) {
    thread::scope(|scope| {
        for (rank, mesh) in meshes.iter().enumerate() {
            scope.spawn(move || exchange(mesh, rank, meshes.len()));
        }
    });
}

#[test]
fn every_pair_gets_its_own_link() {
    for size in (1..=9).cycle().take(90).chain([40]) {
        exchange_all(&meshes(size, None));
    }
}

#[test]
fn a_candidate_that_is_not_here_gets_no_ring() {
    let (mut invitations, mut offers) = invite(3);
    invitations.pop();
    offers[2].1.name.0[0] ^= 1;
    let meshes = meet(invitations, None, |_| offers.clone());
    assert_eq!((reached(&meshes[0], 3), reached(&meshes[1], 3)), (vec![1], vec![0]));
    assert_eq!(meshes[0].segment.layout().rings, 1);
}

#[test]
fn a_pair_that_works_one_way_only_is_refused_by_both() {
    let faults: [fn(&mut Offer); 2] = [|offer| offer.name.0[0] ^= 1, |offer| offer.token.0[0] ^= 1];
    for fault in faults.into_iter().cycle().take(40) {
        let (invitations, offers) = invite(3);
        let meshes = meet(invitations, None, |rank| {
            let mut offers = offers.clone();
            if rank == 0 {
                fault(&mut offers[2].1);
            }
            offers
        });
        let verdicts: Vec<_> = meshes.iter().map(|mesh| reached(mesh, 3)).collect();
        assert_eq!(verdicts, [vec![1], vec![0, 2], vec![1]]);
    }
}

#[test]
fn both_ends_agree_on_sizes_when_their_rings_differ() {
    let (mut invitations, offers) = invite(2);
    let (small, large, theirs) = (invitations.remove(0), invitations.remove(0), offers.clone());
    let large = thread::spawn(move || large.meet(1, &theirs[..1], None, &after(PATIENCE)).unwrap().open(0));
    let small = small.meet(0, &offers[1..], Some(100), &after(PATIENCE)).unwrap().open(1);
    for link in [small, large.join().unwrap()] {
        assert_eq!((link.max_payload, link.window), (100, 400));
    }
}

#[test]
fn strangers_get_nothing_and_delay_nobody() {
    let (invitations, offers) = invite(2);
    let door = &offers[0].1;
    let silent: Vec<_> = (0..20).map(|_| connect(door)).collect();
    drop(connect(door));
    let (junk, wrong_token) = (connect(door), connect(door));
    junk.send(&[0xFF_u8; 32], None).unwrap();
    wrong_token.send(&Message::Knock { rank: 1, token: Token([0; 16]) }, None).unwrap();

    exchange_all(&meet(invitations, None, |_| offers.clone()));
    for stranger in silent.iter().chain([&junk, &wrong_token]) {
        assert!(!matches!(stranger.receive::<Message>(), Received::Message(_, Some(_))));
    }
}

#[test]
fn a_wrong_token_is_refused_and_giving_up_names_the_absent() {
    let (mut invitations, offers) = invite(2);
    let stranger = connect(&offers[0].1);
    stranger.send(&Message::Knock { rank: 1, token: offers[1].1.token }, None).unwrap();

    let (start, out_of_patience) = (Instant::now(), after(PATIENCE));
    let refused = || matches!(stranger.receive(), Received::Message(Message::Refusal, None));
    let error =
        invitations.remove(0).meet(0, &offers[1..], None, &|| refused() || out_of_patience()).err().unwrap();
    assert!(start.elapsed() < PATIENCE);
    assert_eq!(error.kind(), TransportErrorKind::Setup);
    assert_eq!(error.to_string(), "rank 0 gave up waiting for local ranks [1]");
}

#[test]
fn a_rank_that_dies_during_the_meeting_is_not_reached() {
    let (mut invitations, offers) = invite(2);
    let dying = invitations.pop();
    thread::spawn(move || {
        thread::sleep(Duration::from_millis(20));
        drop(dying);
    });
    assert!(!meet(invitations, None, |_| offers.clone())[0].reaches(1));
}

#[test]
fn memory_that_is_too_small_or_could_shrink_is_refused() {
    let layout = Layout::new(2, None);
    let (_, smaller) = Segment::create(Layout::new(1, None)).unwrap();
    assert!(Segment::map(&smaller, layout).is_err());
    assert!(ftruncate(&smaller, 0).is_err());

    let unsealed = memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&unsealed, layout.bytes() as u64).unwrap();
    assert!(Segment::map(&unsealed, layout).is_err());
}

/// In a copy of the test program: its rank and its limit on descriptors.
const ROLE: &str = "ALLFOLD_TEST_SHM_ROLE";

/// Reruns the calling test as `size` processes, each of which should [`play`] its role, and returns
/// what each reports.
fn run_processes(size: usize, descriptors: u64) -> Vec<String> {
    let start = |rank| {
        Command::new(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(ROLE, format!("{rank} {descriptors}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let mut ranks: Vec<_> = (0..size).map(start).collect();
    let mut reports: Vec<_> =
        ranks.iter_mut().map(|rank| BufReader::new(rank.stderr.take().unwrap()).lines()).collect();
    let offers: Vec<_> = reports.iter_mut().map(|lines| lines.next().unwrap().unwrap()).collect();
    for rank in &mut ranks {
        writeln!(rank.stdin.take().unwrap(), "{}", offers.join(",")).unwrap();
    }
    let reports = reports.into_iter().map(|lines| lines.map(Result::unwrap).collect()).collect();
    ranks.iter_mut().for_each(|rank| drop(rank.wait()));
    reports
}

fn play(role: &str, size: usize) {
    let (rank, descriptors) = role.split_once(' ').unwrap();
    let (rank, descriptors) = (rank.parse().unwrap(), descriptors.parse().ok());
    let open_descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let at_first = open_descriptors();

    let invitation = Invitation::new(size).unwrap();
    let Offer { name, token } = invitation.offer();
    eprintln!("{} {}", u128::from_le_bytes(name.0), u128::from_le_bytes(token.0));
    let parse = |offer: &str| {
        let bytes: Vec<_> =
            offer.split(' ').flat_map(|part| part.parse::<u128>().unwrap().to_le_bytes()).collect();
        postcard::from_bytes(&bytes).unwrap()
    };
    let offers: Vec<_> =
        std::io::stdin().lines().next().unwrap().unwrap().split(',').map(parse).enumerate().collect();

    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors }).unwrap();
    match invitation.meet(rank, &offers, None, &after(PATIENCE)) {
        Ok(mesh) => {
            exchange(&mesh, rank, size);
            eprintln!("holds {} descriptors", open_descriptors() - at_first);
        }
        Err(error) => eprintln!("{error}"),
    }
}

#[test]
fn eight_processes_meet_with_sixteen_descriptors_and_keep_none() {
    match env::var(ROLE) {
        Ok(role) => play(&role, 8),
        Err(_) => assert_eq!(run_processes(8, 16), ["holds 0 descriptors"; 8]),
    }
}

#[test]
fn too_low_a_limit_on_descriptors_is_named() {
    match env::var(ROLE) {
        Ok(role) => play(&role, 2),
        Err(_) => {
            for report in run_processes(2, 4) {
                assert!(report.contains("the limit of 4 open files (ulimit -n)"), "{report}");
            }
        }
    }
}
