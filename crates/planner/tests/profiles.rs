//! Profile files, their rules, and the fit of their costs.

mod common;

use std::{fs, time::Duration};

use allfold_algorithms::{Algorithm, Call, Collective};
use allfold_planner::{
    Cluster, Form, LinkClass, LinkProfile, Overrides, Planner, Profile, Sample, Topology, Tuning, fit,
};
use common::{call, planner};

const SAMPLE: &str = include_str!("data/version-1.profile");

fn load(bytes: impl AsRef<[u8]>) -> Result<Tuning, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Tuning::load(file.path()).map_err(|error| error.fault)
}

fn form(algorithm: Algorithm, bulk: bool) -> Form {
    Form { algorithm, bulk }
}

#[test]
fn version_1_is_read_and_written_back() {
    let link = |[latency_ns, overhead_ns, switch_ns, bytes_per_us, reduce_bytes_per_us]: [u64; 5],
                segment_bytes,
                lanes| {
        LinkProfile {
            latency_ns,
            overhead_ns,
            switch_ns,
            bytes_per_us,
            reduce_bytes_per_us,
            segment_bytes,
            lanes,
        }
    };
    let all_reduce = [
        (512, Some(form(Algorithm::Pairwise, false))),
        (8192, None),
        (2 << 20, Some(form(Algorithm::Tree, true))),
    ];
    let expected = Tuning {
        cluster: Cluster {
            hosts: Some(vec![4, 4, 3]),
            within_host: Some(LinkClass::SharedMemory),
            network: Some("quic".into()),
            shared_cores: Some(2),
        },
        profile: Profile {
            shared_memory: link([410, 85, 1300, 9000, 61_000], 64 << 10, 2),
            network: link([31_000, 4200, 2800, 1100, 58_000], 256 << 10, 4),
            scratch_bytes: 8 << 20,
        },
        rules: vec![
            (Collective::AllReduce, all_reduce.into()),
            (Collective::Barrier, [(0, Some(form(Algorithm::Dissemination, false)))].into()),
        ],
    };
    assert_eq!(load(SAMPLE).as_ref(), Ok(&expected));
    assert_eq!(load(expected.to_string()), Ok(expected));
    assert_eq!(load(Tuning::default().to_string()), Ok(Tuning::default()));
    assert_eq!(load("version=1\n[end]"), Ok(Tuning::default()));
}

