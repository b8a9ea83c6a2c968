//! The congestion controller: Cubic, with a floor that random loss cannot push it below.
//!
//! At 1% loss Cubic settles at a dozen packets. On a LAN those are gone in microseconds, so the
//! sender mostly waits, and a lost last packet costs it a timeout of milliseconds.

use std::{any::Any, sync::Arc, time::Instant};

use quinn_proto::{
    RttEstimator,
    congestion::{Controller, ControllerFactory, CubicConfig},
};

/// Makes controllers whose window starts at `first` bytes, and stays above `floor`.
pub(super) struct Settings {
    pub first: u64,
    pub floor: u64,
}

impl ControllerFactory for Settings {
    fn build(self: Arc<Self>, now: Instant, mtu: u16) -> Box<dyn Controller> {
        let mut cubic = CubicConfig::default();
        cubic.initial_window(self.first);
        let cubic = Arc::new(cubic).build(now, mtu);
        Box::new(Floored { cubic, full_floor: self.floor, floor: self.floor })
    }
}

/// The floor drops by this many times the bytes that are lost, and rises by those that arrive. So it
/// holds only while less than about one packet in this many is lost, and gives way on a full path.
const TOLERATED_LOSS: u64 = 20;

struct Floored {
    cubic: Box<dyn Controller>,
    full_floor: u64,
    floor: u64,
}

impl Floored {
    fn count_arrived(&mut self, bytes: u64) {
        self.floor = (self.floor + bytes).min(2 * self.full_floor);
    }
}

impl Controller for Floored {
    fn on_ack(&mut self, now: Instant, sent: Instant, bytes: u64, app_limited: bool, rtt: &RttEstimator) {
        self.count_arrived(bytes);
        self.cubic.on_ack(now, sent, bytes, app_limited, rtt);
    }

    fn on_congestion_event(&mut self, now: Instant, sent: Instant, is_persistent: bool, lost_bytes: u64) {
        self.floor = if is_persistent { 0 } else { self.floor.saturating_sub(TOLERATED_LOSS * lost_bytes) };
        self.cubic.on_congestion_event(now, sent, is_persistent, lost_bytes);
    }

    fn on_mtu_update(&mut self, mtu: u16) {
        self.cubic.on_mtu_update(mtu);
    }

    fn window(&self) -> u64 {
        self.cubic.window().max(self.floor.min(self.full_floor))
    }

    fn clone_box(&self) -> Box<dyn Controller> {
        Box::new(Self { cubic: self.cubic.clone_box(), ..*self })
    }

    fn initial_window(&self) -> u64 {
        self.cubic.initial_window()
    }

    fn into_any(self: Box<Self>) -> Box<dyn Any> {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLOOR: u64 = 512 << 10;
    const PACKET: u16 = 1400;

    /// The window after 10,000 packets, of which one in `period` is lost.
    fn window_when_losing_one_in(period: u64) -> u64 {
        let start = Instant::now();
        let controller = Arc::new(Settings { first: 4 * FLOOR, floor: FLOOR }).build(start, PACKET);
        let mut controller = controller.into_any().downcast::<Floored>().unwrap();
        for packet in 1..=10_000 {
            let now = start + std::time::Duration::from_micros(packet);
            if packet % period == 0 {
                controller.on_congestion_event(now, now, false, PACKET.into());
            } else {
                controller.count_arrived(PACKET.into());
            }
        }
        controller.window()
    }

    #[test]
    fn the_floor_holds_under_light_loss_and_gives_way_under_heavy_loss() {
        assert_eq!(window_when_losing_one_in(100), FLOOR);
        assert!(window_when_losing_one_in(10) < 10 * u64::from(PACKET));
    }
}
