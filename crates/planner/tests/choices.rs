//! What the planner chooses, and what it refuses.

mod common;

use allfold_algorithms::{Algorithm, Call, Collective, Counts, Method, Scaling};
use allfold_planner::{Buffers, Choice, LinkClass, LinkProfile, Overrides, Planner, Profile, Topology};
use common::{call, planner};

fn forcing(algorithm: Algorithm) -> Overrides {
    Overrides { algorithm: Some(algorithm), ..Overrides::default() }
}

/// The algorithm and form chosen for an all-reduce of `bytes`.
fn all_reduce(planner: &Planner, bytes: usize, overrides: Overrides) -> (Algorithm, bool) {
    let Method { algorithm, bulk, .. } =
        planner.choose(&call(Collective::AllReduce, bytes / 4), 4, overrides).unwrap().method;
    (algorithm, bulk)
}

fn per_pair(counts: &[usize]) -> Call<'static> {
    let counts = Counts::PerPair { send: counts.to_vec().into(), receive: counts.to_vec().into() };
    Call { counts, in_place: false, ..call(Collective::AllToAll, 0) }
}

#[test]
fn two_ranks_on_shared_memory_swap_short_buffers_whole_and_long_ones_by_blocks() {
    let pair = planner(&[2]);
    for bytes in [0, 8, 1 << 10, 16 << 10] {
        assert_eq!(all_reduce(&pair, bytes, Overrides::default()), (Algorithm::Direct, false), "{bytes}");
    }
    for bytes in (15..34).flat_map(|power| [1 << power, (1 << power) + 4, 3 << power]) {
        assert_eq!(all_reduce(&pair, bytes, Overrides::default()), (Algorithm::Direct, true), "{bytes}");
    }
    let Choice { segment, lanes, .. } =
        pair.choose(&call(Collective::AllReduce, 1 << 24), 4, Overrides::default()).unwrap();
    assert_eq!((segment * 4, lanes), (64 << 10, 2));
}

#[test]
fn gpus_and_shared_buffers_take_two_rounds_in_long_segments() {
    for (buffers, segment_bytes) in [(Buffers::Gpu, 2 << 20), (Buffers::Shared, 512 << 10)] {
        let eight = planner(&[8]).with_buffers(buffers);
        for bytes in [64 << 20, 1 << 30] {
            let choice =
                eight.choose(&call(Collective::AllReduce, bytes / 4), 4, Overrides::default()).unwrap();
            let Choice { method: Method { algorithm, bulk, .. }, segment, lanes } = choice;
            assert_eq!((algorithm, bulk, segment * 4, lanes), (Algorithm::Direct, true, segment_bytes, 2));
        }
    }
}

#[test]
fn only_gpus_that_read_each_other_save_a_round_by_sending_more() {
    let choice = |buffers| all_reduce(&planner(&[8]).with_buffers(buffers), 256 << 10, Overrides::default());
    assert_eq!(
        [Buffers::Gpu, Buffers::Staged].map(choice),
        [(Algorithm::Direct, false), (Algorithm::Direct, true)]
    );
}

#[test]
fn a_method_that_needs_every_pair_pays_for_its_connections() {
    let candidates = |ranks: usize| {
        let topology = Topology::cluster(&[ranks], LinkClass::SharedMemory).with_cores(|_| Some(2));
        Planner::new(topology, Profile::default()).candidates(&call(Collective::AllReduce, 2), 4)
    };
    assert!(candidates(8).iter().all(|candidate| candidate.connecting.is_zero()));
    let many = candidates(64);
    let quickest = many.iter().min_by_key(|candidate| candidate.time).unwrap();
    assert!(many[0].connecting < quickest.connecting, "{many:#?}");
}

#[test]
fn large_groups_take_few_rounds_for_short_buffers_and_few_bytes_for_long_ones() {
    for sizes in [vec![1; 100], vec![8; 32], vec![8; 2048]] {
        let planner = planner(&sizes);
        let short = planner.candidates(&call(Collective::AllReduce, 2), 4)[0];
        assert!(short.rounds <= 14, "{short:?}");
        let long = planner.candidates(&call(Collective::AllReduce, 1 << 28), 4)[0];
        assert!(long.bytes <= 2 << 30, "{long:?}");
        let barrier = planner.choose(&call(Collective::Barrier, 0), 0, Overrides::default()).unwrap();
        assert_eq!(barrier.method.algorithm, Algorithm::Dissemination);
    }
}

#[test]
fn many_ranks_on_a_host_send_long_buffers_over_few_links() {
    for ranks in [6, 8, 16] {
        let (algorithm, _) = all_reduce(&planner(&[ranks]), 4 << 20, Overrides::default());
        assert!(matches!(algorithm, Algorithm::Ring | Algorithm::Circulant | Algorithm::RecursiveHalving));
    }
}

#[test]
fn a_long_round_trip_between_hosts_gets_more_lanes() {
    let lanes = |hosts: &[usize], milliseconds| {
        let topology = Topology::cluster(hosts, LinkClass::SharedMemory);
        let topology = topology.with_round_trip(std::time::Duration::from_millis(milliseconds));
        let call = call(Collective::AllReduce, 64 << 20);
        Planner::new(topology, Profile::default()).choose(&call, 4, Overrides::default()).unwrap().lanes
    };
    // 10 Gbit/s for 4 ms is 19 segments of 256 KiB.
    assert_eq!([0, 1, 4, 50].map(|milliseconds| lanes(&[1, 1], milliseconds)), [8, 8, 19, 64]);
    assert_eq!(lanes(&[2], 50), lanes(&[2], 0));
}