#[test]
fn files_load_as_people_edit_them() {
    let utf16 =
        |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(bytes).collect();
    let barrier = "[barrier]\nfrom 0 = dissemination\n";
    let edits: [Vec<u8>; _] = [
        format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")).into(),
        SAMPLE.replace('\n', "\r").into(),
        SAMPLE.to_uppercase().into(),
        SAMPLE.replace(' ', "").trim_end().into(),
        SAMPLE.replace('\n', "  ; why\n\t").replace(" = ", "\t=\u{a0} ").replace('[', "[ ").into(),
        SAMPLE.replace('_', "-").into(),
        SAMPLE.replace('-', "_").replace("65536", "65_536").replace("quic", "\"quic\"").into(),
        SAMPLE.replace("4 x 2, 3", "4,3,4").into(),
        SAMPLE.replace(barrier, "").replace("[limits]", &format!("{barrier}[limits]")).into(),
        [b"# caf\xe9\n", SAMPLE.as_bytes()].concat(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ];
    for edited in edits {
        assert_eq!(load(&edited), Ok(SAMPLE.parse().unwrap()), "{}", String::from_utf8_lossy(&edited));
    }
}

#[test]
fn damage_is_named_with_its_line() {
    for (from, to, fault) in [
        (
            "version = 1",
            "version = 2\nnew syntax",
            "it has version 2, and this allfold reads up to version 1",
        ),
        ("version = 1", "", "it does not start with \"version = 1\""),
        ("= 410", "= 4.1", "line 11: latency_ns must be a whole number from 0 to 1000000000000, not \"4.1\""),
        ("= 9000", "= 0", "line 14: bytes_per_us must be a whole number from 1"),
        ("lanes = 2", "lanes = 65", "line 17: lanes must be a whole number from 1 to 64"),
        ("lanes = 2", "lane = 2", "line 17: unknown key \"lane\"; this section has latency_ns, "),
        ("lanes = 2", "lanes = 2\nLanes = 3", "line 18: lanes is given twice"),
        ("lanes = 2", "lanes 2", "line 17: expected \"key = value\""),
        ("[limits]", "[limit]", "line 28: unknown section \"limit\""),
        ("[topology]", "", "line 5: \"hosts\" is in no section"),
        ("4 x 2, 3", "4 x 999999", "line 5: hosts lists more than"),
        ("4 x 2, 3", "4, 0", "line 5: a host's ranks must be"),
        ("from 512", "from -1", "line 32: a size must be a whole number"),
        ("from 8192", "from512", "line 33: from 512 is given twice"),
        ("pairwise", "pairs", "line 32: unknown algorithm \"pairs\""),
        ("pairwise", "bruck", "line 32: the algorithm bruck does not apply to all-reduce"),
        ("pairwise", "ring bulk", "line 32: ring has no bulk form"),
        ("[end]", "[end]\n[limits]", "line 40: there is more after [end]"),
    ] {
        let found = load(SAMPLE.replace(from, to)).unwrap_err();
        assert!(found.starts_with(fault), "{to}: {found}");
    }
    assert_eq!(load(vec![b'#'; 2 << 20]).unwrap_err(), "it is too long to be a profile");
}

#[test]
fn a_file_cut_short_anywhere_is_refused() {
    for length in 0..SAMPLE.trim_end().len() {
        assert!(SAMPLE[..length].parse::<Tuning>().is_err(), "{length}");
    }
}

#[test]
fn rules_hold_for_their_sizes_in_groups_like_the_job() {
    let tuning: Tuning = SAMPLE.parse().unwrap();
    let group = |sizes: &[usize]| Topology::cluster(sizes, LinkClass::SharedMemory).with_cores(|_| Some(2));
    let chosen = |planner: &Planner, call: Call| {
        Form::from(planner.choose(&call, 4, Overrides::default()).unwrap().method)
    };
    let of = |bytes: usize| call(Collective::AllReduce, bytes / 4);

    let (ruled, unruled) =
        (Planner::tuned(group(&[3, 4, 4]), &tuning), Planner::new(group(&[3, 4, 4]), tuning.profile));
    for bytes in [508, 8192, (2 << 20) - 4] {
        assert_eq!(chosen(&ruled, of(bytes)), chosen(&unruled, of(bytes)));
    }
    for (bytes, expected) in [
        (512, form(Algorithm::Pairwise, false)),
        (8188, form(Algorithm::Pairwise, false)),
        (1 << 30, form(Algorithm::Tree, true)),
    ] {
        assert_eq!(chosen(&ruled, of(bytes)), expected);
        assert_ne!(chosen(&unruled, of(bytes)), expected);
    }

    let reproducible = Call { reproducible: true, ..of(1 << 30) };
    assert_eq!(chosen(&ruled, reproducible.clone()), chosen(&unruled, reproducible));
    let ring = Overrides { algorithm: Some(Algorithm::Ring), ..Overrides::default() };
    assert_eq!(ruled.choose(&of(512), 4, ring).unwrap().method.algorithm, Algorithm::Ring);
    assert_eq!(Planner::tuned(group(&[4, 4]), &tuning).rule(&of(512), 4), None);
}

#[test]
fn shared_cores_slow_each_method_by_the_work_of_all_its_ranks() {
    let eight = |cores| {
        Planner::new(
            Topology::cluster(&[8], LinkClass::SharedMemory).with_cores(|_| Some(cores)),
            Profile::default(),
        )
    };
    let long = call(Collective::AllReduce, 1 << 26);
    assert_eq!(eight(8).candidates(&long, 4), planner(&[8]).candidates(&long, 4));
    let slowdown = |algorithm| {
        let overrides = Overrides { algorithm: Some(algorithm), ..Overrides::default() };
        let time = |cores| eight(cores).candidates_with(&long, 4, overrides).unwrap()[0].time;
        time(2).div_duration_f64(time(8))
    };
    // In a ring all ranks are busy, four to a core. In a tree most are not.
    assert!((3.5..5.0).contains(&slowdown(Algorithm::Ring)), "{}", slowdown(Algorithm::Ring));
    assert!(slowdown(Algorithm::Tree) < 3.0, "{}", slowdown(Algorithm::Tree));
}

#[test]
fn the_fit_finds_the_costs_that_made_the_times() {
    let mut truth = Profile::default();
    let link = &mut truth.shared_memory;
    (link.latency_ns, link.overhead_ns, link.switch_ns) = (2_000, 300, 9_000);
    (link.bytes_per_us, link.reduce_bytes_per_us) = (3_000, 15_000);
    let host = |ranks| Topology::cluster(&[ranks], LinkClass::SharedMemory).with_cores(|_| Some(4));
    let topologies = [host(4), host(7)];
    let mut samples = Vec::new();
    for topology in &topologies {
        for call in [2, 1 << 10, 1 << 15, 1 << 20].map(|count| call(Collective::AllReduce, count)) {
            for candidate in Planner::new(topology.clone(), truth).candidates(&call, 4) {
                let (method, time) = (candidate.choice.method, candidate.time);
                samples.push(Sample { topology, call: call.clone(), element_bytes: 4, method, time });
            }
        }
    }
    samples[5].time += Duration::from_millis(10);

    let found = fit(Profile::default(), &samples);
    assert!(found.typical_ratio < 1.03, "{found:?}");
    let costs = |link: LinkProfile| {
        [link.latency_ns, link.overhead_ns, link.switch_ns, link.bytes_per_us, link.reduce_bytes_per_us]
    };
    for (cost, truth) in costs(found.profile.shared_memory).into_iter().zip(costs(truth.shared_memory)) {
        assert!(cost.abs_diff(truth) < truth / 5, "{found:?}");
    }
    assert_eq!(found.profile.network, Profile::default().network, "nothing was measured of it");
}
