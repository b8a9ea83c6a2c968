//! The drawings of schedules.

mod common;

use allfold_algorithms::{Algorithm, Collective, Method};
use allfold_planner::{ByteSize, draw, draw_rank};
use common::{call, planner};

fn method(algorithm: Algorithm, bulk: bool) -> Method {
    Method { algorithm, bulk, channels: 1 }
}

#[test]
fn a_small_group_shows_every_message() {
    let drawing = draw(&call(Collective::AllReduce, 768), 4, method(Algorithm::Direct, true), &[0, 0, 1]);
    let expected = "\
host         0   0   1
rank         0   1   2
round 1      +<--o---o   block 0 (1 KiB)
             o-->+<--o   block 1 (1 KiB)
             o---o-->+   block 2 (1 KiB)
round 2      o-->*-->*   block 0 (1 KiB)
             *<--o-->*   block 1 (1 KiB)
             *<--*<--o   block 2 (1 KiB)
o sends, + receives and reduces, * receives
";
    assert_eq!(drawing.unwrap(), expected);
}

#[test]
fn all_ranks_are_on_one_clock() {
    let drawing = draw(&call(Collective::Broadcast, 3), 1, method(Algorithm::Ring, false), &[0; 4]).unwrap();
    assert!(drawing.contains("round 3      .   .   o-->*   the buffer (3 B)"), "{drawing}");
}

#[test]
fn one_rank_reads_as_sentences() {
    let drawing = draw_rank(&call(Collective::AllReduce, 2), 4, method(Algorithm::Direct, false), &[0; 9], 2);
    let expected = "\
the steps of rank 2
round 1      send the buffer (8 B) to ranks 0-1, 3-8
             reduce the buffer (8 B) with ranks 0-1, 3-8
round 2      copy the buffer (8 B) to the output
";
    assert_eq!(drawing.unwrap(), expected);
}

#[test]
fn every_drawing_stays_short() {
    for sizes in [vec![1], vec![3, 2], vec![8, 8], vec![17], vec![8; 125]] {
        let planner = planner(&sizes);
        for &collective in Collective::ALL {
            let call = call(collective, 10_000);
            for candidate in planner.candidates(&call, 4) {
                let drawing = draw(&call, 4, candidate.choice.method, planner.hosts()).unwrap();
                assert!((1..160).contains(&drawing.lines().count()), "{drawing}");
                assert!(drawing.lines().all(|line| line.len() <= 130), "{drawing}");
            }
        }
    }
}

#[test]
fn sizes_show_in_binary_units() {
    let shown = [0, 1000, 1024, 1536, 10 << 20, u64::MAX].map(|bytes| ByteSize(bytes).to_string());
    assert_eq!(shown, ["0 B", "1000 B", "1 KiB", "1.5 KiB", "10 MiB", "16 EiB"]);
}