#[test]
fn hosts_with_several_ranks_take_the_hierarchy() {
    for sizes in [&[3, 2][..], &[4, 4], &[8; 4]] {
        assert_eq!(all_reduce(&planner(sizes), 1 << 20, Overrides::default()).0, Algorithm::Hierarchical);
    }
}

#[test]
fn eight_algorithms_can_be_forced_on_every_all_reduce() {
    for sizes in [&[1][..], &[2], &[7], &[1; 6], &[3, 2]] {
        for &algorithm in &Algorithm::ALL[..8] {
            for bytes in [0, 4, 1 << 24] {
                assert_eq!(all_reduce(&planner(sizes), bytes, forcing(algorithm)).0, algorithm);
            }
        }
    }
}

#[test]
fn forcing_tiny_segments_reaches_both_forms() {
    let planner = planner(&[4, 4]);
    for algorithm in [Algorithm::Direct, Algorithm::Tree, Algorithm::Hierarchical] {
        let overrides = Overrides { segment_bytes: Some(16), ..forcing(algorithm) };
        assert_eq!(all_reduce(&planner, 16, overrides), (algorithm, false));
        assert_eq!(all_reduce(&planner, 20, overrides), (algorithm, true));
    }
    let below_an_element = Overrides { segment_bytes: Some(0), ..Overrides::default() };
    assert_eq!(planner.choose(&call(Collective::AllGather, 9), 8, below_an_element).unwrap().segment, 1);
}

#[test]
fn channels_go_only_to_rings_that_can_share_a_call() {
    let channels = |collective, algorithm, channels| {
        let overrides = Overrides { channels: Some(channels), ..forcing(algorithm) };
        planner(&[5]).choose(&call(collective, 100), 4, overrides).map(|choice| choice.method.channels)
    };
    assert_eq!(channels(Collective::AllReduce, Algorithm::Ring, 3), Ok(3));
    assert_eq!(channels(Collective::Broadcast, Algorithm::Ring, 3), Ok(1));
    assert_eq!(channels(Collective::AllReduce, Algorithm::Tree, 3), Ok(1));
    for count in [0, 65] {
        let refusal = channels(Collective::AllReduce, Algorithm::Ring, count).unwrap_err();
        assert_eq!(refusal.to_string(), format!("a call takes 1 to 64 channels, not {count}"));
    }
}

#[test]
fn a_refusal_says_why_and_lists_what_applies() {
    let refusal = |call: Call, algorithm| {
        planner(&[3, 2]).choose(&call, 4, forcing(algorithm)).unwrap_err().to_string()
    };
    assert_eq!(
        refusal(call(Collective::Barrier, 0), Algorithm::Ring),
        "the algorithm ring does not apply to barrier; those that do are direct, dissemination"
    );
    assert_eq!(
        refusal(Call { reproducible: true, ..call(Collective::AllReduce, 9) }, Algorithm::Ring),
        "the algorithm ring does not apply to all-reduce in reproducible mode, as it does not fold in rank \
         order; those that do are direct, pairwise"
    );
    assert_eq!(
        refusal(per_pair(&[1; 5]), Algorithm::Bruck),
        "the algorithm bruck does not apply to all-to-all with counts for each pair of ranks; those that do \
         are direct, pairwise"
    );
}

#[test]
fn what_differs_by_rank_does_not_change_the_choice() {
    let planner = planner(&[3, 2]);
    for (&collective, count) in
        Collective::ALL.iter().flat_map(|c| [1, 5_000, 1 << 24].map(|count| (c, count)))
    {
        let in_place = call(collective, count);
        let out_of_place = Call { in_place: false, ..in_place.clone() };
        assert_eq!(planner.candidates(&in_place, 4), planner.candidates(&out_of_place, 4));
    }
    assert_eq!(planner.candidates(&per_pair(&[0; 5]), 4), planner.candidates(&per_pair(&[1 << 30; 5]), 4));
}

#[test]
fn scratch_stays_within_the_limit_for_any_group() {
    for sizes in [vec![2], vec![100], vec![1; 1000], vec![8; 2048]] {
        for &collective in Collective::ALL {
            for reproducible in [false, true] {
                let call = Call { scaling: Scaling::Always, reproducible, ..call(collective, 1 << 30) };
                for candidate in planner(&sizes).candidates(&call, 8) {
                    let Choice { segment, lanes, .. } = candidate.choice;
                    assert!(segment >= 1 && lanes >= 1);
                    assert!(segment * 8 * lanes * candidate.scratch_slots <= 16 << 20, "{candidate:?}");
                }
            }
        }
    }
}

#[test]
fn extreme_profiles_and_counts_are_still_priced() {
    for (cost, rate) in [(0, 0), (u64::MAX, 1), (0, u64::MAX)] {
        let link = LinkProfile {
            latency_ns: cost,
            overhead_ns: cost,
            switch_ns: cost,
            bytes_per_us: rate,
            reduce_bytes_per_us: rate,
            segment_bytes: 0,
            lanes: 0,
        };
        let profile = Profile { shared_memory: link, network: link, scratch_bytes: 0 };
        let planner = Planner::new(Topology::cluster(&[8; 2048], LinkClass::Network), profile);
        for &collective in Collective::ALL {
            let choice =
                planner.choose(&call(collective, usize::MAX >> 15), 1, Overrides::default()).unwrap();
            assert_eq!((choice.segment, choice.lanes), (1, 1));
        }
    }
}

#[test]
fn hosts_are_numbered_densely_in_order_of_appearance() {
    let topology = Topology::new(vec![70, 5, 70, 9], LinkClass::Network);
    assert_eq!((topology.hosts(), topology.host_count()), (&[0, 1, 0, 2][..], 3));
}
