//! Ranks that meet through a store.

use std::thread;

use allfold::{Communicator, FolderStore, Host, MemoryStore, ReduceOp, Store, TransportKind};
use allfold_tests::{CALL_TIMEOUT, watchdog};

fn meet_and_sum(store: &(impl Store + Clone + 'static), transport: TransportKind) {
    let _watchdog = watchdog();
    thread::scope(|scope| {
        // Rank 0 starts last, so the others first find nothing, or what an earlier world left.
        for rank in (0..3).rev() {
            scope.spawn(move || {
                let builder = Communicator::builder().rank(rank).world_size(3).store(store.clone());
                let world =
                    builder.transport(transport).interface("lo").timeout(CALL_TIMEOUT).connect().unwrap();
                assert_eq!((world.rank(), world.world_size(), world.local_rank()), (rank, 3, rank));
                let mut sum = [1u32 << rank];
                world.on(&Host).all_reduce(&mut sum, ReduceOp::Sum).unwrap();
                assert_eq!(sum, [7]);
            });
        }
    });
}

#[test]
fn through_memory_and_again_on_the_same_entries() {
    let store = MemoryStore::new();
    meet_and_sum(&store, TransportKind::Auto);
    meet_and_sum(&store, TransportKind::Quic);
}

#[test]
fn through_a_folder_and_again_on_the_same_entries() {
    let folder = tempfile::tempdir().unwrap();
    let store = FolderStore::new(folder.path());
    meet_and_sum(&store, TransportKind::Quic);
    meet_and_sum(&store, TransportKind::Auto);
}
